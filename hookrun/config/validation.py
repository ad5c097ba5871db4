"""From composed values to the typed `Config`, or to a list of everything that is wrong with them."""

import os
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from typing import Any

from hookrun.common.messages import did_you_mean
from hookrun.common.schema import TENSORS, Config
from hookrun.config import checks
from hookrun.config.checks import Check, Wrong, either, flag, list_of, one_of, one_or_list, whole
from hookrun.config.keys import GROUPS, Values
from hookrun.errors import BadInput

# Each of `attribution.methods`, which imports torch, with its options.
METHODS: dict[str, dict[str, Check]] = {
    "gradcam": {},
    "gradcam_pp": {},
    "hirescam": {},
    "layercam": {},
    "grad_x_activation": {},
    "saliency": {},
    "input_x_gradient": {},
    "smoothgrad": {"samples": whole(1), "noise": checks.positive},
    "integrated_gradients": {"steps": whole(1)},
    "rollout": {},
    "attention_relevance": {},
}
METRICS = ("deletion", "insertion", "randomization")
AXES = ("channel", "height", "width", "token", "feature", "head", "query", "key", "window")

_AUTO = one_of("auto")
_SIDES = one_or_list(whole(1, 10_000), range(1, 3))


def _output(value: Any) -> str:
    path = checks.path(value)
    if path.endswith(("/", os.sep)) or os.path.isdir(path):
        raise Wrong("a file, not a folder", f" Type output={os.path.join(path, 'results.h5')}")
    return path


def _classes(value: Any) -> Any:
    if isinstance(value, dict):
        if {str(index) for index in value.values()} != set(map(str, range(len(value)))):
            raise Wrong("names with their indices, counted from 0 without a gap")
        value = sorted(value, key=lambda name: int(value[name]))
    return one_or_list(checks.text, range(1, 100_001))(value)


def _hooks(value: Any) -> dict[str, list[str]]:
    return {name: list_of(one_of(*TENSORS))(tensors) for name, tensors in checks.mapping(value).items()}


def _options(value: Any) -> dict[str, Any]:
    for method, options in checks.mapping(value).items():
        if method not in METHODS and not method[:1].isupper():
            raise Wrong("keyed by method, or by captum's ClassName", did_you_mean(method, METHODS, 1))
        checks.mapping(options)
    return {method: dict(options) for method, options in value.items()}


CHECKS: dict[str, Check] = {
    "model._target_": checks.text,
    "model.name": checks.text,
    "model.factory": checks.function,
    "model.kwargs": checks.mapping,
    "model.checkpoint": checks.path,
    "model.pretrained": either(_AUTO, flag),
    "model.trust_remote_code": flag,
    "dataset._target_": checks.text,
    "dataset.path": checks.path,
    "dataset.limit": whole(1),
    "dataset.root": checks.path,
    "dataset.input_column": checks.text,
    "dataset.label_column": checks.text,
    "dataset.classes": _classes,
    "dataset.name": checks.text,
    "dataset.split": checks.text,
    "dataset.factory": checks.function,
    "dataset.kwargs": checks.mapping,
    "dataset.max_length": whole(1),
    "dataset.shape": list_of(whole(1)),
    "dataset.on_error": one_of("stop", "skip"),
    "preprocess.size": _SIDES,
    "preprocess.resize": _SIDES,
    "preprocess.mean": one_or_list(checks.number, range(1, 65)),
    "preprocess.std": one_or_list(checks.positive, range(1, 65)),
    "preprocess.interpolation": one_of("nearest", "bilinear", "bicubic", "box", "hamming", "lanczos"),
    "preprocess.factory": checks.function,
    "layers": list_of(checks.text, distinct=True),
    "hook": _hooks,
    "modes.eval": flag,
    "modes.no_grad": either(_AUTO, flag),
    "modes.fast_path": either(_AUTO, flag),
    "modes.force_grad": flag,
    "target": either(one_of("predicted", "label", "loss", "sum"), whole(0), checks.function),
    "reduce": one_of("none", "mean", "max", "cls", "last"),
    "axes": list_of(one_of(*AXES)),
    "attribution": list_of(
        either(one_of(*METHODS), checks.matching(r"captum\.\w+", "captum.ClassName")), distinct=True
    ),
    "attribution_options": _options,
    "metrics": list_of(one_of(*METRICS), distinct=True),
    "device": either(one_of("auto", "cpu", "cuda", "mps"), checks.matching(r"cuda:[0-9]+", "cuda:N")),
    "precision": one_of("float32", "bfloat16", "float16", "float64"),
    "tf32": flag,
    "dtype": one_of("auto", "float32", "float16", "float64"),
    "compression": one_of("none", "gzip"),
    "batch_size": either(_AUTO, whole(1)),
    "workers": either(_AUTO, whole(0, 1024)),
    "seed": whole(0),
    "shards": whole(1, 10_000),
    "shard": whole(0),
    "output": _output,
    "overwrite": flag,
    "strict": flag,
}


def validate(values: Values) -> Config:
    """The checked config. A key that is absent or null keeps its default."""
    config = Config()
    faults = list(_fill(config, values, ""))
    for name in ("layers", "axes", "attribution", "metrics"):
        setattr(config, name, getattr(config, name) or [])
    if config.dtype == "auto":
        config.dtype = "float64" if config.precision == "float64" else "float32"
    faults = faults or [*_fill_options(config.attribution_options), *_conflicts(config)]
    if faults:
        listed = "".join(f"\n  - {fault}" for fault in faults[:20])
        raise BadInput(faults[0] if len(faults) == 1 else f"The config has {len(faults)} faults:{listed}")
    return config


def _fill(section: Any, values: Values, prefix: str) -> Iterator[str]:
    names = [field.name for field in fields(section)]
    for name, value in values.items():
        key = f"{prefix}{name}"
        if name not in names:
            yield _unknown(key, value)
        elif value is None:
            continue
        elif not is_dataclass(getattr(section, name)):
            yield from _checked(vars(section), name, value, key, CHECKS[key])
        elif isinstance(value, dict):
            yield from _fill(getattr(section, name), value, f"{key}.")
        else:
            yield f"{key} is a section: set its keys, such as {key}.{fields(getattr(section, name))[1].name}."


def _fill_options(by_method: dict[str, Values]) -> Iterator[str]:
    """Those of captum's methods are captum's to check."""
    for method, options in by_method.items():
        for name, value in options.items() if method in METHODS else ():
            key, known = f"attribution_options.{method}.{name}", METHODS[method]
            if name in known:
                yield from _checked(options, name, value, key, known[name])
            else:
                yield f"{key} is no option; {method} has {', '.join(known) or 'none'}.{did_you_mean(name, known)}"


def _checked(into: Values, name: str, value: Any, key: str, check: Check) -> Iterator[str]:
    try:
        into[name] = check(value)
    except Wrong as wrong:
        yield f"{key} must be {wrong.expected}, not {value!r:.100}.{wrong.hint}"


def _unknown(key: str, value: Any) -> str:
    while isinstance(value, dict) and len(value) == 1:  # `mode.eval`, as typed, rather than `mode`
        [(inner, value)] = value.items()
        key = f"{key}.{inner}"
    known = [*CHECKS, *GROUPS, "preprocess", "experiment"]
    elsewhere = [name for name in known if name.rpartition(".")[2] == key.rpartition(".")[2].lower()]
    hint = f" Did you mean {' or '.join(elsewhere)}?" if elsewhere else did_you_mean(key.lower(), known, 1)
    return f"There is no key {key}.{hint or ' `hookrun --help` lists the keys.'}"


def _conflicts(config: Config) -> Iterator[str]:
    for group in ("model", "dataset"):
        if not getattr(config, group)._target_:
            yield f"The {group} has no _target_. Start its YAML from a built-in one: `defaults: [custom, _self_]`."
    if config.metrics and not config.attribution:
        yield "metrics measure attribution maps. Add a method, such as attribution=[gradcam]."
    if config.shard is not None and config.shard >= config.shards:
        yield f"shard={config.shard} needs shards={config.shard + 1} or more: shards are counted from 0."
    if config.shard is not None and not config.output:
        yield "shard= needs output=, the same for every shard, so that they find each other's work."
