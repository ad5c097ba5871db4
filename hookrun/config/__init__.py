"""From overrides and YAML files, through Hydra, to a checked `Run`."""

from hookrun.config.composer import runs_from_keys
from hookrun.config.grid import sweep_from_keys
from hookrun.config.stored import run_from_yaml

__all__ = ["run_from_yaml", "runs_from_keys", "sweep_from_keys"]
