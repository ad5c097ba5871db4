"""What a run was made with, in enough detail to make it again."""

import hashlib
import importlib.metadata
import inspect
import platform
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

import hookrun
from hookrun.common.records import GRADIENT_KINDS
from hookrun.errors import INSTALLED
from hookrun.runner.batch_result import BatchResult
from hookrun.runner.setup import Setup

_LIBRARIES = {"torch": "torch", "torchvision": "torchvision", "timm": "timm", "transformers": "transformers"}
_LIBRARIES |= {"captum": "captum", "numpy": "numpy", "PIL": "pillow", "h5py": "h5py"}


def versions() -> dict[str, str]:
    """Of hookrun, Python, and the libraries that are in use."""
    found = {"hookrun": hookrun.__version__, "python": platform.python_version()}
    for module, name in _LIBRARIES.items():
        if module in sys.modules:
            found[name] = str(getattr(sys.modules[module], "__version__", None) or importlib.metadata.version(name))
    return found


def sketch(result: BatchResult) -> list[float]:
    """A few numbers that move if the result's tensors do: for each, its log size and a projection of its direction.

    Those of a gradient are scaled down, since rounding alone moves it by up to a percent.
    """
    parts = [(rows.tensor, 0.03 if key.kind in GRADIENT_KINDS else 1.0) for key, rows in result.tensors.items()][-8:]
    parts += [(tensor, 1.0) for tensor in (result.scores, result.target) if tensor is not None]
    numbers = []
    for tensor, weight in parts:
        flat = tensor.flatten().cpu().double().nan_to_num(0, 0, 0)
        norm = flat.norm() + 1e-3
        direction = torch.arange(len(flat), dtype=flat.dtype, device="cpu").square().cos()
        numbers += [weight * float(norm.log()), weight * float(flat @ direction / norm)]
    return numbers


def provenance(setup: Setup) -> dict[str, Any]:
    """What holds for every run of a pass, before its plan is known."""
    config = setup.config
    return {
        "versions": versions(),
        "platform": f"{platform.system()} {platform.machine()}",
        "threads": torch.get_num_threads(),
        "precision": config.precision,
        "seed": config.seed,
        "weights": setup.model.weights,
        "model": setup.model.provenance,
        "data": setup.samples.provenance,
        "weights_sha256": setup.weights_digest,
        "sources_sha256": _sources_digest(setup),
        "supplied": [name for name, value in vars(setup.supplied).items() if value is not None],
    }


def _sources_digest(setup: Setup) -> str:
    """Of the files of the model's classes, and of the user's other files that those import."""
    kinds = {type(module) for module in setup.model.module.modules()}
    pending, files = [_globals(inspect.getattr_static(kind, "forward", None)) for kind in kinds], set()
    while pending:
        if isinstance(file := (names := pending.pop()).get("__file__"), str) and file not in files:
            files.add(file)
            if not file.startswith(INSTALLED):
                pending += [each for each in map(_globals, [*names.values()]) if _is_users(each.get("__file__"))]
    digests = []
    for file in files:
        with suppress(OSError):
            digests.append(hashlib.sha256(Path(file).read_bytes()).digest())
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()


def _globals(value: object) -> dict[str, Any]:
    if inspect.isfunction(value):
        return dict(getattr(inspect.unwrap(value), "__globals__", {}))
    return vars(value) if inspect.ismodule(value) else {}


def _is_users(file: object) -> bool:
    return isinstance(file, str) and not file.startswith((*INSTALLED, str(Path(hookrun.__file__).parent)))
