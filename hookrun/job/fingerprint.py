"""What a run's tensors depend on, and whether what is on the disk came from the same job."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import is_dataclass, replace
from pathlib import Path
from typing import Any

from hookrun.common.messages import count
from hookrun.common.records import NO_LABEL, Identity, PassRecord, storable
from hookrun.common.schema import NOT_IN_FINGERPRINT, Config, Run, as_values
from hookrun.data import Samples
from hookrun.errors import BadInput
from hookrun.runner.plan import Pass, Plan
from hookrun.store import RunResults, open_results
from hookrun.store.disk import to_json
from hookrun.store.work import PassFolder

# What a run's tensors depend on: `config`, and the digests of the weights, the user's code and the data.
Fingerprint = dict[str, Any]

_ROWS_AT_ONCE = 4096
_DIGESTS = {
    "weights": "the model's weights differ",
    "target": "the target function differs",
    "attribution": "an attribution function, or a file among its options, was edited",
    "reduce": "the function of `reduce` differs",
    "edit": "an edit's function, vector or second dataset differs",
    "code": "the file of the model's factory, or of the preprocessing, was edited",
    "data": "the data differs: samples were added, removed, renamed or changed",
}


def config_fingerprint(run: Run) -> Fingerprint:
    """What is known of a run before its model is built."""
    flat: dict[str, Any] = {}
    for key, value in as_values(run.config).items():
        is_section = is_dataclass(getattr(run.config, key))
        flat |= {f"{key}.{name}": item for name, item in value.items()} if is_section else {key: value}
    return {"config": json.loads(to_json({key: value for key, value in flat.items() if key not in NOT_IN_FINGERPRINT}))}


def pass_fingerprints(planned: Pass) -> dict[int, Fingerprint]:
    """By the index of each run."""
    found = {}
    for run, record, sketch in zip(planned.runs, planned.record.runs, planned.sketches, strict=True):
        provenance = record.provenance
        found[run.index] = config_fingerprint(run) | {
            "weights": provenance["weights_sha256"],
            "reduce": provenance["reduce_sha256"],
            "target": provenance["target_sha256"],
            "attribution": provenance["attribution_sha256"],
            "code": [provenance["model"].get(f"{key}_sha256") for key in ("factory", "preprocess_factory")],
            "edit": provenance["edit_sha256"],
            "sources": provenance["sources_sha256"],
            "data": planned.setup.samples.fingerprint(),
            "example": sketch,
        }
    return found


def fingerprints(plan: Plan) -> list[Fingerprint]:
    """In the runs' order. Of a pass that could not be planned, only the config is known."""
    known = {index: found for planned in plan.passes for index, found in pass_fingerprints(planned).items()}
    return [known.get(run.index) or config_fingerprint(run) for run in plan.runs]


def stamped_record(planned: Pass, command: str) -> PassRecord:
    """With each run's fingerprint in its provenance, by which a finished file is recognised."""
    known, record = pass_fingerprints(planned), planned.record
    stamp = {"command": command, "swept": list(planned.runs[0].swept)}
    runs = [replace(run, provenance=run.provenance | stamp | {"job": known[run.index]}) for run in record.runs]
    return replace(record, runs=runs)


def fingerprints_differ(
    old: Sequence[Fingerprint], new: Sequence[Fingerprint], ignoring: Iterable[str] = ()
) -> str | None:
    """The first difference, as a clause. What is known of only one side does not count."""
    if len(old) != len(new):
        return f"it has {count(len(old), 'run')}, and this job has {len(new)}"
    for index, (was, now) in enumerate(zip(old, new, strict=True)):
        where = f" in run {index}" if len(new) > 1 else ""
        for key, value in now["config"].items() if to_json(was["config"]) != to_json(now["config"]) else ():
            if key not in ignoring and to_json(before := was["config"].get(key, value)) != to_json(value):
                return f"{key} was {_shown(key, before)} and is now {_shown(key, value)}{where}"
        for key, clause in _DIGESTS.items():
            if key not in ignoring and key in was and key in now and was[key] != now[key]:
                return clause + where
        if "example" not in ignoring and not behaves_alike(was, now):
            return f"the first sample's tensors differ{where}, so the model's code or the target function has changed"
    return None


def behaves_alike(was: Fingerprint, now: Fingerprint) -> bool:
    if "example" not in was or "example" not in now:
        return True
    before, after = was["example"], now["example"]
    return len(before) == len(after) and all(abs(a - b) < 1e-3 for a, b in zip(before, after, strict=True))


def _shown(key: str, value: object) -> str:
    if value in (None, []):
        return "unset"
    return to_json(list(value) if key == "hook" and isinstance(value, dict) else value).replace('"', "")[:120]


def file_differs(output: Path, runs: Sequence[Fingerprint], passes: Sequence[Pass] = ()) -> str | None:
    """Why a finished file is not this job's. The samples of `passes` are read and compared too."""
    try:
        with open_results(output) as results:
            difference = fingerprints_differ([run.provenance["job"] for run in results.runs], runs)
            for planned in passes:
                difference = difference or _samples_differ(planned, stored_samples(results.runs[planned.runs[0].index]))
            return difference
    except (BadInput, KeyError, TypeError, AttributeError):
        return "it is not a results file that this hookrun can read"


def work_differs(planned: Pass, folder: PassFolder) -> str | None:
    """Whether a sample has changed since its rows were computed."""
    finished = (pair for s in folder.segments() for pair in zip(s.indices, s.identities(), strict=True))
    return _samples_differ(planned, finished)


def _samples_differ(planned: Pass, finished: Iterable[tuple[int, Identity]]) -> str | None:
    for _, (name, _, _) in changed_samples(planned.setup.samples, finished):
        return f"the data differs: the sample {name!r} has changed"
    return None


def with_its_weights(config: Config, run: RunResults) -> Config:
    """A run whose weights were random is built so again, though pretrained ones may now be at hand."""
    if run.provenance.get("weights") == "random" and config.model.pretrained == "auto":
        return replace(config, model=replace(config.model, pretrained=False))
    return config


def stored_positions(run: RunResults) -> list[int]:
    """Where in the dataset each of the file's rows came from."""
    return [index for index in range(len(run.samples.id) + len(run.unreadable)) if index not in run.unreadable]


def stored_samples(run: RunResults) -> Iterator[tuple[int, Identity]]:
    samples, positions = run.samples, stored_positions(run)
    for start in range(0, len(positions), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        ids = samples.id[rows]
        labels = samples.label[rows].tolist() if "label" in samples else [None] * len(ids)
        yield from zip(positions[rows], zip(ids, labels, samples.digest[rows], strict=True), strict=True)


def changed_samples(samples: Samples, stored: Iterable[tuple[int, Identity]]) -> Iterator[tuple[int, Identity]]:
    return ((index, was) for index, was in stored if index >= len(samples) or not is_same(was, samples.identify(index)))


def is_same(was: Identity, now: Identity) -> bool:
    (name, label, digest), (new_name, new_label, new_digest) = was, now
    # Batches in which no sample had a label store none, and are NaN if other batches did.
    same_label = label is None or label != label or label == (NO_LABEL if new_label is None else new_label)
    return storable(name) == storable(new_name) and same_label and digest == new_digest
