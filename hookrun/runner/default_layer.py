"""The layer that is recorded when the user names none, chosen by running the model."""

from collections import Counter

import torch

from hookrun.capturing.repairs import Repairs
from hookrun.common.patterns import ROOT
from hookrun.common.records import Key
from hookrun.diagnosis.dry import ModelRaised
from hookrun.diagnosis.ops import trace_ops
from hookrun.errors import BadInput
from hookrun.runner.engine import Engine
from hookrun.runner.setup import Setup
from hookrun.runner.strategy import Strategy
from hookrun.tensors.axes import POSITIONS, SampleTensor
from hookrun.tensors.targets import Target

_LAST_FEW = 40  # the answer is nearly always among the last layers to run, and the rest cost time to examine


def last_attention_layer(setup: Setup, target: Target) -> str:
    diagnosis = setup.diagnose(dict.fromkeys(_running(setup), ("attention",)), [target], no_grad="auto")
    found = {key.layer for key in diagnosis.tensors if key.name == "attention"}
    innermost = found - {above for layer in found for above in setup.layers.ancestors(layer)}
    if not innermost:
        raise BadInput("hook=attention needs a model that computes attention, and this one does not. Use hook=tensor.")
    return next(layer for layer, _ in reversed(diagnosis.returned) if layer in innermost)


def last_layer_reaching_target(setup: Setup, target: Target) -> str:
    """The last layer that depends on the input and whose positions reach the target, as not only a class token does."""
    running = _running(setup)
    for layers in (running[-_LAST_FEW:], running) if len(running) > _LAST_FEW else (running,):
        wanted = dict.fromkeys(layers, ("activation", "gradient"))
        diagnosis = setup.diagnose(wanted, [target], no_grad="auto", fast_path=True)
        with Engine(setup, wanted, diagnosis, Strategy.plain(diagnosis)) as engine:
            rows = engine.first_example()[0].tensors
        order = {call: position for position, call in enumerate(diagnosis.returned)}
        keys = sorted((k for k in rows if k.kind == "activation"), key=lambda k: order.get((k.layer, k.call), -1))
        keys = [key for key in keys if key not in diagnosis.tensors or diagnosis.tensors[key].varies] or keys
        spread = [key for key in keys if _per_position(rows[key]).numel() > 1]
        gradients = {key: rows.get(key._replace(name="gradient" + key.path)) for key in spread}
        reaching = [key for key, found in gradients.items() if found and _per_position(found).count_nonzero() > 1]
        if reaching:
            return _in_main_stream(reaching, spread, rows).layer
        if not diagnosis.needs_graph and spread:
            break
    return next((key.layer for key in reversed(spread or keys)), ROOT)


def _in_main_stream(reaching: list[Key], spread: list[Key], rows: dict[Key, SampleTensor]) -> Key:
    """Prefers the shape that the model carries on with, to that of an inner step such as `qkv`."""
    later = Counter(rows[key].tensor.shape for key in spread[spread.index(reaching[-1]) + 1 :])
    usual = [key for key in reaching if later and rows[key].tensor.shape == later.most_common(1)[0][0]]
    return (usual or reaching)[-1]


def _per_position(rows: SampleTensor) -> torch.Tensor:
    """The first sample's largest magnitude at each position, prefix tokens aside."""
    dims = rows.axes.index(*POSITIONS)
    if not dims or not rows.tensor.is_floating_point():
        return torch.zeros(1)
    moved = rows.axes.patches(rows.tensor[:1], dims[0]).movedim(dims, list(range(len(dims))))
    return moved.flatten(len(dims)).abs().amax(-1)


def _running(setup: Setup) -> list[str]:
    """The layers that run, in the order in which they end."""
    failure = ModelRaised()
    for count, graph in ((1, False), (2, False), (1, True)):
        try:
            called = trace_ops(setup.dry, setup.dry.examples[:count], Repairs(keep_graph=graph)).called.values()
        except ModelRaised as raised:
            failure = failure if failure.__cause__ else raised
            continue
        return [name for name in map(setup.layers.name_of, called) if name and name != ROOT] or [ROOT]
    raise failure
