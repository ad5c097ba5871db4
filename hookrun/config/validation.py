"""From composed values to the typed `Config`, or to a list of everything that is wrong with them."""

from collections.abc import Iterator
from dataclasses import fields
from functools import reduce
from typing import Any

from hookrun.common.checks import Check, Wrong
from hookrun.common.messages import did_you_mean
from hookrun.common.schema import KEYS, METHODS, Config
from hookrun.config.keys import LISTS, Values
from hookrun.errors import BadInput


def validate(values: Values) -> Config:
    """The checked config. A key that is absent or null keeps its default."""
    config = Config()
    faults = list(_fill(config, values, ""))
    for name in LISTS:
        *parents, last = name.split(".")
        section = reduce(getattr, parents, config)
        if getattr(section, last) is None:
            setattr(section, last, [])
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
        elif check := KEYS[key].check:
            yield from _checked(vars(section), name, value, key, check)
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
    known = [*KEYS, "experiment"]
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
