"""The logger that notices go to, and the turns of phrase that messages share."""

import difflib
import logging
from collections.abc import Iterable, Sequence
from typing import Protocol

log = logging.getLogger("hookrun")


def did_you_mean(typed: str, known: Iterable[str], count: int = 3) -> str:
    """A sentence, with a leading space, that offers the nearest spellings. Empty if none is near."""
    nearest = difflib.get_close_matches(typed, list(known), count)
    return f" Did you mean {' or '.join(nearest)}?" if nearest else ""


def some(names: Iterable[object], most: int = 4) -> str:
    """The first few names, and how many more there are."""
    distinct = list(dict.fromkeys(map(str, names)))
    more = f" and {len(distinct) - most:,} more" if len(distinct) > most else ""
    return ", ".join(distinct[:most]) + more


def count(number: int, noun: str) -> str:
    """`1 run`, `2,000 runs`, `2 passes`."""
    return f"{number:,} {noun}{'' if number == 1 else 'es' if noun.endswith('s') else 's'}"


def format_bytes(count: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"


class _HasOverrides(Protocol):
    @property
    def overrides(self) -> tuple[str, ...]: ...


class RunLabels:
    """Names the runs of a sweep by the overrides that set them apart."""

    def __init__(self, runs: Sequence[_HasOverrides]) -> None:
        self.shared = _in_all(runs)

    def __call__(self, *runs: _HasOverrides) -> str:
        """What these runs all have, and not every run of the sweep has."""
        return " ".join(text for text in _in_all(runs) if text not in self.shared)


def _in_all(runs: Sequence[_HasOverrides]) -> list[str]:
    return [text for text in runs[0].overrides if all(text in run.overrides for run in runs)]
