"""Sequences that are computed as they are read, so that a corpus's ids need not fit in memory."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

Item = TypeVar("Item")


class Mapped(Sequence[Item]):
    """`function(0)`, `function(1)` and so on."""

    def __init__(self, function: Callable[[int], Item], count: int) -> None:
        self._function, self._count = function, count

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Item]:
        return map(self._function, range(self._count))

    def __getitem__(self, index: Any) -> Any:
        found = range(self._count)[index]
        return list(map(self._function, found)) if isinstance(found, range) else self._function(found)


def made_unique(ids: Sequence[str], count: int) -> Sequence[str]:
    """The first `count`. A repeat gets `#2`, `#3`. What HDF5 cannot store, such as a name not in UTF-8, is escaped."""

    def given(index: int) -> str:
        return ids[index].encode(errors="backslashreplace").decode().replace("\0", "\\0")

    # Only ids that are equal but for such numbers can clash.
    stems = np.fromiter((hash(re.sub(r"(#[0-9]+)+\Z", "", given(index))) for index in range(count)), np.int64, count)
    _, groups, sizes = np.unique(stems, return_inverse=True, return_counts=True)
    seen: Counter[str] = Counter()
    numbers = np.ones(count, np.int32)
    for index in np.flatnonzero(sizes[groups] > 1).tolist():
        name = base = given(index)
        while name in seen:
            seen[base] += 1
            name, numbers[index] = f"{base}#{seen[base]}", seen[base]
        seen[name] = 1
    return Mapped(lambda index: given(index) + (f"#{numbers[index]}" if numbers[index] > 1 else ""), count)
