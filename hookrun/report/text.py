"""Plain text for a terminal of 80 columns or a log file. Nothing in it is markup, and no name is ever broken."""

import textwrap
import unicodedata
from collections.abc import Iterable, Iterator, Sequence

WIDTH = 80
_GAP = 2


def printable(text: object) -> str:
    """The text on one line, with each control character spelt out, so that it cannot steer the terminal."""
    shown = str(text)
    return shown if shown.isprintable() else "".join(map(_spelt_out, shown))


def _spelt_out(character: str) -> str:
    is_harmless = character.isprintable() or unicodedata.category(character) == "Zs"
    return character if is_harmless else ascii(character)[1:-1]


def printable_lines(text: object) -> str:
    return "\n".join(map(printable, str(text).split("\n")))


def wrap(text: object, first: str = "", rest: str | None = None) -> list[str]:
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
