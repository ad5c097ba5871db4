"""Files of arrays, opened so that a row is read only when it is asked for."""

import struct
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy

from hookrun.errors import BadInput
from hookrun.tensors.files import load_tensor_file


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


def _read_hdf5(path: Path) -> Mapping[str, Any]:
    import h5py

    found: dict[str, Any] = {}

    def collect(name: str, node: Any) -> None:
        if isinstance(node, h5py.Dataset):
            found[name] = node

    h5py.File(path, "r").visititems(collect)  # the datasets keep the file open for as long as they live
    return found


READERS: dict[str, Callable[[Path], Any]] = {
    ".npy": _read_npy,
    ".npz": _read_npz,
    ".pt": load_tensor_file,
    ".pth": load_tensor_file,
    ".safetensors": load_tensor_file,
    ".h5": _read_hdf5,
    ".hdf5": _read_hdf5,
}
