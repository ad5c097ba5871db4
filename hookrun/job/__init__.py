"""A job: all the runs of one command, taken from wherever they stand to one finished file."""

from hookrun.job.job import run_job
from hookrun.job.launch import Launcher

__all__ = ["Launcher", "run_job"]
