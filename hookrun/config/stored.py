"""Turns the config in a results file back into a run. The file may come from a stranger, so it is not trusted."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from hookrun.common.schema import Config, Run
from hookrun.config.composer import Composer
from hookrun.config.keys import GROUPS, disable_interpolation, map_text
from hookrun.config.overrides import parse_argument
from hookrun.config.sources import BUILT_IN
from hookrun.config.yamlfiles import parse_yaml
from hookrun.errors import BadInput

_RISKY_OPTION = re.compile("trust|remote|weights_only|kernel|download|code|path|file|url|implementation")


def run_from_yaml(text: str, overrides: Sequence[str], *, trust: bool) -> Run:
    """The run for a stored config. Unless it is trusted, nothing that it names is read or resolved."""
    values = parse_yaml(text, "The stored config")
    if not trust:
        for key in map(str, values):
            if key in ("defaults", "experiment") or key.startswith("hydra"):
                raise BadInput(f"The stored config has the key `{key}`, which hookrun never writes. Pass --trust.")
        for group in GROUPS:
            if not isinstance(values.get(group, {}), dict):
                raise BadInput(f"The stored config names another config for `{group}`. Pass --trust to read it.")
        values = map_text(values, disable_interpolation)
    arguments = [parse_argument(override) for override in overrides]
    for argument in arguments:
        if argument.sweeps:
            raise BadInput(f"{argument.text} is a sweep, but one value is needed here.")
    return Composer(values).run([argument.settings[0] for argument in arguments])


def refuse_foreign_code(config: Config) -> None:
    """Raise if running the config could run code that is not hookrun's."""
    if named := next(_foreign_code(config), None):
        raise BadInput(
            f"The config names {named}, which could run code that is not hookrun's. If you trust it, pass --trust."
        )


def _foreign_code(config: Config) -> Iterator[str]:
    """The keys by which a file from a stranger could make hookrun run other code than its own."""
    own = {
        target
        for group in ("model", "dataset")
        for option in (BUILT_IN / group).iterdir()
        for target in re.findall(r"^_target_: (\S+)", option.read_text("utf-8"), re.MULTILINE)
    }
    for name, group in (("model", config.model), ("dataset", config.dataset)):
        if group._target_ is not None and group._target_ not in own:
            yield f"{name}._target_={group._target_}"
        for option, value in group.kwargs.items():
            if _RISKY_OPTION.search(str(option).replace("encoder", "").replace("decoder", "")) or not _is_plain(value):
                yield f"{name}.kwargs.{option}"
    factories = {
        "model": config.model.factory,
        "dataset": config.dataset.factory,
        "preprocess": config.preprocess.factory,
    }
    yield from (f"{name}.factory={factory}" for name, factory in factories.items() if factory)
    if ":" in str(config.target):
        yield f"target={config.target}"
    if config.model.trust_remote_code:
        yield "model.trust_remote_code=true"
    if config.dataset.name:  # several of torchvision's datasets are pickles
        yield f"dataset.name={config.dataset.name}"


def _is_plain(value: Any) -> bool:
    if isinstance(value, list):
        return all(map(_is_plain, value))
    return re.fullmatch(r"\w*", value) is not None if isinstance(value, str) else not isinstance(value, dict)
