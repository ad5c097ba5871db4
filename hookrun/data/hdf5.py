"""The arrays of an HDF5 file, with its links followed and its virtual datasets checked."""

import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py

from hookrun.errors import BadInput
from hookrun.models.caveats import warn


def read_hdf5(path: Path) -> dict[str, Any]:
    """Every dataset by its path. One that has several paths is the same object under each."""
    distinct: dict[Any, Any] = {}
    # The datasets keep the file open for as long as they live.
    found = {name: distinct.setdefault(dataset, dataset) for name, dataset in _walk(h5py.File(path, "r"), "", ())}
    for dataset in distinct:
        _check_sources(dataset, ())
    return found


def _walk(group: Any, prefix: str, ancestors: tuple[Any, ...]) -> Iterator[tuple[str, Any]]:
    """h5py's own `visititems` passes over soft and external links."""
    for name in group:
        node = group.get(name)
        if node is None:
            link = group.get(name, getlink=True)
            place = f"{link.path} in {link.filename}" if isinstance(link, h5py.ExternalLink) else link.path
            raise BadInput(
                f"{group.file.filename}: {prefix}{name} is a link to {place}, which cannot be opened. "
                "Put it back, or remove the link."
            )
        if isinstance(node, h5py.Dataset):
            yield prefix + name, node
        elif isinstance(node, h5py.Group) and node not in (*ancestors, group):
            yield from _walk(node, f"{prefix}{name}/", (*ancestors, group))


def _check_sources(dataset: Any, ancestors: tuple[Any, ...]) -> None:
    """HDF5 reads a missing part of a virtual dataset as its fill value, and says nothing."""
    if not dataset.is_virtual or dataset in ancestors:
        return
    where, covered = f"{dataset.file.filename}: the virtual dataset {dataset.name}", 0
    for source in dataset.virtual_sources():
        if "%b" in source.file_name + source.dset_name:  # a numbered series, whose length is that of the parts found
            return
        part = _open_source(dataset, source.file_name.replace("%%", "%"), source.dset_name.replace("%%", "%"))
        needed = _selected(source.vspace)
        if not isinstance(part, h5py.Dataset) or not _has_selection(part, source.src_space, needed):
            raise BadInput(
                f"{where} is made of {source.dset_name} in {source.file_name}, which is missing or too short. "
                "Copy that file to where the virtual dataset expects it."
            )
        _check_sources(part, (*ancestors, dataset))
        covered += dataset.size if needed is None else needed
    if covered < dataset.size:
        detail = f"{where} has parts that no file fills, which are read as {dataset.fillvalue}."
        warn("input_assumed", detail, "Give every part of its layout a source.")


def _open_source(dataset: Any, file: str, name: str) -> Any:
    """Looks where HDF5 does: at an absolute path, under HDF5_VDS_PREFIX, beside the file, and in the working folder."""
    if file == ".":
        return dataset.file.get(name)
    home, path = Path(dataset.file.filename).parent, Path(file)
    prefixes = os.environ.get("HDF5_VDS_PREFIX", "").replace("${ORIGIN}", str(home)).split(os.pathsep)
    folders = [*map(Path, filter(None, prefixes)), home, Path(), Path(dataset.file.filename).resolve().parent]
    places = [Path(folder, path.name if path.is_absolute() else path) for folder in folders]
    found = next(filter(h5py.is_hdf5, [path, *places] if path.is_absolute() else places), None)
    return None if found is None else h5py.File(found, "r").get(name)


def _selected(space: Any) -> int | None:
    """How many values a selection has. None if it grows with its source."""
    if space.get_select_type() == h5py.h5s.SEL_HYPERSLABS and space.is_regular_hyperslab():
        _, _, counts, blocks = space.get_regular_hyperslab()
        if h5py.h5s.UNLIMITED in (*counts, *blocks):
            return None
    return int(space.get_select_npoints())


def _has_selection(part: Any, space: Any, needed: int | None) -> bool:
    if not needed:
        return True
    if space.get_select_type() == h5py.h5s.SEL_ALL:
        return bool(math.prod(part.shape) >= needed)
    return all(last < size for last, size in zip(space.get_select_bounds()[1], part.shape, strict=False))
