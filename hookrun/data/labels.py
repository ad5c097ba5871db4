"""Labels as people write them, turned into class indices and matched to the model's outputs."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from hookrun.common.messages import did_you_mean, some
from hookrun.common.schema import Config, DatasetConfig
from hookrun.common.textfiles import existing_path, read_lines
from hookrun.data.samples import Samples
from hookrun.errors import BadInput
from hookrun.models.caveats import warn
from hookrun.models.classes import find_classes
from hookrun.models.loaded import LoadedModel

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


def match_labels(config: Config, loaded: LoadedModel, samples: Samples) -> None:
    """Number the data's classes as the model does, if it has all their names and `dataset.classes` sets no order."""
    names, outputs = samples.class_names, loaded.output_names
    if not names or not outputs or names == outputs or config.dataset.classes is not None:
        return
    indices = find_classes(names, outputs)
    if indices.keys() == set(names) and any(indices[name] != index for index, name in enumerate(names)):
        samples.renumber(indices, outputs)


def check_labels(config: Config, loaded: LoadedModel, samples: Samples) -> None:
    """For a target that is made from the labels: refuse or warn where they may point at the wrong outputs."""
    names, outputs = samples.class_names, loaded.output_names or []
    if loaded.predicts_tokens:
        _check_token_labels(config, loaded, samples)
    elif names and names != outputs:
        _check_class_order(names, loaded, samples.labels_are_text, is_given=config.dataset.classes is not None)
    elif not names and any(name.isdecimal() and int(name) != index for index, name in enumerate(outputs)):
        warn(
            "labels_assumed",
            f"The labels are taken for indices, and {loaded.name} also has numbers as class names ({some(outputs)}).",
            "If the labels are such names, list them in the model's order in dataset.classes=.",
        )


def _check_token_labels(config: Config, loaded: LoadedModel, samples: Samples) -> None:
    vocabulary = getattr(loaded.module.config, "vocab_size", None)
    if samples.class_names or (samples.labels_are_text and samples.labels is None):
        if len(samples.class_names or ()) != vocabulary:
            raise BadInput(
                f"The labels are words, and target={config.target} needs token ids, since {loaded.name} predicts "
                "tokens. Give each label as its token's id, or use target=predicted or target=file.py:fn."
            )
    elif samples.labels_are_text and samples.labels:
        warn(
            "labels_assumed",
            f"The labels ({some(samples.labels)}) are taken for token ids of {loaded.name}, and not for words.",
            "If they are ids, say so by giving them as numbers in a .jsonl file.",
        )


def _check_class_order(names: list[str], loaded: LoadedModel, were_sorted: bool, *, is_given: bool) -> None:
    outputs = loaded.output_names or []
    found = find_classes(names, outputs)
    moved = [name for index, name in enumerate(names) if name in found and found[name] != index]
    unknown = [name for index, name in enumerate(names) if name not in found and outputs[index : index + 1] != [name]]
    if is_given:
        if moved:
            name = moved[0]
            detail = f"dataset.classes makes {name!r} class {names.index(name)}, and {loaded.name} says {found[name]}."
            warn("labels_assumed", detail, "Remove dataset.classes to match the labels by name.")
        return
    count = len(outputs) or loaded.class_count
    if outputs and unknown and (moved or len(names) != count):
        raise BadInput(
            f"The data's class {unknown[0]!r} names no single one of the {count:,} classes of {loaded.name} "
            f"({some(outputs)}).{did_you_mean(unknown[0], outputs)} Rename it, or list the model's classes in its "
            "order, as the data spells them, in dataset.classes=."
        )
    if unknown and (outputs or were_sorted or len(names) != (count or len(names))):
        numbered = some(f"{name}={index}" for index, name in enumerate(names))
        warn(
            "labels_assumed",
            f"The data's {len(names)} class names are numbered in order ({numbered}), and may not be the model's "
            f"{f'{count} ' if count else ''}classes.",
            "dataset.classes= gives the model's order.",
        )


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
