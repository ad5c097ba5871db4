"""The dry runs' findings, as one entry for each tensor asked for and for no other."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import takewhile
from operator import eq

from hookrun.capturing.recorder import Wanted
from hookrun.common.causes import Finding
from hookrun.common.records import Findings, Key, value_kind
from hookrun.common.schema import TENSORS


def list_findings(
    wanted: Wanted, seen: Iterable[Key], by_key: Findings, by_layer: Mapping[str, Finding], attending: Sequence[str]
) -> Findings:
    """`seen` are the values that the examples gave, and `attending` the layers that call a fused kernel."""
    by_kind: dict[tuple[str, str], list[Key]] = {}
    for key in seen:
        by_kind.setdefault((key.layer, key.kind), []).append(key)
    findings: Findings = {}
    for layer, kinds in wanted.items():
        common = [by_layer[layer]] if layer in by_layer else []
        for kind in (kind for kind in TENSORS if kind in kinds):
            keys = [key._replace(name=kind + key.path) for key in by_kind.get((layer, value_kind(kind)), [])]
            for key in keys:
                findings[key] = [f for f in common + by_key.get(key, []) if _concerns(f, kind, kinds)]
            if not keys:
                absent = [finding for finding in common if finding.skips] or [_no_tensor(layer, kind, attending)]
                findings[Key(layer, 0, kind)] = absent
    return findings


def _concerns(finding: Finding, kind: str, kinds: Iterable[str]) -> bool:
    """A module backward hook's faults matter to those who asked for what it gives."""
    as_module_hook = "input_gradient" in kinds and (kind == "input_gradient" or "activation" not in kinds)
    return finding.cause != "module_hook_fails" or as_module_hook


def _no_tensor(layer: str, kind: str, attending: Sequence[str]) -> Finding:
    if value_kind(kind) != "attention":
        side = "is given" if value_kind(kind) == "input" else "returns"
        return Finding("no_tensor", f"The layer {side} no tensor.", "Choose the layer before or after it.", True)
    nearest = max(reversed(attending), key=lambda other: _shared_parts(layer, other), default=None)
    fix = f"layers=[{nearest}]" if nearest else "Choose a layer that contains an attention block."
    return Finding("no_tensor", "No attention map is computed inside this layer.", fix, skips=True)


def _shared_parts(name: str, other: str) -> int:
    return len(list(takewhile(bool, map(eq, name.split("."), other.split(".")))))
