"""Text for users: the logger, the phrases that messages share, and plain lines and tables for 80 columns."""

import difflib
import logging
import textwrap
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol

log = logging.getLogger("hookrun")
WIDTH = 80
_GAP = 2


def did_you_mean(typed: str, known: Iterable[str], count: int = 3) -> str:
    """A sentence, with a leading space, that offers the nearest spellings. Empty if none is near."""
    nearest = difflib.get_close_matches(typed, list(dict.fromkeys(known)), count)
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


def printable(text: object) -> str:
    """The text on one line, with each control character spelt out, so that it cannot steer the terminal."""
    shown = str(text)
    return shown if shown.isprintable() else "".join(map(_spelt_out, shown))


def _spelt_out(character: str) -> str:
    is_harmless = character.isprintable() or unicodedata.category(character) == "Zs"
    return character if is_harmless else ascii(character)[1:-1]


def printable_lines(text: object) -> str:
    """As `printable`, but the line breaks stay."""
    return "\n".join(map(printable, str(text).split("\n")))


def wrap(text: object, first: str = "", rest: str | None = None) -> list[str]:
    """Lines that fit the terminal, with no name broken. `first` starts the first line, and `rest` the others."""
    indent = " " * len(first) if rest is None else rest
    return textwrap.wrap(
        printable(text), WIDTH, initial_indent=first, subsequent_indent=indent, break_long_words=False,
        break_on_hyphens=False,
    )  # fmt: skip


def table(header: Sequence[str], body: Iterable[Sequence[object]]) -> Iterator[str]:
    """Aligned columns. A cell too wide for its column pushes the rest of its row to the next line."""
    rows = [list(header), *([printable(cell) for cell in row] for row in body)]
    widths = [max(len(row[column]) for row in rows) for column in range(len(header))]
    widths[-1] = min(widths[-1], 21)  # the last column wraps
    while sum(widths) + _GAP * (len(widths) - 1) > WIDTH and max(widths[:-1]) > 8:
        widths[widths.index(max(widths[:-1]))] -= 1
    for *cells, last in rows:
        line, start = "", 0
        for cell, width in zip(cells, widths, strict=False):
            line = line.ljust(start) + cell
            start += width + _GAP
            if len(cell) > width:
                yield line
                line = ""
        yield from wrap(last, line.ljust(start)) or [line.rstrip()] * bool(line)
