"""Samples that are picture files, whether a folder or a table lists them."""

import os
import stat
from collections.abc import Sequence
from typing import Any, BinaryIO

from hookrun.common.records import Identity
from hookrun.common.schema import Config
from hookrun.data.digests import file_digest
from hookrun.data.pictures import decode
from hookrun.data.samples import Samples
from hookrun.errors import UnreadableSample
from hookrun.models.loaded import LoadedModel
from hookrun.tensors.batch import Arguments, Sample


class PictureFiles(Samples):
    holds = "pictures"
    thread_safe = True

    def __init__(
        self,
        config: Config,
        loaded: LoadedModel,
        paths: Sequence[str],
        provenance: dict[str, Any],
        *,
        places: Sequence[str] | None = None,
        **known: Any,
    ) -> None:
        """`places` are the rows of the table that listed the pictures, if one did."""
        super().__init__(config, loaded, len(paths), provenance, **known)
        self._feeder.require(self.holds)
        self._paths, self._places = paths[: len(self)], places

    def where(self, index: int) -> str:
        return self._places[index] if self._places else self._paths[index]

    def identify(self, index: int) -> Identity:
        try:
            with self._open(index) as file:
                return self._id(index), self._label(index), file_digest(file)
        except (OSError, ValueError):
            return self._id(index), self._label(index), ""

    def _load(self, index: int) -> Sample:
        try:
            with self._open(index) as file:
                image = decode(file)
                file.seek(0)
                digest = file_digest(file)
        except MemoryError:
            raise
        except Exception as error:  # Pillow's decoders raise all kinds
            reason = f"there is no file {self._paths[index]}" if isinstance(error, FileNotFoundError) else str(error)
            listed = f" ({self._places[index]})" if self._places else ""
            raise UnreadableSample(self._id(index), f"{reason or type(error).__name__}{listed}") from error
        return self._feeder.fill(self._blank(index, digest), Arguments((image,), {}), self.where(index))

    def _open(self, index: int) -> BinaryIO:
        if not stat.S_ISREG(os.stat(self._paths[index]).st_mode):  # opening a pipe would wait for ever
            raise ValueError("it is not a regular file")
        return open(self._paths[index], "rb")

    def _extent(self) -> tuple[int, object]:
        sizes = [_size(path) for path in self._paths]
        return sum(sizes), sizes


def _size(path: str) -> int:
    try:
        return os.stat(path).st_size
    except (OSError, ValueError):
        return 0
