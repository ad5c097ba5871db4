"""Compare hookrun with plain PyTorch, given each sample alone, on a small model of many timm and transformers families.

    python benchmarks/census.py [FAMILY ...] [--part timm|transformers] [--keep FOLDER]

Each model gets one verdict for each check, the worst over its layers and samples:

    right           every row equals the reference
    false alarm     so it does, but has a warning that is not true, or the audit had to mend it
    refused         hookrun raised BadInput, skipped the tensor, or warned of a row that differs
    silently wrong  a row differs and has no warning
    crashed         anything else was raised

A reduce is asked only of the layers where it makes sense.
Prints the totals and the exceptions. Exits 1 if anything is silently wrong or crashed.
"""

import argparse
import io
import json
import logging
import sys
import tempfile
import time
import warnings
from collections import Counter
from contextlib import redirect_stderr
from pathlib import Path
from typing import NamedTuple

import census_timm
import census_transformers
import torch
from census_reference import LeftOut, reference

import hookrun
from hookrun.common.causes import CAUSES

PARTS = {"timm": census_timm, "transformers": census_transformers}
OUTCOMES = ("right", "false alarm", "refused", "silently wrong", "crashed")  # the worst comes last
RIGHT, FALSE_ALARM, REFUSED, WRONG, CRASHED = OUTCOMES
TOLERANCE = 1e-3
REDUCES = ("mean", "max", "cls", "last", "pool:2", "norm")


class Verdict(NamedTuple):
    outcome: str
    detail: str = ""


def worst(verdicts):
    return max(verdicts, key=lambda verdict: OUTCOMES.index(verdict.outcome))


def rms(tensor):
    return float(tensor.double().square().mean().sqrt())


def error(got, want, floor=0.0):
    """Relative, by norm. Axes of size 1 do not count."""
    got, want = got.squeeze(), want.squeeze()
    if got.shape != want.shape or not got.isfinite().all():
        return float("inf")
    return rms(got - want) / max(rms(want), floor, 1e-30)


def right_forms(subject, truth, tensor, sample, how):
    """The ways in which a row may hold the reference's tensor."""
    if how != "none":
        return [truth.layout.reduce(truth.layout.row(tensor, sample), how)]
    if truth.layout:  # padding that a sample has even alone may be kept or cut
        return [tensor, truth.layout.row(tensor, sample)]
    forms = [tensor.movedim(axis, 0) for axis in range(tensor.ndim)]  # an axis that holds the samples too comes first
    for real in (lengths[sample] for lengths in subject.own_padding):
        forms += [tensor.narrow(axis, 0, real) for axis, size in enumerate(tensor.shape) if size > real]
    return forms


def difference(subject, truth, kind, how, array):
    """What is wrong with the first row that differs."""
    tolerance = subject.gradient_tolerance if kind == "gradient" else TOLERANCE
    for sample, tensor in enumerate(getattr(truth, kind)):
        got, forms = torch.as_tensor(array.row(sample)), right_forms(subject, truth, tensor, sample, how)
        # A mean can cancel down to rounding, as that of a gradient before a norm does, and so can a whole gradient.
        floor = max(1e-2 * rms(tensor), 1e-4 if kind == "gradient" and rms(tensor) < 1e-7 else 0)
        least = min(error(got, form, floor) for form in forms)
        if least > tolerance:
            shapes = f"{tuple(got.shape)} for {tuple(forms[0].shape)}"
            return f"row {sample} is " + (shapes if least == float("inf") else f"off by {least:.0e}")
    return None


def judge(subject, results, layer, truth, kind, how):
    rows = [row for row in results.report if row["layer"] == layer and row["tensor"] in (kind, kind + truth.path)]
    if not rows:
        return Verdict(WRONG, f"{layer}: the report has no row for its {kind}")
    causes = {cause for cause in rows[0]["cause"].split(",") if cause and not CAUSES[cause].repaired}
    said = f"{layer} {kind}: {rows[0]['cause']}: {rows[0]['detail']}"
    is_zero = kind == "gradient" and not any(gradient.any() for gradient in truth.gradient)
    if rows[0]["status"] == "skipped":
        if causes == {"unused_output"}:  # a claim that the gradient is zero, which `strict` lets pass
            return Verdict(RIGHT) if is_zero else Verdict(WRONG, f"{said}, but the target depends on it")
        return Verdict(REFUSED, f"{said} (skipped)")
    if fault := difference(subject, truth, kind, how, results[layer][rows[0]["tensor"]]):
        return Verdict(REFUSED, said) if causes else Verdict(WRONG, f"{layer} {kind}: {fault}")
    stored = (right_forms(subject, truth, each, sample, how)[0] for sample, each in enumerate(truth.gradient))
    true_warnings = subject.true_warnings | (set() if any(each.any() for each in stored) else {"zero_gradient"})
    alarms = causes | {"recomputed"}.intersection(rows[0]["cause"].split(","))
    return Verdict(FALSE_ALARM, said) if alarms - true_warnings else Verdict(RIGHT)


def judge_targets(results, targets):
    """The target has no row in the report, so a warning on any row counts for it."""
    if "target" not in results.samples:
        return Verdict(REFUSED, "no target is stored")
    off = error(torch.as_tensor(results.samples["target"][:]), torch.stack(targets), floor=0.1)
    if off <= TOLERANCE:
        return Verdict(RIGHT)
    causes = {cause for row in results.report for cause in row["cause"].split(",") if cause}
    warned = any(not (CAUSES[cause].repaired or CAUSES[cause].passes_strict) for cause in causes)
    return Verdict(REFUSED if warned else WRONG, f"samples/target is off by {off:.0e}")


def check(subject, truths, targets, reduces):
    """The verdicts of one pass, which sweeps over `reduces`, by check."""
    # Where there is no padding, a gradient is reduced just as its activation is.
    kinds = ("activation", "gradient") if "none" in reduces or isinstance(subject.data, dict) else ("activation",)
    checks = {kind: ("none", [kind]) for kind in kinds} if "none" in reduces else {how: (how, kinds) for how in reduces}
    keys = {"layers": list(truths)} | ({"target": subject.target} if "gradient" in kinds else {"hook": "forward"})
    keys |= {"sweep": {"reduce": reduces}} if len(reduces) > 1 else {"reduce": reduces[0]}
    keys["precision"] = "float64" if next(subject.model.parameters()).dtype == torch.float64 else "float32"
    with tempfile.TemporaryDirectory() as folder:
        try:
            with redirect_stderr(io.StringIO()):
                results = hookrun.run(subject.model, subject.data, output=Path(folder) / "census.h5", **keys)
        except hookrun.BadInput as refused:
            if len(reduces) > 1:  # one refusal ends the sweep
                return {k: v for how in reduces for k, v in check(subject, truths, targets, [how]).items()}
            return dict.fromkeys(checks, Verdict(REFUSED, str(refused)))
        except Exception as raised:
            return dict.fromkeys(checks, Verdict(CRASHED, repr(raised)))
        with results:
            runs = dict(zip(reduces, results, strict=True))
            verdicts = {
                name: worst(judge(subject, runs[how], *layer, kind, how) for layer in truths.items() for kind in some)
                for name, (how, some) in checks.items()
            }
            return verdicts | ({"target": judge_targets(runs["none"], targets)} if "none" in runs else {})


def examine(name, build, seed):
    """Reduces that suit the same layers share a pass."""
    torch.manual_seed(seed)
    subject = build()
    truths, targets = reference(subject, f"{name} {seed}")
    passes = {}
    for how in REDUCES:
        layers = tuple(layer for layer, truth in truths.items() if truth.layout and truth.layout.applies(how))
        passes.setdefault(layers, []).append(how)
    passes.pop((), None)
    verdicts = check(subject, truths, targets, ["none"])
    for layers, reduces in passes.items():
        verdicts |= check(subject, {layer: truths[layer] for layer in layers}, targets, reduces)
    return verdicts


def kept(path):
    """The verdicts that an earlier census left."""
    return {name: Verdict(*each) for name, each in json.loads(path.read_text()).items()} if path.exists() else {}


def print_summary(found, left_out):
    print(f"| library | models | checks | {' | '.join(OUTCOMES)} |\n|---|{'---:|' * (len(OUTCOMES) + 2)}")
    for part in dict.fromkeys(part for part, _ in found):
        models = [verdicts for (its_part, _), verdicts in found.items() if its_part == part]
        counts = Counter(verdict.outcome for verdicts in models for verdict in verdicts.values())
        print(f"| {part} | {len(models)} | {counts.total()} | {' | '.join(str(counts[each]) for each in OUTCOMES)} |")
    for outcome in reversed(OUTCOMES[1:]):
        exceptions = {}
        for model, verdicts in found.items():
            for name, verdict in verdicts.items():
                if verdict.outcome == outcome:
                    exceptions.setdefault(("/".join(model), " ".join(verdict.detail.split())[:240]), []).append(name)
        if exceptions:
            print(f"\n{outcome.capitalize()}:\n")
        for (model, detail), names in exceptions.items():
            print(f"- {model} ({', '.join(names)}): {detail}")
    if left_out:
        print("\nLeft out:\n", *(f"- {'/'.join(model)}: {reason}" for model, reason in left_out.items()), sep="\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("families", nargs="*", metavar="FAMILY", help="such as resnet, t5, gpt2:left or timm/beit")
    parser.add_argument("--part", choices=PARTS, help="one library alone")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep verdicts here; rerun only the exceptions")
    parser.add_argument("--totals", action="store_true", help="run nothing, and sum up what is kept")
    parser.add_argument("--seed", type=int, default=0, help="of the weights, the data and the choice of layers")
    options = parser.parse_args()
    for library in ("hookrun", "timm", "transformers"):
        logging.getLogger(library).setLevel(logging.ERROR)
    warnings.simplefilter("ignore")

    parts = [options.part] if options.part else PARTS
    builders = {(part, name): build for part in parts for name, build in PARTS[part].families().items()}
    names = {model: {model[1], "/".join(model)} for model in builders}
    if unknown := set(options.families).difference(*names.values()):
        parser.error(f"no such family: {', '.join(sorted(unknown))}")
    models = [model for model in builders if not options.families or names[model] & set(options.families)]

    found, left_out = {}, {}
    for model in models:
        start, path = time.process_time(), options.keep and options.keep / f"{'-'.join(model)}-{options.seed}.json"
        if (earlier := path and kept(path)) and (options.totals or worst(earlier.values()).outcome == RIGHT):
            found[model] = earlier
        if model in found or options.totals:
            continue
        try:
            found[model] = examine(model[1], builders[model], options.seed)
        except LeftOut as reason:
            left_out[model] = str(reason)
        except Exception as raised:
            found[model] = {"census": Verdict(CRASHED, repr(raised))}
        if path and model in found:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(found[model]))
        notable = [f"{name} {v.outcome}" for name, v in found.get(model, {}).items() if v.outcome in OUTCOMES[1:]]
        line = "left out" if model in left_out else ", ".join(notable) or "ok"
        print(f"{'/'.join(model)} ({time.process_time() - start:.1f} s): {line}", file=sys.stderr, flush=True)
    print_summary(found, left_out)
    return int(any(v.outcome in (WRONG, CRASHED) for verdicts in found.values() for v in verdicts.values()))


if __name__ == "__main__":
    sys.exit(main())
