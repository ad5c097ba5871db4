"""From a command's overrides to the runs of a job, and from its tasks to Hydra's launcher."""

from hookrun.sweep.grid import Grid
from hookrun.sweep.launching import launch_job

__all__ = ["Grid", "launch_job"]
