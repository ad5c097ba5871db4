"""`hookrun layers` and `hookrun hooks`: what a model has, without a run."""

from typing import Any

from hookrun.capturing.hooks import find_hooks
from hookrun.common.causes import Tally
from hookrun.common.patterns import ROOT
from hookrun.common.records import Findings, value_key
from hookrun.common.schema import Run
from hookrun.common.verdicts import report_rows
from hookrun.runner.setup import Setup, Supplied
from hookrun.runner.targets import Targets

_STATUSES = ("fired", "partial", "skipped")


def survey_layers(run: Run) -> list[dict[str, Any]]:
    """For each layer, the worst of the rows that a run would report, as far as the dry runs can tell."""
    setup = Setup(run.config, Supplied())
    names = setup.layers.select(run.config.layers or ["**", ROOT])
    kinds = run.config.tensors or ("activation",)
    with setup.working():
        diagnosis = setup.diagnose(
            dict.fromkeys(names.values(), (*kinds, "activation")), [Targets(setup).of(run.config)]
        )
    findings: Findings = {key: [*found] for key, found in diagnosis.targets[0].findings.items() if key.kind in kinds}
    tallies = {
        key: Tally(fired=2 if diagnosis.tensors[value_key(key)].steady else 1, nonzero=True)
        for key, found in findings.items()
        if value_key(key) in diagnosis.tensors and not any(finding.skips for finding in found)
    }
    shapes = {
        key.layer: facts.layout.row_shape
        for key, facts in reversed([*diagnosis.tensors.items()])
        if key.kind == "activation"
    }
    by_layer: dict[str, Findings] = {}
    for key, found in findings.items():
        by_layer.setdefault(key.layer, {})[key] = found
    survey = []
    for name, layer in names.items():
        own = {key: tallies[key] for key in by_layer[layer] if key in tallies}
        rows = report_rows(0, {name: layer}, by_layer[layer], own, samples=2)
        if any(row.status != "skipped" and row.tensor.startswith("gradient") for row in rows):
            # One output that has no gradient, such as an LSTM's cell state, does not count against the others.
            rows = [row for row in rows if row.cause not in ("unused_output", "not_float")]
        worst = max(rows, key=lambda row: (_STATUSES.index(row.status), len(row.cause)))
        causes = dict.fromkeys(cause for row in (worst, *rows) for cause in row.cause.split(",") if cause)
        survey.append(
            {
                "layer": name,
                "type": type(setup.layers[layer]).__name__,
                "shape": list(shapes[layer]) if layer in shapes else None,
                "calls": worst.calls,
                "plain_hook": "fails" if causes else "works",
                "status": worst.status,
                "cause": ",".join(causes),
                "detail": "It runs for some samples only." if worst.status == "partial" else worst.detail,
                "fix": worst.fix,
            }
        )
    return survey


def survey_hooks(run: Run) -> list[dict[str, Any]]:
    setup = Setup(run.config, Supplied())
    with setup.working():
        batch = setup.dry.batch(setup.dry.examples[: 2 if setup.layers.model.training else 1])
        with setup.dry.session(graph=True):
            hooks = find_hooks(setup.layers.model, batch.args, **batch.kwargs)
    return [hook._asdict() for hook in hooks]
