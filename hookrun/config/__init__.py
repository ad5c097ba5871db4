"""From overrides and YAML files, through Hydra, to a checked `Run`."""

from hookrun.config.single import run_from_yaml, runs_from_keys

__all__ = ["run_from_yaml", "runs_from_keys"]
