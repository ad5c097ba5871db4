"""The data behind the page's map viewer, within a fixed size however large the file."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from hookrun.report.gallery import first_samples, target_name
from hookrun.report.maps import CannotDraw, drawings
from hookrun.report.reading import Allowance
from hookrun.report.text import printable
from hookrun.store import RunResults

_PAGE_BYTES = 6_500_000
_READ_BYTES = 1 << 30
_MOST_MAPS = 500
_MOST_REFUSALS = 8  # a smaller map may fit after a large one has not, but each try takes time


class _Pool:
    """Keeps equal values once, as the runs of a sweep share most of theirs."""

    def __init__(self) -> None:
        self.values: list[Any] = []
        self.refusals = 0
        self._places: dict[str, int] = {}
        self._room = Allowance(_PAGE_BYTES)

    def add(self, value: Any) -> int | None:
        text = json.dumps(value)
        if text not in self._places and self._room.spend(len(text) + 5 * sum(map(text.count, "<>&'"))):
            self._places[text] = len(self.values)
            self.values.append(value)
        self.refusals += text not in self._places
        return self._places.get(text)


def viewer_data(runs: Sequence[RunResults], labels: dict[int, str]) -> dict[str, Any]:
    pool, reading = _Pool(), Allowance(_READ_BYTES)
    galleries: dict[int, int | None] = {}
    found = [drawing for run in runs for drawing in drawings(run)]
    maps: dict[int, dict[str, Any]] = {}
    for place, drawing in sorted(enumerate(found), key=lambda item: item[1].rank)[:_MOST_MAPS]:
        index = drawing.run.index
        if pool.refusals > _MOST_REFUSALS:
            break
        if not reading.spend(drawing.bytes_to_read):
            continue
        if index not in galleries:
            galleries[index] = pool.add(first_samples(drawing.run))
        entry: dict[str, Any] = {"run": index, "layer": printable(drawing.layer), "method": printable(drawing.method)}
        entry |= {"caption": drawing.caption, "rank": drawing.rank, "gallery": galleries[index]}
        entry["target"] = target_name(drawing.run) if drawing.follows_target else ""
        try:
            with np.errstate(all="ignore"):
                entry["frames"] = pool.add(drawing.render())
        except CannotDraw as reason:
            entry |= {"caption": f"This cannot be drawn. {reason}", "rank": 9}
        if None not in entry.values():
            maps[place] = entry
    return {
        "maps": [maps[place] for place in sorted(maps)],
        "leftOut": len(found) - len(maps),
        "pool": pool.values,
        "runs": {index: printable(labels[index])[:200] for index in galleries},
        "colours": {"plain": _colours("turbo"), "signed": _colours("RdBu_r")},
    }


def _colours(name: str) -> list[list[int]]:
    from matplotlib import colormaps

    return list(colormaps[name](np.linspace(0, 1, 255), bytes=True)[:, :3].tolist())
