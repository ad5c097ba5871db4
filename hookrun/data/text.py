"""Texts: the lines of a file, or a column of a table."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any

from hookrun.common.records import Identity
from hookrun.common.schema import Config
from hookrun.common.textfiles import read_lines
from hookrun.data.samples import Samples, check_keys, content_digest, dataset_path
from hookrun.models.caveats import warn
from hookrun.models.loaded import LoadedModel
from hookrun.tensors.batch import Arguments, Sample

ID_LENGTH = 200  # a text without an id is named by this many of its characters
_UNSEEN = re.compile(r"[\xa0\u202f\u200b\ufeff\xad\x00\x1b\u0300-\u030f]|\A\s|\s\Z")


class Texts(Samples):
    holds = "text"

    def __init__(
        self,
        config: Config,
        loaded: LoadedModel,
        texts: Sequence[str],
        provenance: dict[str, Any],
        *,
        places: Sequence[str],
        ids: Sequence[str] | None = None,
        **known: Any,
    ) -> None:
        ids = ids or [text[:ID_LENGTH] for text in texts]
        super().__init__(config, loaded, len(texts), provenance, ids=ids, **known)
        self._feeder.require(self.holds)
        self._texts, self._places = texts, places

    def where(self, index: int) -> str:
        return self._places[index]

    def identify(self, index: int) -> Identity:
        return self._id(index), self._label(index), content_digest(self._texts[index])

    def _load(self, index: int) -> Sample:
        text = self._texts[index]
        sample = self._blank(index, content_digest(text))
        sample.extras["text"] = text
        if unseen := _UNSEEN.search(text):
            detail = f"The text has a {unseen[0]!a} that is hard to see. It goes to the tokenizer as it is."
            warn("input_assumed", detail, "Remove it, unless you mean it.")
        return self._feeder.fill(sample, Arguments((text,), {}), self.where(index))


def open_text(config: Config, loaded: LoadedModel) -> Samples:
    check_keys(config.dataset, "a text file", "path")
    path = dataset_path(config.dataset, "text")
    lines = {
        number: text
        for number, line in enumerate(read_lines(path), 1)
        if (text := unicodedata.normalize("NFC", line.strip()))
    }
    places = [f"{path}, line {number}" for number in lines]
    return Texts(config, loaded, list(lines.values()), {"kind": "text", "path": str(path)}, places=places)
