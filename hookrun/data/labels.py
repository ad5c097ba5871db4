"""Labels as people write them, turned into class indices."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from hookrun.common.messages import did_you_mean
from hookrun.common.schema import DatasetConfig
from hookrun.common.textfiles import existing_path, read_lines
from hookrun.errors import BadInput

Where = Callable[[int], str]

_NUMBER = re.compile(r"[+-]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][+-]?[0-9]+)?")
_GROUPED_OR_DECIMAL = re.compile(r"[1-9][0-9]{0,2}[.,][0-9]{3}")
_ABSENT = ("", "nan", "n/a", "#n/a", "na", "null", "#value!", "#ref!", "-", "?")
_WITHOUT = "go without labels: dataset.label_column=none"


def given_classes(dataset: DatasetConfig) -> list[str] | None:
    """`dataset.classes`: a list of names, or a file with a name on each line."""
    classes = dataset.classes
    if classes is None:
        return None
    if isinstance(classes, str):
        classes = [line for line in read_lines(existing_path(classes, "dataset.classes")) if line.strip()]
    if not classes:
        raise BadInput("dataset.classes must list the class names in the model's order, as [cat,dog], or name a file.")
    return [clean(name) for name in classes]


def clean(value: Any) -> str:
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    return "" if value is None else unicodedata.normalize("NFC", " ".join(str(value).split()))


def number_labels(values: Sequence[Any], classes: list[str] | None, where: Where) -> tuple[list[int], list[str] | None]:
    """Indices and class names for a column that holds either whole numbers or names."""
    texts = [clean(value) for value in values]
    distinct: dict[str, int] = {}  # each value's first row
    for row, text in enumerate(texts):
        distinct.setdefault(text, row)
    if classes is not None and distinct.keys() <= set(classes):
        return number_names(texts, classes, where)
    numbers = [text for text in distinct if _NUMBER.fullmatch(text)]
    for text in distinct:
        # Among names, `NA` may well be one.
        if text not in (classes or ()) and text.casefold() in (_ABSENT if numbers else _ABSENT[:4]):
            raise BadInput(f"{where(distinct[text])} has no label ({text!r}). Fill it in, or {_WITHOUT}.")
    if len(numbers) == len(distinct):
        indices = {text: _whole(text, where(row)) for text, row in distinct.items()}
        return [indices[text] for text in texts], classes
    if classes is None:
        _refuse_doubtful_names(texts, numbers, where)
    return number_names(texts, classes, where)


def number_names(names: Sequence[str], classes: list[str] | None, where: Where) -> tuple[list[int], list[str]]:
    classes = classes or sorted(set(names))
    indices, counts = {name: index for index, name in enumerate(classes)}, Counter(classes)
    for name in dict.fromkeys(names):
        if counts[name] != 1:
            problem = f"is not in dataset.classes.{did_you_mean(name, classes)}"
            raise BadInput(
                f"{where(names.index(name))}: the class {name!r} "
                f"{'is in dataset.classes more than once.' if counts[name] else problem}"
            )
    return [indices[name] for name in names], classes


def whole_number(value: Any) -> int | None:
    """`value` as a class index, if it is one number with no fraction."""
    if getattr(value, "shape", None) in ((), (1,)):
        value = value.item()
    return int(value) if isinstance(value, int) or (isinstance(value, float) and value.is_integer()) else None


def _whole(text: str, where: str) -> int:
    if _GROUPED_OR_DECIMAL.fullmatch(text):
        raise BadInput(f"{where}: the label {text!r} may have decimals or thousands. Write it as a plain whole number.")
    number = float(text.replace(",", "."))
    if not number.is_integer() or abs(number) >= 2**53:
        raise BadInput(f"{where}: the label {text!r} is not a class index. Mend it, or {_WITHOUT}.")
    return int(number)


def _refuse_doubtful_names(texts: list[str], numbers: list[str], where: Where) -> None:
    """One stray spelling would become a class of its own, and shift the index of every class after it."""
    fix = "Mend it, or list the classes in dataset.classes=."
    if numbers:
        name = next(text for text in texts if not _NUMBER.fullmatch(text))
        raise BadInput(
            f"The labels mix numbers and names: {numbers[0]!r} at {where(texts.index(numbers[0]))}, "
            f"and {name!r} at {where(texts.index(name))}. {fix}"
        )
    spellings: dict[str, str] = {}
    for text in dict.fromkeys(texts):
        if (first := spellings.setdefault(text.casefold(), text)) != text:
            raise BadInput(f"{where(texts.index(text))}: the label {text!r} is spelt {first!r} further up. {fix}")
