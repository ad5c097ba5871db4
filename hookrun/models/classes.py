"""Class names: where a model, checkpoint or dataset keeps them, and which output a name stands for."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from numbers import Integral
from typing import Any

import numpy as np

# Under these names, training scripts and libraries keep a list of class names, or a dict between names and indices.
_CLASS_KEYS = ("class_to_idx", "id2label", "label2id", "idx_to_class", "classes", "class_names", "label_names")


def declared_classes(holder: object) -> list[str] | None:
    """The class names, by index, that a module, config or dataset has as an attribute, or a dict as an entry."""
    for key in _CLASS_KEYS:
        names = holder.get(key) if isinstance(holder, Mapping) else getattr(holder, key, None)
        if isinstance(names, Mapping):
            names = _in_index_order(names)
        elif isinstance(names, np.ndarray):
            names = names.tolist()
        if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
            continue
        if not all(re.fullmatch(r"LABEL_\d+", name) for name in names):  # transformers' placeholders
            return [str(name) for name in names]
    return None


def _in_index_order(mapping: Mapping[Any, Any]) -> list[Any] | None:
    """The names in `{name: index}` or `{index: name}`, if they cover the indices from 0 without a gap."""
    if all(isinstance(index, Integral) for index in mapping.values()):
        mapping = {index: name for name, index in mapping.items()}
    names = {str(index): name for index, name in mapping.items()}  # JSON makes strings of the indices
    indices = [str(index) for index in range(len(names))]
    return [names[index] for index in indices] if names.keys() == set(indices) else None


def find_classes(names: Iterable[str], outputs: Sequence[str]) -> dict[str, int]:
    """The index among `outputs` of each name that stands for exactly one of them.

    An exact spelling comes first, then one that differs in case or separators, then a synonym or a WordNet id.
    """
    exact, loose = _spellings(tuple(outputs))
    found = {}
    for name in names:
        indices = exact.get(name) or loose.get(_simplified(name))
        if not indices:
            wnid = re.match(r"n\d{8}(?!\d)", name)  # as in `n02085620-Chihuahua`
            indices = _synonyms(tuple(outputs)).get(wnid[0] if wnid else _simplified(name))
        if indices and len(indices) == 1:
            found[name] = min(indices)
    return found


def _simplified(name: str) -> str:
    return re.sub(r"(?<=\w)[\s_-]+", " ", unicodedata.normalize("NFC", name).strip()).casefold()


def _indexed(names: Iterable[Iterable[str]]) -> dict[str, set[int]]:
    indices = defaultdict(set)
    for index, spellings in enumerate(names):
        for spelling in spellings:
            indices[spelling].add(index)
    return dict(indices)


@lru_cache(maxsize=2)
def _spellings(outputs: tuple[str, ...]) -> tuple[dict[str, set[int]], dict[str, set[int]]]:
    return _indexed([name] for name in outputs), _indexed([_simplified(name)] for name in outputs)


@lru_cache(maxsize=2)
def _synonyms(outputs: tuple[str, ...]) -> dict[str, set[int]]:
    """For ImageNet's classes, their WordNet ids and lemmas. Empty for any others."""
    if len(outputs) < 1000:
        return {}
    from timm.data.imagenet_info import ImageNetInfo, infer_imagenet_subset

    if (subset := infer_imagenet_subset({"num_classes": len(outputs)})) is None:
        return {}
    info = ImageNetInfo(subset)
    known = [
        {wnid, _simplified(lemmas), *map(_simplified, lemmas.split(","))}
        for wnid, lemmas in zip(info.label_names(), info.label_descriptions(), strict=True)  # type: ignore[no-untyped-call]
    ]
    agreeing = sum(_simplified(name.partition(",")[0]) in words for name, words in zip(outputs, known, strict=True))
    return _indexed(known) if agreeing >= 0.99 * len(outputs) else {}  # torchvision respells two
