"""The changes under which a model's layers give up their tensors."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from hookrun.capturing import torch_private
from hookrun.capturing.forcing import DetachEscapes, ForceGradients
from hookrun.capturing.forward import Calls, Tap
from hookrun.capturing.restore import patched
from hookrun.common.causes import Finding
from hookrun.common.records import Key


class Switch(NamedTuple):
    """An attribute of a layer, or of its `config`, that chooses between a fused kernel and plain operations."""

    layer: str
    attribute: str
    value: bool | str

    def __str__(self) -> str:
        return f"{self.layer}.{self.attribute}={self.value}"


@dataclass(frozen=True)
class Repairs(Tap):
    """The first tap of a pass. With none of its fields set, it only makes compiled code run eagerly."""

    # How the model runs.
    switches: tuple[Switch, ...] = ()
    native_attention_off: bool = False  # torch's fast path for MultiheadAttention and TransformerEncoder
    fused_kernels_off: bool = False  # scaled_dot_product_attention runs as plain operations
    checkpoints_off: bool = False
    force_grad: bool = False
    detach_escapes: bool = False
    keep_graph: bool = False  # the model must run as it came: with a graph, and its parameters not frozen
    copy_saved: bool = False  # autograd saves copies, as the model edits the originals
    # How single layers are tapped.
    borrowed: Mapping[str, str] = field(default_factory=dict)  # a layer, and the function that is given its weights
    pure: frozenset[str] = frozenset()  # layers seen to leave their inputs alone
    sharing: frozenset[str] = frozenset()  # layers whose output shares its memory with a tensor that others hold
    several: frozenset[str] = frozenset()  # layers with several outputs, one of which may be made from another
    aliased: frozenset[str] = frozenset()  # layers whose output the model relies on not being a copy
    observed: frozenset[str] = frozenset()  # layers whose own forward hooks only read, and may keep, the output
    unprobed: Mapping[str, Finding] = field(default_factory=dict)  # layers whose gradient cannot be had, and why
    exposed: frozenset[str] = frozenset()  # layers that a target is read from
    once_nested: frozenset[Key] = frozenset()  # dense now that the fast path is off, and to be masked

    @property
    def at(self) -> Collection[str]:  # type: ignore[override]
        return self.exposed

    def describe(self) -> dict[str, Any]:
        """What was changed, for the provenance."""
        flags = ("native_attention_off", "fused_kernels_off", "checkpoints_off", "force_grad", "copy_saved")
        changes = {flag: getattr(self, flag) for flag in flags} | {
            "switches": [str(switch) for switch in self.switches],
            "tapped_functions": dict(self.borrowed),
            "probed_in_place": sorted(self.aliased),
        }
        return {name: change for name, change in changes.items() if change}

    @contextmanager
    def attached(self, calls: Calls) -> Iterator[None]:
        model, calls.borrowed, calls.exposed, calls.observed = calls.model, self.borrowed, self.exposed, self.observed
        with ExitStack() as stack:
            stack.enter_context(torch_private.running_eagerly())
            for switch in self.switches:
                holder, _, name = switch.attribute.rpartition(".")
                owner = getattr(model[switch.layer], holder) if holder else model[switch.layer]
                stack.enter_context(patched(owner, name, switch.value))
            if self.native_attention_off:
                stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
                torch.backends.mha.set_fastpath_enabled(False)
            if self.fused_kernels_off:
                stack.enter_context(sdpa_kernel(SDPBackend.MATH))
            if self.checkpoints_off:
                stack.enter_context(torch_private.without_checkpoints())
            if self.copy_saved:
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(_copy, lambda saved: saved))
            if self.force_grad:
                stack.enter_context(ForceGradients(model.model))
            elif self.detach_escapes:
                stack.enter_context(DetachEscapes())
            yield


def _copy(saved: Tensor) -> Tensor:
    return saved.detach() if isinstance(saved, torch.nn.Parameter) else saved.detach().clone()
