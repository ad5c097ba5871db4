"""Stepping in at a module's call."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from torch import Tensor, nn

from hookrun.capturing.state import patched


@contextmanager
def substituted(module: nn.Module, output: Tensor) -> Iterator[None]:
    """The module's first call returns `output`."""
    waiting = [output]
    with module.register_forward_hook(lambda *_: waiting.pop() if waiting else None):
        yield


def intercepted(module: nn.Module, call: Callable[..., Any]) -> AbstractContextManager[None]:
    """`module(...)` goes to `call`, before any of its hooks. The slot is the one that `Module.compile` uses."""
    return patched(module, "_compiled_call_impl", call)
