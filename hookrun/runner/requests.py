"""What each run asks of a pass, and which runs can share one."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass

from hookrun.records import Key
from hookrun.schema import TENSORS, Config, Run

# Runs that differ only in these see the same forward and backward pass.
_PER_RUN = ("layers", "hook", "reduce", "dtype", "compression", "attribution", "strict")


def group_runs(runs: Sequence[Run]) -> list[list[Run]]:
    groups: dict[str, list[Run]] = {}
    for run in runs:
        shared = {key: value for key, value in asdict(run.config).items() if key not in _PER_RUN}
        groups.setdefault(json.dumps(shared, sort_keys=True, default=str), []).append(run)
    return list(groups.values())


def hook_kinds(config: Config) -> tuple[str, ...]:
    """The kinds of tensor that the run's hooks store."""
    kinds = {kind for stored in config.hook.values() for kind in stored}
    if config.modes.no_grad is True:
        kinds.discard("attention_gradient")
    return tuple(kind for kind in TENSORS if kind in kinds)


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
    methods: tuple[str, ...]  # by the names that their maps are stored under

    def __post_init__(self) -> None:
        self.form = Form.of(self.run.config)
        self._own_layers = {"", *self.layers.values()}

    def wants(self, key: Key) -> bool:
        return key.kind in self.tensors + self.methods and key.layer in self._own_layers
