"""A job's passes, each built and checked before any of them starts."""

import json
import zlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from hookrun.common.messages import RunLabels, some
from hookrun.common.records import PassRecord
from hookrun.common.schema import Run
from hookrun.errors import BadInput, HookrunError, RunFailed
from hookrun.runner.bench import Supplied
from hookrun.runner.passes import Pass
from hookrun.runner.requests import group_runs
from hookrun.store.disk import to_json

# What a run's tensors depend on: `config`, and the digests of the weights, the user's code and the data.
Fingerprint = dict[str, Any]

_MODEL_BUDGET = 2 << 30  # bytes of models that wait in memory for their turn; the others are built again
_INCIDENTAL = ("device", "batch_size", "workers", "shards", "shard", "output", "overwrite", "strict")
_MOVABLE = ("dataset.path", "dataset.root", "model.checkpoint")  # the digests stand for what these lead to


@dataclass
class PlannedPass:
    runs: list[Run]
    built: Pass
    command: str = ""

    def __post_init__(self) -> None:
        indices = [run.index for run in self.runs]
        self.name = f"{indices[0]}-{zlib.crc32(str(indices).encode()):08x}"
        self.digests = self.built.digests | {"data": self.built.samples.fingerprint()}
        behaviour = {"example": self.built.example_sketch}
        self.origins = {run.index: {**config_origin(run), **self.digests, **behaviour} for run in self.runs}

    @property
    def samples(self) -> int:
        return self.built.record.samples

    @property
    def sample_bytes(self) -> int:
        return sum(size for key, size in self.built.record.row_bytes.items() if key.group != "previews")

    @property
    def skips_unreadable(self) -> bool:
        return self.runs[0].config.dataset.on_error == "skip"

    def record(self) -> PassRecord:
        """With each run's origin in its provenance, by which a finished file is recognised."""
        record = self.built.record
        runs = [
            replace(run, provenance={**run.provenance, "command": self.command, "job": self.origins[run.index]})
            for run in record.runs
        ]
        return replace(record, runs=runs)


@dataclass
class Plan:
    runs: Sequence[Run]
    passes: list[PlannedPass]
    failures: list[tuple[Sequence[Run], HookrunError]]

    def origins(self) -> list[Fingerprint]:
        """In the runs' order. Of a pass that could not be built, only the config is known."""
        known = {index: origin for planned in self.passes for index, origin in planned.origins.items()}
        return [known.get(run.index) or config_origin(run) for run in self.runs]

    def failure(self) -> HookrunError:
        """The failures, as one error."""
        if len(self.failures) == 1 and len(self.failures[0][0]) == len(self.runs):
            return self.failures[0][1]
        lines = [f"{self.name_runs(runs)} failed: {error}" for runs, error in self.failures[:10]]
        if self.failures[10:]:
            lines.append(f"{len(self.failures) - 10} more passes failed.")
        kind = BadInput if all(isinstance(error, BadInput) for _, error in self.failures) else RunFailed
        return kind("\n".join(lines))

    def name_runs(self, runs: Sequence[Run]) -> str:
        """Such as `Run 2 (seed=1)`, with the overrides that tell these runs from the others."""
        label = RunLabels(self.runs)(*runs)
        return f"Run{'s' * (len(runs) > 1)} {some((run.index for run in runs), 6)}" + f" ({label})" * bool(label)


def prepare(runs: Sequence[Run], supplied: Supplied, command: str, keep_models: bool) -> Plan:
    """Raises BadInput for any run's fault. A pass that fails for another reason does not hold up the rest."""
    plan, held = Plan(runs, [], []), 0
    groups = group_runs(runs)
    for group in groups:
        try:
            built = Pass(group, supplied)
        except RunFailed as error:
            plan.failures.append((group, error.with_traceback(None)))
            continue
        except BadInput as error:
            if len(groups) == 1:
                raise
            raise BadInput(f"{plan.name_runs(group)}: {error}") from error
        if keep_models and (not plan.passes or held + built.model_bytes <= _MODEL_BUDGET):
            held += built.model_bytes
        else:
            built.release()
        plan.passes.append(PlannedPass(group, built, command))
    return plan


def config_origin(run: Run) -> Fingerprint:
    flat: dict[str, Any] = {}
    for key, value in asdict(run.config).items():
        is_group = key in ("model", "dataset", "preprocess", "modes")
        flat |= {f"{key}.{name}": item for name, item in value.items()} if is_group else {key: value}
    decisive = {key: value for key, value in flat.items() if key not in _INCIDENTAL + _MOVABLE}
    return {"config": json.loads(to_json(decisive))}
