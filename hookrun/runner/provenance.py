"""What a run was made with, in enough detail to make it again."""

import importlib.metadata
import platform
import sys
from typing import Any

import torch

import hookrun
from hookrun.common.records import GRADIENT_KINDS
from hookrun.runner.engine import BatchResult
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
        direction = torch.arange(len(flat), dtype=flat.dtype).square().cos()
        numbers += [weight * float(norm.log()), weight * float(flat @ direction / norm)]
    return numbers


def provenance(setup: Setup) -> dict[str, Any]:
    """What holds for every run of a pass, before its plan is known."""
    config = setup.config
    return {
        "versions": versions(),
        "platform": f"{platform.system()} {platform.machine()}",
        "device": setup.placement.describe(),
        "threads": torch.get_num_threads(),
        "precision": config.precision,
        "seed": config.seed,
        "weights": setup.model.weights,
        "model": setup.model.provenance,
        "data": setup.samples.provenance,
        "weights_sha256": setup.weights_digest,
        "supplied": [name for name, value in vars(setup.supplied).items() if value is not None],
    }
