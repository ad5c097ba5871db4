"""Texts: the lines of a file, or a table's column of texts, chats or token ids. Long ones may be cut into windows."""

import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np

from hookrun.common.messages import log
from hookrun.common.records import Identity
from hookrun.common.schema import Config
from hookrun.common.textfiles import read_lines
from hookrun.data.cells import other_columns
from hookrun.data.feeding import Feeder
from hookrun.data.lazy import Mapped, made_unique
from hookrun.data.samples import Lengths, Samples, check_keys, content_digest, dataset_path
from hookrun.data.tokenizing import Encoded, Prompt, Unusable
from hookrun.errors import BadInput, UnreadableSample
from hookrun.models.caveats import warn
from hookrun.models.loaded import LoadedModel
from hookrun.tensors.batch import Arguments, Sample

ID_LENGTH = 200  # a text without an id is named by this many of its characters
WINDOW_KEYS = ("window", "stride")
_UNSEEN = re.compile(r"[\xa0\u202f\u200b\ufeff\xad\x00\x1b\u0300-\u030f]|\A\s|\s\Z")
_ROWS_AT_ONCE = 256


@dataclass
class Documents:
    """The rows that hold the texts."""

    inputs: Sequence[Any]  # each a text, a list of messages, or a list of token ids
    place: Callable[[int], str]
    column: str = "text"
    pairs: tuple[str, Sequence[Any]] | None = None  # a column, with its name
    decoder: tuple[str, Sequence[Any]] | None = None
    per_token: Mapping[str, Sequence[Any]] = field(default_factory=dict)  # what was saved beside token ids
    size: int = 0  # in bytes, of files that are not held in memory

    def prompt(self, row: int) -> Prompt:
        """Raises `Unusable`."""
        content = _filled(self.inputs[row], self.column, (str, list))
        if isinstance(content, list) and not isinstance(content[0], dict):
            content = {"input_ids": content} | {name: values[row] for name, values in self.per_token.items()}
        pair, decoder = (each and _filled(each[1][row], each[0], (str,)) for each in (self.pairs, self.decoder))
        if pair is not None and not isinstance(content, str):
            raise Unusable(f"has no plain text under {self.column!r}, which dataset.pair_column needs")
        return Prompt(content, pair, decoder)

    def name(self, row: int) -> str:
        value = self.inputs[row]
        return value[:ID_LENGTH] if isinstance(value, str) and value.strip() else str(row)

    def digest(self, row: int) -> str:
        beside = [*(each[1] for each in (self.pairs, self.decoder) if each), *self.per_token.values()]
        return content_digest([self.inputs[row], *(values[row] for values in beside)] if beside else self.inputs[row])


def _filled(value: Any, column: str, kinds: tuple[type, ...]) -> Any:
    if value is None or value == [] or (isinstance(value, str) and not value.strip()):
        raise Unusable(f"has nothing under {column!r}")
    if not isinstance(value, kinds):
        raise Unusable(f"has a {type(value).__name__}, not a string, under {column!r}")
    return value


class Texts(Samples):
    holds = "text"

    def __init__(
        self,
        config: Config,
        loaded: LoadedModel,
        documents: Documents,
        provenance: dict[str, Any],
        *,
        ids: Sequence[str] | None = None,
        labels: Sequence[int] | None = None,
        **known: Any,
    ) -> None:
        self._documents, self._skips = documents, config.dataset.on_error == "skip"
        self._feeder = Feeder(config, loaded)
        if not (holds_ids := _holds_ids(documents)):
            self._feeder.require(self.holds)
        self._encodes = holds_ids or loaded.input_spec.tokenizer is not None
        self._check_keys(config, loaded)
        count = len(documents.inputs)
        ids = ids or Mapped(documents.name, count)
        self._windows = windows = _Windows(config, loaded, documents, self._feeder) if config.dataset.window else None
        if windows:
            of_documents, rows, count = made_unique(ids, int(windows.rows[-1]) + 1), windows.rows, len(windows.rows)
            ids = Mapped(lambda index: of_documents[rows[index]] + windows.suffix(index), count)
            labels = None if labels is None else np.asarray(labels)[rows].tolist()
        super().__init__(config, loaded, count, provenance, ids=ids, labels=labels, feeder=self._feeder, **known)
        if windows and not any(cells.stored_as == "document" for cells in self._cells.values()):
            self._cells |= other_columns({"document": range(len(documents.inputs))})

    def _check_keys(self, config: Config, loaded: LoadedModel) -> None:
        dataset, encoder = config.dataset, self._feeder.encoder
        for key in ("pair_column", "decoder_column", "window"):
            if getattr(dataset, key) and encoder.tokenizer is None and not (key == "window" and self._encodes):
                raise BadInput(f"dataset.{key} needs a tokenizer, and there is none for {loaded.name}.")
        if dataset.stride and not dataset.window:
            raise BadInput("dataset.stride is the step from one window to the next. Set dataset.window= too.")
        if dataset.decoder_column and not self._feeder.has_decoder:
            raise BadInput(
                f"dataset.decoder_column is for a model with an encoder and a decoder, and {loaded.name} is none. "
                "For a second sentence, use dataset.pair_column=."
            )
        if dataset.pair_column and dataset.chat is True:
            raise BadInput("A chat has no second sentence. Remove dataset.pair_column or dataset.chat.")
        if encoder.has_template and dataset.chat == "auto" and any(isinstance(f, str) for f in _first(self._documents)):
            log.warning(
                "%s has a chat template, and is given plain text. dataset.chat=true makes each text a user's message; "
                "dataset.chat=false says that plain text is meant.",
                loaded.name,
            )

    def where(self, index: int) -> str:
        return self._documents.place(self._table_row(index))

    def identify(self, index: int) -> Identity:
        digest = (self._windows.digest if self._windows else self._documents.digest)(index)
        return self._id(index), self._label(index), digest

    def _table_row(self, index: int) -> int:
        return int(self._windows.rows[index]) if self._windows else index

    def _extent(self) -> tuple[int, object]:
        return self._documents.size * len(self) // self.provenance["available"], None

    def _load(self, index: int) -> Sample:
        return self._fill(self._blank(index, self.identify(index)[2]), self._documents)

    def _partner(self, index: int, column: str) -> Sample:
        if self._windows:
            raise BadInput(f"A window of a text has no partner in the column {column!r}. Remove dataset.window.")
        own = self._documents
        documents = Documents(self._column(column).values, own.place, column, own.pairs, own.decoder)
        return self._fill(self._blank(index, documents.digest(index)), documents)

    def _fill(self, sample: Sample, documents: Documents) -> Sample:
        index = sample.index
        given: Encoded | str
        try:
            if self._windows:
                given = self._windows.encoded(index)
            else:
                prompt = documents.prompt(index)
                given = self.encoder.encode(prompt) if self._encodes else _filled(prompt.content, "text", (str,))
                if isinstance(prompt.content, str) and (unseen := _UNSEEN.search(prompt.content)):
                    detail = f"The text has a {unseen[0]!a} that is hard to see. It goes to the tokenizer as it is."
                    warn("input_assumed", detail, "Remove it, unless you mean it.")
        except Unusable as problem:
            raise UnreadableSample(sample.id, f"{self.where(index)} {problem}") from None
        sample.extras["text"] = sample.text = given if isinstance(given, str) else given.text
        return self._feeder.fill(sample, Arguments((given,), {}), self.where(index))

    def _measure(self, indices: Sequence[int]) -> Lengths:
        if self._windows:
            lengths = self._windows.lengths[np.asarray(indices)]
            if not self._skips and not lengths.all():
                self._load(indices[int(lengths.argmin())])
            return {"tokens": lengths}
        counts = np.zeros((len(indices), 2), np.int32)
        for start in range(0, len(indices), _ROWS_AT_ONCE):
            some = indices[start : start + _ROWS_AT_ONCE]
            counts[start : start + len(some)] = _count(self._documents, some, self._feeder, self._encodes)
        unfit = ~self._feeder.fits(counts.max(1)) | (counts[:, 0] == 0)
        if unfit.any() and not self._skips:
            self._load(indices[int(unfit.argmax())])  # which says what is wrong with it
        counts[unfit] = 0
        names = ["tokens", "decoder_tokens"] if self._documents.decoder else ["tokens"]
        return {name: counts[:, number] for number, name in enumerate(names)} if self._encodes else {}


def _first(documents: Documents) -> list[Any]:
    """The first input that is not empty, if there is one among the first few."""
    return [value for row in range(min(len(documents.inputs), 64)) if (value := documents.inputs[row])][:1]


def _holds_ids(documents: Documents) -> bool:
    return any(isinstance(first, list) and isinstance(first[0], int) for first in _first(documents))


def _count(documents: Documents, rows: Sequence[int], feeder: Feeder, encodes: bool = True) -> list[tuple[int, int]]:
    """Each row's tokens, and its decoder's. A row that cannot be used has none."""
    prompts = {}
    for row in rows:
        try:
            prompts[row] = documents.prompt(row)
        except Unusable:
            continue
    try:
        counts = feeder.encoder.count([*prompts.values()]) if encodes and prompts else [(1, 0)] * len(prompts)
    except Unusable:
        return [_count(documents, [row], feeder)[0] for row in rows] if len(rows) > 1 else [(0, 0)]
    known = dict(zip(prompts, counts, strict=True))
    return [known.get(row, (0, 0)) for row in rows]


class _Windows:
    """Each has the tokens that the tokenizer puts around a text, and they count towards `dataset.window`."""

    def __init__(self, config: Config, loaded: LoadedModel, documents: Documents, feeder: Feeder) -> None:
        dataset, size = config.dataset, config.dataset.window or 0
        for key in ("max_length", "pair_column", "decoder_column"):
            if getattr(dataset, key):
                raise BadInput(f"dataset.window cuts one text into parts, so it does not go with dataset.{key}.")
        if not feeder.fits(size):
            raise BadInput(f"dataset.window={size} is more than {loaded.name} takes: at most {feeder.room:,} tokens.")
        if (dataset.stride or size) > size:
            raise BadInput(
                f"dataset.stride={dataset.stride} is the step from one window to the next, so windows of {size} "
                "would leave tokens out. Choose a smaller stride."
            )
        is_plain = not _holds_ids(documents) and feeder.encoder.is_plain(next(iter(_first(documents)), ""))
        self._before, self._after = feeder.encoder.added_tokens() if is_plain else (0, 0)
        body = size - self._before - self._after
        if body < 1:
            raise BadInput(
                f"dataset.window={size} leaves no room beside the {size - body} tokens that are added to it."
            )
        step, total = min(dataset.stride or body, body), len(documents.inputs)
        tokens, counts = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)]
        for start in range(0, total, 32):
            found = _count(documents, range(start, min(start + 32, total)), feeder)
            tokens.append(np.array([own for own, _ in found]) - (size - body))
            counts.append(1 + -(-np.maximum(tokens[-1] - body, 0) // step))
            if dataset.limit and sum(map(np.sum, counts)) >= dataset.limit:
                break
        self._counts = np.concatenate(counts)
        self.rows = np.repeat(np.arange(len(self._counts)), self._counts)
        self._starts = step * (np.arange(len(self.rows)) - np.searchsorted(self.rows, self.rows))
        self._stops = np.minimum(self._starts + body, np.concatenate(tokens)[self.rows])
        self.lengths = np.where(self._stops > 0, self._stops - self._starts + size - body, 0)

        @lru_cache(2)
        def whole(row: int) -> Encoded:
            prompt = documents.prompt(row)
            if size > body and not feeder.encoder.is_plain(prompt.content):
                raise Unusable("is no plain text, as the rows before it are")
            return feeder.encoder.encode(prompt)

        self._whole = whole
        self._digest = lru_cache(2)(documents.digest)

    def __bool__(self) -> bool:
        return bool(len(self.rows))

    def suffix(self, index: int) -> str:
        return f"[{self._starts[index]}:{self._stops[index]}]" if self._counts[self.rows[index]] > 1 else ""

    def digest(self, index: int) -> str:
        return content_digest([self._digest(int(self.rows[index])), int(self._starts[index])])

    def encoded(self, index: int) -> Encoded:
        whole: Encoded = self._whole(int(self.rows[index]))
        if not self.lengths[index]:
            raise Unusable("has no tokens")
        body = range(self._before + self._starts[index], self._before + self._stops[index])
        return whole.only([*range(self._before), *body, *range(len(whole) - self._after, len(whole))])


def open_text(config: Config, loaded: LoadedModel) -> Samples:
    check_keys(config.dataset, "a text file", "path", *WINDOW_KEYS)
    path = dataset_path(config.dataset, "text")
    texts, numbers = [], []
    for number, line in enumerate(read_lines(path), 1):
        if text := unicodedata.normalize("NFC", line.strip()):
            texts.append(text)
            numbers.append(number)
    documents = Documents(texts, lambda row: f"{path}, line {numbers[row]}")
    return Texts(config, loaded, documents, {"kind": "text", "path": str(path)})
