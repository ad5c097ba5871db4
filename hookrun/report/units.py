"""What `stats` say of each layer's units: which are dead, and which samples excite each most."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hookrun.common.messages import printable
from hookrun.report.maps import depth
from hookrun.report.viewer import class_name, previews, short, spelling
from hookrun.store import RunResults, Tensors

_MOST_LAYERS = 300
_MOST_ENTRIES = 20_000  # top samples on the whole page
_MOST_TOP = 16
_BEFORE, _AFTER = 8, 3  # tokens shown around the one that excites a unit
_SUMMARIES = ("mean", "std", "max", "active")


@dataclass
class LayerUnits:
    """One layer's summaries, each with the units on axis 0."""

    run: RunResults
    layer: str
    stats: dict[str, NDArray[Any]]

    @property
    def units(self) -> int:
        return len(next(iter(self.stats.values())))

    @property
    def dead(self) -> list[int] | None:
        """The units that are never above zero. None if the summaries cannot tell."""
        highest = next((self.stats[name] for name in ("active", "max", "top_value") if name in self.stats), None)
        if highest is None:
            return None
        return list(np.flatnonzero(highest.reshape(len(highest), -1)[:, 0] <= 0).tolist())

    @property
    def not_finite(self) -> int:
        summaries = [self.stats[name] for name in _SUMMARIES if name in self.stats]
        return int((~np.isfinite(summaries)).any(0).sum()) if summaries else 0


def unit_data(runs: Sequence[RunResults], labels: dict[int, str]) -> dict[str, Any]:
    """`layers` for the table of dead units, and `top` for page.js."""
    found: dict[int | None, tuple[RunResults, str, Tensors]] = {}
    for run in runs:
        for layer, tensors in sorted(run.layers().items(), key=lambda entry: depth(run, entry[0])):
            if names := _stored(tensors):
                found.setdefault(tensors[names[0]].address, (run, layer, tensors))
    layers = [
        LayerUnits(run, layer, {name.removeprefix("stats/"): np.asarray(tensors[name]) for name in _stored(tensors)})
        for run, layer, tensors in list(found.values())[:_MOST_LAYERS]
    ]
    ranked = [each for each in layers if "top_sample" in each.stats]
    samples = _Samples()
    top = [_top(each, _MOST_ENTRIES // len(ranked), samples, labels[each.run.index]) for each in ranked]
    return {"layers": layers, "left_out": len(found) - len(layers), "top": {"layers": top, "samples": samples.shown}}


def _stored(tensors: Tensors) -> list[str]:
    known = (*_SUMMARIES, "top_value", "top_sample", "top_position")
    return [f"stats/{name}" for name in known if f"stats/{name}" in tensors and len(tensors[f"stats/{name}"])]


class _Samples:
    """The samples that the page names, each kept once."""

    def __init__(self) -> None:
        self.shown: list[dict[str, Any]] = []
        self._places: dict[tuple[int | None, int], int] = {}
        self._pictures: dict[int | None, dict[int, str]] = {}

    def places(self, run: RunResults, rows: list[int]) -> dict[int, int]:
        """Where in `shown` each of these rows is."""
        ids = run.samples["id"]
        data = ids.address
        if data not in self._pictures:
            self._pictures[data] = previews(run) if len(self._pictures) < 8 else {}
        new = [row for row in rows if (data, row) not in self._places]
        labels = run.samples["label"][new] if "label" in run.samples else np.full(len(new), -1)
        names = {label: class_name(run, "class_names", label) for label in set(labels) if label >= 0}
        for row, name, label in zip(new, ids[new], labels, strict=True):
            self._places[data, row] = len(self.shown)
            sample = {"id": short(name), "label": names.get(label), "picture": self._pictures[data].get(row)}
            self.shown.append({key: value for key, value in sample.items() if value is not None})
        return {row: self._places[data, row] for row in rows}


def _top(layer: LayerUnits, entries: int, samples: _Samples, label: str) -> dict[str, Any]:
    """Where not all units fit, those with the highest values are kept."""
    values, rows = layer.stats["top_value"][:, :_MOST_TOP], layer.stats["top_sample"][:, :_MOST_TOP]
    positions = layer.stats.get("top_position", np.full_like(rows, -1))
    kept = np.sort(np.argsort(-values[:, 0], kind="stable")[: max(1, entries // rows.shape[1])]).tolist()
    hits = {unit: np.flatnonzero(rows[unit] >= 0).tolist() for unit in kept}
    wanted = {(int(rows[unit, rank]), int(positions[unit, rank])) for unit in kept for rank in hits[unit]}
    places = samples.places(layer.run, sorted({row for row, _ in wanted}))
    # A summary does not say whether its positions are the encoder's or the decoder's.
    columns = layer.run.samples
    contexts = _contexts(layer.run, wanted) if "tokens" in columns and "decoder_mask" not in columns else {}

    def entry(unit: int, rank: int) -> list[Any]:
        row, position = int(rows[unit, rank]), int(positions[unit, rank])
        return [places[row], f"{values[unit, rank]:.4g}", position, *contexts.get((row, position), ())]

    def about(unit: int) -> str:
        forms = {name: ".1%" if name == "active" else ".3g" for name in _SUMMARIES if name in layer.stats}
        return ", ".join(f"{name} {layer.stats[name][unit]:{form}}" for name, form in forms.items())

    units = [{"unit": unit, "about": about(unit), "top": [entry(unit, rank) for rank in hits[unit]]} for unit in kept]
    run = f"{layer.run.index}: {printable(label)[:2000]}" if label else ""
    return {"run": run, "layer": printable(layer.layer), "count": layer.units, "units": units}


def _contexts(run: RunResults, wanted: set[tuple[int, int]]) -> dict[tuple[int, int], list[str]]:
    """For each row and position: the text before, the token itself, and the text after."""
    by_row: dict[int, list[int]] = {}
    for row, position in sorted(wanted):
        by_row.setdefault(row, []).append(position)
    found = {}
    for row, positions in by_row.items():
        words = ["…" if word is None else word for word in spelling(run, "tokens", row)]
        glue = "" if any(word.startswith(" ") for word in words) else " "  # WordPiece marks no spaces
        for position in (each for each in positions if 0 <= each < len(words)):
            start = position
            while start and not words[start]:  # the rest of a character
                start -= 1
            before, after = words[max(0, start - _BEFORE) : start], words[position + 1 : position + 1 + _AFTER]
            parts = (glue.join([*before, ""]), words[start], glue.join(["", *after]))
            found[row, position] = [short(part) for part in parts]
    return found
