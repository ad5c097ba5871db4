"""Samples from arrays whose first axis is the sample, in memory or in a file that is read a row at a time."""

import struct
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy
from torch import Tensor

from hookrun.common.messages import log
from hookrun.common.records import Identity
from hookrun.common.schema import Config
from hookrun.data import columns
from hookrun.data.cells import other_columns
from hookrun.data.feeding import as_tensors
from hookrun.data.hdf5 import read_hdf5
from hookrun.data.labels import clean, given_classes, number_labels
from hookrun.data.routing import Router, is_numeric
from hookrun.data.samples import Samples, check_keys, content_digest, content_size, dataset_path
from hookrun.errors import BadInput, UnreadableSample
from hookrun.models.caveats import warn
from hookrun.models.loaded import LoadedModel
from hookrun.tensors import trees
from hookrun.tensors.batch import Arguments, Sample
from hookrun.tensors.files import load_tensor_file

_CLASS_LISTS = ("classes", "classnames", "labelnames")


def open_arrays(config: Config, loaded: LoadedModel) -> Samples:
    check_keys(config.dataset, "arrays", "path", *columns.KEYS)
    path = dataset_path(config.dataset, "arrays")
    return Arrays(config, loaded, read_arrays(path), {"kind": "arrays", "path": str(path)})


class Arrays(Samples):
    preprocess_keys = ("factory",)
    thread_safe = True

    def __init__(self, config: Config, loaded: LoadedModel, content: Any, provenance: dict[str, Any]) -> None:
        dataset, router = config.dataset, Router(loaded.module)
        self._source = source = provenance.get("path", "the data")
        arrays, positional = _by_name(content, router, source)
        classes = given_classes(dataset) or _class_list(arrays)
        free = [name for name in arrays if name not in (*router.claimed(arrays), dataset.input_column, *positional)]
        choices = arrays if dataset.label_column else free
        label_key = columns.find(choices, columns.LABELS, dataset.label_column, "dataset.label_column", source)
        id_key = columns.find_ids(free)

        inputs = {
            name: array for name, array in arrays.items() if name not in (label_key, id_key) and is_numeric(array)
        }
        if dataset.input_column:
            positional = [str(columns.find(arrays, (), dataset.input_column, "dataset.input_column", source))]
        elif loaded.input_spec.transform_is_users:
            positional = list(inputs)
        used = positional or _taken(router, inputs)
        self._positional, self._inputs = positional, used
        given = {id(arrays[name]) for name in (*used, label_key, id_key) if name}  # a link is another name for one
        if not dataset.input_column and (left_out := [name for name in inputs if id(inputs[name]) not in given]):
            warn(
                "input_assumed",
                f"{source}: {loaded.name} does not take {columns.listed(left_out)}, so it is not given them.",
                "Name the arrays as forward() names its parameters, or choose one with dataset.input_column=.",
            )

        count = _common_length({name: arrays[name] for name in (*used, label_key, id_key) if name}, source)
        self._arrays = {name: array for name, array in arrays.items() if len(array) == count and is_numeric(array)}
        self._arrays |= {name: arrays[name] for name in used}
        are_text = label_key is not None and not classes and not is_numeric(arrays[label_key])
        labels, classes = self._labels(arrays[label_key], label_key, classes) if label_key else (None, classes)
        ids = [clean(value) for value in _listed(arrays[id_key])] if id_key else None
        provenance = {**provenance, "inputs": used, "label_column": label_key}
        others = {name: array for name, array in arrays.items() if name not in (*used, label_key, id_key)}
        cells = other_columns({n: _scalars(a) for n, a in others.items() if getattr(a, "shape", None) == (count,)})
        known: dict[str, Any] = {"labels": labels, "class_names": classes, "labels_are_text": are_text, "cells": cells}
        super().__init__(config, loaded, count, provenance, ids=ids, **known)
        self._own_extras = self._arrays.keys()
        self._transforms = loaded.input_spec.transform_is_users

    def where(self, index: int) -> str:
        return f"{self._source}, row {index}"

    def _load(self, index: int) -> Sample:
        return self._from_row(index, self._row(index))

    def _partner(self, index: int, column: str) -> Sample:
        if column not in self._arrays:
            raise BadInput(f"{self._source} has no array {column!r}. It has {columns.listed(self._arrays)}.")
        row = self._row(index)
        return self._from_row(index, row | {self._inputs[0]: row[column]})

    def _from_row(self, index: int, row: dict[str, Any]) -> Sample:
        sample = self._blank(index, content_digest(row))
        sample.extras = row
        call = Arguments(tuple(row[name] for name in self._positional), {})
        if not self._positional:
            call = self._feeder.router.from_mapping({name: row[name] for name in self._inputs})
        elif self._transforms:  # it gets the one input, or a dict of several
            stored = call.args[0] if len(call.args) == 1 else {name: row[name] for name in self._positional}
            call = self._feeder.router.from_value(self._feeder.transform(stored, sample))
        return self._feeder.fill(sample, call, self.where(index))

    def _row(self, index: int) -> dict[str, Any]:
        try:
            stored = {name: array[index] for name, array in self._arrays.items()}
        except OSError as error:
            raise UnreadableSample(self._id(index), f"{error} ({self.where(index)})") from error
        if self._transforms:  # which may work in place
            stored = {name: value.clone() if isinstance(value, Tensor) else value for name, value in stored.items()}
        row: dict[str, Any] = as_tensors(stored, self.where(index))
        return row

    def identify(self, index: int) -> Identity:
        try:
            return self._id(index), self._label(index), content_digest(self._row(index))
        except UnreadableSample:
            return self._id(index), self._label(index), ""

    def _extent(self) -> tuple[int, object]:
        return content_size([array[0] for array in self._arrays.values()]) * len(self), None

    def _labels(self, array: Any, key: str, classes: list[str] | None) -> tuple[list[int] | None, list[str] | None]:
        if tuple(getattr(array, "shape", ()))[1:] in ((), (1,)):
            values = [int(value) if isinstance(value, bool) else value for value in _listed(array)]
            if not any(isinstance(value, float) and value % 1 > 0 for value in values):
                return number_labels(values, classes, self.where)
        log.warning(
            "%s: %r is not one class for each sample, so there are no labels. A target function can still read it.",
            self._source,
            key,
        )
        return None, classes


def _by_name(content: Any, router: Router, source: str) -> tuple[dict[str, Any], list[str]]:
    """The arrays by name, and the names of those that are inputs by their position in a tuple."""
    positional = []
    if isinstance(content, list) and all(isinstance(item, Tensor) for item in content):
        is_columns = len(content) <= 4 and len({item.shape[:1] for item in content}) == 1
        if is_columns and len({item.shape for item in content}) > 1:  # [inputs, labels], and not a list of samples
            content = tuple(content)
    if isinstance(content, tuple) and all(getattr(part, "ndim", 0) and len(part) for part in content):
        call, _ = router.from_sequence([part[0] for part in content])
        positional = [str(position) for position in range(len(call.args))]
        names = [*positional, "label", *(str(position) for position in range(len(call.args) + 1, len(content)))]
        content = dict(zip(names, content, strict=False))
    elif not isinstance(content, Mapping):
        content, positional = {"input": content}, ["input"]
    arrays = {
        str(name): array for name, array in content.items() if isinstance(array, list) or getattr(array, "ndim", 0) > 0
    }
    if not arrays or any(len(arrays.get(name, ())) == 0 for name in positional) or not any(map(len, arrays.values())):
        raise BadInput(f"{source} holds no array with samples along its first axis.")
    return {name: array for name, array in arrays.items() if len(array)}, positional


def _class_list(arrays: dict[str, Any]) -> list[str] | None:
    """Takes an array of class names out of `arrays`."""
    for name, array in arrays.items():
        if columns.simplify(name) in _CLASS_LISTS and not is_numeric(array):
            return [clean(value) for value in _listed(arrays.pop(name))]
    return None


def _taken(router: Router, inputs: Mapping[str, Any]) -> list[str]:
    """The names of the arrays that the model is given."""
    first = {name: as_tensors(array[0], name) for name, array in inputs.items()}
    given = {id(tensor) for tensor in trees.tensors(router.from_mapping(first))}
    return [name for name, value in first.items() if any(id(tensor) in given for tensor in trees.tensors(value))]


def _common_length(arrays: Mapping[str, Any], source: str) -> int:
    lengths = {name: len(array) for name, array in arrays.items()}
    if len(set(lengths.values())) > 1:
        sizes = ", ".join(f"{name} has {length}" for name, length in lengths.items())
        raise BadInput(f"{source}: the first axis must be the sample in every array, but {sizes}.")
    return next(iter(lengths.values()))


def _listed(array: Any) -> list[Any]:
    if isinstance(array, list):
        return [value.item() if getattr(value, "shape", None) == () else value for value in array]
    values: list[Any] = array[:].reshape(len(array), -1)[:, 0].tolist()
    return values


def _scalars(array: Any) -> list[Any]:
    return [value.decode(errors="replace") if isinstance(value, bytes) else value for value in _listed(array)]


def read_arrays(path: Path) -> Any:
    """One array, or several in a dict or a tuple."""
    reader = READERS.get(path.suffix.lower())
    if reader is None or path.is_dir():
        raise BadInput(f"dataset=arrays reads {', '.join(READERS)} files, and {path} is none of them.")
    try:
        return reader(path)
    except (BadInput, MemoryError):
        raise
    except Exception as error:
        if "Python objects" in str(error) or "Object arrays" in str(error):
            raise BadInput(
                f"{path} holds Python objects, and unpickling them can run any code. Save plain arrays of numbers "
                "or strings (`.astype(str)`); samples of unequal length need a dataset.factory."
            ) from error
        raise BadInput(f"{path} is damaged, or is not a {path.suffix} file: {str(error)[:200]}") from error


def _read_npy(path: Path) -> Any:
    return npy.open_memmap(path, mode="r")


def _read_npz(path: Path) -> Mapping[str, Any]:
    with zipfile.ZipFile(path) as archive:
        members = [member for member in archive.infolist() if member.filename.endswith(".npy")]
        return {member.filename.removesuffix(".npy"): _read_member(path, archive, member) for member in members}


def _read_member(path: Path, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Any:
    """`np.load` reads a member whole. One that `np.savez` stored uncompressed can be mapped where it lies."""
    with archive.open(member) as file:
        if member.compress_type == zipfile.ZIP_STORED and npy.read_magic(file) == (1, 0):
            shape, fortran, dtype = npy.read_array_header_1_0(file)
            if shape and all(shape) and not dtype.hasobject:
                offset = _data_offset(path, member) + file.tell()
                return np.memmap(path, dtype, "r", offset, shape, "F" if fortran else "C")
        file.seek(0)
        return npy.read_array(file, allow_pickle=False)


def _data_offset(path: Path, member: zipfile.ZipInfo) -> int:
    with path.open("rb") as file:
        file.seek(member.header_offset + 26)  # a local header ends with the lengths of the two fields that follow it
        lengths: tuple[int, int] = struct.unpack("<HH", file.read(4))
        return file.tell() + sum(lengths)


READERS: dict[str, Callable[[Path], Any]] = {
    ".npy": _read_npy,
    ".npz": _read_npz,
    ".pt": load_tensor_file,
    ".pth": load_tensor_file,
    ".safetensors": load_tensor_file,
    ".h5": read_hdf5,
    ".hdf5": read_hdf5,
}
