"""The changes under which a model's layers give up their tensors."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils import checkpoint

from hookrun.capturing.forcing import DetachEscapes, ForceGradients
from hookrun.capturing.layers import Layers
from hookrun.capturing.state import patched
from hookrun.common.records import Key


class Switch(NamedTuple):
    """An attribute of a layer, or of its `config`, that chooses between a fused kernel and plain operations."""

    layer: str
    attribute: str
    value: bool | str

    def __str__(self) -> str:
        return f"{self.layer}.{self.attribute}={self.value}"


@dataclass
class Repairs:
    switches: list[Switch] = field(default_factory=list)
    native_attention_off: bool = False  # torch's fast path for MultiheadAttention and TransformerEncoder
    fused_kernels_off: bool = False  # scaled_dot_product_attention runs as plain operations
    checkpoints_off: bool = False
    force_grad: bool = False
    detach_escapes: bool = False
    keep_graph: bool = False  # the model must run as it came: with a graph, and its parameters not frozen
    copy_saved: bool = False  # autograd saves copies, as the model edits the originals
    borrowed: dict[str, str] = field(default_factory=dict)  # a layer, and the function that is given its weights
    pure: set[str] = field(default_factory=set)  # layers seen to leave their inputs alone
    aliased: set[str] = field(default_factory=set)  # layers whose output the model relies on not being a copy
    unprobed: set[str] = field(default_factory=set)  # layers whose gradient cannot be had
    unprobed_keys: set[Key] = field(default_factory=set)  # gradients that backward raises on the way to
    nudged_line: str | None = None  # see ForceGradients
    once_nested: set[Key] = field(default_factory=set)  # dense now that the fast path is off, and to be masked

    def describe(self) -> dict[str, Any]:
        """What was changed, for the provenance."""
        flags = ("native_attention_off", "fused_kernels_off", "checkpoints_off", "force_grad", "copy_saved")
        changes = {flag: getattr(self, flag) for flag in flags} | {
            "switches": [str(switch) for switch in self.switches],
            "tapped_functions": self.borrowed,
            "probed_in_place": sorted(self.aliased),
        }
        return {name: change for name, change in changes.items() if change}

    @contextmanager
    def applied(self, layers: Layers) -> Iterator[ForceGradients | None]:
        """Yields the mode that forces gradients, if there is one."""
        with ExitStack() as stack:
            if "torch._dynamo" in sys.modules:  # else nothing is compiled, and importing it takes a second
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            for switch in self.switches:
                holder, _, name = switch.attribute.rpartition(".")
                owner = getattr(layers[switch.layer], holder) if holder else layers[switch.layer]
                stack.enter_context(patched(owner, name, switch.value))
            if self.native_attention_off:
                stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
                torch.backends.mha.set_fastpath_enabled(False)
            if self.fused_kernels_off:
                stack.enter_context(sdpa_kernel(SDPBackend.MATH))
            if self.checkpoints_off:
                _bypass_checkpoints(stack)
            if self.copy_saved:
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(_copy, lambda saved: saved))
            if self.detach_escapes and not self.force_grad:
                stack.enter_context(DetachEscapes())
            yield stack.enter_context(ForceGradients(layers.model, self.nudged_line)) if self.force_grad else None


def _copy(saved: Tensor) -> Tensor:
    return saved.detach() if isinstance(saved, torch.nn.Parameter) else saved.detach().clone()


def _bypass_checkpoints(stack: ExitStack) -> None:
    """Models import `checkpoint` by name, so what is replaced is what it calls."""

    def no_recompute(*_: Any, **__: Any) -> Iterator[None]:
        yield

    plain_call = SimpleNamespace(apply=lambda function, _preserve_rng, *args: function(*args))
    stack.enter_context(patched(checkpoint, "CheckpointFunction", plain_call))
    for name in list(vars(checkpoint)):
        if name.startswith("_checkpoint_without_reentrant_generator"):  # the exact name varies by release
            stack.enter_context(patched(checkpoint, name, no_recompute))
