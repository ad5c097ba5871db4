"""Conditions on a table's columns, such as `split == 'test' and age > 30`. They are parsed, and never run as Python."""

import ast
import math
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hookrun.common.messages import did_you_mean, some
from hookrun.errors import BadInput

_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_TRUTHS = {"true": 1, "false": 0}
_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|`([^`]*)`""")
_GRAMMAR = "A condition compares columns with ==, !=, <, <=, >, >= and in, and joins comparisons with and, or and not."
_FALSE, _UNKNOWN, _TRUE = -1, 0, 1  # so that `and` is the least, `or` the greatest, and `not` the negative

Truths = NDArray[np.int8]


class Classes(NamedTuple):
    """A column of class indices, which compares with a number or with a class's name. A negative index is missing."""

    indices: Sequence[int] | NDArray[Any]
    names: Sequence[str]

    def as_names(self) -> list[str]:
        """Each row's name: its number where the class has none, and empty where it is missing."""
        return [
            "" if not index >= 0 else self.names[int(index)] if index < len(self.names) else str(int(index))
            for index in self.indices
        ]


class Condition:
    """A parsed condition.

    A column whose name is no Python name goes in backticks. Text that holds numbers compares as numbers with a number,
    and `true` and `false` are 1 and 0. A missing number (NaN, None, blank) meets no comparison, nor its opposite, but
    equals `''`. A bare word that names no column stands for itself, if the column that it is compared with holds it.

    Args:
        text: The condition.
        key: The key or flag that it was typed in, for messages.

    Raises:
        BadInput: It is not a condition.
    """

    def __init__(self, text: str, key: str) -> None:
        self.text, self._key = text, key
        self._backticked: dict[str, str] = {}
        try:
            self._tree = ast.parse(_QUOTED.sub(self._stand_in, text).strip(), mode="eval").body
            self._check(self._tree)
        except (SyntaxError, RecursionError, MemoryError, UnicodeError):
            hint = "Write == to compare." if re.search(r"(?<![=!<>])=(?!=)", text) else _GRAMMAR
            raise self._refusal(f"it cannot be parsed. {hint}") from None

    def holds(self, columns: Mapping[str, Any], rows: int) -> NDArray[np.bool_]:
        """Which of the `rows` rows meet the condition.

        Args:
            columns: Each a list, a NumPy array or `Classes`. Only those that the condition names are looked up.
            rows: How long each column is.

        Raises:
            BadInput: A column is missing, or text is compared with a number.
        """
        return np.asarray(np.broadcast_to(self._truths(self._tree, columns), rows) == _TRUE)

    def _stand_in(self, quoted: re.Match[str]) -> str:
        if quoted[1] is None:
            return quoted[0]
        name = f"__column_{len(self._backticked)}"
        self._backticked[name] = quoted[1]
        return name

    def _refusal(self, reason: str) -> BadInput:
        return BadInput(f"{self._key} {self.text!r:.200}: {reason}")

    def _check(self, node: ast.expr) -> None:
        if isinstance(node, ast.BoolOp):
            for part in node.values:
                self._check(part)
        elif isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            self._check(node.operand)
        elif isinstance(node, ast.Compare):
            for how, (left, right) in zip(node.ops, pairwise([node.left, *node.comparators]), strict=True):
                if isinstance(how, ast.Is | ast.IsNot):
                    raise self._refusal("write == or != in place of `is`. A missing value equals ''.")
                listed = _items(right) if isinstance(how, ast.In | ast.NotIn) else None
                for operand in (left, *([right] if listed is None else listed)):
                    if self._name(operand) is None and _literal(operand) is None:
                        raise self._refusal(f"{ast.unparse(operand)} is no column, number or quoted text. {_GRAMMAR}")
        elif self._name(node) is None:
            raise self._refusal(f"{ast.unparse(node)} is no comparison. {_GRAMMAR}")

    def _name(self, node: ast.expr) -> str | None:
        if isinstance(node, ast.Attribute) and (start := self._name(node.value)):
            return f"{start}.{node.attr}"
        return self._backticked.get(node.id, node.id) if isinstance(node, ast.Name) else None

    def _truths(self, node: ast.expr, columns: Mapping[str, Any]) -> Truths:
        if isinstance(node, ast.BoolOp):
            parts = np.broadcast_arrays(*(self._truths(part, columns) for part in node.values))
            return np.asarray(np.min(parts, 0) if isinstance(node.op, ast.And) else np.max(parts, 0))
        if isinstance(node, ast.UnaryOp):
            return -self._truths(node.operand, columns)
        if isinstance(node, ast.Compare):
            links = zip(node.ops, pairwise([node.left, *node.comparators]), strict=True)
            parts = np.broadcast_arrays(*(self._link(how, left, right, columns) for how, (left, right) in links))
            return np.asarray(np.min(parts, 0))
        return self._compare(operator.ne, self._operand(node, columns), _Operand(0))

    def _link(self, how: ast.cmpop, left: ast.expr, right: ast.expr, columns: Mapping[str, Any]) -> Truths:
        first = self._operand(left, columns)
        if type(how) in _OPERATORS:
            return self._compare(_OPERATORS[type(how)], first, self._operand(right, columns, first))
        if (listed := _items(right)) is None:
            found = _as_truths(np.vectorize(operator.contains, [bool])(self._operand(right, columns).text, first.text))
        else:
            found = np.asarray(_FALSE, np.int8)
            for item in listed:
                found = np.maximum(found, self._compare(operator.eq, first, self._operand(item, columns, first)))
        return found if isinstance(how, ast.In) else -found

    def _operand(self, node: ast.expr, columns: Mapping[str, Any], beside: "_Operand | None" = None) -> "_Operand":
        name = self._name(node)
        if name is None:
            return _Operand(_literal(node))
        if name in columns:
            return _Operand(columns[name], name)
        if name in _TRUTHS:
            return _Operand(_TRUTHS[name])
        if beside is not None and beside.name and name in beside.text:  # the shell took its quotes
            return _Operand(name)
        quote = f" If it is text, quote it: '{name}'." if beside is not None else ""
        raise self._refusal(
            f"there is no column {name}.{did_you_mean(name, columns, 1)}{quote} "
            f"The columns are: {some(columns, 20) or 'none'}."
        )

    def _compare(self, compare: Callable[[Any, Any], Any], left: "_Operand", right: "_Operand") -> Truths:
        sides, is_order = (left, right), compare not in (operator.eq, operator.ne)
        has_blank = any(not side.name and side.values == "" for side in sides)
        both_numeric = is_order and all(side.name and side.first_word is None for side in sides)
        if isinstance(left.values, Classes) and isinstance(right.values, Classes):
            # Two spellings of the same classes, such as WordNet ids and words, compare by number.
            one, other = left.values.names, right.values.names
            both_numeric |= len(one) == len(other) and set(one) != set(other)
        if has_blank or (all(side.has_text for side in sides) and not both_numeric):
            known = (left.text != "") & (right.text != "") if is_order and not has_blank else True
            return _as_truths(compare(left.text, right.text), known)
        for side in sides:
            if side.first_word is not None:
                holder = f"{side.name} holds {side.first_word!r:.60}, which" if side.name else repr(side.first_word)
                raise self._refusal(f"{holder} is not a number, and is compared with one.")
        with np.errstate(invalid="ignore"):
            known = (left.numbers == left.numbers) & (right.numbers == right.numbers)
            return _as_truths(compare(left.numbers, right.numbers), known)


class _Operand:
    """A column or, without a name, one value: as text, and as numbers."""

    def __init__(self, values: Any, name: str = "") -> None:
        self.values, self.name = values, name

    def _each(self, convert: Callable[[Any], Any], values: Any) -> NDArray[Any]:
        return np.fromiter(map(convert, values), object) if self.name else np.array(convert(values), object)

    @cached_property
    def has_text(self) -> bool:
        if isinstance(self.values, Classes):
            return bool(len(self.values.names))
        return any(isinstance(value, str) for value in (self.values if self.name else [self.values]))

    @cached_property
    def text(self) -> NDArray[Any]:
        return self._each(_as_text, self.values.as_names() if isinstance(self.values, Classes) else self.values)

    @cached_property
    def numbers(self) -> Any:
        """NaN where missing, and None where it is text."""
        if isinstance(self.values, Classes):
            return np.where(np.less(self.values.indices, 0), math.nan, self.values.indices)
        if isinstance(self.values, np.ndarray) and self.values.dtype.kind in "biuf":
            return self.values
        # One value stays Python's, so that NumPy compares it in the column's precision.
        return self._each(as_number, self.values) if self.name else as_number(self.values)

    @cached_property
    def first_word(self) -> str | None:
        """The first value that is neither a number nor missing."""
        numbers = np.ravel(self.numbers)
        words = (row for row, number in enumerate(numbers) if number is None) if numbers.dtype == object else ()
        return next((str(np.ravel(self.text)[row]) for row in words), None)


def as_number(value: Any) -> float | None:
    """A cell as a number: NaN if it is missing, and None if it is other text."""
    if isinstance(value, int | float):
        return value
    text = _as_text(value).strip().lower()
    if text in _TRUTHS:
        return _TRUTHS[text]
    try:
        return None if "_" in text else int(text) if text.isdecimal() else float(text or "nan")
    except ValueError:
        return None


def _as_text(value: Any) -> str:
    return "" if value is None or (isinstance(value, float | np.floating) and math.isnan(value)) else str(value)


def _as_truths(met: Any, known: Any = True) -> Truths:
    return np.where(known, np.where(met, _TRUE, _FALSE), _UNKNOWN).astype(np.int8)


def _items(node: ast.expr) -> list[ast.expr] | None:
    return node.elts if isinstance(node, ast.List | ast.Tuple | ast.Set) else None


def _literal(node: ast.expr) -> str | float | None:
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        number = _literal(node.operand)
        return -number if isinstance(number, int | float) else None
    if isinstance(node, ast.Constant) and node.value is None:
        return ""
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str | int | float) else None
