"""The data behind the page's viewer: a few samples and their maps, within a fixed size however large the file."""

import base64
import io
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from hookrun.common.messages import printable
from hookrun.common.records import INDEX_GROUPS
from hookrun.report.maps import (
    MOST_SAMPLES,
    CannotDraw,
    colours,
    depth,
    drawings,
    group_runs,
    preview_rows,
    shown_rows,
    token_column,
)
from hookrun.store import RunResults, resolved_keys

_PAGE_BYTES = 6_500_000
_READ_BYTES = 1 << 30
_MOST_MAPS = 500
_MOST_REFUSALS = 8  # a smaller map may fit after a large one has not, but each try takes time
_MOST_CHARACTERS = 200
_LONGEST_SIDE = 224
_TARGETS = {"predicted": "the prediction", "label": "the label", "loss": "the loss", "sum": "the output's sum"}


class _Pool:
    """Keeps equal values once, as the runs of a sweep share most of theirs."""

    def __init__(self) -> None:
        self.values: list[Any] = []
        self.refusals = 0
        self._places: dict[str, int] = {}
        self._bytes_left = _PAGE_BYTES

    def add(self, value: Any) -> int | None:
        """The value's place in `values`, or None if the page has no room for it."""
        text = json.dumps(value)
        size = len(text) + 5 * sum(map(text.count, "<>&'"))  # the page escapes these
        if text not in self._places and size <= self._bytes_left:
            self._bytes_left -= size
            self._places[text] = len(self.values)
            self.values.append(value)
        self.refusals += text not in self._places
        return self._places.get(text)


def viewer_data(runs: Sequence[RunResults], labels: dict[int, str]) -> dict[str, Any]:
    """What page.js draws. `labels` names the runs, by index."""
    pool, read_bytes_left = _Pool(), _READ_BYTES
    galleries: dict[int, int | None] = {}
    # The menus of methods and layers reach across the runs of one family.
    families = {
        run.index: group[0].index for group in group_runs(runs, "layers", "attribution", "hook") for run in group
    }
    found = [drawing for run in runs for drawing in drawings(run)]
    maps: dict[int, dict[str, Any]] = {}
    for place, drawing in sorted(enumerate(found), key=lambda item: item[1].rank)[:_MOST_MAPS]:
        index = drawing.run.index
        if pool.refusals > _MOST_REFUSALS:
            break
        if drawing.bytes_to_read > read_bytes_left:
            continue
        read_bytes_left -= drawing.bytes_to_read
        if index not in galleries:
            galleries[index] = pool.add(shown_samples(drawing.run))
        entry: dict[str, Any] = {"run": index, "layer": printable(drawing.layer), "method": printable(drawing.method)}
        entry |= {"caption": drawing.caption, "rank": drawing.rank, "gallery": galleries[index]}
        entry |= {"family": families[index], "onPicture": drawing.on_picture, "words": token_column(drawing)}
        entry["narrowed"] = drawing.is_narrowed and bool(entry["words"])
        entry["depth"] = min(depth(drawing.run, drawing.layer), 1e9)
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
        "runs": {index: printable(labels[index])[:2000] for index in galleries},
        "colours": {"plain": colours(signed=False), "signed": colours(signed=True)},
    }


def shown_samples(run: RunResults) -> list[dict[str, Any]]:
    """For each, its picture or its tokens, and its caption."""
    pictures = previews(run)
    return [_sample(run, row) | ({"picture": pictures[row]} if row in pictures else {}) for row in shown_rows(run)]


def previews(run: RunResults) -> dict[int, str]:
    """The pictures that the file has, as data URLs, by their row."""
    rows = preview_rows(run)[:MOST_SAMPLES] if "image" in run.previews else []
    return {row: _data_url(run.previews["image"].row(place)) for place, row in enumerate(rows)}


def _sample(run: RunResults, index: int) -> dict[str, Any]:
    sample: dict[str, Any] = {"id": short(run.samples["id"][index])}
    for column, names in (("label", "class_names"), ("prediction", "output_names")):
        if column in run.samples and run.samples[column].ndim == 1 and (value := run.samples[column][index]) != -1:
            sample[column] = class_name(run, names, value)
    has_bare_labels = "class_names" not in run.samples and "output_names" in run.samples
    if "label" in sample and "prediction" in sample and has_bare_labels:
        sample["prediction"] += f" (class {run.samples['prediction'][index]})"  # to be compared with the label
    if "predicted_token" in run.samples:
        sample["prediction"] = f"“{short(run.samples['predicted_token'][index])}”"
    for column in INDEX_GROUPS:
        if column in run.samples and run.samples[column].row_axes:
            sample[column] = [token and short(token) for token in spelling(run, column, index)]
    if "positions" in run.samples:
        sample["positions"] = np.flatnonzero(run.samples["positions"].row(index)).tolist()
    return sample


def spelling(run: RunResults, column: str, index: int) -> list[str | None]:
    """A sample's whole sequence, with None for each token that a packed file leaves out under `positions=`."""
    words: list[str | None] = run.samples[column].row(index).tolist()
    if column != "tokens" or "positions" not in run.samples or run.samples[column].starts is None:
        return words
    stored = iter(words)
    return [next(stored) if is_chosen else None for is_chosen in run.samples["positions"].row(index)]


def target_name(run: RunResults) -> str:
    """What the run's gradients are of, in a few words."""
    if "target" in run.provenance.get("supplied", ()):
        return "your own function"
    target = resolved_keys(run).get("target", "")
    if isinstance(target, int):
        return class_name(run, "output_names", np.int64(target))
    return _TARGETS.get(target) or short(target)


def short(text: object) -> str:
    shown = printable(text)
    return shown if len(shown) <= _MOST_CHARACTERS else shown[:_MOST_CHARACTERS] + "…"


def class_name(run: RunResults, names: str, value: Any) -> str:
    is_index = isinstance(value, np.integer)
    if is_index and names in run.samples and 0 <= value < len(run.samples[names]):
        return short(run.samples[names][value])
    return f"class {value}" if is_index else f"{value:.4g}" if isinstance(value, np.floating) else short(value)


def _data_url(pixels: Any) -> str:
    picture = Image.fromarray(np.moveaxis(np.asarray(pixels, np.uint8), 0, -1))
    picture.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    encoded = io.BytesIO()
    picture.save(encoded, "JPEG", quality=85)
    return "data:image/jpeg;base64," + base64.b64encode(encoded.getvalue()).decode()
