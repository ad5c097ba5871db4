"""Files written by `torch.save` or safetensors, read without running any code in them."""

import pickle
import re
import warnings
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch

from hookrun.errors import BadInput, explain

# What settings and scores are made of: classes, NumPy's values, and the types that OmegaConf notes. No other function.
_DATA = re.compile(
    r"[\w.]+\.[A-Z]\w*|numpy\.[\w.]*(dtype|ndarray|scalar|_reconstruct|_ctor)|collections\.(defaultdict|deque)"
    r"|datetime\.\w+|functools\.partial|builtins\.(dict|list|tuple|frozenset|int|float|str|bool|range|slice|object)"
)
_MAX_STAND_INS = 100


class _Discarded:
    """Stands in for a pickled object, whose class is neither imported nor called."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


class _Entries:
    """The same, for what may be a kind of dict. Its entries are kept."""

    def __new__(cls, *_: object) -> Any:
        return OrderedDict()


def load_tensor_file(path: Path, passed_over: list[str] | None = None) -> Any:
    """The file's content on the CPU, memory-mapped where the format allows.

    Objects other than tensors and plain data are refused, unless there is a list `passed_over` for their classes.
    """
    try:
        with path.open("rb") as file:
            start = file.read(64)
        if start.startswith(b"version https://git-lfs"):
            raise BadInput(f"{path} is only a Git LFS pointer. Fetch the real file with `git lfs pull`.")
        if start[8:9] == b"{" and not start.startswith((b"PK", b"\x80\x02\x8a")):
            from safetensors.torch import load_file

            return load_file(path)
        with warnings.catch_warnings(action="ignore"):
            return _unpickle(path, passed_over)
    except (BadInput, MemoryError):
        raise
    except Exception as error:
        if "TorchScript" in str(error):
            raise BadInput(
                f"{path} is a TorchScript archive, which holds code. If you trust it, "
                f"save its weights with torch.save(torch.jit.load({str(path)!r}).state_dict(), 'weights.pt')."
            ) from error
        reason = "" if isinstance(error, pickle.UnpicklingError) else f" ({explain(error).partition(' (at ')[0][:120]})"
        raise BadInput(
            f"Cannot read {path}{reason}. It is damaged, or was not written by safetensors or by torch.save "
            "with its default pickle protocol."
        ) from error


def _unpickle(path: Path, passed_over: list[str] | None) -> Any:
    """torch's restricted unpickler, which stops at each name that it does not allow, is given a stand-in for it."""
    kinds: dict[str, type] = {}
    while True:
        # torch tells the allowed classes apart by identity, so each name gets its own.
        stand_ins: list[Any] = [(type("StandIn", (kind,), {}), name) for name, kind in kinds.items()]
        try:
            with torch.serialization.safe_globals(stand_ins):
                return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        except Exception as error:
            needed = re.search(r"GLOBAL (\S+)", str(error)) if isinstance(error, pickle.UnpicklingError) else None
            if needed:
                name = needed[1] if "." in needed[1] else f"builtins.{needed[1]}"
                if passed_over is None or name in kinds or len(kinds) == _MAX_STAND_INS or not _DATA.fullmatch(name):
                    raise BadInput(how_to_convert(path, name)) from error
                kinds[name] = _Discarded
                passed_over.append(name)
            elif "SETITEM" in str(error) and (dicts := [name for name in kinds if _may_be_dict(name, kinds[name])]):
                kinds |= dict.fromkeys(dicts, _Entries)
            elif kinds:
                raise BadInput(how_to_convert(path, next(iter(kinds)))) from error
            else:
                raise


def _may_be_dict(name: str, kind: type) -> bool:
    return kind is _Discarded and not name.startswith("numpy.")


def how_to_convert(path: Path, needed: str) -> str:
    return (
        f"{path} holds a pickled {needed}, and unpickling can run any code, so it is not loaded. "
        "If you trust the file, save its tensors alone and use that:\n"
        f"  saved = torch.load({str(path)!r}, map_location='cpu', weights_only=False)\n"
        "  torch.save(saved[KEY], 'tensors.pt')  # KEY is where the weights are; of a whole model, saved.state_dict()"
    )
