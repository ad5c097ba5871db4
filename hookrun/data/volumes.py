"""NIfTI volumes, read by nibabel. The voxels stay in the file's order, with an affine that follows any resizing."""

import gzip
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from hookrun.common.schema import Config
from hookrun.data import pictures
from hookrun.data.feeding import Feeder
from hookrun.data.media import Medium, check_size, import_extra
from hookrun.errors import BadInput
from hookrun.models.caveats import warn
from hookrun.models.loaded import LoadedModel
from hookrun.tensors import trees
from hookrun.tensors.batch import Arguments, Sample

_MODES = {None: "trilinear", "bilinear": "trilinear", "nearest": "nearest-exact"}
_HEADER_BYTES = 2**26  # with its extensions, at most


class Volume(NamedTuple):
    voxels: Tensor  # (channel, depth, height, width), which are the file's axes 3, 0, 1 and 2
    affine: NDArray[np.float64]  # from a voxel's (depth, height, width, 1) to the file's units
    codes: tuple[int, int, int] = (0, 0, 0)  # NIfTI's, for the affine as an sform and as a qform, and for its unit


class Volumes(Medium):
    holds, suffixes, keys = "volumes", (".nii", ".nii.gz"), pictures.KEYS

    def __init__(self, config: Config, loaded: LoadedModel, feeder: Feeder) -> None:
        super().__init__(config, loaded, feeder)
        self._nibabel = import_extra("nibabel", "volume", "volumes")
        self._resize, self._size = (_sides(getattr(self._keys, key), key) for key in ("resize", "size"))
        if self._keys.interpolation not in _MODES:
            raise BadInput("A volume is resized by preprocess.interpolation=bilinear or nearest.")
        self.settings = {key: getattr(self._keys, key) for key in self.keys}

    def decode(self, path: str) -> Volume:
        try:
            image = self._nibabel.load(path, mmap=False)
        except self._nibabel.filebasedimages.ImageFileError:
            raise ValueError("it is damaged, or not a NIfTI volume") from None
        shape, dtype = image.shape, image.get_data_dtype()
        if not hasattr(image, "affine") or len(shape) < 3 or dtype.kind not in "iufc":
            raise ValueError(f"it holds {dtype} of shape {shape}, and not numbers along three axes or more")
        check_size(shape)
        if path.lower().endswith(".gz"):  # nibabel stops short of the checksum at the end
            with gzip.open(path) as file:
                image = type(image).from_bytes(file.read(_HEADER_BYTES + dtype.itemsize * int(np.prod(shape))))
        voxels = image.get_fdata(dtype=np.complex64 if dtype.kind == "c" else np.float32).reshape(*shape[:3], -1)
        return Volume(torch.from_numpy(np.moveaxis(voxels, -1, 0).copy()), image.affine, _codes(image))

    def prepare(self, content: Volume, sample: Sample) -> Arguments:
        sample.facts["nifti_codes"] = torch.tensor(content.codes)
        if self._spec.transform_is_users:
            call = self._call(self._feeder.transform(content.voxels, sample))
            if any(tensor.shape[-3:] != content.voxels.shape[1:] for tensor in trees.tensors(call)[:1]):
                detail = "The transform changes the volume's size, and samples/affine is still the file's."
                warn("preprocessing_assumed", detail, "preprocess.resize and preprocess.size keep the affine true.")
        else:
            content = self._resized(content, self._resize) if self._resize else content
            content = Volume(self._normalised(content.voxels), content.affine)
            content = _cropped(content, self._size) if self._size else content
            call = Arguments((content.voxels,), {})
        sample.facts["affine"] = torch.from_numpy(content.affine)
        return call

    def _resized(self, volume: Volume, sides: list[int]) -> Volume:
        voxels = functional.interpolate(volume.voxels[None], sides, mode=_MODES[self._keys.interpolation])[0]
        steps = np.divide(volume.voxels.shape[1:], sides)
        return Volume(voxels, _moved(volume.affine, steps, (steps - 1) / 2))

    def _normalised(self, voxels: Tensor) -> Tensor:
        if self._keys.mean is None and self._keys.std is None:
            return voxels
        mean, std = (torch.tensor(value).view(-1, 1, 1, 1) for value in (self._keys.mean or 0, self._keys.std or 1))
        if {len(mean), len(std)} - {1, len(voxels)}:
            raise BadInput(
                f"preprocess.mean and .std take one number, or one for each of the {len(voxels)} channel(s)."
            )
        return (voxels - mean) / std


def _codes(image: Any) -> tuple[int, int, int]:
    """A qform that differs from the sform leads to another space, so its code says nothing of the affine."""
    header = image.header
    sform, qform = int(header["sform_code"]), int(header["qform_code"])
    try:
        is_affine = qform and np.allclose(header.get_qform(), image.affine, atol=1e-3)
    except Exception:  # a qform that is not in use may be no rotation
        is_affine = False
    return sform, qform if is_affine else 0, int(header["xyzt_units"]) % 8


def _sides(value: Any, key: str) -> list[int] | None:
    if value is None:
        return None
    sides = value if isinstance(value, list) else [value]
    if len(sides) == 2:
        raise BadInput(f"For volumes, preprocess.{key} takes one number, or three: [depth,height,width].")
    sides = sides * (3 // len(sides))
    try:
        check_size(sides)
    except ValueError as error:
        raise BadInput(f"preprocess.{key} is too large: {error}.") from None
    return sides


def _cropped(volume: Volume, sides: list[int]) -> Volume:
    """The centre, with zeros where the volume is smaller."""
    spare = np.subtract(volume.voxels.shape[1:], sides)
    starts = np.trunc(spare / 2).astype(int)
    margins = [
        int(margin) for start, both in zip(starts[::-1], spare[::-1], strict=True) for margin in (-start, start - both)
    ]
    return Volume(functional.pad(volume.voxels, margins), _moved(volume.affine, np.ones(3), starts))


def _moved(affine: NDArray[np.float64], steps: NDArray[Any], starts: NDArray[Any]) -> NDArray[np.float64]:
    """The affine of a volume whose voxel i lies at `starts + steps * i` in the old one."""
    to_old = np.diag([*steps, 1.0])
    to_old[:3, 3] = starts
    return np.asarray(affine @ to_old)
