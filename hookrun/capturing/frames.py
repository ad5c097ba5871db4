"""What the Python stack says about the code that is running."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

import torch
from torch import nn

from hookrun.capturing.torch_private import DECORATOR_FRAME

_TORCH = str(Path(torch.__file__).parent) + os.sep
_HOOKRUN = str(Path(__file__).parents[1]) + os.sep


def frames() -> Iterator[FrameType]:
    """The callers, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def _is_model_code(file: str) -> bool:
    return file.startswith(f"{_HOOKRUN}models") or not file.startswith((_TORCH, _HOOKRUN, "<frozen"))


def model_place() -> tuple[str, int]:
    """The file and line of the model's own code that led here. In a decorator of torch's, that of the function."""
    for frame in frames():
        if frame.f_code.co_name == DECORATOR_FRAME and hasattr(frame.f_locals.get("func"), "__code__"):
            code = frame.f_locals["func"].__code__
            if _is_model_code(code.co_filename):
                return code.co_filename, code.co_firstlineno
        if _is_model_code(frame.f_code.co_filename):
            return frame.f_code.co_filename, frame.f_lineno
    return "", 0


def model_line() -> str:
    return short_place(*model_place())


def short_place(file: str, line: int) -> str:
    """A library's file goes by its name within the library."""
    name = file.replace(_HOOKRUN, f"hookrun{os.sep}").rpartition(f"site-packages{os.sep}")[2]
    return f"{name}:{line}" if file else "an unknown line"


def running_modules() -> Iterator[nn.Module]:
    """The modules whose methods are running, innermost first, also those called without `__call__`."""
    for frame in frames():
        if frame.f_code.co_varnames[:1] == ("self",) and isinstance(module := frame.f_locals.get("self"), nn.Module):
            yield module


def torch_files() -> set[str]:
    """The files of torch that are on the stack, such as `utils/checkpoint.py`."""
    files = {frame.f_code.co_filename for frame in frames()}
    return {name.removeprefix(_TORCH).replace(os.sep, "/") for name in files if name.startswith(_TORCH)}
