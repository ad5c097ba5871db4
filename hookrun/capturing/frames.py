"""What the Python stack says about the code that is running."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

import torch
from torch import nn

_TORCH = str(Path(torch.__file__).parent) + os.sep
_HOOKRUN = str(Path(__file__).parents[1]) + os.sep
_NOT_THE_MODEL = (_TORCH, _HOOKRUN, "<frozen")


def frames() -> Iterator[FrameType]:
    """The callers, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def model_line() -> str:
    """The file and line of the model's own code that led here. In a decorator of torch's, that of the function."""
    for frame in frames():
        if frame.f_code.co_name == "decorate_context" and hasattr(frame.f_locals.get("func"), "__code__"):
            code = frame.f_locals["func"].__code__
            if not code.co_filename.startswith(_NOT_THE_MODEL):
                return f"{code.co_filename}:{code.co_firstlineno}"
        if not frame.f_code.co_filename.startswith(_NOT_THE_MODEL):
            return f"{frame.f_code.co_filename}:{frame.f_lineno}"
    return "an unknown line"


def running_modules() -> Iterator[nn.Module]:
    """The modules whose methods are running, innermost first, also those called without `__call__`."""
    for frame in frames():
        if frame.f_code.co_varnames[:1] == ("self",) and isinstance(module := frame.f_locals.get("self"), nn.Module):
            yield module


def torch_files() -> set[str]:
    """The files of torch that are on the stack, such as `utils/checkpoint.py`."""
    files = {frame.f_code.co_filename for frame in frames()}
    return {name.removeprefix(_TORCH).replace(os.sep, "/") for name in files if name.startswith(_TORCH)}
