"""Every key that a user can set. `hookrun.config` validates the values; the layers below trust them."""

from dataclasses import dataclass, field
from typing import Any

TENSORS = ("input", "activation", "gradient", "input_gradient", "attention", "attention_gradient")


@dataclass
class ModelConfig:
    _target_: str | None = None
    name: str | None = None
    factory: str | None = None
    kwargs: dict[str, Any] = field(default_factory=dict)
    checkpoint: str | None = None
    pretrained: bool | str = "auto"
    trust_remote_code: bool = False


@dataclass
class DatasetConfig:
    _target_: str | None = None
    path: str | None = None
    limit: int | None = None
    root: str | None = None
    input_column: str | None = None
    label_column: str | None = None
    classes: Any = None
    name: str | None = None
    split: str | None = None
    factory: str | None = None
    kwargs: dict[str, Any] = field(default_factory=dict)
    max_length: int | None = None
    shape: list[int] | None = None
    on_error: str = "stop"


@dataclass
class PreprocessConfig:
    size: Any = None
    resize: Any = None
    mean: Any = None
    std: Any = None
    interpolation: str | None = None
    factory: str | None = None


@dataclass
class Modes:
    eval: bool = True
    no_grad: bool | str = "auto"
    fast_path: bool | str = "auto"
    force_grad: bool = False


@dataclass
class Config:
    model: ModelConfig = field(default_factory=ModelConfig)
    dataset: DatasetConfig = field(default_factory=DatasetConfig)
    preprocess: PreprocessConfig = field(default_factory=PreprocessConfig)
    layers: Any = None  # validated to a list of patterns, empty when unset
    hook: dict[str, list[str]] = field(default_factory=dict)  # each chosen hook, with the TENSORS that it stores
    modes: Modes = field(default_factory=Modes)
    target: int | str = "predicted"
    reduce: str = "none"
    axes: Any = None  # validated to a list of axis names, empty when unset
    attribution: Any = None  # validated to a list of method names
    attribution_options: dict[str, Any] = field(default_factory=dict)  # keyword arguments, by method
    metrics: Any = None  # validated to a list of metric names
    device: str = "auto"
    precision: str = "float32"
    tf32: bool = False
    dtype: str = "auto"  # validated to float64 under precision=float64, else to float32
    compression: str = "none"
    batch_size: int | str = "auto"
    workers: int | str = "auto"
    seed: int = 0
    shards: int = 1
    shard: int | None = None
    output: str | None = None  # validated to a path
    overwrite: bool = False
    strict: bool = False

    @property
    def tensors(self) -> tuple[str, ...]:
        """The kinds of tensor that the hooks store."""
        kinds = {kind for stored in self.hook.values() for kind in stored}
        if self.modes.no_grad is True:
            kinds.discard("attention_gradient")
        return tuple(kind for kind in TENSORS if kind in kinds)


@dataclass(frozen=True)
class Run:
    """One point of a sweep. A single run is a sweep of one."""

    index: int
    overrides: tuple[str, ...]  # as typed, with each sweep narrowed to this run's value
    config: Config
    yaml: str  # the resolved config, which hookrun runs as it is
