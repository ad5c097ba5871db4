"""Progress on standard error: a bar in a terminal, and an occasional line in a log file."""

import sys
from typing import Any

from tqdm import tqdm

_LOG_SECONDS = 30


class _Lines:
    """Gives each redraw of a bar a line of its own."""

    def __init__(self) -> None:
        self._last = ""

    def write(self, text: str) -> None:
        if (line := text.strip()) and line != self._last:
            self._last = line
            print(line, file=sys.stderr, flush=True)

    def flush(self) -> None:
        pass


def progress_bar(title: str, total: int, *, only_if_slow: bool = False) -> "tqdm[Any]":
    options: dict[str, Any] = {"dynamic_ncols": True, "delay": 1 if only_if_slow else 0}
    if not sys.stderr.isatty():
        delay = _LOG_SECONDS if only_if_slow else 0
        options = {"file": _Lines(), "mininterval": _LOG_SECONDS, "maxinterval": 1e9, "ncols": 80, "delay": delay}
    return tqdm(desc=title, total=total, unit="sample", miniters=1, smoothing=0.05, **options)
