"""The layers that each run records: those that the user named, or else one chosen by running the model."""

from collections import Counter
from collections.abc import Sequence
from functools import cache

import torch

from hookrun.attribution.methods import find_method
from hookrun.capturing.repairs import Repairs
from hookrun.common.messages import log
from hookrun.common.patterns import ROOT
from hookrun.common.records import Key
from hookrun.common.schema import Run
from hookrun.diagnosis.dry import ModelRaised
from hookrun.diagnosis.watch import watch
from hookrun.errors import BadInput
from hookrun.runner.bench import Bench
from hookrun.runner.requests import Request
from hookrun.runner.tuning import plain_example
from hookrun.tensors.axes import POSITIONS, SampleTensor

_LAST_FEW = 40  # the answer is nearly always among the last layers to run, and the rest cost time to examine


def make_requests(runs: Sequence[Run], bench: Bench) -> list[Request]:
    @cache
    def default_layer(for_attention: bool) -> str:
        layer = _last_attention_layer(bench) if for_attention else last_layer_reaching_target(bench)
        log.info("No layers were named, so hookrun chose layers=[%s].", layer)
        return layer

    requests = []
    for run in runs:
        config, methods = run.config, tuple(map(find_method, run.config.attribution))
        needs_layer = config.tensors or any(method.reads == "layer" for method in methods)
        patterns = config.layers or ([default_layer("attention" in config.tensors)] if needs_layer else [])
        requests.append(Request(run, bench.layers.select(patterns), config.tensors, methods))
    return requests


def _last_attention_layer(bench: Bench) -> str:
    diagnosis = bench.diagnose(dict.fromkeys(_running(bench), ("attention",)), no_grad="auto")
    found = {key.layer for key in diagnosis.layouts if key.name == "attention"}
    innermost = found - {above for layer in found for above in bench.layers.ancestors(layer)}
    if not innermost:
        raise BadInput("hook=attention needs a model that computes attention, and this one does not. Use hook=tensor.")
    return next(layer for layer, _ in reversed(diagnosis.returned) if layer in innermost)


def last_layer_reaching_target(bench: Bench) -> str:
    """The last layer whose positions reach the target. A vision transformer's last few feed only its class token."""
    running = _running(bench)
    for layers in (running[-_LAST_FEW:], running) if len(running) > _LAST_FEW else (running,):
        wanted = dict.fromkeys(layers, ("activation", "gradient"))
        diagnosis = bench.diagnose(wanted, no_grad="auto", fast_path=True)
        with bench.engine(wanted, diagnosis) as engine:
            rows = plain_example(engine, bench).rows
        order = {call: position for position, call in enumerate(diagnosis.returned)}
        keys = sorted((k for k in rows if k.kind == "activation"), key=lambda k: order.get((k.layer, k.call), -1))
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
    moved = rows.tensor[:1].movedim(dims, list(range(len(dims))))[rows.axes.prefix :]
    return moved.flatten(len(dims)).abs().amax(-1)


def _running(bench: Bench) -> list[str]:
    """The layers that run, in the order in which they end."""
    failure = ModelRaised()
    for count, graph in ((1, False), (2, False), (1, True)):
        try:
            called = watch(bench.dry, bench.dry.examples[:count], Repairs(keep_graph=graph)).called.values()
        except ModelRaised as raised:
            failure = failure if failure.__cause__ else raised
            continue
        return [name for name in map(bench.layers.name_of, called) if name and name != ROOT] or [ROOT]
    raise failure
