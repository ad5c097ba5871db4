"""What a plain hook meets at each layer that runs."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from hookrun.capturing.frames import model_line, torch_files
from hookrun.capturing.hooks import installed_hooks
from hookrun.capturing.layers import Layers
from hookrun.capturing.probes import unwrap
from hookrun.capturing.recorder import Recorder, Wanted, version
from hookrun.capturing.repairs import Repairs
from hookrun.common.causes import Finding
from hookrun.common.records import Key, gradient_key
from hookrun.diagnosis.dry import difference
from hookrun.tensors import trees
from hookrun.tensors.batch import Arguments


@dataclass
class Sighting:
    """One tensor, as it went into a layer or came out."""

    leaf: Any
    data: Tensor
    version: int
    requires_grad: bool

    @classmethod
    def of(cls, leaf: Any) -> "Sighting":
        data = leaf if isinstance(leaf, Tensor) else leaf.data
        return cls(leaf, data, version(data), data.requires_grad)

    @property
    def written(self) -> bool:
        return version(self.data) != self.version

    @property
    def nested(self) -> bool:
        return self.leaf is not self.data or self.data.is_nested


@dataclass
class Visit:
    """One call to a layer."""

    route: str
    line: str
    graph: bool
    files: set[str]
    keywords: bool
    given: list[Sighting]
    raw: list[tuple[Any, Tensor]] | None = None  # the output and a copy, before other hooks saw it
    wrote_input: bool = False
    changed_by_hook: bool = False
    faithful: bool = True  # its attention maps reproduce the fused kernels' results
    plain_output: bool = True  # a tensor or a flat tuple, which is all that a module backward hook can follow
    sightings: dict[Key, Sighting] = field(default_factory=dict)


class Witness(Recorder):
    """Takes no gradient and changes nothing."""

    def __init__(self, layers: Layers, wanted: Wanted, repairs: Repairs) -> None:
        super().__init__(layers, wanted, repairs)
        self.visits: dict[tuple[str, int], Visit] = {}
        self._hooks = [entry.hook for entry in installed_hooks(layers) if entry.hook.kind == "forward"]

    def enter(self, layer: str, route: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        given = [Sighting.of(leaf) for leaf in trees.leaves((args, kwargs)).values()]
        visit = Visit(route, model_line(), torch.is_grad_enabled(), torch_files(), bool(trees.leaves(kwargs)), given)
        self.visits[layer, self.calls[layer]] = visit
        return super().enter(layer, route, args, kwargs)

    def on_forward(self, output: Any) -> Any:
        call = self.open[-1]
        if self._hooks_on(call.layer):
            leaves = trees.leaves(output).values()
            self.visits[call.layer, call.index].raw = [(leaf, unwrap(leaf).copy().tensor) for leaf in leaves]
        return output

    def leave(self, layer: str, output: Any) -> Any:
        visit = self.visits[layer, next(call.index for call in reversed(self.open) if call.layer == layer)]
        visit.wrote_input = any(sighting.written for sighting in visit.given)
        visit.plain_output = all(isinstance(leaf, Tensor) for leaf in trees.leaves(output).values()) and (
            isinstance(output, Tensor)
            or (isinstance(output, tuple) and all(p.count(".") == 1 for p in trees.leaves(output)))
        )
        if visit.raw is not None:
            now = [unwrap(leaf).copy().tensor for leaf in trees.leaves(output).values()]
            before = [copy for _, copy in visit.raw]
            visit.changed_by_hook = len(now) != len(before) or any(map(difference, now, before))
        visit.faithful = all(found.faithful() for found in self.open[-1].maps)
        return super().leave(layer, output)

    def unfaithful(self) -> Iterator[tuple[Key, Finding]]:
        finding = Finding("output_moved", "This map does not reproduce what the fused kernel returned.")
        for key in self.values:
            if key.kind == "attention" and not self.visits[key.layer, key.call].faithful:
                yield key, finding

    def take(self, key: Key, leaf: Any) -> Any:
        self.visits[key.layer, key.call].sightings[key] = Sighting.of(leaf)
        return super().take(key, leaf)

    def sightings(self) -> dict[Key, Sighting]:
        return {key: sighting for visit in self.visits.values() for key, sighting in visit.sightings.items()}

    def _hooks_on(self, layer: str) -> list[str]:
        return [str(hook) for hook in self._hooks if hook.owner == layer or hook.scope == "global"]

    def findings(self) -> Iterator[tuple[Key, Finding]]:
        """What a plain hook would get wrong, for each tensor and its gradient. Call it before the model is reset."""
        for (layer, _), visit in self.visits.items():
            common = list(self._about_call(layer, visit))
            for key, sighting in visit.sightings.items():
                if key in self.values:
                    yield from ((at, finding) for at in (key, gradient_key(key)) for finding in common)
                    yield from self._about_tensor(key, sighting, visit)

    def _about_call(self, layer: str, visit: Visit) -> Iterator[Finding]:
        if visit.route == "forward":
            yield Finding("direct_forward", f"Its forward() is called directly at {visit.line}, which runs no hooks.")
        if "_dynamo/eval_frame.py" in visit.files and "utils/checkpoint.py" not in visit.files:
            yield Finding("compiled", "It is inside torch.compile, where new hooks are ignored; it was run eagerly.")
        if "utils/checkpoint.py" in visit.files:
            yield Finding("checkpointed", "Activation checkpointing would run it twice, and was bypassed.")
        if visit.changed_by_hook:
            names = " and ".join(self._hooks_on(layer))
            yield Finding("foreign_hook", f"The hook {names} changes its output, which is stored as changed.")

    def _about_tensor(self, key: Key, sighting: Sighting, visit: Visit) -> Iterator[tuple[Key, Finding]]:
        gradient, data = gradient_key(key), sighting.data
        comparable = not data.is_nested and key not in self.repairs.once_nested  # the latter is stored masked
        if comparable and difference(unwrap(sighting.leaf).copy().tensor, self.values[key].tensor):
            yield key, Finding("overwritten", "A later in-place operation changes it; it was copied before that.")
        if sighting.written and data._is_view():
            yield gradient, Finding("overwritten", "It is a view that is changed in place, which loses a tensor hook.")
        if visit.graph and data.is_floating_point() and not sighting.requires_grad:
            yield gradient, Finding("frozen", "Nothing before it requires a gradient, so a plain hook gets none.")
        if "input" in self.wanted[key.layer] and (reason := self._module_hook_fault(visit)):
            yield gradient, Finding("module_hook_fails", f"PyTorch's full backward hook fails here: {reason}.")

    def _module_hook_fault(self, visit: Visit) -> str | None:
        if visit.wrote_input:
            return "the layer works in place"
        if any(sighting.written for key, sighting in visit.sightings.items() if key.kind == "activation"):
            return "the layer's output is later changed in place"
        if not visit.plain_output:
            return "the layer returns neither a tensor nor a flat tuple of them"
        return "it does not see keyword arguments" if visit.keywords else None
