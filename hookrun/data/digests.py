"""Short hashes of samples as they are stored."""

import hashlib
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO

import numpy as np
import torch
from PIL import Image

LENGTH = 16


def file_digest(file: BinaryIO) -> str:
    running = hashlib.sha256()
    while block := file.read(2**20):
        running.update(block)
    return running.hexdigest()[:LENGTH]


def content_digest(value: Any) -> str:
    running = hashlib.sha256()
    for part in _parts(value):
        running.update(part)
    return running.hexdigest()[:LENGTH]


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
