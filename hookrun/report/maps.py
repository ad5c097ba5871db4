"""Stored tensors as maps to draw: over a picture's positions, or over tokens, one byte a value."""

import base64
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hookrun.common.verdicts import module_name
from hookrun.store import Array, RunResults

Floats = NDArray[np.float32]

MOST_SAMPLES = 16
WHOLE_MODEL = "(input)"
NOT_FINITE = 255  # the other bytes run from a map's low end to its high end
_LONGEST_SIDE = 112
_NOT_MAPS = ("input", "input_gradient", "attention_gradient", "fired")


class CannotDraw(Exception):
    """Says why a tensor has no picture."""


@dataclass(frozen=True)
class Drawing:
    """One way to draw one stored tensor."""

    run: RunResults
    layer: str
    method: str
    array: Array
    caption: str
    rank: int  # where not all fit on the page, the lowest ranks are kept
    project: Callable[["Drawing", Floats], list[Floats]]  # from one sample's tensor to its maps, one a head

    @property
    def follows_target(self) -> bool:
        return re.split(r"[ .:]", self.method)[0] not in ("activation", "attention", "rollout")

    @property
    def samples(self) -> int:
        return min(MOST_SAMPLES, len(self.array))

    @property
    def bytes_to_read(self) -> int:
        return self.samples * row_bytes(self.array)

    def render(self) -> dict[str, Any]:
        """For each sample, a map for each head; the first is the mean of the others."""
        maps = [self.project(self, np.asarray(self.array.row(sample), np.float32)) for sample in range(self.samples)]
        signed = any((head < 0).any() for heads in maps for head in heads)
        return {"signed": signed, "samples": [[_quantise(head, signed) for head in heads] for heads in maps]}


def drawings(run: RunResults) -> Iterator[Drawing]:
    """Every way to draw the run's stored tensors."""
    for method, array in run.attributions.items():
        if _is_tensor(method, array):
            yield Drawing(run, WHOLE_MODEL, method, array, "Summed over any channels or features.", 1, _summed)
    for layer, tensors in sorted(run.layers().items(), key=lambda entry: depth(run, entry[0])):
        for name, array in tensors.items():
            kind = name.partition(".")[0]
            is_link = any(other.startswith(f"{name}.") for other in tensors)
            if kind in _NOT_MAPS or is_link or not _is_tensor(name, array):
                continue
            if kind == "attention" or (kind == "activation" and axis_names(array)[-2:] == ["query", "key"]):
                yield from _attention_drawings(run, layer, name, array)
            elif kind not in ("activation", "gradient"):
                yield Drawing(run, layer, name, array, "At the layer's own resolution.", 0, _summed)
            elif _position_axes(axis_names(array)):
                caption = f"The length of the {kind}'s vector at each position. This is no attribution."
                yield Drawing(run, layer, f"{name} size", array, caption, 4, _length)


def _is_tensor(name: str, array: Array) -> bool:
    return array.ndim > 1 and array.dtype.kind == "f" and not name.endswith(("_shape", "_fired"))


def _attention_drawings(run: RunResults, layer: str, name: str, array: Array) -> Iterator[Drawing]:
    attrs = array.attrs
    queries: dict[str, int | None] = {"all queries": None}
    if attrs.get("prefix_tokens"):
        queries = {"class token": 0, **queries}
    elif "grid" not in attrs and array.ndim == 4:
        queries |= {"first token": 0, "last token": -1}
    for place, (words, query) in enumerate(queries.items()):
        caption = "The mean over all queries." if query is None else f"What the {words} attends to."
        yield Drawing(run, layer, f"{name}: {words}", array, caption, 2 + bool(place), _attention_from(query))


def _attention_from(query: int | None) -> Callable[[Drawing, Floats], list[Floats]]:
    def project(drawing: Drawing, values: Floats) -> list[Floats]:
        if values.ndim != 3:
            raise CannotDraw(
                "This attention comes window by window, and the file does not say where each window lies. "
                "attribution=gradcam draws such a model."
            )
        rows = values.mean(1) if query is None or not values.size else values[:, query]
        attrs = drawing.array.attrs
        return [_on_grid(head, attrs) for head in (rows.mean(0), *rows)]

    return project


def _position_axes(axes: list[str]) -> list[int]:
    if "window" in axes:
        return []
    if "height" in axes and "width" in axes:
        return [axes.index("height"), axes.index("width")]
    return [axes.index("token")] if "token" in axes else []


def _by_position(drawing: Drawing, values: Floats) -> Floats:
    """The values with their positions first, and all other axes as one."""
    positions = _position_axes(axis_names(drawing.array)) or ([0] if values.ndim == 1 else [])
    if not positions:
        raise CannotDraw("Its axes are not known to be a height and a width, or tokens. Name them with axes=[...].")
    moved = np.moveaxis(values, positions, range(len(positions)))
    return moved.reshape(*moved.shape[: len(positions)], math.prod(moved.shape[len(positions) :]))


def _summed(drawing: Drawing, values: Floats) -> list[Floats]:
    return [_on_grid(_by_position(drawing, values).sum(-1), drawing.array.attrs)]


def _length(drawing: Drawing, values: Floats) -> list[Floats]:
    return [_on_grid(np.linalg.norm(_by_position(drawing, values), axis=-1), drawing.array.attrs)]


def _on_grid(values: Floats, attrs: dict[str, Any]) -> Floats:
    patches, grid = values[int(attrs.get("prefix_tokens", 0)) :], attrs.get("grid")
    return patches.reshape(grid) if values.ndim == 1 and grid and math.prod(grid) == len(patches) else values


def _shrink(values: Floats) -> Floats:
    """Block means, down to a size that the page can afford."""
    for axis, length in enumerate(values.shape):
        if length > _LONGEST_SIDE:
            starts = np.linspace(0, length, _LONGEST_SIDE, endpoint=False).astype(int)
            counts = np.expand_dims(np.diff(starts, append=length), 1 - axis)
            values = np.add.reduceat(values, starts, axis) / counts
    return values


def _quantise(values: Floats, signed: bool) -> dict[str, Any]:
    values = _shrink(values) if values.ndim == 2 else values
    finite = np.isfinite(values)
    if not finite.any():
        return {"shape": values.shape, "range": None, "bytes": ""}
    known = values[finite].astype(np.float64)
    low, high = float(known.min()), float(known.max())
    # A few extreme pixels of a gradient map would leave all the others in one colour.
    top = (float(np.percentile(np.abs(known), 99)) if known.size > 4096 else 0) or max(abs(low), abs(high))
    bottom = -top if signed else min(low, top)
    scaled = np.clip((np.where(finite, values, bottom).astype(np.float64) - bottom) / (top - bottom or 1), 0, 1)
    levels = np.where(finite, np.rint(scaled * 254) if top else 127 * signed, NOT_FINITE).astype(np.uint8)
    shown = [float(f"{value:.3g}") for value in (low, high)]
    return {
        "shape": values.shape,
        "range": shown,
        "flat": low == high,
        "bytes": base64.b64encode(levels.tobytes()).decode(),
    }


def axis_names(array: Array) -> list[str]:
    """The axes after the sample's, without the number that tells apart two sizes of one meaning."""
    return [re.sub(r"_\d+$", "", axis) for axis in array.axes[1:]]


def row_bytes(array: Array) -> int:
    return array.nbytes // max(1, len(array))


def depth(run: RunResults, layer: str) -> float:
    """Sorts layers in the order in which they run. Those that never do come last."""
    return float(run.provenance.get("outline", {}).get("depth", {}).get(module_name(layer), math.inf))
