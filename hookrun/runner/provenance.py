"""What a run was made with, in enough detail to make it again."""

import hashlib
import importlib.metadata
import platform
import sys
from typing import Any

import torch
from torch import nn

import hookrun
from hookrun.common.records import GRADIENT_KINDS
from hookrun.common.usercode import source_digest
from hookrun.runner.bench import Bench
from hookrun.runner.engine import Outcome

_LIBRARIES = {"torch": "torch", "torchvision": "torchvision", "timm": "timm", "transformers": "transformers"}
_LIBRARIES |= {"captum": "captum", "numpy": "numpy", "PIL": "pillow", "h5py": "h5py"}


def versions() -> dict[str, str]:
    """Of hookrun, Python, and the libraries that are in use."""
    found = {"hookrun": hookrun.__version__, "python": platform.python_version()}
    for module, name in _LIBRARIES.items():
        if module in sys.modules:
            found[name] = str(getattr(sys.modules[module], "__version__", None) or importlib.metadata.version(name))
    return found


def weights_digest(model: nn.Module) -> str:
    digest = hashlib.sha256()
    for name, value in model.state_dict().items():
        if isinstance(value, torch.Tensor) and not nn.parameter.is_lazy(value):
            value = value.dequantize() if value.is_quantized else value.to_dense()
            digest.update(f"{name} {value.dtype} {tuple(value.shape)}".encode())
            digest.update(value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def digests(bench: Bench) -> dict[str, Any]:
    """Hashes of the weights and of the user's own files."""
    target = str(bench.config.target)
    return {
        "weights": weights_digest(bench.layers.model),
        "target": source_digest(target) if ":" in target else None,
        "code": [bench.loaded.provenance.get(f"{key}_sha256") for key in ("factory", "preprocess_factory")],
    }


def sketch(outcome: Outcome) -> list[float]:
    """A few numbers that move if the outcome's tensors do: for each, its log size and a projection of its direction.

    Those of a gradient are scaled down, since rounding alone moves it by up to a percent.
    """
    parts = [(rows.tensor, 0.03 if key.kind in GRADIENT_KINDS else 1.0) for key, rows in outcome.rows.items()][-8:]
    parts += [(tensor, 1.0) for tensor in (outcome.scores, outcome.target) if tensor is not None]
    numbers = []
    for tensor, weight in parts:
        flat = tensor.flatten().cpu().double().nan_to_num(0, 0, 0)
        norm = flat.norm() + 1e-3
        direction = torch.arange(len(flat), dtype=flat.dtype).square().cos()
        numbers += [weight * float(norm.log()), weight * float(flat @ direction / norm)]
    return numbers


def provenance(bench: Bench) -> dict[str, Any]:
    config = bench.config
    return {
        "versions": versions(),
        "platform": f"{platform.system()} {platform.machine()}",
        "device": bench.placement.describe(),
        "threads": torch.get_num_threads(),
        "precision": config.precision,
        "seed": config.seed,
        "weights": bench.loaded.weights,
        "model": bench.loaded.provenance,
        "data": bench.samples.provenance,
    }
