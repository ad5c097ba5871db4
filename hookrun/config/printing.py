"""`--cfg` and `--info`."""

import logging
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from omegaconf import DictConfig, OmegaConf

from hookrun.common.schema import Run
from hookrun.config.composer import Composer
from hookrun.config.hydra_private import hydra_globals, show_info
from hookrun.config.overrides import Setting
from hookrun.config.sources import PRIMARY
from hookrun.config.yamltext import dump_yaml
from hookrun.errors import BadInput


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
