"""Seeded randomness for other people's code, which draws from the global generators."""

import hashlib
import pickle
import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch


def sample_seed(seed: int, index: int) -> int:
    """A seed of one sample's own, so that its value does not depend on which samples were loaded before it."""
    return int.from_bytes(hashlib.sha256(f"{seed}/{index}".encode()).digest()[:4], "big")


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed Python's, NumPy's and torch's generators, also the device's, and put them back after the block."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed)
        if device is not None and device.type in ("cuda", "mps"):
            backend = getattr(torch, device.type)
            stack.callback(backend.set_rng_state, backend.get_rng_state(device), device)
            backend.set_rng_state(torch.Generator(device).manual_seed(seed).get_state(), device)
        yield


def generator_states(device: torch.device) -> tuple[object, ...]:
    """Something that changes whenever a number is drawn from a global generator: Python's, NumPy's or a device's."""
    states = [torch.get_rng_state()]
    if device.type in ("cuda", "mps"):
        states.append(getattr(torch, device.type).get_rng_state(device))
    return random.getstate(), pickle.dumps(np.random.get_state()), *(state.numpy().tobytes() for state in states)
