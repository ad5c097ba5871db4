"""A job: all the runs of one command, taken from wherever they stand to one finished file."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from hookrun.schema import Run


def run_job(
    runs: Sequence[Run],
    *,
    command: str,
    supplied: Any = None,
    launch: Callable[[list[Callable[[], None]]], None] | None = None,
    parallel_here: int = 1,
) -> Path | None:
    """Do what is missing of `runs`, and return the results file. None if other shards have yet to finish."""
    raise NotImplementedError
