"""Samples that are a picture with a text, from two columns of a table."""

from collections.abc import Sequence
from typing import Any

from hookrun.common.records import Identity
from hookrun.common.schema import Config
from hookrun.data import pictures
from hookrun.data.folder import Files
from hookrun.data.media import Medium, Pictures
from hookrun.data.samples import content_digest
from hookrun.errors import BadInput, UnreadableSample
from hookrun.models.loaded import LoadedModel, Unfit
from hookrun.tensors.batch import Arguments, Sample


class _Paired(Pictures):
    holds, keys = "pairs", ()


class Pairs(Files):
    thread_safe = False  # as tokenizers are not

    def __init__(self, config: Config, loaded: LoadedModel, *args: Any, texts: Sequence[str], **known: Any) -> None:
        assert loaded.input_spec.pair is not None
        self._process, self._texts = loaded.input_spec.pair, texts
        super().__init__(config, loaded, *args, **known)

    def _kind(self, paths: Sequence[str], loaded: LoadedModel) -> type[Medium]:
        return _Paired

    def identify(self, index: int) -> Identity:
        name, label, digest = super().identify(index)
        return name, label, digest and content_digest((digest, self._texts[index]))

    def _partner(self, index: int, column: str) -> Sample:
        """The column holds other pictures, or other texts."""
        other = str(self._column(column).values[index] or "")
        if other.strip().lower().endswith(pictures.SUFFIXES):
            return super()._partner(index, column)
        if not other:
            raise BadInput(f"{self.where(index)} has nothing under {column!r}. Fill it in, or remove the row.")
        return self._pair(*self._decoded(index, self._paths[index]), other)

    def _read(self, index: int, path: str) -> Sample:
        return self._pair(*self._decoded(index, path), self._texts[index])

    def _pair(self, sample: Sample, image: Any, text: str) -> Sample:
        sample.digest, where = content_digest((sample.digest, text)), self.where(sample.index)
        try:
            inputs = self._process(pictures.to_rgb(image), text)
        except Unfit as reason:
            raise UnreadableSample(sample.id, f"{reason} ({where})") from None
        return self._feeder.fill(sample, Arguments((), inputs), where)
