"""A job: all the runs of one command, taken from wherever they stand to one finished file."""

from hookrun.job.running import run_job

__all__ = ["run_job"]
