"""What each run asks of a pass, and which runs can share one."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from hookrun.attribution.methods import Method
from hookrun.common.records import Key, RunRecord
from hookrun.common.schema import Config, Run

# Runs that differ only in these see the same forward and backward pass.
_PER_RUN = ("layers", "hook", "reduce", "dtype", "compression", "attribution", "strict")


def group_runs(runs: Sequence[Run]) -> list[list[Run]]:
    groups: dict[str, list[Run]] = {}
    for run in runs:
        shared = {key: value for key, value in asdict(run.config).items() if key not in _PER_RUN}
        groups.setdefault(json.dumps(shared, sort_keys=True, default=str), []).append(run)
    return list(groups.values())


@dataclass(frozen=True)
class Form:
    """How a run stores its tensors."""

    reduce: str
    dtype: str
    compression: str

    @classmethod
    def of(cls, config: Config) -> "Form":
        return cls(config.reduce, config.dtype, config.compression)

    def __str__(self) -> str:
        return f"{self.reduce}-{self.dtype}-{self.compression}"


@dataclass
class Request:
    run: Run
    layers: dict[str, str]  # the name to store under, to `Key.layer`
    tensors: tuple[str, ...]
    methods: tuple[Method, ...]

    def __post_init__(self) -> None:
        self.form = Form.of(self.run.config)
        self.kinds = self.tensors + tuple(method.stored_name for method in self.methods)
        self._own_layers = {"", *self.layers.values()}

    def record(self, provenance: dict[str, Any]) -> RunRecord:
        run, form, provenance = self.run, self.form, provenance | {"layers": list(self.layers)}
        return RunRecord(
            run.index, run.overrides, run.yaml, provenance, self.layers, self.kinds, str(form), form.compression
        )

    def wants(self, key: Key) -> bool:
        return key.kind in self.kinds and key.layer in self._own_layers
