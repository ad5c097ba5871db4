"""Layer patterns, matched against dotted names."""

import re
import shlex
from collections.abc import Mapping, Sequence

from hookrun.errors import BadInput

ROOT = "@model"
BY_TYPE = "type:"
Numbered = dict[str, list[int]]
_RANGE = re.compile(r"(-?\d+)-(-?\d+)")


def match_names(pattern: str, names: Sequence[str], numbered: Numbered | None = None) -> list[str]:
    """The `names` that `pattern` matches, in order. If they are not all of the model's, give its `numbered`."""
    if pattern in names:
        return [pattern]
    names = [name for name in names if name != ROOT]
    if pattern.startswith("re:"):
        try:
            expression = re.compile(pattern[3:])
        except re.error as error:
            raise BadInput(f"The layer pattern {pattern!r} is not a regular expression: {error}.") from None
        return [name for name in names if expression.fullmatch(name)]
    numbered = numbered or numbered_children(names)
    return [name for name in names if _matches(pattern.split("."), name.split("."), "", numbered)]


def as_override(names: Sequence[str]) -> str:
    """`layers=[...]` as it is pasted into a shell, with quotes where Hydra or the shell would misread a name."""
    if all(re.fullmatch(r"[\w.@/%-]+", name, re.ASCII) for name in names):
        return f"layers=[{','.join(names)}]"
    quoted = ('"' + name.replace('"', '\\"') + '"' for name in names)
    return shlex.quote(f"layers=[{','.join(quoted)}]")


def match_types(pattern: str, types: Mapping[str, Sequence[str]]) -> list[str]:
    """For `type:NAME`. `types` has each layer's class, and the classes that it extends."""
    return [name for name, kinds in types.items() if pattern.removeprefix(BY_TYPE).rpartition(".")[2] in kinds]


def numbered_children(names: Sequence[str]) -> Numbered:
    """For each parent, written with its final dot, the numbers among its children's names, in order."""
    children: dict[str, set[int]] = {}
    for name in names:
        parent = ""
        for part in name.split("."):
            if part.isdecimal():
                children.setdefault(parent, set()).add(int(part))
            parent += part + "."
    return {parent: sorted(numbers) for parent, numbers in children.items()}


def _matches(wanted: list[str], parts: list[str], parent: str, numbered: Numbered) -> bool:
    if not wanted or not parts:
        return not wanted and not parts
    head, below = wanted[0], f"{parent}{parts[0]}."
    if head == "**":
        return (
            _matches(wanted[1:], parts, parent, numbered)
            or _matches(wanted[1:], parts[1:], below, numbered)
            or _matches(wanted, parts[1:], below, numbered)
        )
    if "**" in head and len(parts) > 1 and _matches(wanted, [".".join(parts[:2]), *parts[2:]], parent, numbered):
        return True
    return _part_matches(head, parts[0], numbered.get(parent, [])) and _matches(wanted[1:], parts[1:], below, numbered)


def _part_matches(wanted: str, part: str, siblings: list[int]) -> bool:
    if wanted == part:
        return True
    if "*" in wanted:
        return re.fullmatch(".*".join(map(re.escape, re.split(r"\*+", wanted))), part) is not None
    ends = _RANGE.fullmatch(f"{wanted}-{wanted}" if re.fullmatch(r"-\d+", wanted) else wanted)
    if not ends or not part.isdecimal() or not siblings:
        return False
    first, last = (int(end) for end in ends.groups())
    if min(first, last) < -len(siblings):
        return False
    first, last = (siblings[end] if end < 0 else end for end in (first, last))
    return first <= int(part) <= last
