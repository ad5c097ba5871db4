"""Composes configs with Hydra: once for each choice of groups, however many runs share it."""

import os
import re
from collections.abc import Sequence
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any, cast

from hydra.core.config_loader import ConfigLoader
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from hookrun.common.messages import did_you_mean, log
from hookrun.common.schema import Run
from hookrun.config import keys
from hookrun.config.hydra_private import group_exists, hydra_globals
from hookrun.config.keys import Values
from hookrun.config.overrides import Setting, quote
from hookrun.config.sources import PRIMARY, config_loader
from hookrun.config.validation import validate
from hookrun.config.yamltext import dump_yaml
from hookrun.errors import BadInput

_LAUNCHER_EXTRAS = {"joblib": "joblib", "submitit_local": "submitit", "submitit_slurm": "submitit"}


class Composer:
    """Makes the runs of one job. `root` is the user's root config, and `folders` hold more of their configs."""

    def __init__(self, root: Path | Values | None = None, folders: Sequence[str] = ()) -> None:
        self._root, self._folders = root, folders
        self._composed: dict[tuple[str, ...], tuple[DictConfig, Values]] = {}
        self._clock = OmegaConf.create()  # holds what ${now:} resolved to, the same for all runs
        self._default_output: str | None = None
        self._unread: set[str] = set()

    @cached_property
    def _loader(self) -> ConfigLoader:
        return config_loader(self._root, self._folders, ())

    def options(self, group: str) -> list[str]:
        return self._loader.get_group_options(group)

    def is_group(self, key: str) -> bool:
        return "." not in key and (key in keys.GROUPS or group_exists(self._loader, key.partition("@")[0]))

    def hydra_node(self, settings: Sequence[Setting]) -> DictConfig:
        return cast(DictConfig, self._compose(settings)[0].hydra)

    def hydra_config(self, settings: Sequence[Setting]) -> DictConfig:
        """The `hydra` node, with the job's keys around it for its interpolations."""
        config = OmegaConf.create(self._values(settings))
        config.hydra = self.hydra_node(settings)
        return config

    def run(self, settings: Sequence[Setting], index: int = 0, *, sweeping: bool = False) -> Run:
        composed, base = self._compose(settings)
        values = self._values(settings)
        spare = self._spare_keys(values, settings, f"{base}{values}", composed)
        values = {key: value for key, value in self._resolve(values, composed).items() if key not in spare}
        config = validate(values)
        portable = {key: value for key, value in asdict(config).items() if key not in keys.NOT_STORED}
        config.output = config.output or self._output(settings, sweeping)
        return Run(index, tuple(setting.text for setting in settings), config, dump_yaml(portable))

    def _is_for_hydra(self, setting: Setting) -> bool:
        is_choice = self.is_group(setting.key) and not isinstance(setting.value, dict)
        return is_choice or setting.key.startswith(("hydra.", "hydra/"))

    def hydra_arguments(self, settings: Sequence[Setting]) -> tuple[ConfigLoader, tuple[str, ...]]:
        """A loader, and the overrides that it takes: the choices of groups, and Hydra's own keys."""
        chosen = [setting.key for setting in settings if self._is_for_hydra(setting)]
        return config_loader(self._root, self._folders, chosen), self._hydra_overrides(settings)

    def _hydra_overrides(self, settings: Sequence[Setting]) -> tuple[str, ...]:
        return tuple(_in_hydras_grammar(setting) for setting in settings if self._is_for_hydra(setting))

    def _compose(self, settings: Sequence[Setting]) -> tuple[DictConfig, Values]:
        overrides = self._hydra_overrides(settings)
        if overrides not in self._composed:
            try:
                with hydra_globals():
                    loader, _ = self.hydra_arguments(settings)
                    composed = loader.load_configuration(PRIMARY, list(overrides), RunMode.RUN)
            except MissingConfigException as error:
                raise BadInput(self._describe_missing(error)) from None
            except RecursionError:
                raise BadInput("A config includes itself through its defaults list.") from None
            except (HydraException, OmegaConfBaseException, ValueError, TypeError) as error:
                if isinstance(error, BadInput):
                    raise
                raise BadInput(f"Hydra cannot compose the config: {_describe(error)}") from None
            job = OmegaConf.masked_copy(composed, [str(key) for key in composed if key != "hydra"])
            self._composed[overrides] = composed, cast(Values, OmegaConf.to_container(job))
        return self._composed[overrides]

    def _describe_missing(self, error: MissingConfigException) -> str:
        group, _, option = str(error.missing_cfg_file).rpartition("/")
        if group == "hydra/launcher" and option in _LAUNCHER_EXTRAS:
            extra = _LAUNCHER_EXTRAS[option]
            return (
                f"hydra/launcher={option} needs hookrun's {extra} extra. "
                f"Install it with: pip install hydra-{extra}-launcher (or, in hookrun's folder, '.[{extra}]')"
            )
        if group.partition("/")[0] == "dataset" and (group != "dataset" or os.path.exists(option)):
            path = str(error.missing_cfg_file).removeprefix("dataset/")
            return f"`dataset` takes a kind of dataset. For a file or a folder, type dataset.path={path}"
        if not (options := self.options(group) if group else []):
            return f"There is no config {error.missing_cfg_file}.yaml. Name its folder with --config-dir."
        return f"There is no {group} {option!r}.{did_you_mean(option, options, 1)} The choices: {', '.join(options)}."

    def _values(self, settings: Sequence[Setting]) -> Values:
        values: Values = keys.map_text(self._compose(settings)[1], str)
        for setting in settings:
            if self._is_for_hydra(setting):
                continue
            if setting.prefix == "~":
                if not keys.remove(values, setting.key):
                    raise BadInput(f"{setting.text}: there is no such key to remove.")
            else:
                if setting.key == "hook":
                    values["hook"] = {}
                keys.assign(values, setting.key, setting.value)
        return values

    def _spare_keys(self, values: Values, settings: Sequence[Setting], text: str, composed: DictConfig) -> set[str]:
        """The user's own variables: the keys that an interpolation reads, or that were added with +."""
        unknown = values.keys() - keys.defaults().keys()
        if not unknown:
            return set()
        read = set(re.findall(r"\$\{\s*(?:oc\.select:)?\.*([\w-]+)", text))
        if unknown - read:
            read |= set(re.findall(r"\$\{([\w-]+)", str(composed.hydra)))
        added = {re.split(r"[./]", setting.key)[0] for setting in settings if setting.prefix.startswith("+")}
        for key in sorted((unknown & added) - read - self._unread):
            self._unread.add(key)
            log.warning("Nothing reads +%s.%s", key, did_you_mean(key, keys.defaults(), 1))
        return unknown & (read | added)

    def _resolve(self, values: Values, composed: DictConfig) -> Values:
        # OmegaConf is slow to build, so it gets only the keys that interpolate and those that they may name.
        needed = {key: value for key, value in values.items() if "${" in str(value) or "???" in str(value)}
        while named := {key: values[key] for key in values if key not in needed and str(key) in str(needed)}:
            needed |= named
        if not needed:
            return values
        try:
            with hydra_globals(composed):
                config = OmegaConf.create(needed)
                OmegaConf.copy_cache(self._clock, config)
                resolved = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
                OmegaConf.copy_cache(config, self._clock)
                return values | cast(Values, resolved)
        except (OmegaConfBaseException, RecursionError) as error:
            key = getattr(error, "full_key", "a key")
            raise BadInput(f"Cannot resolve {key}: {_describe(error)} A literal ${{ is written \\${{.") from None

    def _output(self, settings: Sequence[Setting], sweeping: bool) -> str:
        if self._default_output is None:
            config = self.hydra_config(settings)
            try:
                with hydra_globals(config):
                    folder = str(config.hydra.sweep.dir if sweeping else config.hydra.run.dir)
            except OmegaConfBaseException as error:
                raise BadInput(f"Cannot resolve {error.full_key}: {_describe(error)}") from None
            self._default_output = os.path.join(os.path.expanduser(folder), "results.h5")
        return self._default_output


def _in_hydras_grammar(setting: Setting) -> str:
    if setting.key.startswith("hydra.") or setting.prefix == "~":
        return setting.text
    built_in = setting.key in keys.GROUPS or setting.key.startswith("hydra/")
    prefix = "" if built_in else "+" if setting.key == "experiment" else setting.prefix
    return f"{prefix}{setting.key}={quote('null' if setting.value is None else setting.value)}"


def _describe(error: BaseException) -> str:
    causes: list[Any] = [error, error.__cause__] if isinstance(error, HydraException) else [error]
    text = " ".join(str(cause).split("\n    full_key")[0] for cause in causes if cause)
    return " ".join(text.split())[:500].rstrip(".") + "."
