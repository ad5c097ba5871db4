"""Files written by `torch.save` or safetensors, read without running any code in them."""

import pickle
import re
import warnings
import zipfile
from pathlib import Path
from typing import Any

import torch

from hookrun.errors import BadInput, explain


def load_tensor_file(path: Path) -> Any:
    """The file's content on the CPU, memory-mapped where the format allows."""
    try:
        with path.open("rb") as file:
            start = file.read(64)
        if start.startswith(b"version https://git-lfs"):
            raise BadInput(f"{path} is only a Git LFS pointer. Fetch the real file with `git lfs pull`.")
        if start[8:9] == b"{" and not start.startswith((b"PK", b"\x80\x02\x8a")):
            from safetensors.torch import load_file

            return load_file(path)
        with warnings.catch_warnings(action="ignore"):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except (BadInput, MemoryError):
        raise
    except Exception as error:
        needed = re.search(r"GLOBAL (\S+)", str(error)) if isinstance(error, pickle.UnpicklingError) else None
        if needed:
            raise BadInput(_how_to_convert(path, needed[1])) from error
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


def _how_to_convert(path: Path, needed: str) -> str:
    return (
        f"{path} holds a pickled {needed}, and unpickling can run any code, so it is not loaded. "
        "If you trust the file, save its tensors alone and use that:\n"
        f"  saved = torch.load({str(path)!r}, map_location='cpu', weights_only=False)\n"
        "  torch.save(saved['state_dict'], 'tensors.pt')  # or saved.state_dict(), if it is a whole model"
    )
