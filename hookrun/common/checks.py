"""Checks of one value. Each returns it in the form that the schema promises, or raises `InvalidValue`."""

import math
import os
import re
from collections.abc import Callable
from typing import Any

from hookrun.common.messages import did_you_mean

Check = Callable[[Any], Any]

_TRUTHS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


class InvalidValue(Exception):
    """Says what the value must be, and may offer the nearest spelling."""

    def __init__(self, expected: str, hint: str = "") -> None:
        self.expected, self.hint = expected, hint


def flag(value: Any) -> bool:
    if str(value).lower() not in _TRUTHS:
        raise InvalidValue("true or false", did_you_mean(str(value), ("true", "false"), 1))
    return _TRUTHS[str(value).lower()]


def whole(least: int, most: int = 2**63 - 1) -> Check:
    def check(value: Any) -> int:
        if isinstance(value, str) and re.fullmatch(r"-?[0-9]{1,30}", value.strip()):
            value = int(value)
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if type(value) is not int or value < least:
            raise InvalidValue(f"a whole number, {least} or more")
        if value > most:
            raise InvalidValue(f"at most {most:,}")
        return value

    return check


def number(value: Any) -> float:
    if type(value) not in (int, float) or not math.isfinite(value):
        raise InvalidValue("a number")
    return float(value)


def positive(value: Any) -> float:
    if number(value) <= 0:
        raise InvalidValue("a number above zero")
    return float(value)


def not_negative(value: Any) -> float:
    if number(value) < 0:
        raise InvalidValue("a number, 0 or more")
    return float(value)


def text(value: Any) -> str:
    if type(value) not in (str, int) or value == "" or "\0" in str(value):
        hint = " Put quotes around it: as a number, 1.10 is 1.1." if isinstance(value, float) else ""
        raise InvalidValue("a name", hint)
    if re.search("[\ud800-\udfff]", str(value)):
        raise InvalidValue("valid UTF-8", " Rename the file, or link to it under another name.")
    return str(value)


def path(value: Any) -> str:
    return os.path.expanduser(text(value))


def function(value: Any) -> str:
    if not isinstance(value, str) or not re.fullmatch(r".+:[^\W\d][\w.]*", value, re.DOTALL):
        raise InvalidValue("file.py:function or package.module:function")
    return os.path.expanduser(value)


def mapping(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict) or not all(isinstance(name, str) for name in value):
        raise InvalidValue("names with values, such as {name:value}")
    return value


def one_of(*names: str) -> Check:
    def check(value: Any) -> str:
        if (name := str(value).strip().lower()) not in names:
            meant = name.replace("gpu", "cuda")  # whose nearest spelling would be cpu
            raise InvalidValue(
                ", ".join(names[:-1]) + " or " * (len(names) > 1) + names[-1], did_you_mean(meant, names, 1)
            )
        return name

    return check


def matching(pattern: str, expected: str) -> Check:
    def check(value: Any) -> str:
        if not re.fullmatch(pattern, str(value)):
            raise InvalidValue(expected)
        return str(value)

    return check


def either(*checks: Check) -> Check:
    def check(value: Any) -> Any:
        failures = []
        for candidate in checks:
            try:
                return candidate(value)
            except InvalidValue as invalid:
                failures.append(invalid)
        hint = next((invalid.hint for invalid in failures if invalid.hint), "")
        raise InvalidValue(", or ".join(invalid.expected for invalid in failures), hint)

    return check


def list_of(check: Check, *, distinct: bool = False) -> Check:
    """A list, for which a lone value may stand."""

    def check_all(value: Any) -> list[Any]:
        items = [check(item) for item in (value if isinstance(value, list) else [value])]
        return list(dict.fromkeys(items)) if distinct else items

    return check_all


def one_or_list(check: Check, lengths: range) -> Check:
    """A lone value, or a list of them, left in the form that it has."""

    def check_all(value: Any) -> Any:
        if not isinstance(value, list):
            return check(value)
        if len(value) not in lengths:
            raise InvalidValue(f"one value, or a list of {lengths[0]} to {lengths[-1]:,}")
        return [check(item) for item in value]

    return check_all
