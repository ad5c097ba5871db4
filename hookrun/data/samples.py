"""The base class of every kind of dataset, with the loading and hashing of its samples."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from io import BufferedReader
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from hookrun.common.causes import Finding
from hookrun.common.conditions import Classes
from hookrun.common.messages import did_you_mean, log, some
from hookrun.common.records import Identity
from hookrun.common.schema import Config, DatasetConfig
from hookrun.common.textfiles import existing_path
from hookrun.data.cells import Cells
from hookrun.data.feeding import Feeder
from hookrun.data.lazy import Mapped, made_unique
from hookrun.data.responses import with_response
from hookrun.data.tokenizing import TextEncoder
from hookrun.errors import BadInput, UnreadableSample
from hookrun.models.caveats import collect_caveats
from hookrun.models.loaded import Holds, LoadedModel
from hookrun.tensors import trees
from hookrun.tensors.batch import Sample
from hookrun.tensors.seeding import sample_seed, seeded

FULL_HASH_BYTES = 256 * 2**20  # of more data than this, the fingerprint reads only some samples
SPOT_CHECKS = 64
DIGEST_LENGTH = 16
MAX_VALUES = 2**28  # in one sample
TRIES = 16  # unreadable samples to look past for one that shows what the data holds

Answers = Callable[[Sample], Sequence[int]]  # the tokens that a target asks for after each sample's own
Loaded = Sample | UnreadableSample
Lengths = dict[str, NDArray[Any]]  # each sample's number of `tokens`, and of `decoder_tokens`

_KINDS_THAT_READ = {
    "path": "folder, manifest, arrays or text",
    "root": "manifest or torchvision",
    "input_column": "manifest, arrays or custom",
    "label_column": "manifest, arrays or custom",
    "classes": "folder, manifest, arrays, torchvision or custom",
    "name": "torchvision",
    "split": "torchvision or manifest",
    "factory": "custom",
    "kwargs": "torchvision or custom",
    "shape": "synthetic",
    **dict.fromkeys(("pair_column", "decoder_column"), "manifest, with a table of texts"),
    **dict.fromkeys(("window", "stride"), "text, or manifest with a table of texts"),
}


class Samples(ABC):
    """A dataset's samples by index, cut to `dataset.limit`."""

    holds: Holds = "tensors"
    preprocess_keys: tuple[str, ...] = ()  # those that have an effect, if it holds neither pictures nor text
    _own_extras: Collection[str] = ()  # the columns that `_load` itself puts into `Sample.extras`
    thread_safe = False
    runs_user_code = False

    def __init__(
        self,
        config: Config,
        loaded: LoadedModel,
        count: int,
        provenance: dict[str, Any],
        *,
        ids: Sequence[str] | None = None,
        labels: Sequence[int] | None = None,
        class_names: list[str] | None = None,
        labels_are_text: bool = False,
        cells: Mapping[str, Cells] | None = None,
        table: Mapping[str, Sequence[Any]] | None = None,
        feeder: Feeder | None = None,
    ) -> None:
        """`cells` are a table's other columns, and `table` the rest of those that `dataset.where` may name."""
        if count == 0:
            raise BadInput(f"{provenance.get('path') or provenance.get('factory') or 'The dataset'} holds no samples.")
        self._count = min(count, config.dataset.limit or count)
        self._ids = None if ids is None else made_unique(ids, self._count)
        self._seed, self._feeder = config.seed, feeder or Feeder(config, loaded)
        self._cells, self._table = dict(cells or {}), table or {}
        self._fingerprint = ""
        self._new_labels: list[int] | None = None
        self._logged: set[Finding] = set()
        self.labels = None if labels is None else list(labels[: self._count])
        self.class_names = class_names
        self.labels_are_text = labels_are_text  # as they are stored, so it was hookrun that numbered them
        self.caveats: list[Finding] = []  # warnings that bear on every sample, for the report
        self.provenance = {**provenance, "samples": self._count, "available": count}
        self.runs_user_code |= loaded.input_spec.transform_is_users
        self.thread_safe &= not self.runs_user_code

    def __len__(self) -> int:
        return self._count

    def load(self, index: int) -> Sample:
        """One sample, ready for the model. Raises `UnreadableSample`."""
        if not 0 <= index < self._count:
            raise IndexError(index)
        with self._seeded(index), on_the_cpu(), collect_caveats(quiet=True) as caveats:
            sample = self._with_columns(self._load(index))
        sample.caveats.extend(caveat for caveat in caveats if caveat not in self.caveats)
        for caveat in sample.caveats:
            if caveat not in self._logged:  # for the first sample that has it
                self._logged.add(caveat)
                log.warning("%s: %s %s", self.where(index), caveat.detail, caveat.fix)
        if self._new_labels and sample.label is not None and not isinstance(sample.extras.get("label", ""), str):
            sample.extras["label"] = torch.tensor(sample.label)  # a target function indexes the outputs with it
        return sample

    @property
    def columns(self) -> list[str]:
        """The names of the table's other columns, as `Sample.extras` has them."""
        return list(self._cells)

    def stored_columns(self, indices: Sequence[int]) -> dict[str, NDArray[Any]]:
        """The other columns at these samples, by their names in the file."""
        rows = list(map(self._table_row, indices))
        return {cells.stored_as: cells.stored(rows) for cells in self._cells.values()}

    def partner(self, sample: Sample, column: str) -> Sample:
        """The same row, with another column as its input. Raises `UnreadableSample`."""
        with self._seeded(sample.index), on_the_cpu():
            return self._with_columns(self._partner(sample.index, column))

    @property
    def encoder(self) -> TextEncoder:
        return self._feeder.encoder

    def with_response(self, prompt: Sample, response: Sequence[int]) -> Sample:
        """The sample with these generated tokens after its own."""
        return with_response(prompt, response, self.encoder)

    def checked_answers(self, answers: Answers, known: Sequence[Sequence[int]]) -> Answers:
        """`answers`, which then refuses one that is too long for the model. `known` has each sample's, or one for all.

        Texts whose lengths are known are refused now, and others once they are met.
        """
        feeder = self._feeder
        for index, tokens in enumerate(self.lengths.get("decoder_tokens" if feeder.has_decoder else "tokens", ())):
            feeder.check_answer(int(tokens), known[index % len(known)], self.where(index))

        def checked(sample: Sample) -> Sequence[int]:
            real = len(sample.token_ids or ()) if sample.mask is None else int(sample.mask.sum())
            tokens = len(sample.decoder_tokens or [""]) if feeder.has_decoder else real
            feeder.check_answer(tokens, answer := answers(sample), self.where(sample.index))
            return answer

        return checked

    def table(self) -> dict[str, Any]:
        """Every column that a condition may name, with an entry for each sample."""

        def by_sample(values: Sequence[Any]) -> Sequence[Any]:
            return Mapped(lambda index: values[self._table_row(index)], len(self))

        found: dict[str, Any] = {name: by_sample(values) for name, values in self._table.items()}
        for name, cells in self._cells.items():
            found[cells.stored_as] = found[name] = by_sample(cells.values)
        if self.labels is not None:
            found["label"] = Classes(self.labels, self.class_names or ())
        return {"id": Mapped(self._id, len(self))} | found

    @cached_property
    def lengths(self) -> Lengths:
        """Empty unless the samples are texts. Reads them all, and so refuses one that would stop the run later."""
        return self._measure(range(len(self)))

    def renumber(self, indices: Mapping[str, int], output_names: Sequence[str]) -> None:
        """Give each class its index among the model's outputs. The data's classes keep their spelling."""
        self._new_labels = [indices[name] for name in self.class_names or ()]
        spellings = {index: name for name, index in indices.items()}
        self.class_names = [spellings.get(index, name) for index, name in enumerate(output_names)]
        if self.labels is not None:
            self.labels = [self._renumbered(label, index) for index, label in enumerate(self.labels)]

    def _renumbered(self, label: int, index: int) -> int:
        if self._new_labels is None or label < 0:
            return label
        if label >= len(self._new_labels):
            raise BadInput(
                f"{self.where(index)} has the label {label}, and the data names only {len(self._new_labels)} classes. "
                "Correct the label, or list the model's classes in dataset.classes=."
            )
        return self._new_labels[label]

    def identify(self, index: int) -> Identity:
        """The sample's id, label and digest. The digest is empty if the sample cannot be read."""
        try:
            sample = self.load(index)
        except UnreadableSample as error:
            return error.sample_id, self._label(index), ""
        return sample.id, sample.label, sample.digest

    def fingerprint(self) -> str:
        """A hash of the ids, the labels and the content, which stays the same when the data is copied."""
        if not self._fingerprint:
            total, summary = self._extent()
            step = 1 if total <= FULL_HASH_BYTES else max(1, len(self) // SPOT_CHECKS)
            running = hashlib.sha256(f"({len(self)}, {'None' if self._ids is None else '['}".encode())
            for index, name in enumerate(self._ids or ()):
                running.update(f"{name!a}{', ' if index + 1 < len(self) else ']'}".encode())
            running.update(f", {self.labels!a}, {self.class_names!a}, {summary!a})".encode())
            for name, cells in self._cells.items():
                running.update(ascii(name).encode())
                for index in range(len(self)):
                    running.update(ascii(cells.values[self._table_row(index)]).encode())
            for index in range(0, len(self), step):
                running.update(ascii(self.identify(index)).encode())
            self._fingerprint = running.hexdigest()
        return self._fingerprint

    @abstractmethod
    def where(self, index: int) -> str:
        """The user's file and row, for messages."""

    @abstractmethod
    def _load(self, index: int) -> Sample: ...

    def _partner(self, index: int, column: str) -> Sample:
        self._column(column)
        raise BadInput(f"The column {column!r} holds no other input for these samples. Give a second dataset.")

    def _seeded(self, index: int) -> AbstractContextManager[object]:
        return seeded(sample_seed(self._seed, index)) if self.runs_user_code else nullcontext()

    def _measure(self, indices: Sequence[int]) -> Lengths:
        return {}

    def _table_row(self, index: int) -> int:
        return index

    def _column(self, name: str) -> Cells:
        if name not in self._cells:
            has = f"Its other columns are {some(self._cells, 12)}." if self._cells else "It has no other columns."
            raise BadInput(f"The data has no column {name!r}.{did_you_mean(name, self._cells)} {has}")
        return self._cells[name]

    def _with_columns(self, sample: Sample) -> Sample:
        row = self._table_row(sample.index)
        sample.extras |= {name: cells[row] for name, cells in self._cells.items() if name not in self._own_extras}
        return sample

    def _extent(self) -> tuple[int, object]:
        """For the fingerprint: the data's rough size in bytes, and a cheap summary of it, such as the files' sizes."""
        return 0, None

    def _label(self, index: int) -> int | None:
        return None if self.labels is None else self.labels[index]

    def _id(self, index: int) -> str:
        return str(index) if self._ids is None else self._ids[index]

    def _blank(self, index: int, digest: str) -> Sample:
        return Sample(index, self._id(index), label=self._label(index), digest=digest)


def on_the_cpu() -> AbstractContextManager[object]:
    """Samples are made on the CPU, whatever the caller's default device."""
    return nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")


def check_keys(dataset: DatasetConfig, what: str, *reads: str) -> None:
    """Refuse the keys that a kind of dataset would ignore. `reads` are those that it uses."""
    for key, kinds in _KINDS_THAT_READ.items():
        if key not in reads and getattr(dataset, key) not in (None, {}):
            raise BadInput(f"dataset.{key} has no effect on {what}. Remove it, or set dataset= to {kinds}.")


def dataset_path(dataset: DatasetConfig, kind: str) -> Path:
    if not dataset.path:
        raise BadInput(f"dataset={kind} needs dataset.path=.")
    return existing_path(dataset.path, "dataset.path")


def file_digest(file: BufferedReader) -> str:
    return hashlib.file_digest(file, "sha256").hexdigest()[:DIGEST_LENGTH]


def content_digest(value: Any) -> str:
    running = hashlib.sha256()
    for part in _parts(value):
        running.update(part)
    return running.hexdigest()[:DIGEST_LENGTH]


def content_size(value: Any) -> int:
    return sum(len(part) for part in _parts(value))


def _parts(value: Any) -> Iterator[bytes]:
    if isinstance(value, str):
        yield value.encode(errors="backslashreplace")
    elif isinstance(value, torch.Tensor):
        yield f"{value.dtype}{tuple(value.shape)}".encode()
        flat = value.detach().cpu().to_dense().resolve_conj().flatten().clone(memory_format=torch.contiguous_format)
        yield flat.view(torch.uint8).numpy().tobytes() if flat.numel() else b""
    elif isinstance(value, np.ndarray | np.generic) and value.dtype != object:
        yield f"{value.dtype}{value.shape}".encode()
        yield value.tobytes()
    elif isinstance(value, Image.Image):
        yield f"{value.mode}{value.size}".encode()
        yield value.tobytes()
    elif isinstance(value, Mapping):
        for key in sorted(value, key=str):
            yield f"<{key}>".encode()
            yield from _parts(value[key])
    elif isinstance(value, list | tuple):
        for item in value:
            yield b"<>"
            yield from _parts(item)
    elif isinstance(value, int | float | bytes):  # other objects' reprs may hold addresses
        yield repr(value).encode()
    else:
        for tensor in trees.tensors(value):
            yield from _parts(tensor)
