"""Every key that a user can set, each declared once: its default, its check, its line in `--help`, and its traits.

`hookrun.config` runs the checks. The layers below it trust the values.
"""

import copy
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, fields, is_dataclass
from enum import Flag, auto
from typing import Any

from hookrun.common import checks
from hookrun.common.checks import Check, InvalidValue, either, flag, list_of, one_of, one_or_list, whole
from hookrun.common.messages import did_you_mean
from hookrun.common.targets import check_target

TENSORS = ("input", "activation", "gradient", "input_gradient", "attention", "attention_gradient")
AXES = ("channel", "time", "depth", "height", "width", "token", "feature", "head", "query", "key", "window")
WEIGHT_GRADIENT = "weight_gradient"  # which a hook may store too, though no layer passes it on
STATS = ("mean", "std", "max", "active", "top")
METRICS = ("deletion", "insertion", "randomization")
# Each of `attribution.methods`, which imports torch, with the checks of its options.
METHODS: dict[str, dict[str, Check]] = {
    "gradcam": {},
    "gradcam_pp": {},
    "hirescam": {},
    "layercam": {},
    "grad_x_activation": {},
    "saliency": {},
    "input_x_gradient": {},
    "smoothgrad": {"samples": whole(1), "noise": checks.positive},
    "integrated_gradients": {"steps": either(one_of("auto"), whole(1)), "baseline": either(checks.number, checks.path)},
    "rollout": {"tower": one_of("picture", "text")},
    "attention_relevance": {"tower": one_of("picture", "text")},
}


class Trait(Flag):
    """How a key is read, and what its value means to a job."""

    NONE = 0
    # These four are read as typed: neither YAML nor Hydra may turn `1.10` into 1.1, or choke on `(`.
    PATH = auto()
    FUNCTION = auto()
    NAME = auto()
    NAME_LIST = auto()
    TEXT = PATH | FUNCTION | NAME | NAME_LIST

    LIST = auto()  # takes several values at once, and is empty when unset
    GROUP = auto()  # `key=NAME` chooses configs/key/NAME.yaml
    JOB_WIDE = auto()  # holds for the whole job and its one file, so it cannot be swept
    PER_RUN = auto()  # runs that differ only in such keys share a pass over the data
    INCIDENTAL = auto()  # changes no tensor, so a job may resume under another value
    MOVABLE = auto()  # a path that may change, since the fingerprint holds a digest of what it leads to
    NOT_STORED = auto()  # left out of the config in the results file, so that a rerun does not replace the file


@dataclass(frozen=True)
class Declaration:
    check: Check | None  # None for a section, whose own keys are checked
    help: str  # empty for a key that `--help` leaves out
    traits: Trait


def key(default: Any, check: Check, help: str, traits: Trait = Trait.NONE) -> Any:
    """Declare a key, as the field of a dataclass."""
    return field(default_factory=lambda: copy.copy(default), metadata={"key": Declaration(check, help, traits)})


def choice(*options: str, traits: Trait = Trait.NONE) -> Any:
    """Declare a key that takes one of `options`, the first by default."""
    return key(options[0], one_of(*options), ", ".join(options), traits)


def names(help: str, traits: Trait = Trait.NONE) -> Any:
    """Declare a key that takes a list of names or patterns, which are read as typed."""
    return key(None, list_of(checks.text, distinct=True), help, Trait.NAME_LIST | Trait.LIST | traits)


def section(keys: type, help: str, traits: Trait = Trait.NONE) -> Any:
    """Declare a key that holds a dataclass of further keys."""
    return field(default_factory=keys, metadata={"key": Declaration(None, help, traits)})


_AUTO = one_of("auto")
_SIDES = one_or_list(whole(1, 10_000), range(1, 4))
_INTERPOLATIONS = ("nearest", "bilinear", "bicubic", "box", "hamming", "lanczos")


def _output(value: Any) -> str:
    path = checks.path(value)
    if path.endswith(("/", os.sep)) or os.path.isdir(path):
        raise InvalidValue("a file, not a folder", f" Type output={os.path.join(path, 'results.h5')}")
    return path


def _classes(value: Any) -> Any:
    if isinstance(value, dict):
        if {str(index) for index in value.values()} != set(map(str, range(len(value)))):
            raise InvalidValue("names with their indices, counted from 0 without a gap")
        value = sorted(value, key=lambda name: int(value[name]))
    return one_or_list(checks.text, range(1, 100_001))(value)


def _sized_reduction(value: Any) -> str:
    name, _, size = str(value).strip().lower().partition(":")
    if not re.fullmatch("[0-9]{1,9}", size) or not 1 <= int(size) <= {"pool": 256, "project": 1 << 20}.get(name, 0):
        raise InvalidValue("pool:SIDE (1 to 256), project:SIZE (1 to 1048576)")
    return f"{name}:{int(size)}"


def names_function(reduce: str) -> bool:
    """Whether a value of `reduce` is `file.py:fn`."""
    return ":" in reduce and not reduce.rpartition(":")[2].isdecimal()


def _hooks(value: Any) -> dict[str, list[str]]:
    return {
        name: list_of(one_of(*TENSORS, WEIGHT_GRADIENT))(tensors) for name, tensors in checks.mapping(value).items()
    }


def _options(value: Any) -> dict[str, Any]:
    return {method: dict(checks.mapping(options)) for method, options in checks.mapping(value).items()}


@dataclass
class ModelConfig:
    _target_: str | None = key(None, checks.text, "")
    name: str | None = key(None, checks.text, "its name in timm, torchvision or hf", Trait.NAME)
    factory: str | None = key(None, checks.function, "file.py:fn, which returns the model", Trait.FUNCTION)
    kwargs: dict[str, Any] = key({}, checks.mapping, "passed to the constructor")
    checkpoint: str | None = key(None, checks.path, "weights to load", Trait.PATH | Trait.MOVABLE)
    checkpoint_key: str | None = key(None, checks.text, "which of its sets of weights, such as ema", Trait.NAME)
    adapter: str | None = key(
        None, checks.path, "a peft adapter, such as a LoRA, for an hf model", Trait.PATH | Trait.MOVABLE
    )
    pretrained: bool | str = key("auto", either(_AUTO, flag), "auto, true, false")
    trust_remote_code: bool = key(False, flag, "false; true runs the code that an hf model ships")


@dataclass
class DatasetConfig:
    _target_: str | None = key(None, checks.text, "")
    path: str | None = key(None, checks.path, "a folder or a file; usually enough alone", Trait.PATH | Trait.MOVABLE)
    limit: int | None = key(None, whole(1), "keeps N samples")
    pick: str = key("first", one_of("first", "random", "per_class"), "first, random, per_class: which N")
    where: str | None = key(None, checks.text, "a condition on columns, such as split=='test'", Trait.NAME)
    root: str | None = key(None, checks.path, "where a manifest's relative paths start", Trait.PATH | Trait.MOVABLE)
    input_column: str | None = key(None, checks.text, "a table's column of inputs", Trait.NAME)
    label_column: str | None = key(None, checks.text, "a table's column of labels", Trait.NAME)
    classes: Any = key(None, _classes, "the class names, in the order of their numbers", Trait.NAME_LIST)
    name: str | None = key(None, checks.text, "of a torchvision dataset", Trait.NAME)
    split: str | None = key(None, checks.text, "of a torchvision dataset, or of a folder of tables", Trait.NAME)
    factory: str | None = key(None, checks.function, "file.py:fn, which returns your Dataset", Trait.FUNCTION)
    kwargs: dict[str, Any] = key({}, checks.mapping, "passed to the factory")
    max_length: int | None = key(None, whole(1), "cuts each text to this many tokens")
    window: int | None = key(None, whole(1), "cuts each text into windows of this many tokens")
    stride: int | None = key(None, whole(1), "the tokens from one window's start to the next; unset, no overlap")
    chat: bool | str = key("auto", either(_AUTO, flag), "auto, true, false: the tokenizer's chat template")
    pair_column: str | None = key(None, checks.text, "a table's column of second sentences", Trait.NAME)
    decoder_column: str | None = key(None, checks.text, "a table's column of the decoder's texts", Trait.NAME)
    shape: list[int] | None = key(None, list_of(whole(1)), "of one synthetic sample")
    on_error: str = choice("stop", "skip")


@dataclass
class PreprocessConfig:
    size: Any = key(None, _SIDES, "the centre crop")
    resize: Any = key(None, _SIDES, "the shorter side, before the crop")
    mean: Any = key(None, one_or_list(checks.number, range(1, 65)), "one number, or one a channel")
    std: Any = key(None, one_or_list(checks.positive, range(1, 65)), "one number, or one a channel")
    interpolation: str | None = key(None, one_of(*_INTERPOLATIONS), ", ".join(_INTERPOLATIONS))
    sample_rate: int | None = key(None, whole(100, 768_000), "in Hz, for a model of sound that names none")
    seconds: float | None = key(None, checks.positive, "keeps the start of each sound")
    language: str | None = key(None, checks.text, "en; what Whisper's decoder is told to write", Trait.NAME)
    frames: int | None = key(None, whole(1, 4096), "how many of a video's frames; the model's own number, or 16")
    frame_step: int | None = key(None, whole(1), "takes every Nth frame from the middle; unset, they span the video")
    factory: str | None = key(None, checks.function, "file.py:fn, which returns your own transform", Trait.FUNCTION)


@dataclass
class GenerateConfig:
    max_new_tokens: int | None = key(None, whole(1, 1_000_000), "unset, nothing is generated")
    temperature: float = key(0.0, checks.not_negative, "0, which is greedy; above it tokens are drawn, by seed")


@dataclass
class Modes:
    eval: bool = key(True, flag, "true, false")
    no_grad: bool | str = key("auto", either(_AUTO, flag), "auto, true, false")
    fast_path: bool | str = key("auto", either(_AUTO, flag), "auto, true, false: fused kernels")
    force_grad: bool = key(False, flag, "false; true goes through no_grad() and detach()")


EDITS = ("none", "zero", "mean", "patch", "add", "scale", "custom")
_POSITIONS = "all, last, a number, a slice such as 1:, response, or a column whose text is in the sample's"
_NUMBERS = list_of(whole(0), distinct=True)


@dataclass
class ChangeConfig:
    kind: str = key("none", one_of(*EDITS), "")
    layer: Any = names("patterns, as layers takes them")
    site: str = choice("output", "input")
    unit: list[int] | None = key(None, _NUMBERS, "channels or features: a number or a list")
    head: list[int] | None = key(None, _NUMBERS, "heads of the layer's attention, before the output projection")
    at: str = key("all", checks.text, _POSITIONS, Trait.NAME)
    source: str | None = key(None, checks.text, "for patch: a column of other inputs, or a second dataset", Trait.NAME)
    vector: str | None = key(None, checks.path, "for add: a file of one vector", Trait.PATH)
    scale: float = key(1.0, checks.number, "for add and scale: 1")
    factory: str | None = key(None, checks.function, "for custom: file.py:fn, as fn(tensor, batch)", Trait.FUNCTION)


def _further_edit(value: Any) -> dict[str, Any]:
    checked = vars(ChangeConfig())
    for name, item in checks.mapping(value).items():
        if name not in checked:
            raise InvalidValue(f"mappings of {', '.join(checked)}", did_you_mean(name, checked, 1))
        try:
            checked[name] = checked[name] if item is None else KEYS[f"edit.{name}"].check(item)  # type: ignore[misc]
        except InvalidValue as invalid:
            raise InvalidValue(f"mappings whose {name} is {invalid.expected}", invalid.hint) from None
    return checked


@dataclass
class EditConfig(ChangeConfig):
    freeze: Any = names("layers held at their unedited outputs")
    estimate: bool = key(False, flag, "false; true gives gradient times change, from one backward pass")
    also: Any = key(None, list_of(_further_edit), "a list of further edits, with kind for edit", Trait.LIST)


def _lens(value: Any) -> bool | str:
    return flag(value) if str(value).lower() in ("true", "false") else checks.text(value)


@dataclass
class Config:
    model: ModelConfig = section(
        ModelConfig,
        "deit_tiny, resnet18, resnet50, swin_tiny, vit_b_16, lstm, transformer_encoder, any timm name, "
        "timm, torchvision, hf, custom",
        Trait.GROUP | Trait.NAME,
    )
    dataset: DatasetConfig = section(
        DatasetConfig, "auto, samples, folder, manifest, arrays, text, synthetic, torchvision, custom", Trait.GROUP
    )
    preprocess: PreprocessConfig = section(
        PreprocessConfig, "of pictures, sounds, volumes and videos; unset, the model's own"
    )
    prompts: Any = names("a list of texts, which become the classes of an image-and-text model")
    generate: GenerateConfig = section(GenerateConfig, "a language model's response, recorded with its prompt")
    layers: Any = names(
        "blocks.11.attn, blocks.-1, blocks.0-3, blocks.*.attn, **.drop, type:Conv2d, re:PATTERN, @model, "
        "a list, or glob(...) under -m",
        Trait.PER_RUN,
    )
    hook: dict[str, list[str]] = key(  # each chosen hook, with the TENSORS that it stores
        {},
        _hooks,
        "tensor, forward, forward_pre, full_backward, attention, weight_gradient, none",
        Trait.GROUP | Trait.LIST | Trait.PER_RUN,
    )
    modes: Modes = section(Modes, "default, train, unfused", Trait.GROUP)
    target: int | str = key(
        "predicted",
        check_target,
        "predicted, label, loss, sum, a class's index or name, logit(X), logprob(X), logit(X)-logit(Y), unit(LAYER:N), "
        "file.py:fn",
        Trait.FUNCTION | Trait.PER_RUN,
    )
    positions: str = key("all", checks.text, _POSITIONS, Trait.NAME)
    edit: EditConfig = section(EditConfig, ", ".join(EDITS), Trait.GROUP | Trait.PER_RUN)
    lens: bool | str = key(
        False,
        _lens,
        "false; true reads each of layers through the rest of the model; or a layer",
        Trait.NAME | Trait.PER_RUN,
    )
    reduce: str = key(
        "none",
        either(one_of("none", "mean", "max", "cls", "last", "word", "norm"), _sized_reduction, checks.function),
        "none, mean, max, cls, last, word, norm, pool:4, project:4096, file.py:fn",
        Trait.FUNCTION | Trait.PER_RUN,
    )
    stats: Any = key(None, list_of(one_of(*STATS), distinct=True), f"a list of {', '.join(STATS)}", Trait.LIST)
    stats_top: int = key(9, whole(1, 1000), "9: how many samples stats=top keeps for each unit")
    axes: Any = key(None, list_of(one_of(*AXES)), f"a list of {', '.join(AXES)}", Trait.LIST)
    attribution: Any = key(
        None,
        list_of(
            either(one_of(*METHODS), checks.matching(r"captum\.\w+", "captum.ClassName"), checks.function),
            distinct=True,
        ),
        f"a list of {', '.join(METHODS)}, captum.ClassName, file.py:fn",
        Trait.LIST | Trait.PER_RUN,
    )
    attribution_options: dict[str, Any] = key({}, _options, "attribution_options.METHOD.NAME=VALUE")
    metrics: Any = key(None, list_of(one_of(*METRICS), distinct=True), f"a list of {', '.join(METRICS)}", Trait.LIST)
    audit: int | str = key(
        "auto",
        either(one_of("auto", "all", "none"), whole(1)),
        "auto, all, none, or how many samples to recompute",
        Trait.INCIDENTAL,
    )
    device: str = key(
        "auto",
        either(one_of("auto", "cpu", "cuda", "mps"), checks.matching(r"cuda:[0-9]+", "cuda:N")),
        "auto, cpu, cuda, cuda:N, mps",
        Trait.INCIDENTAL,
    )
    precision: str = choice("float32", "bfloat16", "float16", "float64")
    tf32: bool = key(False, flag, "false; true lets a GPU multiply in TF32")
    dtype: str = choice("auto", "float32", "float16", "float64", traits=Trait.PER_RUN)  # validation settles auto
    compression: str = choice("none", "gzip", traits=Trait.PER_RUN)
    layout: str = choice("padded", "packed")
    batch_size: int | str = key("auto", either(_AUTO, whole(1)), "auto, or a number", Trait.INCIDENTAL)
    workers: int | str = key("auto", either(_AUTO, whole(0, 1024)), "auto, or a number", Trait.INCIDENTAL)
    seed: int = key(0, whole(0), "0")
    shards: int = key(1, whole(1, 10_000), "1; N splits the samples into N jobs", Trait.JOB_WIDE | Trait.INCIDENTAL)
    shard: int | None = key(
        None, whole(0), "runs one shard alone, counted from 0", Trait.JOB_WIDE | Trait.INCIDENTAL | Trait.NOT_STORED
    )
    output: str | None = key(  # a path, once the run is composed
        None,
        _output,
        "outputs/<date>/<time>/results.h5",
        Trait.PATH | Trait.JOB_WIDE | Trait.INCIDENTAL | Trait.NOT_STORED,
    )
    overwrite: bool = key(
        False, flag, "false; true replaces an existing file", Trait.JOB_WIDE | Trait.INCIDENTAL | Trait.NOT_STORED
    )
    strict: bool = key(False, flag, "false; true exits 3 if a tensor was skipped", Trait.PER_RUN | Trait.INCIDENTAL)

    @property
    def tensors(self) -> tuple[str, ...]:
        """The kinds of tensor that the hooks store."""
        kinds = {kind for stored in self.hook.values() for kind in stored}
        if self.modes.no_grad is True:
            kinds.discard("attention_gradient")
        return tuple(kind for kind in TENSORS if kind in kinds)

    @property
    def takes_weight_gradients(self) -> bool:
        return any(WEIGHT_GRADIENT in stored for stored in self.hook.values())


@dataclass(frozen=True)
class Run:
    """One point of a sweep. A single run is a sweep of one."""

    index: int
    overrides: tuple[str, ...]  # as typed, with each sweep narrowed to this run's value
    config: Config
    yaml: str  # the resolved config, which hookrun runs as it is
    swept: tuple[str, ...] = ()  # the keys that its sweep is over


def as_values(section: Any) -> Any:
    """What `dataclasses.asdict` gives, without its deep copies, which are slow in a sweep of thousands."""
    if isinstance(section, str | int | float | None):
        return section
    if isinstance(section, list):
        return [as_values(item) for item in section]
    entries = vars(section) if is_dataclass(section) else section
    return {name: as_values(value) for name, value in entries.items()} if isinstance(entries, dict) else section


def _declarations(keys: Any, prefix: str = "") -> Iterator[tuple[str, Declaration]]:
    for member in fields(keys):
        yield prefix + member.name, member.metadata["key"]
        if is_dataclass(value := getattr(keys, member.name)):
            yield from _declarations(value, f"{prefix}{member.name}.")


KEYS = dict(_declarations(Config()))  # by dotted name, each section before its own keys


def keys_with(traits: Trait) -> tuple[str, ...]:
    """The dotted names of the keys that have any of these traits."""
    return tuple(name for name, declared in KEYS.items() if declared.traits & traits)


PER_RUN = keys_with(Trait.PER_RUN)
NOT_IN_FINGERPRINT = keys_with(Trait.INCIDENTAL | Trait.MOVABLE)
