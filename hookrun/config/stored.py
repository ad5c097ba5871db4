"""Turns the config in a results file back into a run. The file may come from a stranger, so it is not trusted."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any

from hookrun.common.schema import KEYS, Config, Run, names_function
from hookrun.common.targets import is_function
from hookrun.config.composer import Composer
from hookrun.config.keys import GROUPS, Values, disable_interpolation, map_text
from hookrun.config.overrides import Setting, parse_argument
from hookrun.config.sources import BUILT_IN
from hookrun.config.yamlfiles import parse_yaml
from hookrun.errors import BadInput

_NAME = "The stored config"
_USUAL_LENGTH = 20_000
_RISKY_OPTION = re.compile("trust|remote|weights_only|kernel|download|code|path|file|url|implementation")


class StoredConfigs:
    """Makes runs of the configs in one file. Unless they are trusted, nothing that they name is read or resolved.

    A sweep has thousands, which differ in a line or two, so Hydra composes once and each entry is parsed once.
    """

    def __init__(self, overrides: Sequence[str], *, trust: bool) -> None:
        arguments = [parse_argument(override) for override in overrides]
        for argument in arguments:
            if argument.sweeps:
                raise BadInput(f"{argument.text} is a sweep, but one value is needed here.")
        self._overrides, self._trust = [argument.settings[0] for argument in arguments], trust
        self._composer = Composer()
        self._needs_hydra = any(map(self._composer.is_for_hydra, self._overrides))
        self._parse_entry = cache(partial(parse_yaml, name=_NAME))

    def run(self, text: str) -> Run:
        values = self._parse(text)
        if not self._trust:
            for key in map(str, values):
                if key in ("defaults", "experiment") or key.startswith("hydra"):
                    raise BadInput(f"{_NAME} has the key `{key}`, which hookrun never writes. Pass --trust.")
            if group := _chosen_group(values):
                raise BadInput(f"{_NAME} names another config for `{group}`. Pass --trust to read it.")
            values = map_text(values, disable_interpolation)
        if self._needs_hydra or _chosen_group(values) or not values.keys() <= KEYS.keys():
            return Composer(values).run(self._overrides)
        stored = [Setting(key, map_text(value, str), "") for key, value in values.items()]
        run = self._composer.run([*stored, *self._overrides])
        return replace(run, overrides=run.overrides[len(stored) :])

    def _parse(self, text: str) -> Values:
        """Entry by entry where each stands alone, as in what hookrun writes."""
        if len(text) < _USUAL_LENGTH:
            with suppress(BadInput):
                entries = [self._parse_entry(entry) for entry in re.split(r"(?m)^(?=\w+:)", text) if entry]
                values = {key: value for entry in entries for key, value in entry.items()}
                if len(values) == len(entries):
                    return values
        return parse_yaml(text, _NAME)


def _chosen_group(values: Values) -> str | None:
    return next((group for group in GROUPS if not isinstance(values.get(group, {}), dict)), None)


def run_from_yaml(text: str, overrides: Sequence[str], *, trust: bool) -> Run:
    """The run for one stored config."""
    return StoredConfigs(overrides, trust=trust).run(text)


def refuse_foreign_code(config: Config) -> None:
    """Raise if running the config could run code that is not hookrun's."""
    if named := next(_foreign_code(config), None):
        raise BadInput(
            f"The config names {named}, which could run code that is not hookrun's. If you trust it, pass --trust."
        )


@cache
def _own_targets() -> set[str]:
    options = (option for group in ("model", "dataset") for option in (BUILT_IN / group).iterdir())
    return {target for option in options for target in re.findall(r"(?m)^_target_: (\S+)", option.read_text("utf-8"))}


def _foreign_code(config: Config) -> Iterator[str]:
    """The keys by which a file from a stranger could make hookrun run other code than its own."""
    for name, group in (("model", config.model), ("dataset", config.dataset)):
        if group._target_ is not None and group._target_ not in _own_targets():
            yield f"{name}._target_={group._target_}"
        for option, value in group.kwargs.items():
            if _RISKY_OPTION.search(str(option).replace("encoder", "").replace("decoder", "")) or not _is_plain(value):
                yield f"{name}.kwargs.{option}"
    for name in ("model", "dataset", "preprocess", "edit"):
        if factory := getattr(config, name).factory:
            yield f"{name}.factory={factory}"
    yield from (f"edit.factory={each['factory']}" for each in config.edit.also if each["factory"])
    if names_function(config.reduce):
        yield f"reduce={config.reduce}"
    if is_function(config.target):
        yield f"target={config.target}"
    yield from (f"attribution=[{name}]" for name in config.attribution if ":" in name)
    if config.model.trust_remote_code:
        yield "model.trust_remote_code=true"
    if config.dataset.name:  # several of torchvision's datasets are pickles
        yield f"dataset.name={config.dataset.name}"


def _is_plain(value: Any) -> bool:
    if isinstance(value, list):
        return all(map(_is_plain, value))
    return re.fullmatch(r"\w*", value) is not None if isinstance(value, str) else not isinstance(value, dict)
