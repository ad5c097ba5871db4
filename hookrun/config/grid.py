"""The runs that a command asks for (the product of its sweeps, in Hydra's order), and `--cfg` and `--info` on them."""

import glob
import logging
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from fnmatch import fnmatch
from itertools import islice, product
from operator import attrgetter
from typing import Any

from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from hookrun.common.messages import log
from hookrun.common.schema import Config, Run
from hookrun.config.composer import Composer, as_setting
from hookrun.config.hydra_private import hydra_globals, show_info
from hookrun.config.keys import JOB_WIDE, LISTS, NAME_LISTS, PATHS
from hookrun.config.overrides import MAX_RUNS, Argument, Setting, parse_argument
from hookrun.config.sources import PRIMARY
from hookrun.config.yamlfiles import dump_yaml
from hookrun.errors import BadInput

LAYER_KEYS = ("layers", "edit.layer")  # a glob of these is matched in the model


class Grid:
    """Reads the overrides, and those under `hydra.sweeper.params`. `multirun` is None unless a flag decides it."""

    def __init__(
        self,
        composer: Composer,
        overrides: Sequence[str | Argument],
        multirun: bool | None = None,
        *,
        can_sweep: bool = True,
    ) -> None:
        self._composer, self._can_sweep = composer, can_sweep
        parsed = (parse_argument(override) if isinstance(override, str) else override for override in overrides)
        typed = [self._expand_group_glob(argument) for argument in parsed]
        composer.typed = {argument.key: argument.text for argument in typed}
        hydra = composer.hydra_node(_first_settings(typed))
        self.sweeping = hydra.mode == RunMode.MULTIRUN if multirun is None else multirun
        params = _sweep_params(hydra)
        if params and can_sweep and not self.sweeping:
            log.warning("hydra.sweeper.params is left out of a single run. Add -m to sweep over it.")
        listed = [self._expand_group_glob(parse_argument(param)) for param in params] if self.sweeping else []
        self._arguments = _without_repeats([*listed, *typed])
        for argument in self._arguments:
            self._check_sweep(argument)
        _check_count(math.prod(len(argument.settings) or 1 for argument in self._arguments))
        if len(globs := [argument.text for argument in self._arguments if argument.glob]) > 1:
            raise BadInput(f"A sweep takes one glob of layers, not {' and '.join(globs)}. List the layers of one.")
        self._swept = tuple(argument.key for argument in self._arguments if argument.sweeps)

    @property
    def first_settings(self) -> list[Setting]:
        return _first_settings(self._arguments)

    def hydra_config(self) -> DictConfig:
        return self._composer.hydra_config(self.first_settings)

    def unexpanded_runs(self) -> list[Run]:
        """Every run, checked, with a glob of layers left as its patterns. No model is built."""
        return self._runs(self._points())

    def with_globs_expanded(self, runs: list[Run], module: Any = None) -> list[Run]:
        """From the unexpanded runs, one for each layer that the glob matches in `module`, or in that run's model."""
        if not any(argument.glob for argument in self._arguments):
            return runs
        [position] = [place for place, argument in enumerate(self._arguments) if argument.glob]
        argument, points = self._arguments[position], list(self._points())
        # Matching builds the model, so it is done once for all the runs that have that model.
        keys = [repr((run.config.model, attrgetter(argument.key)(run.config))) for run in runs]
        configs = {key: run.config for key, run in zip(keys, runs, strict=True)}
        found = {key: _matching_layers(config, argument, module) for key, config in configs.items()}
        matches = [found[key] for key in keys]
        _check_count(sum(map(len, matches)))
        # The glob varies where it was typed: slower than the sweeps after it.
        inner = math.prod(len(later.settings) for later in self._arguments[position + 1 :])
        order = sorted((at // inner, rank, at) for at, names in enumerate(matches) for rank in range(len(names)))
        expanded = (
            [*points[at][:position], argument.setting(matches[at][rank]), *points[at][position + 1 :]]
            for _, rank, at in order
        )
        return self._runs(expanded)

    def _points(self) -> Iterator[tuple[Setting, ...]]:
        return product(*map(_settings, self._arguments))

    def _runs(self, points: Iterable[Sequence[Setting]]) -> list[Run]:
        runs = [self._run(settings, index) for index, settings in enumerate(points)]
        for key in JOB_WIDE:
            if len({getattr(run.config, key) for run in runs}) > 1:
                raise BadInput(f"{key} must be the same for every run: a sweep is one job, with one file.")
        return runs

    def _run(self, settings: Sequence[Setting], index: int) -> Run:
        try:
            return self._composer.run(settings, index, sweeping=self.sweeping, swept=self._swept)
        except BadInput as error:
            if not index:
                raise
            swept = [setting.text for setting, given in zip(settings, self._arguments, strict=True) if given.sweeps]
            raise BadInput(f"In the run with {' '.join(swept)}: {error}") from None

    def _expand_group_glob(self, argument: Argument) -> Argument:
        """A glob over files, or over a group's options, as a plain sweep."""
        if argument.glob is None or argument.key in LAYER_KEYS:
            return argument
        if argument.key in PATHS:
            return _expand_file_glob(argument)
        options = self._composer.options(argument.key)
        if not options:
            raise BadInput(f"{argument.text}: glob() works on layers, files and config groups only. List the values.")
        if not (names := argument.glob.filter(options)):
            raise BadInput(f"{argument.text} matches none of: {', '.join(options)}.")
        return Argument(argument.key, argument.prefix, argument.text, tuple(map(argument.setting, names)))

    def _check_sweep(self, argument: Argument) -> None:
        if not argument.sweeps:
            return
        if argument.key in JOB_WIDE or argument.key.startswith(("hydra.", "hydra/")):
            raise BadInput(f"{argument.key} holds for the whole job and its one file, so it cannot be swept.")
        if not self.sweeping:
            values = argument.text.partition("=")[2]
            takes_list = argument.key in (*NAME_LISTS, *LISTS) and "(" not in values
            other = f", or type '{argument.key}=[{values}]' for one run with all" if takes_list else ""
            fix = "Add -m for one run a value" if self._can_sweep else "This command takes one value"
            raise BadInput(f"{argument.text} is a sweep. {fix}{other}.")


def sweep_from_keys(given_keys: Mapping[str, Any], sweep: Mapping[str, Any], module: Any = None) -> list[Run]:
    """The runs of a sweep from Python. `module` is the model, if the caller has built it."""
    fixed = [as_setting(key, given) for key, given in given_keys.items() if given is not None]
    arguments = [Argument(setting.key, "", setting.text, (setting,)) for setting in fixed]
    grid = Grid(Composer(), [*arguments, *(_swept_argument(*entry) for entry in sweep.items())], multirun=True)
    return grid.with_globs_expanded(grid.unexpanded_runs(), module)


def _swept_argument(key: str, values: Any) -> Argument:
    """Text is read as on the command line, such as `glob(blocks.*)`. The items of a list are taken literally."""
    if isinstance(values, str):
        return replace(parse_argument(f"{key}={values}"), declared_sweep=True)
    if isinstance(values, Mapping | bytes) or not isinstance(values, Iterable):
        raise BadInput(f"sweep needs a list of values for {key}, not {values!r:.80}. A key in a group takes a dot.")
    if isinstance(values, set | frozenset):
        values = sorted(values, key=repr)  # the same order each time, so that the sweep can resume
    settings = tuple(as_setting(str(key), value) for value in islice(values, MAX_RUNS + 1))
    if not settings:
        raise BadInput(f"sweep has no values for {key}, so there is nothing to run.")
    return Argument(str(key), "", f"sweep[{key!r}]", settings, declared_sweep=True)


def _expand_file_glob(argument: Argument) -> Argument:
    """In natural order: `epoch2.pt` comes before `epoch10.pt`."""
    assert argument.glob is not None
    patterns, unwanted = map(os.path.expanduser, argument.glob.include), argument.glob.exclude
    found = {path for pattern in patterns for path in islice(glob.iglob(pattern, recursive=True), MAX_RUNS + 1)}
    kept = [path for path in found if not any(fnmatch(path, f"*{os.sep}{no}") or fnmatch(path, no) for no in unwanted)]
    if not kept:
        raise BadInput(f"{argument.text} matches no file, from {os.getcwd()}.")
    kept.sort(key=lambda path: (re.sub("[0-9]+", lambda digits: digits[0].zfill(30), path), path))
    return Argument(argument.key, argument.prefix, argument.text, tuple(map(argument.setting, kept)))


def _first_settings(arguments: Sequence[Argument]) -> list[Setting]:
    return [_settings(argument)[0] for argument in arguments]


def _settings(argument: Argument) -> tuple[Setting, ...]:
    if argument.glob is None:
        return argument.settings
    return (Setting(argument.key, argument.glob.include, argument.text),)


def _without_repeats(arguments: list[Argument]) -> list[Argument]:
    """Keeps the last argument for each key. Dicts are merged, and appended groups add up, so those all stay."""
    last: dict[Any, Argument] = {}
    for place, argument in enumerate(arguments):
        adds_up = len(argument.settings) == 1 and isinstance(argument.settings[0].value, dict)
        last[place if adds_up or argument.prefix == "~" else argument.key] = argument
    return list(last.values())


def _sweep_params(hydra: DictConfig) -> list[str]:
    sweeper = OmegaConf.to_container(hydra.sweeper)
    assert isinstance(sweeper, dict)
    if not str(sweeper.get("_target_")).endswith(".BasicSweeper"):
        raise BadInput("hookrun sweeps over grids, and has no score for another sweeper. Remove hydra/sweeper.")
    return [f"{key}={values}" for key, values in (sweeper.get("params") or {}).items()]


def _check_count(count: int) -> None:
    if count > MAX_RUNS:
        raise BadInput(
            f"The sweep has more than {MAX_RUNS:,} runs, which is the limit. "
            "Split it, or ask for many layers in one run with a pattern such as 'layers=blocks.*.attn'."
        )


def _matching_layers(config: Config, argument: Argument, module: Any) -> list[str]:
    from hookrun.capturing.layers import Layers
    from hookrun.models import build_model

    assert argument.glob is not None
    layers = Layers(build_model(config).module if module is None else module)
    found, left_out = layers.select(attrgetter(argument.key)(config)), layers.select(argument.glob.exclude)
    if not (names := [name for name in found if name not in left_out]):
        raise BadInput(f"{argument.text} leaves no layer. `hookrun layers` lists them.")
    return names


def config_text(runs: Sequence[Run], config: DictConfig, part: str, package: str | None) -> str:
    """The `job` config of each run, as one YAML document each; the `hydra` node; or `all` of it."""
    documents = []
    for run in runs[:1] if part == "hydra" else runs:
        values: Any = {} if part == "hydra" else asdict(run.config)
        if part != "job":
            values["hydra"] = OmegaConf.to_container(config.hydra, enum_to_str=True)
            del values["hydra"]["help"], values["hydra"]["hydra_help"]
        for key in package.split(".") if package and package != "_global_" else ():
            if not isinstance(values, dict) or key not in values:
                raise BadInput(f"The config has no key {package}.")
            values = values[key]
        title = f"# {' '.join(run.overrides)}\n" if len(runs) > 1 else ""
        documents.append(title + dump_yaml(values, literal=part == "job"))
    return "---\n".join(documents)


def print_info(composer: Composer, settings: Sequence[Setting], topic: str) -> None:
    loader, overrides = composer.hydra_arguments(settings)
    root = logging.getLogger()  # Hydra prints through it, and leaves its handler there
    level, handlers = root.level, root.handlers[:]
    try:
        with hydra_globals():
            show_info(loader, topic, PRIMARY, overrides)
    finally:
        root.setLevel(level)
        root.handlers[:] = handlers
