"""Why a layer's hooks never fire, and the least change that makes them."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import nn

from hookrun.capturing.layers import parametrisations
from hookrun.capturing.repairs import Repairs, Switch
from hookrun.capturing.restore import in_mode
from hookrun.common.causes import Finding
from hookrun.common.patterns import as_override
from hookrun.diagnosis.dry import DryRuns, ModelRaised
from hookrun.diagnosis.ops import OpTrace, trace_ops
from hookrun.tensors.batch import Sample

_LIKELY_SWITCH = re.compile("fuse|flash|sdp|fast|native|efficient|attn|attention", re.IGNORECASE)


def explain_unfired(
    dry: DryRuns, samples: Sequence[Sample], ops: OpTrace, repairs: Repairs, fast_path: bool | str, silent: list[str]
) -> tuple[dict[str, Finding], Repairs]:
    """The cause for each silent layer, and `repairs` with the changes that make those fire which can."""
    search = _Search(dry, samples, repairs, fast_path)
    return search.explain(silent, ops), search.repairs


class _Search:
    def __init__(self, dry: DryRuns, samples: Sequence[Sample], repairs: Repairs, fast_path: bool | str) -> None:
        self.dry, self.layers, self.samples, self.fast_path = dry, dry.layers, samples, fast_path
        self.repairs = repairs  # with the changes that are needed
        self._unfused = repairs  # with every change that takes a fused kernel away, needed or not

    def explain(self, silent: list[str], ops: OpTrace) -> dict[str, Finding]:
        found = {layer: finding for layer in silent if (finding := self._structural(layer, ops))}
        silent = [layer for layer in silent if layer not in found]
        found |= self._unfuse(silent, ops)
        silent = [layer for layer in silent if layer not in found]
        if not silent:
            return found
        ops = trace_ops(self.dry, self.samples, self._unfused, silent)
        for layer in silent:
            finding = self._children_only(layer, ops) or self._replaced(layer, ops) or self._borrowed(layer, ops)
            found |= {layer: finding} if finding else {}
        silent = [layer for layer in silent if layer not in found]
        in_training = self._called_in_training() if silent else set()
        for layer in silent:
            found[layer] = self._absent(layer, ops, id(self.layers[layer]) in in_training)
        return found

    def _structural(self, layer: str, ops: OpTrace) -> Finding | None:
        module = self.layers[layer]
        scripted = [name for name in self.layers.ancestors(layer) if self._is_scripted(name)]
        if scripted:
            detail = f"It is inside the TorchScript module {scripted[-1]}, where Python hooks do not run."
            return Finding("torchscript", detail, as_override(scripted[-1:]), skips=True)
        if type(module).forward is nn.Module.forward and "forward" not in vars(module):
            members = self._called_within(layer, ops)
            fix = as_override(members) if members else "None of its members runs; choose another layer."
            return Finding("container", f"A {type(module).__name__} has no forward of its own.", fix, skips=True)
        return None

    def _is_scripted(self, name: str) -> bool:
        return isinstance(self.layers.by_name.get(name), torch.jit.ScriptModule)

    def _called_within(self, layer: str, ops: OpTrace) -> list[str]:
        """The outermost descendants that run, in the order in which they return."""
        found: dict[int, str] = {}

        def descend(name: str, module: nn.Module) -> None:
            for part, child in module.named_children():
                if id(child) in ops.called:
                    found[id(child)] = f"{name}.{part}"
                else:
                    descend(f"{name}.{part}", child)

        descend(layer, self.layers[layer])
        return [found[called] for called in ops.called if called in found]

    def _unfuse(self, silent: list[str], ops: OpTrace) -> dict[str, Finding]:
        """Try each switch near a fused kernel. The right one makes the kernel go away, and leaves the output be."""
        everywhere = self.fast_path is False
        fused = {o: line for o, line in ops.fused.items() if everywhere or any(self._within(s, o) for s in silent)}
        found: dict[str, Finding] = {}
        for switches in [[], *self._candidates(list(fused))] if silent or fused else []:  # first, torch's own switch
            trial = _switched(self._unfused, switches, native_attention_off=not switches)
            if (switches and not fused) or (after := self._harmless(trial, ops)) is None:
                continue
            revived = [layer for layer in silent if layer not in found and id(self.layers[layer]) in after.called]
            gone = {owner: line for owner, line in fused.items() if owner not in after.fused}
            if not (gone if switches else revived):
                continue
            fused = {owner: line for owner, line in fused.items() if owner not in gone}
            self._unfused = trial
            if self.fast_path is not True:
                needed = [s for s in switches if everywhere or any(self._within(r, s.layer) for r in revived)]
                self.repairs = _switched(self.repairs, needed, native_attention_off=not switches)
            for layer in revived:
                line = next((line for owner, line in gone.items() if self._within(layer, owner)), None)
                found[layer] = self._fused_finding(layer, switches, line)
        return found

    def _fused_finding(self, layer: str, switches: list[Switch], line: str | None) -> Finding:
        evidence = f"The fused kernel at {line} bypasses it" if line else "A fused fast path bypasses it"
        if self.fast_path is True:
            return Finding("fused_attention", f"{evidence}.", "modes.fast_path=auto", skips=True)
        switch = next((f"with {s}" for s in switches if self._within(layer, s.layer)), "with torch's fast path off")
        return Finding("fused_attention", f"{evidence}; the model was run {switch}.")

    def _within(self, layer: str, owner: str) -> bool:
        return owner in self.layers.ancestors(layer)

    def _candidates(self, owners: list[str]) -> list[list[Switch]]:
        """Flags of these layers and of those around them. Layers of one class have theirs flipped together."""
        groups: dict[tuple[type, str], list[Switch]] = {}
        for name in dict.fromkeys(name for owner in owners for name in (owner, *self.layers.ancestors(owner))):
            for switch in self._switches(name):
                groups.setdefault((type(self.layers[name]), switch.attribute), []).append(switch)
        return sorted(groups.values(), key=lambda group: not _LIKELY_SWITCH.search(group[0].attribute))

    def _switches(self, layer: str) -> Iterator[Switch]:
        module = self.layers[layer]
        config = getattr(vars(module).get("config"), "__dict__", {})
        for prefix, attributes in (("", vars(module)), ("config.", config)):
            for name, value in attributes.items():
                if isinstance(value, bool) and name != "training" and (not prefix or _LIKELY_SWITCH.search(name)):
                    yield Switch(layer, prefix + name, not value)
                elif isinstance(value, str) and re.match("sdpa|flash|flex", value):
                    yield Switch(layer, prefix + name, "eager")

    def _harmless(self, repairs: Repairs, before: OpTrace) -> OpTrace | None:
        try:
            after = trace_ops(self.dry, self.samples, repairs)
        except ModelRaised:
            return None
        return None if self.dry.moved(after.output, before.output, self.samples) else after

    def _children_only(self, layer: str, ops: OpTrace) -> Finding | None:
        children = self._called_within(layer, ops)
        if parametrisations(self.layers[layer]):
            children = [name for name in children if not name.startswith(f"{layer}.parametrizations.")]
        if not children:
            return None
        detail = "Its parent calls its children one by one, and never the layer itself."
        return Finding("children_only", detail, as_override(children[-1:]), skips=True)

    def _replaced(self, layer: str, ops: OpTrace) -> Finding | None:
        module = self.layers[layer]
        ours = list(module.parameters())
        for other in ops.called.values() if ours else ():
            if type(other) is type(module) and self.layers.name_of(other) is None:
                theirs = list(other.parameters())
                pairs = zip(ours, theirs, strict=False)
                if len(ours) == len(theirs) and all(torch.equal(a, b.to(a)) for a, b in pairs):
                    detail = "What runs is a copy of it, with the same weights, that is no part of the model."
                    return Finding("replaced", detail, "Make the copy an attribute of the model, and name that.", True)
        return None

    def _borrowed(self, layer: str, ops: OpTrace) -> Finding | None:
        if not (uses := ops.uses.get(layer)):
            return None
        for use in uses:
            if all(other.own_operation for other in uses if other.function == use.function):
                self.repairs = replace(self.repairs, borrowed={**self.repairs.borrowed, layer: use.function})
                detail = f"Its weights are passed to {use.function}() at {use.line}; that call was recorded."
                return Finding("weights_used_directly", detail)
        detail = f"Its weights go to {uses[-1].function}() at {uses[-1].line}, which is not the layer's own operation."
        user = next(n for n in (uses[-1].user, *self.layers.ancestors(uses[-1].user)) if self._runs(n, ops))
        return Finding("weights_used_directly", detail, as_override([user]), skips=True)

    def _runs(self, layer: str, ops: OpTrace) -> bool:
        return id(self.layers[layer]) in ops.called or not self.layers.ancestors(layer)

    def _called_in_training(self) -> set[int]:
        if self.layers.model.training:
            return set()
        try:
            with self.dry.session(graph=False), in_mode(self.layers.model, training=True):
                return set(trace_ops(self.dry, self.samples, self.repairs).called)
        except ModelRaised:
            return set()

    def _absent(self, layer: str, ops: OpTrace, in_training: bool) -> Finding:
        if in_training:
            return Finding("train_only", "It runs in training mode only.", "modes.eval=false", skips=True)
        parent = self.layers.ancestors(layer)[:1]
        if parent and parent[0] in ops.fused and not list(self.layers[layer].parameters()):
            detail = f"The fused kernel at {ops.fused[parent[0]]} stands in for it, and the model has no other branch."
            return Finding("fused_attention", detail, f"{as_override(parent)} hook=attention", skips=True)
        fix = "Choose a layer that `hookrun layers` shows as running."
        detail = "None of these samples reaches it." if ops.data_dependent else "It is not on the forward path."
        return Finding("never_called", detail, fix, skips=True)


def _switched(repairs: Repairs, switches: Sequence[Switch], native_attention_off: bool) -> Repairs:
    is_off = repairs.native_attention_off or native_attention_off
    return replace(repairs, switches=(*repairs.switches, *switches), native_attention_off=is_off)
