"""The keys' values as nested dicts: setting them, escaping them, and validating them into a `Config`."""

import re
from collections.abc import Callable, Iterator
from dataclasses import asdict, fields
from functools import reduce
from typing import Any

from hookrun.common.checks import Check, InvalidValue
from hookrun.common.messages import did_you_mean
from hookrun.common.schema import KEYS, METHODS, TENSORS, WEIGHT_GRADIENT, Config, Trait, keys_with
from hookrun.errors import BadInput

Values = dict[str, Any]

GROUPS = keys_with(Trait.GROUP)
JOB_WIDE = keys_with(Trait.JOB_WIDE)
NOT_STORED = keys_with(Trait.NOT_STORED)
LISTS = keys_with(Trait.LIST)
TEXT = keys_with(Trait.TEXT)
PATHS = keys_with(Trait.PATH)
FUNCTIONS = keys_with(Trait.FUNCTION)
NAME_LISTS = keys_with(Trait.NAME_LIST)


def defaults() -> Values:
    """Every key with its default."""
    return asdict(Config())


def assign(values: Values, key: str, value: Any) -> None:
    """Set a dotted key. As in Hydra, a dict is merged into the one that is there."""
    *parents, last = key.split(".")
    for parent in parents:
        if not isinstance(values.get(parent), dict):
            values[parent] = {}
        values = values[parent]
    _merge(values, last, value)


def remove(values: Values, key: str) -> bool:
    """Delete a dotted key, and say whether it was there."""
    first, dot, rest = key.partition(".")
    if dot:
        return isinstance(values.get(first), dict) and remove(values[first], rest)
    found = key in values
    values.pop(key, None)
    return found


def _merge(values: Values, name: str, value: Any) -> None:
    if not isinstance(value, dict):
        values[name] = value
        return
    if not isinstance(values.get(name), dict):
        values[name] = {}
    for inner, item in value.items():
        _merge(values[name], inner, item)


def map_text(value: Any, change: Callable[[str], str]) -> Any:
    """A copy of nested dicts and lists, with each string changed."""
    if isinstance(value, dict):
        return {name: map_text(item, change) for name, item in value.items()}
    if isinstance(value, list):
        return [map_text(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def escape(text: str) -> str:
    """The string that OmegaConf resolves to `text`."""
    return re.sub(r"(?<!\\)(\\*)\$\{", r"\1\1\\${", text)


def disable_interpolation(text: str) -> str:
    """Escape each interpolation that is not escaped already."""
    return re.sub(r"(?<!\\)((?:\\\\)*)\$\{", r"\1\\${", text)


def validate(values: Values) -> Config:
    """The checked config. A key that is absent or null keeps its default."""
    config = Config()
    faults = list(_fill_section(config, values, ""))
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


def _fill_section(section: Any, values: Values, prefix: str) -> Iterator[str]:
    """Check each value and set it on the dataclass `section`. Yields a message for each fault."""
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
            yield from _fill_section(getattr(section, name), value, f"{key}.")
        else:
            yield f"{key} is a section: set its keys, such as {key}.{fields(getattr(section, name))[1].name}."


def _fill_options(by_method: dict[str, Values]) -> Iterator[str]:
    """Check the options of hookrun's own attribution methods. captum checks those of its own."""
    for method, options in by_method.items():
        for name, value in options.items() if method in METHODS else ():
            key, known = f"attribution_options.{method}.{name}", METHODS[method]
            if name in known:
                yield from _checked(options, name, value, key, known[name])
            else:
                yield f"{key} is no option; {method} has {', '.join(known) or 'none'}.{did_you_mean(name, known)}"


def _checked(into: Values, name: str, value: Any, key: str, check: Check) -> Iterator[str]:
    """Put the checked value `into` a dict, or yield what is wrong with it."""
    try:
        into[name] = check(value)
    except InvalidValue as invalid:
        yield f"{key} must be {invalid.expected}, not {value!r:.100}.{invalid.hint}"


def _unknown(key: str, value: Any) -> str:
    while isinstance(value, dict) and len(value) == 1:  # `mode.eval`, as typed, rather than `mode`
        [(inner, value)] = value.items()
        key = f"{key}.{inner}"
    known = [*KEYS, "experiment"]
    elsewhere = [name for name in known if name.rpartition(".")[2] == key.rpartition(".")[2].lower()]
    hint = f" Did you mean {' or '.join(elsewhere)}?" if elsewhere else did_you_mean(key.lower(), known, 1)
    return f"There is no key {key}.{hint or ' `hookrun --help` lists the keys.'}"


def _conflicts(config: Config) -> Iterator[str]:
    """A message for each set of values that are valid alone, and not together."""
    for group in ("model", "dataset"):
        if not getattr(config, group)._target_:
            yield f"The {group} has no _target_. Start its YAML from a built-in one: `defaults: [custom, _self_]`."
    functions = [name for name in config.attribution if ":" in name]
    own = [name.rpartition(":")[2].rpartition(".")[2] for name in functions]
    for method in config.attribution_options:
        if method not in (*METHODS, *own) and not method[:1].isupper():
            yield (
                f"attribution_options must be keyed by method, by captum's ClassName or by your function's name, "
                f"not {method!r}.{did_you_mean(method, [*METHODS, *own], 1)}"
            )
    for function, name in zip(functions, own, strict=True):
        if name in (*METHODS, *TENSORS, WEIGHT_GRADIENT, "stats") or own.count(name) > 1:
            yield f"attribution=[{function}] would be stored as {name}, which is taken. Rename the function."
    if config.takes_weight_gradients and config.modes.no_grad is True:
        yield "hook=weight_gradient needs gradients, which modes.no_grad=true turns off."
    if config.generate.temperature and not config.generate.max_new_tokens:
        yield "generate.temperature has no effect, since nothing is generated. Set generate.max_new_tokens=."
    if config.generate.max_new_tokens and config.dataset.decoder_column:
        yield "generate and dataset.decoder_column both give the decoder its text. Remove one."
    if config.generate.max_new_tokens and config.edit.estimate:
        yield "edit.estimate runs no edited pass, so it cannot generate. Remove it, or generate.max_new_tokens."
    yield from _edit_conflicts(config)
    if config.metrics and not config.attribution:
        yield "metrics measure attribution maps. Add a method, such as attribution=[gradcam]."
    if config.shard is not None and config.shard >= config.shards:
        yield f"shard={config.shard} needs shards={config.shard + 1} or more: shards are counted from 0."
    if config.shard is not None and not config.output:
        yield "shard= needs output=, the same for every shard, so that they find each other's work."


def _edit_conflicts(config: Config) -> Iterator[str]:
    edit = config.edit
    if edit.kind == "none":
        return
    for change in (vars(edit), *edit.also):
        kind = change["kind"]
        needed = {"patch": "source", "add": "vector", "custom": "factory"}.get(kind)
        if kind == "none":
            yield "Each of edit.also needs a kind, as in edit.also=[{kind:zero,layer:blocks.0}]."
        for name in ("layer", needed):
            if name and not change[name]:
                yield f"edit={kind} needs edit.{name}=: {KEYS[f'edit.{name}'].help.removeprefix(f'for {kind}: ')}."
        if change["head"] is not None and change["site"] == "input":
            yield "edit.head is a head's result, and edit.site=input the layer's input. Remove one."
        if [] in (change["head"], change["unit"]):
            yield "An empty edit.head or edit.unit would edit nothing. Give numbers, or leave it out for all."
    if edit.estimate and (config.tensors or config.attribution or config.lens or edit.freeze):
        yield "edit.estimate runs no edited model, so it takes hook=none, and no attribution, lens or edit.freeze."
    if edit.estimate and config.modes.no_grad is True:
        yield "edit.estimate needs gradients, which modes.no_grad=true turns off."
