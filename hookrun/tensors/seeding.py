"""Seeded randomness for other people's code, which draws from the global generators."""

import hashlib
import pickle
import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from torch import Tensor


def sample_seed(seed: int, index: int) -> int:
    """A seed of one sample's own, so that its value does not depend on which samples were loaded before it."""
    return int.from_bytes(hashlib.sha256(f"{seed}/{index}".encode()).digest()[:4], "big")


def wobble(like: Tensor, step: int = 1) -> Tensor:
    """Uneven values from -1 to 1 in the shape of `like`, which no generator is drawn from for. `step` gives others."""
    return torch.arange(1, like.numel() + 1, device=like.device).mul(step).square().sin().reshape(like.shape)


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed Python's, NumPy's and torch's generators, and those of the device's kind, and put them back afterwards."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed)
        for each in _accelerators(device):
            backend = getattr(torch, each.type)
            stack.callback(backend.set_rng_state, backend.get_rng_state(each), each)
            backend.set_rng_state(torch.Generator(each).manual_seed(seed).get_state(), each)
        yield


def generator_states(device: torch.device) -> tuple[object, ...]:
    """Something that changes whenever a number is drawn from a global generator: Python's, NumPy's or a device's."""
    states = [torch.get_rng_state(), *(getattr(torch, d.type).get_rng_state(d) for d in _accelerators(device))]
    return random.getstate(), pickle.dumps(np.random.get_state()), *(state.numpy().tobytes() for state in states)


def _accelerators(device: torch.device | None) -> list[torch.device]:
    """A model that is on one GPU may have layers on the others."""
    if device is not None and device.type == "cuda":
        return [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    return [device] if device is not None and device.type == "mps" else []


def any_accelerator() -> torch.device | None:
    """For seeding code that chooses its own device."""
    found = torch.accelerator.current_accelerator(check_available=True)
    if found is not None and found.type == "cuda":
        try:
            torch.cuda.init()
        except RuntimeError:  # as in a forked process
            return None
    return found
