"""A volume's maps as NIfTI files, on the grid that the model saw and in the scan's own coordinates."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hookrun.analysis.features import Rows
from hookrun.analysis.writing import VOLUMES, check_free, suffix_of
from hookrun.common.messages import log, some
from hookrun.common.schema import TENSORS
from hookrun.errors import BadInput, optional
from hookrun.report.maps import axis_names
from hookrun.store import Array, RunResults
from hookrun.store.disk import replacing

_GRID = ("depth", "height", "width")


def export_volumes(
    run: RunResults, rows: Rows, path: Path, overwrite: bool, layers: Sequence[str] | None, tensor: str | None
) -> list[Path]:
    """A file for each sample, named after it if there are several. Several maps lie along a fourth axis."""
    maps = dict(_maps(run, layers, tensor))
    if not maps:
        raise BadInput(
            "There is no such map over a depth, a height and a width. Record volumes with attribution=gradcam, "
            "or export pictures' maps as .png."
        )
    nibabel = optional("nibabel", "NIfTI")
    paths = _paths(path, run.samples.id[rows].tolist(), rows)
    for each in paths:
        check_free(each, overwrite)
    if "affine" not in run.samples:
        log.warning("The samples came with no affine, so the maps are in voxels, and may not lie over their scans.")
    if len(maps) > 1:
        log.info("Along the fourth axis lie: %s.", some(maps, 50))
    for row, each in zip(rows.tolist(), paths, strict=True):
        volumes = [_at_input_size(name, array, row) for name, array in maps.items()]
        affine = np.asarray(run.samples.affine[row], np.float64) if "affine" in run.samples else np.eye(4)
        image = nibabel.Nifti1Image(np.stack(volumes, -1) if volumes[1:] else volumes[0], affine)
        if "nifti_codes" in run.samples:
            sform, qform, image.header["xyzt_units"] = run.samples.nifti_codes[row].tolist()
            if sform or qform:  # with neither, a reader would ignore the affine
                image.set_sform(affine, sform)
                image.set_qform(affine, qform)
        with replacing(each) as draft:
            nibabel.save(image, draft)
    return paths


def _maps(run: RunResults, layers: Sequence[str] | None, tensor: str | None) -> Iterator[tuple[str, Array]]:
    groups = {f" of {name}": tensors for name, tensors in run.layers(layers).items()}
    for place, tensors in (groups if layers else {"": run.attributions} | groups).items():
        for name, array in tensors.items():
            is_map = name.partition(".")[0] not in TENSORS and set(_GRID) <= set(axis_names(array))
            if is_map and tensor in (None, name):
                yield name + place, array


def _paths(path: Path, ids: Sequence[str], rows: Rows) -> list[Path]:
    if len(ids) == 1:
        return [path]
    suffix = suffix_of(path, VOLUMES)
    names = [re.sub(r"[^\w-]+", "_", re.sub(r"\.nii(\.gz)?$", "", name))[-100:] for name in ids]
    if len({name.casefold() for name in names}) < len(names):
        names = [f"{row}-{name}" for row, name in zip(rows, names, strict=True)]
    return [path.with_name(f"{path.name[: -len(suffix)]}-{name}{suffix}") for name in names]


def _at_input_size(name: str, array: Array, row: int) -> NDArray[Any]:
    """Summed over any channels."""
    if len(array.input_size(row)) != 3:
        raise BadInput(f"The file does not say how large a volume the {name} is of. Record it again.")
    values = np.moveaxis(array.at_input_size(row), sorted(map(axis_names(array).index, _GRID)), range(3))
    return np.asarray(values.sum(tuple(range(3, values.ndim))))
