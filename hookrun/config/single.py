"""One run, from the keys that a Python function was given."""

import os
from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import Any

from hookrun.common.schema import Run
from hookrun.config.composer import Composer
from hookrun.config.keys import escape, map_text
from hookrun.config.overrides import Setting
from hookrun.errors import BadInput


def runs_from_keys(keys: Mapping[str, Any]) -> Run:
    """The run for the command line's keys, with groups as names or dicts. Text is taken literally."""
    settings = []
    for key, given in keys.items():
        value = _plain(given, key)
        if value is not None:
            settings.append(Setting(key, map_text(value, escape), f"{key}={_typed(value)}"))
    return Composer().run(settings)


def _plain(value: Any, key: str) -> Any:
    """The value as YAML would hold it."""
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    if isinstance(value, Mapping):
        return {name: _plain(item, f"{key}.{name}") for name, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, bytes):
        return [_plain(item, key) for item in value]
    if hasattr(value, "tolist"):
        return _plain(value.tolist(), key)
    if key in ("device", "precision", "dtype"):  # torch.device and torch.dtype
        return str(value).removeprefix("torch.")
    raise BadInput(f"{key} is stored in the results file, so it must be text, a number, a list or a dict: {value!r}")


def _typed(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{name}:{_typed(item)}" for name, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_typed, value))}]"
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
