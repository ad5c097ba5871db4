"""Makes a checked `Run` from settings or from Python's keys. Hydra composes once for each choice of groups."""

import os
import pickle
import re
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from numbers import Integral, Real
from pathlib import Path
from typing import Any, cast

from hydra.core.config_loader import ConfigLoader
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from hookrun.common.messages import did_you_mean, log
from hookrun.common.schema import KEYS, Run, as_values
from hookrun.config import keys
from hookrun.config.hydra_private import group_exists, hydra_globals
from hookrun.config.keys import Values, validate
from hookrun.config.overrides import Setting, quote
from hookrun.config.sources import PRIMARY, config_loader
from hookrun.config.yamlfiles import dump_yaml
from hookrun.errors import BadInput

_LAUNCHER_EXTRAS = {"joblib": "joblib", "submitit_local": "submitit", "submitit_slurm": "submitit"}


class Composer:
    """Makes the runs of one job. `root` is the user's root config, and `folders` hold more of their configs."""

    def __init__(self, root: Path | Values | None = None, folders: Sequence[str] = ()) -> None:
        self._root, self._folders = root, folders
        self._composed: dict[tuple[str, ...], tuple[DictConfig, Values]] = {}
        self._resolver_cache = OmegaConf.create()  # holds what ${now:} resolved to, the same for all runs
        self._default_output: str | None = None
        self._unread: set[str] = set()
        self._groups: dict[str, bool] = {}
        self.typed: dict[str, str] = {}  # the job's overrides by key, for Hydra's override_dirname

    @cached_property
    def _loader(self) -> ConfigLoader:
        return config_loader(self._root, self._folders, ())

    def options(self, group: str) -> list[str]:
        """The names that a config group offers."""
        return self._loader.get_group_options(group)

    def is_group(self, key: str) -> bool:
        if key not in self._groups:  # Hydra looks on the disk
            name = key.partition("@")[0]
            self._groups[key] = "." not in key and (key in keys.GROUPS or group_exists(self._loader, name))
        return self._groups[key]

    def hydra_node(self, settings: Sequence[Setting]) -> DictConfig:
        """Hydra's own part of the config."""
        return cast(DictConfig, self._compose(settings)[0].hydra)

    def hydra_config(self, settings: Sequence[Setting]) -> DictConfig:
        """The `hydra` node, with the job's keys around it for its interpolations."""
        config = OmegaConf.create(self._values(settings))
        config.hydra = self.hydra_node(settings)
        return config

    def run(
        self, settings: Sequence[Setting], index: int = 0, *, sweeping: bool = False, swept: tuple[str, ...] = ()
    ) -> Run:
        """The checked run for these settings. `index` is its place in the sweep."""
        composed, base = self._compose(settings)
        values = self._values(settings)
        spare = self._user_variables(values, settings, f"{base}{values}", composed)
        values = {key: value for key, value in self._resolve(values, composed).items() if key not in spare}
        config = validate(values)
        portable = {key: value for key, value in as_values(config).items() if key not in keys.NOT_STORED}
        config.output = config.output or self._output(settings, sweeping)
        return Run(index, tuple(setting.text for setting in settings), config, dump_yaml(portable), swept)

    def is_for_hydra(self, setting: Setting) -> bool:
        """Whether it chooses a config of a group, or sets a key of Hydra's own."""
        is_choice = self.is_group(setting.key) and not isinstance(setting.value, dict)
        return is_choice or setting.key.startswith(("hydra.", "hydra/"))

    def hydra_arguments(self, settings: Sequence[Setting]) -> tuple[ConfigLoader, tuple[str, ...]]:
        """A loader, and the overrides that it takes: the choices of groups, and Hydra's own keys."""
        chosen = [setting.key for setting in settings if self.is_for_hydra(setting)]
        return config_loader(self._root, self._folders, chosen), self._hydra_overrides(settings)

    def _hydra_overrides(self, settings: Sequence[Setting]) -> tuple[str, ...]:
        return tuple(_in_hydras_grammar(setting) for setting in settings if self.is_for_hydra(setting))

    def _compose(self, settings: Sequence[Setting]) -> tuple[DictConfig, Values]:
        """Hydra's config for the chosen groups, and its job keys as plain values."""
        overrides = self._hydra_overrides(settings)
        if overrides not in self._composed:
            try:
                if self._root is None and not self._folders and not any("hydra" in text for text in overrides):
                    composed = pickle.loads(_built_in(overrides))
                    composed.hydra.runtime.cwd = os.getcwd()
                else:
                    composed = _load(*self.hydra_arguments(settings))
            except MissingConfigException as error:
                raise BadInput(self._describe_missing(error)) from None
            except RecursionError:
                raise BadInput("A config includes itself through its defaults list.") from None
            except (HydraException, OmegaConfBaseException, ValueError, TypeError) as error:
                if isinstance(error, BadInput):
                    raise
                raise BadInput(f"Hydra cannot compose the config: {_describe(error)}") from None
            composed.hydra.job.override_dirname = self._override_dirname(composed.hydra.job.config.override_dirname)
            job = OmegaConf.masked_copy(composed, [str(key) for key in composed if key != "hydra"])
            self._composed[overrides] = composed, cast(Values, OmegaConf.to_container(job))
        return self._composed[overrides]

    def _override_dirname(self, form: DictConfig) -> str:
        """As Hydra makes it, but of all the overrides: Hydra is shown only those that choose groups."""
        left_out = ("output", *form.exclude_keys)
        named = (text for key, text in self.typed.items() if key not in left_out and not re.match("hydra[./]", key))
        return keys.escape(form.item_sep.join(sorted(named)).replace("=", form.kv_sep))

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
        """The composed values with the other settings applied, before interpolation."""
        values: Values = keys.map_text(self._compose(settings)[1], str)
        for setting in settings:
            if self.is_for_hydra(setting):
                continue
            if setting.prefix == "~":
                if not keys.remove(values, setting.key):
                    raise BadInput(f"{setting.text}: there is no such key to remove.")
            else:
                if setting.key == "hook":
                    values["hook"] = {}
                keys.assign(values, setting.key, setting.value)
        return values

    def _user_variables(self, values: Values, settings: Sequence[Setting], text: str, composed: DictConfig) -> set[str]:
        """The user's own variables: the keys that an interpolation reads, or that were added with +."""
        unknown = values.keys() - KEYS.keys()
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
                OmegaConf.copy_cache(self._resolver_cache, config)
                resolved = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
                OmegaConf.copy_cache(config, self._resolver_cache)
                return values | cast(Values, resolved)
        except (OmegaConfBaseException, RecursionError) as error:
            key = getattr(error, "full_key", "a key")
            raise BadInput(f"Cannot resolve {key}: {_describe(error)} A literal ${{ is written \\${{.") from None

    def _output(self, settings: Sequence[Setting], sweeping: bool) -> str:
        """The default path of the results file, the same for all runs."""
        if self._default_output is None:
            config = self.hydra_config(settings)
            try:
                with hydra_globals(config):
                    folder = str(config.hydra.sweep.dir if sweeping else config.hydra.run.dir)
            except OmegaConfBaseException as error:
                raise BadInput(f"Cannot resolve {error.full_key}: {_describe(error)}") from None
            self._default_output = os.path.join(os.path.expanduser(folder), "results.h5")
        return self._default_output


def _load(loader: ConfigLoader, overrides: Sequence[str]) -> DictConfig:
    with hydra_globals():
        return loader.load_configuration(PRIMARY, list(overrides), RunMode.RUN)


@lru_cache(256)
def _built_in(overrides: tuple[str, ...]) -> bytes:
    """A config of hookrun's own files alone, pickled for a quick copy. Composing takes longer than a small run."""
    chosen = [text.lstrip("+~").partition("=")[0] for text in overrides]
    return pickle.dumps(_load(config_loader(None, (), chosen), overrides))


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


def runs_from_keys(given_keys: Mapping[str, Any]) -> Run:
    """The run for the command line's keys, with groups as names or dicts. Text is taken literally."""
    return Composer().run([as_setting(key, given) for key, given in given_keys.items() if given is not None])


def as_setting(key: str, given: Any) -> Setting:
    """A key with a value from Python."""
    value = _as_yaml_value(given, key)
    return Setting(key, keys.map_text(value, keys.escape), f"{key}={_as_typed(value)}")


def _as_yaml_value(value: Any, key: str) -> Any:
    """The value as YAML would hold it."""
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    if isinstance(value, Mapping):
        return {name: _as_yaml_value(item, f"{key}.{name}") for name, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, bytes):
        return [_as_yaml_value(item, key) for item in value]
    if hasattr(value, "tolist"):
        return _as_yaml_value(value.tolist(), key)
    if key in ("device", "precision", "dtype"):  # torch.device and torch.dtype
        return str(value).removeprefix("torch.")
    raise BadInput(f"{key} is stored in the results file, so it must be text, a number, a list or a dict: {value!r}")


def _as_typed(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{name}:{_as_typed(item)}" for name, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_as_typed, value))}]"
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
