"""Whether each layer's hooks fire, and what a plain hook meets there."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hookrun.capturing.attention import PRODUCTS, AttentionMap
from hookrun.capturing.forward import Call, CallName, Calls, Function, OperationTap, Tap, forward
from hookrun.capturing.frames import model_line, torch_files
from hookrun.capturing.hooks import installed_hooks
from hookrun.capturing.layers import Layers
from hookrun.capturing.repairs import Repairs
from hookrun.capturing.taps import Recorder, Wanted
from hookrun.capturing.torch_private import CHECKPOINT_FILE, COMPILE_FILE, is_view, version
from hookrun.capturing.values import Value, storage_of, unwrap
from hookrun.common.causes import Finding
from hookrun.common.records import Key, Noted, gradient_key, with_gradients
from hookrun.diagnosis.dry import DryRuns, difference, output_moved
from hookrun.diagnosis.ops import PlainRun
from hookrun.diagnosis.unfired import explain_unfired
from hookrun.tensors import trees
from hookrun.tensors.batch import Arguments

_NESTED = Finding("nested_tensor", "It is a nested or packed tensor, and is stored padded with zeros.")
_MISSED = Finding(
    "attention_missed",
    "The layer takes a softmax of scores that hookrun cannot follow to the values that it weights, and has no map of.",
    "Record what the layer itself returns of it, with hook=forward.",
)
_UNFAITHFUL = Finding("output_moved", "This map does not reproduce what the fused kernel returned.")


class Firing(NamedTuple):
    repairs: Repairs  # under which every layer fires that can
    findings: Noted
    unfired: Mapping[str, Finding]  # why a plain hook is silent, by layer
    returned: tuple[CallName, ...]
    on_fast_path: frozenset[Key]  # still nested tensors of torch's fast path, which have no gradient


def check_firing(dry: DryRuns, plain: PlainRun, wanted: Wanted, fast_path: bool | str, differentiates: bool) -> Firing:
    """Put plain hooks on the layers, find why some are silent, and try again with the repairs."""
    # Watching for attention turns torch's fast path off, and would hide what a plain hook meets on it.
    unwatched = {layer: {*kinds} - {"attention", "heads"} for layer, kinds in wanted.items()}
    first_wanted = unwatched if plain.ops.uses_multihead else wanted
    seen = first = _run_with_hooks(dry, plain, first_wanted, plain.repairs)
    called = {layer for layer, _ in first.returned}
    silent = [layer for layer in wanted if layer not in called]
    unfired, repairs = explain_unfired(dry, plain.samples, plain.ops, plain.repairs, fast_path, silent)

    # Freezing the parameters would open torch's fast path, which the model as it came does not take.
    opens = plain.ops.uses_multihead and plain.graph and any(p.requires_grad for p in dry.layers.model.parameters())
    repairs = replace(repairs, once_nested=first.check.on_fast_path())
    if fast_path is True:
        repairs = replace(repairs, keep_graph=repairs.keep_graph or opens)
    else:
        is_off = repairs.native_attention_off or fast_path is False or bool(repairs.once_nested)
        repairs = replace(repairs, native_attention_off=is_off, fused_kernels_off=fast_path is False)
    if repairs.describe() != plain.repairs.describe() or first_wanted != wanted:
        seen = _run_with_hooks(dry, plain, wanted, repairs)

    repairs = replace(
        repairs,
        native_attention_off=repairs.native_attention_off or (opens and fast_path is not True),
        checkpoints_off=differentiates,
        pure=seen.check.pure_layers(),
        sharing=frozenset(seen.check.sharing),
        several=frozenset(seen.check.several),
        observed=seen.check.observed_layers(),
    )
    findings = [
        *output_moved(seen.keys, dry.moved(seen.output, plain.output, plain.samples)),
        *seen.findings,
        *with_gradients((key for key, each in first.check.snapshots().items() if each.nested), _NESTED),
        *((key, _UNFAITHFUL) for key in seen.check.unfaithful),
    ]
    return Firing(repairs, findings, unfired, seen.returned, seen.check.on_fast_path())


@dataclass
class TensorSnapshot:
    """One tensor, as it went into a layer or came out."""

    leaf: Any
    data: Tensor
    version: int
    requires_grad: bool

    @classmethod
    def of(cls, leaf: Any) -> "TensorSnapshot":
        data = leaf if isinstance(leaf, Tensor) else leaf.data
        return cls(leaf, data, version(data), data.requires_grad)

    @property
    def written(self) -> bool:
        return version(self.data) != self.version

    @property
    def nested(self) -> bool:
        return self.leaf is not self.data or self.data.is_nested


@dataclass
class _Visit:
    """What was seen at one call to a layer."""

    line: str
    graph: bool
    files: set[str]
    keywords: bool
    snapshots: dict[Key, TensorSnapshot] = field(default_factory=dict)
    before_hooks: list[Tensor] | None = None  # copies of the output, where the model has forward hooks of its own
    computed: list[Tensor] = field(default_factory=list)  # and the output itself
    is_observed: bool = False  # those hooks handed on the very same tensors
    wrote_input: bool = False
    changed_by_hook: bool = False
    plain_output: bool = True  # a tensor or a flat tuple, which is all that a module backward hook can follow

    def note(self, key: Key, leaf: Any) -> Any:
        self.snapshots[key] = TensorSnapshot.of(leaf)
        return leaf


class HookCheck(Tap):
    """Notes what a plain hook meets at each call. It changes nothing."""

    def __init__(self, layers: Layers, wanted: Wanted) -> None:
        self.at = self._wanted = wanted
        self.unfaithful: list[Key] = []  # the attention maps that do not give what their fused kernel returned
        self.sharing: set[str] = set()
        self.several: set[str] = set()
        self._layers = layers
        self._visits: dict[Call, _Visit] = {}
        self._hooks = [entry.hook for entry in installed_hooks(layers) if entry.hook.kind == "forward"]

    def enter(self, call: Call, given: Arguments) -> Arguments:
        keywords = bool(trees.leaves(given.kwargs))
        self._visits[call] = visit = _Visit(model_line(), torch.is_grad_enabled(), torch_files(), keywords)
        call.map_inputs(visit.note, given)
        return given

    def computed(self, call: Call, output: Any) -> None:
        if self._hooks_on(call.layer):
            visit = self._visits[call]
            visit.before_hooks, visit.computed = _copies(output), trees.tensors(output)

    def leave(self, call: Call, output: Any) -> Any:
        visit, leaves = self._visits[call], trees.leaves(output)
        visit.wrote_input = any(snapshot.written for snapshot in visit.snapshots.values())
        held = [*(each.data for each in visit.snapshots.values()), *trees.tensors(vars(self._layers[call.layer]))]
        if {*map(storage_of, held)} & {*map(storage_of, trees.tensors(output))}:
            self.sharing.add(call.layer)
        if sum(tensor.is_floating_point() for tensor in trees.tensors(output)) > 1:
            self.several.add(call.layer)
        is_flat_tuple = isinstance(output, tuple) and all(path.count(".") == 1 for path in leaves)
        all_plain = all(isinstance(leaf, Tensor) for leaf in leaves.values())
        visit.plain_output = all_plain and (isinstance(output, Tensor) or is_flat_tuple)
        if (before := visit.before_hooks) is not None:
            now = _copies(output)
            visit.changed_by_hook = len(now) != len(before) or any(map(difference, now, before))
            is_same = [*map(id, visit.computed)] == [*map(id, trees.tensors(output))]
            visit.is_observed = is_same and not visit.changed_by_hook
        return call.map_outputs(visit.note, output)

    def inspect_map(self, key: Key, found: AttentionMap) -> None:
        if not found.reproduces_kernel():
            self.unfaithful.append(key)

    def snapshots(self) -> dict[Key, TensorSnapshot]:
        """Of the outputs, and of the inputs that were asked for."""
        every = (pair for visit in self._visits.values() for pair in visit.snapshots.items())
        return {key: each for key, each in every if key.kind == "activation" or "input" in self._wanted[key.layer]}

    def on_fast_path(self) -> frozenset[Key]:
        tensors = ((key, snapshot.data) for key, snapshot in self.snapshots().items())
        return frozenset(key for key, tensor in tensors if tensor.is_nested and tensor.layout == torch.strided)

    def pure_layers(self) -> frozenset[str]:
        """Those that left their inputs alone at every call."""
        writing = {call.layer for call, visit in self._visits.items() if visit.wrote_input}
        return frozenset(call.layer for call in self._visits) - writing

    def observed_layers(self) -> frozenset[str]:
        """Those with forward hooks that left their output alone at every call."""
        others = {call.layer for call, visit in self._visits.items() if call.route == "call" and not visit.is_observed}
        return frozenset(call.layer for call, visit in self._visits.items() if visit.is_observed) - others

    def findings(self, copies: Mapping[Key, Value], repairs: Repairs) -> Iterator[tuple[Key, Finding]]:
        """What a plain hook would get wrong, for each tensor and its gradient. Call it before the model is reset."""
        for call, visit in self._visits.items():
            common = list(self._about_call(call, visit))
            for key in (key for key in visit.snapshots if key in copies):
                yield from with_gradients([key], *common)
                snapshot = visit.snapshots[key]
                is_comparable = not snapshot.data.is_nested and key not in repairs.once_nested  # which is masked
                if is_comparable and difference(unwrap(snapshot.leaf).copy().tensor, copies[key].tensor):
                    yield (
                        key,
                        Finding("overwritten", "A later in-place operation changes it; it was copied before that."),
                    )
                yield from ((gradient_key(key), finding) for finding in self._about_gradient(key, visit))

    def _hooks_on(self, layer: str) -> list[str]:
        return [str(hook) for hook in self._hooks if hook.owner == layer or hook.scope == "global"]

    def _about_call(self, call: Call, visit: _Visit) -> Iterator[Finding]:
        if call.route == "forward":
            yield Finding("direct_forward", f"Its forward() is called directly at {visit.line}, which runs no hooks.")
        if CHECKPOINT_FILE in visit.files:
            yield Finding("checkpointed", "Activation checkpointing would run it twice, and was bypassed.")
        elif COMPILE_FILE in visit.files:
            yield Finding("compiled", "It is inside torch.compile, where new hooks are ignored; it was run eagerly.")
        if visit.changed_by_hook:
            names = " and ".join(self._hooks_on(call.layer))
            yield Finding("foreign_hook", f"The hook {names} changes its output, which is stored as changed.")

    def _about_gradient(self, key: Key, visit: _Visit) -> Iterator[Finding]:
        snapshot = visit.snapshots[key]
        if snapshot.written and is_view(snapshot.data):
            yield Finding("overwritten", "It is a view that is changed in place, which loses a tensor hook.")
        if visit.graph and snapshot.data.is_floating_point() and not snapshot.requires_grad:
            yield Finding("frozen", "Nothing before it requires a gradient, so a plain hook gets none.")
        if "input" in self._wanted[key.layer] and (reason := _module_hook_fault(visit)):
            yield Finding("module_hook_fails", f"PyTorch's full backward hook fails here: {reason}.")


def _module_hook_fault(visit: _Visit) -> str | None:
    if visit.wrote_input:
        return "the layer works in place"
    if any(snapshot.written for key, snapshot in visit.snapshots.items() if key.kind == "activation"):
        return "the layer's output is later changed in place"
    if not visit.plain_output:
        return "the layer returns neither a tensor nor a flat tuple of them"
    return "it does not see keyword arguments" if visit.keywords else None


def _copies(output: Any) -> list[Tensor]:
    return [unwrap(leaf).copy().tensor for leaf in trees.leaves(output).values()]


class _AttentionCount(OperationTap):
    """Counts in each call the fused kernels, and the softmaxes of one activation's product with another."""

    def __init__(self) -> None:
        super().__init__()
        self.counts, self._has_scores = Counter[Call](), False

    def attached(self, calls: Calls) -> Any:
        self._open = calls.open
        return self

    def handle(self, name: str, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_softmax = name == "softmax" and self._has_scores
        self.counts.update(self._open if is_softmax or name == "scaled_dot_product_attention" else ())
        if name in (*PRODUCTS, "linear", "addmm", "softmax"):
            operands = trees.tensors((args, kwargs))
            self._has_scores = name in PRODUCTS and min(each.ndim for each in operands[-2:]) > 2
        return function(*args, **kwargs)

    def findings(self, wanted: Wanted, keys: Collection[Key]) -> Noted:
        """For the calls that gave fewer maps, or heads' results, than they have attentions."""
        noted: Noted = []
        for call, count in self.counts.items():
            for kind in {"attention", "heads"}.intersection(wanted[call.layer]):
                found = [key for key in keys if (key.layer, key.call, key.kind) == (call.layer, call.number, kind)]
                noted += with_gradients(found or [call.key(kind)], _MISSED) if len(found) < count else []
        return noted


class _HookedRun(NamedTuple):
    check: HookCheck
    keys: list[Key]
    findings: Noted
    output: Any
    returned: tuple[CallName, ...]


def _run_with_hooks(dry: DryRuns, plain: PlainRun, wanted: Wanted, repairs: Repairs) -> _HookedRun:
    check = HookCheck(dry.layers, wanted)
    recorder = Recorder(wanted, repairs, inspect_map=check.inspect_map)
    counter, attends = _AttentionCount(), any({"attention", "heads"} & {*kinds} for kinds in wanted.values())
    with dry.session(plain.graph):
        result = forward(dry.layers, dry.batch(plain.samples), [repairs, check, recorder, *[counter] * attends])
        findings = [*check.findings(recorder.values, repairs), *counter.findings(wanted, recorder.values)]
        return _HookedRun(check, list(recorder.values), findings, *result)
