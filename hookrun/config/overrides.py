"""KEY=VALUE arguments. Hydra's grammar reads them, but for names and paths, which are read as typed."""

import os
import random
import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import ChoiceSweep, Glob, Quote, QuotedString, RangeSweep
from hydra.errors import HydraException

from hookrun.common.messages import did_you_mean
from hookrun.config import keys
from hookrun.config.hydra_private import element_text, element_value, parsed_value
from hookrun.errors import BadInput

MAX_RUNS = 10_000

_ARGUMENT = re.compile(r"(\+\+|\+|~)?([\w$][\w$./@-]*)(?:=(.*))?", re.DOTALL)
_CALL = re.compile(r"(choice|glob|range|interval|sort|shuffle|tag)\((.*)\)", re.DOTALL)
_QUOTED = re.compile(r"""\s*('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")\s*(?=,|$)""", re.DOTALL)
_COMMANDS = ("layers", "hooks", "show", "report", "verify", "compare", "probe", "export")
_CLOSERS = {"(": ")", "[": "]", "{": "}"}


@dataclass(frozen=True)
class Setting:
    """One value for one key."""

    key: str
    value: Any
    text: str  # as typed, or as it would be typed alone
    prefix: str = ""


@dataclass(frozen=True)
class Argument:
    """A key with the values that it takes: several in a sweep, and none yet for a glob."""

    key: str
    prefix: str
    text: str
    settings: tuple[Setting, ...]
    glob: Glob | None = None
    declared_sweep: bool = False  # even if it has one value

    @property
    def sweeps(self) -> bool:
        return self.declared_sweep or len(self.settings) != 1

    def setting(self, value: str) -> Setting:
        return Setting(self.key, value, f"{self.prefix}{self.key}={value}", self.prefix)


def parse_argument(text: str) -> Argument:
    """Read one `KEY=VALUE`, `+KEY=VALUE` or `~KEY`."""
    match = _ARGUMENT.fullmatch(text)
    if not match or (match[3] is None and match[1] != "~"):
        commands = did_you_mean(text, _COMMANDS, 1)
        if text.endswith((".yaml", ".yml")):
            commands = f" To run a config, type --config-name {text}."
        raise BadInput(f"Expected KEY=VALUE, with no space in it, but got {text!r}.{commands}")
    prefix, key, raw = match[1] or "", match[2], match[3] or ""
    if prefix == "~":
        return Argument(key, prefix, text, (Setting(key, None, text, prefix),))
    found = _read_text(key, raw) if key in keys.TEXT else _read_with_hydra(key, raw)
    if isinstance(found, Glob):
        return Argument(key, prefix, text, (), found)
    if not found:
        raise BadInput(f"{text} has no values, so there is nothing to run.")
    settings = tuple(Setting(key, value, f"{prefix}{key}={typed}", prefix) for value, typed in found)
    return Argument(key, prefix, text, settings)


def quote(value: Any) -> str:
    """A name, or a list of them, in Hydra's grammar."""
    if isinstance(value, list):
        return f"[{','.join(map(quote, value))}]"
    return QuotedString(str(value), Quote.single).with_quotes()


def _read_with_hydra(key: str, raw: str) -> list[tuple[Any, str]] | Glob:
    """Each value with its text, or a glob, by Hydra's grammar."""
    try:
        [override] = OverridesParser.create().parse_overrides([f"key={raw}"])
    except (HydraException, RecursionError) as error:
        if not re.search(r"""[][{}(),'"]""", raw):  # plain text, with an accent or an = in it
            return [(raw, raw)]
        reason = str(error).replace("'key=", f"'{key}=").partition("\nSee http")[0]
        raise BadInput(
            f"Cannot read {key}={raw[:200]}: {' '.join(reason.split())[:200]}. "
            f"""Write a list as {key}=[a,b], and quote text twice: "{key}='...'"."""
        ) from None
    sweep = parsed_value(override)
    if isinstance(sweep, Glob):
        return sweep
    if not override.is_sweep_override():
        return [(override.value(), raw)]
    if not isinstance(sweep, ChoiceSweep | RangeSweep):
        raise BadInput(f"{key}={raw} is no grid of values. Use range(start,stop,step), or list them.")
    shuffled, sweep.shuffle = sweep.shuffle, False
    try:
        elements = list(islice(override.sweep_iterator(), MAX_RUNS + 1))
    except (HydraException, ValueError):
        raise BadInput(f"{key}={raw} has a step of zero.") from None
    if shuffled:
        random.Random(0).shuffle(elements)  # the same order each time, so that the sweep can resume
    typed = _split(raw)
    if len(typed) != len(elements) or len(typed) == 1:  # a function made them
        typed = [element_text(item) for item in elements]
    return list(zip(map(element_value, elements), typed, strict=True))


def _read_text(key: str, raw: str) -> list[tuple[Any, str]] | Glob:
    """Each value with its text, or a glob, for a key that is read as typed."""
    read: Callable[[str], Any] = _read_names if key in keys.NAME_LISTS else _read_name
    call = None if os.path.exists(raw) and key in keys.PATHS else _CALL.fullmatch(raw)
    if call and call[1] == "glob":
        return _read_glob(call[2])
    if call and call[1] != "choice":
        found = _read_with_hydra(key, raw)
        return found if isinstance(found, Glob) else [(read(typed), typed) for _, typed in found]
    pieces = _split(call[2] if call else raw)
    if not call and not _is_sweep(key, raw, pieces):
        pieces = [raw]
    return [(read(piece), piece) for piece in pieces]


def _is_sweep(key: str, raw: str, pieces: list[str]) -> bool:
    """Whether the commas in `raw` part values. In a path they may be part of the name, which the disk can tell."""

    def exists(path: str) -> bool:
        return os.path.exists(os.path.expanduser(path))

    if len(pieces) == 1:
        return False
    if key == "output":
        return all(piece.rstrip("'\"").endswith((".h5", ".hdf5")) for piece in pieces)
    if key in keys.PATHS:
        return not exists(raw) and any("${" in piece or exists(_read_name(piece) or "") for piece in pieces)
    return not (key in keys.FUNCTIONS and exists(raw.rpartition(":")[0]))


def _read_glob(inside: str) -> Glob:
    parts: dict[str, list[str]] = {}
    for position, piece in zip(("include", "exclude"), _split(inside), strict=False):
        named = re.fullmatch(r"(include|exclude)\s*=(.*)", piece)
        names = _read_names(named[2].strip() if named else piece) or []
        parts[named[1] if named else position] = [names] if isinstance(names, str) else names
    return Glob(**parts)


def _read_names(text: str) -> Any:
    if text.startswith("[") and text.endswith("]"):
        return [_read_name(piece) for piece in _split(text[1:-1]) if piece]
    if text.startswith("["):
        raise BadInput(f"The list {text} is not closed. Leave out the spaces, or put quotes around the argument.")
    return _read_name(text)


def _read_name(text: str) -> str | None:
    if (quoted := _QUOTED.match(text)) and quoted.end() == len(text):
        mark, inside = quoted[1][0], quoted[1][1:-1]
        return inside.replace(f"\\{mark}", mark)
    if text in ("", "null"):
        return None
    if text.startswith("re:") or os.path.exists(text):
        return text
    return re.sub(r"\\([][(){} ,=:])", r"\1", text)  # escapes typed for Hydra's sake


def _split(text: str) -> list[str]:
    """Cut at the commas that are outside quotes and brackets."""
    pieces, start, position, opener, depth = [], 0, 0, "", 0
    while position < len(text):
        character = text[position]
        if position == start and (quoted := _QUOTED.match(text, position)):
            position = quoted.end()
            continue
        if character == "\\":
            position += 1
        elif character in _CLOSERS and (not depth or character == opener):
            opener, depth = character, depth + 1
        elif depth and character == _CLOSERS[opener]:
            depth -= 1
        elif character == "," and not depth:
            pieces.append(text[start:position].strip())
            start = position + 1
        position += 1
    return [*pieces, text[start:].strip()]
