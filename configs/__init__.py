"""The Hydra config groups, installed as `hookrun.configs`."""
