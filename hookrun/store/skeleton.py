"""The results file with everything in it but the plain numbers, whose space is set aside at known offsets."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from hookrun.common.records import PREVIEW, Key, RunRecord, storable
from hookrun.common.verdicts import ReportRow
from hookrun.store.disk import prove_room, to_json
from hookrun.store.layout import PassLayout
from hookrun.store.naming import Part, RunView, name_axes, run_views
from hookrun.store.scatter import Scatter
from hookrun.store.segments import DIGEST, GZIP_LEVEL, as_rows, checksums, pack
from hookrun.store.source import FORMAT, FORMAT_VERSION, PADDED_VERSION

Offsets = dict[str, tuple[int | None, int | None]]  # by `str(Part)`: of its values, and of its checksums
Tree = dict[str, Any]  # a group to be: datasets and further trees, by name

_STRING = h5py.string_dtype()
_SCALES_OF_AXIS = h5py.vlen_dtype(h5py.ref_dtype)
_USER_OF_SCALE = np.dtype([("dataset", h5py.ref_dtype), ("dimension", np.uint32)], align=True)
_ROWS_AT_ONCE = 4096
_HOLDER = "unlinked"


def write_skeleton(path: Path, layouts: Sequence[PassLayout]) -> list[Offsets]:
    views = [run_views(layout) for layout in layouts]
    report = sorted((row for runs in views for _, view in runs for row in view.report()), key=lambda row: row.run)
    used = sum(map(_written_bytes, layouts)) + sum(2048 + 4 * len(row.detail + row.fix) for row in report) + (1 << 18)
    raw = sum(a.rows * a.row_bytes for layout in layouts for a in layout.arrays.values() if not a.compressed)
    prove_room(path, used, used + raw)
    with h5py.File(path, "w-", libver=("v108", "v108"), track_order=True, locking=False) as file:
        maker, offsets = _Maker(file), []
        runs: dict[int, tuple[RunRecord, Tree]] = {}
        for layout, pass_views in zip(layouts, views, strict=True):
            linked = {part for _, view in pass_views for _, members in view.groups() for part in members.values()}
            datasets = _PassDatasets(maker, layout, linked)
            offsets.append(datasets.offsets())
            runs |= {run.index: (run, datasets.tree(run, view)) for run, view in pass_views}
        maker.link(file, {"report": _report(maker, report), "runs": {str(i): runs[i][1] for i in sorted(runs)}})
        maker.attach_scales()
        del file[_HOLDER]
        for index, (run, _) in runs.items():
            file[f"runs/{index}"].attrs["overrides"] = _strings(run.overrides)
        version = FORMAT_VERSION if any(layout.starts for layout in layouts) else PADDED_VERSION
        file.attrs["format"], file.attrs["format_version"] = FORMAT, version
    return offsets


def _strings(texts: Iterable[str]) -> Any:
    return np.array(["" if text == "" else storable(str(text)) for text in texts], _STRING)


def _written_bytes(layout: PassLayout) -> int:
    """A generous estimate of what h5py writes for a pass."""
    record = layout.record
    arrays = sum(array.written_bytes + 8 * sum(array.shape) + 4096 for array in layout.arrays.values())
    runs = sum(4096 + 2 * len(run.config + to_json(run.provenance)) for run in record.runs)
    names = [*(record.class_names or ()), *(record.output_names or ()), *map(str, layout.unreadable.values())]
    scales = 8 * (layout.rows + sum(int(starts[-1]) for starts in layout.starts.values()))
    arrays += sum(2 * each.nbytes + 8192 for found in layout.summaries.values() for each in found.finished().values())
    return arrays + runs + scales + sum(64 + 4 * len(name) for name in names)


@dataclass(frozen=True, eq=False)
class _Made:
    """A dataset that has been made and closed. An open one takes tens of kilobytes, and a sweep has thousands."""

    path: bytes  # in the holding group
    shape: tuple[int, ...]
    reference: Any
    offset: int | None = None  # of the space that is set aside for it


class _Maker:
    """Makes datasets in a holding group, and links them wherever they belong.

    They cannot do without a name meanwhile: HDF5 loses a nameless dataset once its header leaves the cache.
    """

    def __init__(self, file: Any) -> None:
        self._file, self._paths = file, (f"/{_HOLDER}/{number}".encode() for number in count())
        file.create_group(_HOLDER)
        self._groups: dict[Any, bytes] = {}  # the path of each, by its members
        self._users: dict[_Made, list[tuple[Any, int]]] = {}  # of each scale: its datasets, with their axes
        self._set_aside = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        self._set_aside.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
        self._set_aside.set_fill_time(h5py.h5d.FILL_TIME_NEVER)
        self._set_aside.set_obj_track_times(False)
        self._utf8 = h5py.h5p.create(h5py.h5p.LINK_CREATE)
        self._utf8.set_char_encoding(h5py.h5t.CSET_UTF8)

    def open(self, made: _Made) -> Any:
        return self._file[made.path]

    def scale(self, name: str, size: int) -> _Made:
        path = next(self._paths)
        scale = self._file.create_dataset(path, (size,), np.int64, track_times=False)
        for start in range(0, size, 16 * _ROWS_AT_ONCE):
            stop = min(start + 16 * _ROWS_AT_ONCE, size)
            scale[start:stop] = np.arange(start, stop)
        scale.make_scale(storable(name))
        return _Made(path, (size,), scale.ref)

    def dataset(self, scales: dict[str, _Made], dtype: Any, **options: Any) -> _Made:
        path, shape = next(self._paths), tuple(scale.shape[0] for scale in scales.values())
        dataset = self._file.create_dataset(path, shape, dtype, track_times=False, **options)
        return _Made(path, shape, self._name_axes(dataset.id, scales))

    def allocated(self, scales: dict[str, _Made], dtype: Any) -> _Made:
        """A dataset whose space is set aside. Most are, so it takes h5py's quicker, low-level way."""
        path, shape = next(self._paths), tuple(scale.shape[0] for scale in scales.values())
        kind, space = h5py.h5t.py_create(dtype, logical=True), h5py.h5s.create_simple(shape)
        dataset = h5py.h5d.create(self._file.id, path, kind, space, self._set_aside)
        return _Made(path, shape, self._name_axes(dataset, scales), dataset.get_offset() if all(shape) else None)

    def _name_axes(self, dataset: Any, scales: dict[str, _Made]) -> Any:
        """Returns the reference by which the scales will know the dataset."""
        reference = h5py.h5r.create(dataset, b".", h5py.h5r.OBJECT)
        own_scales = np.empty(len(scales), _SCALES_OF_AXIS)
        for axis, (name, scale) in enumerate(scales.items()):
            own_scales[axis] = np.array([scale.reference], h5py.ref_dtype)
            self._users.setdefault(scale, []).append((reference, axis))
            h5py.h5ds.set_label(dataset, axis, storable(name).encode())
        _set_attribute(dataset, "DIMENSION_LIST", own_scales)
        return reference

    def attach_scales(self) -> None:
        """Give each scale its list of datasets. HDF5's own call writes the whole list anew for each one added."""
        for scale, users in self._users.items():
            _set_attribute(self.open(scale).id, "REFERENCE_LIST", np.array(users, _USER_OF_SCALE))

    def text(self, value: str) -> _Made:
        path = next(self._paths)
        self._file.create_dataset(path, (), _STRING, data=storable(value), track_times=False)
        return _Made(path, (), None)

    def table(self, axis: str, columns: dict[str, Any]) -> Tree:
        scales = {axis: self.scale(axis, len(next(iter(columns.values()))))}
        return scales | {name: self.dataset(scales, values.dtype, data=values) for name, values in columns.items()}

    def link(self, group: Any, tree: Tree) -> None:
        """Groups with the same members are one group, which keeps a large sweep small and quick."""
        for name, member in tree.items():
            signature = _signature(member) if isinstance(member, dict) else None
            if signature is None or signature in self._groups:
                path = member.path if signature is None else self._groups[signature]
                group.id.links.create_hard(storable(name).encode(), self._file.id, path, lcpl=self._utf8)
            else:
                made = group.create_group(storable(name), track_order=True)
                self._groups[signature] = made.name.encode()
                self.link(made, member)


def _set_attribute(node: Any, name: str, values: Any) -> None:
    """Quicker than `attrs`, which is ready to replace one."""
    kind, space = h5py.h5t.py_create(values.dtype, logical=True), h5py.h5s.create_simple(values.shape)
    h5py.h5a.create(node, name.encode(), kind, space).write(values)


def _signature(tree: Tree) -> tuple[Any, ...]:
    return tuple((name, _signature(item) if isinstance(item, dict) else item) for name, item in tree.items())


def _report(maker: _Maker, rows: list[ReportRow]) -> Tree:
    columns = {}
    for name, kind in ReportRow.__annotations__.items():
        values = [getattr(row, name) for row in rows]
        columns[name] = np.array(values, np.int64) if kind is int else _strings(values)
    return maker.table("row", columns)


class _PassDatasets:
    def __init__(self, maker: _Maker, layout: PassLayout, linked: set[Part]) -> None:
        self._maker, self._layout = maker, layout
        self._sample = {"sample": maker.scale("sample", layout.rows)}
        self._sequences = {name: maker.scale(name, int(starts[-1])) for name, starts in layout.starts.items()}
        self._site_scales: dict[tuple[Any, ...], Any] = {}
        self._scales: dict[Part, dict[str, Any]] = {}
        self._datasets: dict[Part, _Made] = {}
        self._checksums: dict[Part, _Made] = {}
        for part, axes in name_axes(layout.arrays).items():
            if part in linked:  # the space of any other would be freed, and then written to by the merge
                self._create(part, axes)
        self._write_text_and_compressed()
        self._samples_digest = self._digest_samples()
        record = layout.record
        self._names: Tree = {}
        if record.class_names:
            self._names |= maker.table("class", {"class_names": _strings(record.class_names)})
        if record.output_names:
            self._names |= maker.table("output_class", {"output_names": _strings(record.output_names)})
        self._summaries = {key: self._summary(found.finished()) for key, found in layout.summaries.items()}
        self._unreadable: Tree = {}
        if layout.unreadable:
            ids, reasons = zip(*layout.unreadable.values(), strict=True)
            columns = {"index": np.array(list(layout.unreadable)), "id": _strings(ids), "reason": _strings(reasons)}
            self._unreadable = {"unreadable": maker.table("row", columns)}

    def _scale(self, key: Key, name: str, size: int) -> Any:
        place = (key.group, key.layer, key.call, name)
        if place not in self._site_scales:
            self._site_scales[place] = self._maker.scale(name, size)
        return self._site_scales[place]

    def _summary(self, arrays: dict[str, Any]) -> tuple[Tree, Tree]:
        """Its group, and that of its checksums."""
        maker, shape = self._maker, max(values.shape for values in arrays.values())
        scales = [(name, maker.scale(name, size)) for name, size in zip(("unit", "top"), shape, strict=False)]
        made = {name: maker.dataset(dict(scales[: v.ndim]), v.dtype, data=v) for name, v in arrays.items()}
        sums = {name: maker.dataset(dict(scales[:1]), np.uint32, data=checksums(v)) for name, v in arrays.items()}
        return dict(scales) | made, sums

    @cached_property
    def _preview_rows(self) -> _Made:
        rows = self._layout.preview_rows
        return self._maker.dataset({"preview": self._scale(PREVIEW, "preview", len(rows))}, np.int64, data=rows)

    def _create(self, part: Part, axes: list[tuple[str, int]]) -> None:
        maker, key, array = self._maker, part.key, self._layout.arrays[part.key]
        is_preview = key.group == "previews"
        axes = [("preview", array.rows), *axes] if is_preview else axes
        self._scales[part] = {name: self._scale(key, name, size) for name, size in axes}
        first = {array.sequence: self._sequences[array.sequence]} if array.sequence and part.role == "values" else None
        scales = (first or ({} if is_preview else self._sample)) | self._scales[part]
        if part.role != "values":
            dataset = maker.allocated(scales, np.int64 if part.role == "shape" else bool)
        elif array.is_text:
            dataset = maker.dataset(scales, _STRING)
        elif array.compressed:
            filters = {"shuffle": True, "compression": "gzip", "compression_opts": GZIP_LEVEL}
            dataset = maker.dataset(scales, array.dtype, chunks=(1, *array.shape), **filters)
        else:
            dataset = maker.allocated(scales, array.dtype)
        if part.role == "values" and array.attrs:
            maker.open(dataset).attrs.update({name: value for name, value in array.attrs.items() if value is not None})
        self._datasets[part] = dataset
        if not is_preview and not (array.is_text and part.role == "values"):
            self._checksums[part] = maker.allocated(self._sample, np.uint32)

    def _write_text_and_compressed(self) -> None:
        def write_texts(key: Key, first: int, values: Any) -> None:
            dataset = self._maker.open(self._datasets[Part(key)])
            dataset[first : first + len(values)] = _strings(values.flat).reshape(values.shape)

        layout, texts = self._layout, Scatter(write_texts)
        for segment in layout.folder.segments():
            with segment.data_path.open("rb") as data:
                for key, block, samples in layout.pieces(segment):
                    array, made = layout.arrays[key], self._datasets.get(Part(key))
                    if made is None or not (array.is_text or array.compressed):
                        continue
                    if array.is_text:
                        for some, values in array.fit(block, samples, data):
                            texts.add(key, array.rows_of(some), values)
                    else:
                        dataset = self._maker.open(made)
                        if block is not None and array.matches(block):
                            chunks = block.packed_rows(data)
                        else:
                            chunks = (
                                pack(row) for _, values in array.fit(block, samples, data) for row in as_rows(values)
                            )
                        for row, chunk in zip(array.rows_of(samples).tolist(), chunks, strict=True):
                            dataset.id.write_direct_chunk((row, *[0] * len(array.shape)), chunk)
        texts.flush()

    def _digest_samples(self) -> str:
        digests, whole = self._maker.open(self._datasets[Part(DIGEST)]), hashlib.sha256()
        for start in range(0, len(digests), _ROWS_AT_ONCE):
            whole.update(b"".join(digest + b"\n" for digest in digests[start : start + _ROWS_AT_ONCE]))
        return whole.hexdigest()

    def offsets(self) -> Offsets:
        sums = {part: made.offset for part, made in self._checksums.items()}
        return {str(part): (made.offset, sums.get(part)) for part, made in self._datasets.items()}

    def tree(self, run: RunRecord, view: RunView) -> Tree:
        provenance = to_json({**run.provenance, "audit": self._layout.audit, "samples_digest": self._samples_digest})
        tree: Tree = {"config": self._maker.text(run.config), "provenance": self._maker.text(provenance)}
        tree |= self._sample | self._sequences | {"samples": {}, "layers": {}}
        sums: Tree = {}
        for path, members in view.groups():
            group = _descend(tree, path)
            group |= {name: self._datasets[part] for name, part in members.items()}
            for part in members.values():
                group |= self._scales[part]
            if summed := {name: self._checksums[part] for name, part in members.items() if part in self._checksums}:
                _descend(sums, path).update(summed)
        for path, key in view.summaries():
            _descend(tree, path[:-1])[path[-1]], _descend(sums, path[:-1])[path[-1]] = self._summaries[key]
        if "previews" in tree:
            tree["previews"]["row"] = self._preview_rows
        tree["samples"] |= self._names
        return tree | self._unreadable | {"checksums": sums}


def _descend(tree: Tree, path: Iterable[str]) -> Tree:
    for name in path:
        tree = tree.setdefault(name, {})
    return tree
