"""The grammar of `target=`, beyond its keywords and numbers."""

import json
import re
from typing import Any, NamedTuple

from hookrun.common import checks
from hookrun.common.checks import InvalidValue
from hookrun.common.messages import did_you_mean

KEYWORDS = ("predicted", "label", "loss", "sum")
_TERM = re.compile(r"""\s*([+-]?)\s*(logit|logprob)\(\s*("(?:[^"\\]|\\.)*"|'[^']*'|[^()"']+?)\s*\)\s*""")
_UNIT = re.compile(r"unit\(\s*(.+?)\s*:\s*(\d{1,9})\s*\)")
FORMS = f"{', '.join(KEYWORDS)}, a class, logit(X), logprob(X), logit(X)-logit(Y), unit(LAYER:N) or file.py:function"


class TypedTerm(NamedTuple):
    sign: int
    function: str  # `logit` or `logprob`
    operand: str
    quoted: bool  # and so no column's name


def parse_terms(text: str) -> list[TypedTerm]:
    """The terms of `logit(X)-logprob(Y)`. None if the text is anything else."""
    terms: list[TypedTerm] = []
    position = 0
    while position < len(text):
        match = _TERM.match(text, position)
        if not match or (terms and not match[1]):
            return []
        operand, quoted = match[3], match[3][0] in "\"'"
        try:
            operand = json.loads(operand) if operand[0] == '"' else operand.strip("'")
        except ValueError:
            return []
        terms.append(TypedTerm(-1 if match[1] == "-" else 1, match[2], operand, quoted))
        position = match.end()
    return terms


def parse_unit(text: str) -> tuple[str, int] | None:
    """The layer and the number in `unit(layer3:37)`."""
    match = _UNIT.fullmatch(text)
    return (match[1], int(match[2])) if match else None


def is_function(target: object) -> bool:
    """Whether the target is `file.py:fn`."""
    return isinstance(target, str) and ":" in target and not target.endswith(")")


def check_target(value: Any) -> int | str:
    """Any other name is a class's, which only the model can confirm."""
    if not isinstance(value, str) or re.fullmatch(r"\s*-?[0-9.]+\s*", value):
        return checks.either(checks.one_of(*KEYWORDS), checks.whole(0))(value)  # type: ignore[no-any-return]
    if value.strip().lower() in KEYWORDS:
        return value.strip().lower()
    if is_function(value) or value.endswith(".py"):
        return checks.function(value)
    if re.match(r"\s*-?\w+\(", value) and not parse_terms(value) and not parse_unit(value):
        raise InvalidValue(FORMS, did_you_mean(value.partition("(")[0], ("logit", "logprob", "unit"), 1))
    return checks.text(value)
