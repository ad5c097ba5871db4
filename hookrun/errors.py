"""What users are told when hookrun cannot go on."""

import os
import sysconfig
import traceback
from importlib import import_module
from pathlib import Path
from typing import Any

_PACKAGE = str(Path(__file__).parent) + os.sep
INSTALLED = tuple({sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")})


class HookrunError(Exception):
    """An error whose message names the cause and the fix, and is all that the user needs to see."""

    exit_status = 1


class BadInput(HookrunError, ValueError):
    """Something that the user typed or pointed at is wrong."""

    exit_status = 2


class RunFailed(HookrunError, RuntimeError):
    """The input was sound, but the disk, the memory or the model gave out."""


class SampleTooSmall(RunFailed):
    """The model raised on a sample that is smaller than any on which it ran."""


class UnreadableSample(BadInput):
    """One sample cannot be read."""

    def __init__(self, sample_id: str, reason: str) -> None:
        super().__init__(sample_id, reason)
        self.sample_id, self.reason = sample_id, reason

    def __str__(self) -> str:
        return (
            f"Cannot read the sample {self.sample_id!r}: {self.reason}. "
            "Mend it, or leave it out with dataset.on_error=skip."
        )


class SkippedUnderStrict(HookrunError):
    """The file was written, but `strict=true` and a tensor was skipped."""

    exit_status = 3


def optional(module: str, purpose: str = "This") -> Any:
    """Imports a library that only some users need."""
    try:
        return import_module(module)
    except ImportError:
        library = module.partition(".")[0]
        raise BadInput(f"{purpose} needs {library}: pip install {library}") from None


def explain(error: BaseException) -> str:
    """An exception from other people's code on one line, with the user's own file and line where there is one."""
    frames = [
        frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith((_PACKAGE, "<"))
    ]
    blamed = [frame for frame in frames if not frame.filename.startswith(INSTALLED)] or frames
    where = f" (at {blamed[-1].filename}:{blamed[-1].lineno})" if blamed else ""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}{where}"
