"""Stored tensors as maps to draw: over a picture's positions, or over tokens, one byte a value."""

import base64
import math
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hookrun.common.messages import printable
from hookrun.common.montage import ACROSS, montage, shown_slices
from hookrun.common.records import MASKS, SEQUENCES
from hookrun.common.verdicts import module_name
from hookrun.report.windows import Tiling, covers, find_tiling
from hookrun.store import Array, RunResults, resolved_keys
from hookrun.store.resizing import resize_axis

Floats = NDArray[np.float32]

MOST_SAMPLES = 16
WHOLE_MODEL = "(input)"
NOT_FINITE = 255  # the other bytes run from a map's low end to its high end
_LONGEST_SIDE = 112
_ROUNDING = 1e-4  # values that differ by less than this share of their size are one value
_WINDOWED = ["window", "head", "query", "key"]
_NOT_MAPS = ("input", "input_gradient", "attention_gradient", "weight_gradient", "fired")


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
    on_picture: bool = True  # False where the map's positions are not known to be the picture's
    is_narrowed: bool = False  # it has only the positions that `positions=` chose

    @property
    def follows_target(self) -> bool:
        return re.split(r"[ .:]", self.method)[0] not in ("activation", "attention", "rollout")

    @property
    def bytes_to_read(self) -> int:
        return min(MOST_SAMPLES, self.array.samples) * row_bytes(self.array)

    def maps(self, row: int) -> list[Floats]:
        """One sample's maps, one a head. A volume's or a video's are cut as its preview is."""
        maps = self.project(self, np.asarray(self.array.row(row), np.float32))
        names = axis_names(self.array)
        if not _montage_of(self.run):
            return [each.sum(0) if each.ndim == 3 else each for each in maps]
        count = next(iter(self.array.input_size(row)), 1024)
        is_strip = "time" in names and "height" not in names
        return [_as_montage(each.T[..., None] if is_strip else each, count) for each in maps]

    def render(self) -> dict[str, Any]:
        """For each sample shown that fired, a map for each head; the first is the mean of the others."""
        fired = fired_flags(self.run, self.layer, self.array)
        maps = [self.maps(row) if fired is None or fired[row] else [] for row in shown_rows(self.run)]
        signed = any((head < 0).any() for heads in maps for head in heads)
        rounding = max(_ROUNDING, 2 * float(np.finfo(self.array.dtype).eps))
        samples = [[_quantise(head, signed, rounding) for head in heads] for heads in maps]
        return {"signed": signed, "samples": samples}


def _montage_of(run: RunResults) -> str:
    """`slices` or `frames`, if the previews show several of those."""
    return str(run.previews["image"].attrs.get("montage", "")) if "image" in run.previews else ""


def _as_montage(values: Floats, count: int) -> Floats:
    """The map at the shown ones of an input's `count` slices. Each is enlarged alone, lest they bleed together."""
    if values.ndim == 1:
        return values
    slices = resize_axis(values if values.ndim == 3 else values[None], -3, count, shown_slices(count))
    for axis in (-2, -1):
        slices = resize_axis(slices, axis, max(slices.shape[axis], _LONGEST_SIDE // ACROSS))
    return montage(slices)


def shown_rows(run: RunResults) -> list[int]:
    """The rows that have a preview. With no pictures, a few spread over the file."""
    if "image" in run.previews:
        return preview_rows(run)[:MOST_SAMPLES]
    samples = sample_count(run)
    return list(np.linspace(0, samples - 1, min(samples, MOST_SAMPLES)).round().astype(int).tolist())


def preview_rows(run: RunResults) -> list[int]:
    """The row of each preview. A file that does not say has those of its first rows."""
    if "row" in run.previews:
        return list(run.previews["row"][:].tolist())
    return list(range(len(run.previews["image"]))) if "image" in run.previews else []


def sample_count(run: RunResults) -> int:
    return len(run.samples["id"]) if "id" in run.samples else 0


def fired_flags(run: RunResults, layer: str, array: Array) -> Array | None:
    """For a tensor that exists for some samples only, a flag for each."""
    tensors, name = run.attributions if layer == WHOLE_MODEL else run[layer], array.path.rpartition("/")[2]
    rows = run.rows_of("" if layer == WHOLE_MODEL else layer)
    is_partial = any(row.status == "partial" and name in (row.tensor, row.kind) for row in rows)
    flags = (tensors[flag] for flag in (f"{name}_fired", "fired") if flag in tensors)
    return next(flags, None) if is_partial else None


def group_runs(runs: Iterable[RunResults], *keys: str) -> list[list[RunResults]]:
    """The sets of runs whose configs differ in these keys alone."""
    groups: dict[str, list[RunResults]] = {}
    for run in runs:
        groups.setdefault(re.sub(rf"(?m)^({'|'.join(keys)}):.*(\n[ -].*)*", "", run.config), []).append(run)
    return list(groups.values())


def drawings(run: RunResults) -> Iterator[Drawing]:
    """Every way to draw the run's stored tensors."""
    kind = _montage_of(run)
    note = f" These are the middle {kind} of each quarter, in reading order." if kind else ""
    is_wave = "image" in run.previews and "waveform" in run.previews["image"].attrs
    for drawing in _drawings(run):
        fits = not is_wave or "time" in axis_names(drawing.array)  # a spectrogram's map does not lie over the wave
        yield replace(drawing, caption=drawing.caption + note, on_picture=drawing.on_picture and fits)


def _drawings(run: RunResults) -> Iterator[Drawing]:
    is_shifted = cache(partial(_shifts_windows, run))
    for method, array in run.attributions.items():
        if _is_tensor(method, array):
            yield Drawing(run, WHOLE_MODEL, method, array, "Summed over any channels or features.", 1, _summed)
    for layer, tensors in sorted(run.layers().items(), key=lambda entry: depth(run, entry[0])):
        for name, array in tensors.items():
            kind = name.partition(".")[0]
            is_link = any(other.startswith(f"{name}.") for other in tensors)
            if kind in _NOT_MAPS or is_link or not _is_tensor(name, array):
                continue
            if kind == "attention" and axis_names(array) == _WINDOWED:
                yield _window_drawing(run, layer, name, array, is_shifted)
            elif kind == "attention" or (kind == "activation" and axis_names(array)[-2:] == ["query", "key"]):
                yield from _attention_drawings(run, layer, name, array)
            elif kind not in ("activation", "gradient"):
                folds = " Summed over the frames or branches in the batch." * ("fold" in axis_names(array))
                yield Drawing(run, layer, name, array, f"At the layer's own resolution.{folds}", 0, _summed)
            elif _position_axes(axis_names(array)):
                caption = f"The length of the {kind}'s vector at each position. This is no attribution."
                choice = position_choice(run) if "token" in axis_names(array) or "decoder_token" in array.axes else ""
                caption += f" It has only positions={choice}; a number counts among those." if choice else ""
                yield Drawing(run, layer, f"{name} size", array, caption, 4, _length, is_narrowed=bool(choice))


def _is_tensor(name: str, array: Array) -> bool:
    is_own = "/" not in name and not name.endswith(("_shape", "_fired"))  # and not a summary, or a tensor's sizes
    return is_own and bool(array.row_axes) and array.dtype.kind == "f"


def _attention_drawings(run: RunResults, layer: str, name: str, array: Array) -> Iterator[Drawing]:
    attrs = array.attrs
    queries: dict[str, int | None] = {"all queries": None}
    if attrs.get("prefix_tokens"):
        queries = {"class token": attrs.get("class_token", 0), **queries}
    elif "grid" not in attrs and array.ndim == 4:
        token = "chosen token" if position_choice(run) else "token"
        queries |= {f"first {token}": 0, f"last {token}": -1}
    for place, (words, query) in enumerate(queries.items()):
        over = "the chosen" if position_choice(run) else "all"
        caption = f"The mean over {over} queries." if query is None else f"What the {words} attends to."
        yield Drawing(run, layer, f"{name}: {words}", array, caption, 2 + bool(place), _attention_from(query))


def _attention_from(query: int | None) -> Callable[[Drawing, Floats], list[Floats]]:
    def project(drawing: Drawing, values: Floats) -> list[Floats]:
        if values.ndim != 3 or axis_names(drawing.array)[-2:] == ["head", "key"]:
            raise CannotDraw("Its axes are not known to be heads, queries and keys.")
        rows = values.mean(1) if query is None or not values.size else values[:, query]
        attrs = drawing.array.attrs
        return [_on_grid(head, attrs) for head in (rows.mean(0), *rows)]

    return project


def _window_drawing(run: RunResults, layer: str, name: str, array: Array, is_shifted: Callable[[], bool]) -> Drawing:
    """Over the picture only where a mask shows that the model cuts its windows side by side, as Swin does."""
    tiling, picture = _tiling(run, array), _picture_size(run)
    placed = bool(tiling and picture and covers(tiling, picture) and (tiling.shift or is_shifted()))

    def project(_: Drawing, values: Floats) -> list[Floats]:
        if tiling is None or values.shape != array.shape[1:]:
            raise CannotDraw("Its windows are not squares of one size. attribution=gradcam draws such a model.")
        rows = values.mean(2).swapaxes(0, 1)
        return [tiling.assemble(head) for head in (rows.mean(0), *rows)]

    caption = "The mean over the queries of each window."
    if tiling and tiling.shift:
        caption += f" The windows are shifted by {tiling.shift} tokens, as their mask shows."
    if not placed:
        caption += " The file does not show where each window lies, so they are drawn in rows, below the picture."
    return Drawing(run, layer, f"{name}: all queries", array, caption, 2, project, placed)


def _tiling(run: RunResults, array: Array) -> Tiling | None:
    return find_tiling(array[0], _picture_size(run) or (1, 1))


def _shifts_windows(run: RunResults) -> bool:
    stored = (tensors["attention"] for tensors in run.layers().values() if "attention" in tensors)
    tilings = (_tiling(run, array) for array in stored if axis_names(array) == _WINDOWED)
    return any(tiling and tiling.shift for tiling in tilings)


def _picture_size(run: RunResults) -> tuple[int, int] | None:
    """As the model saw it. Without a crop, that is the previews' size, unless they were shrunk."""
    size = (run.provenance.get("model", {}).get("preprocessing") or {}).get("size")
    if not (isinstance(size, list) and len(size) == 2) and "image" in run.previews:
        size = list(run.previews["image"].shape[2:])
    return (size[0], size[1]) if isinstance(size, list) and len(size) == 2 else None


def resolution(array: Array) -> str:
    """How many positions a map has: `7×7`, or `tokens`."""
    axes, grid = axis_names(array), array.attrs.get("grid")
    sizes = grid or [array.shape[array.axes.index(array.row_axes[axis])] for axis in _position_axes(axes)]
    return "tokens" if "token" in axes and not grid else "×".join(map(str, sizes)) or "unknown"


def _position_axes(axes: list[str]) -> list[int]:
    if "window" in axes:
        return []
    if "height" in axes and "width" in axes:
        return [axes.index(name) for name in ("time", "depth", "height", "width") if name in axes][-3:]
    return [axes.index(name) for name in (*SEQUENCES, "time") if name in axes][:1]


def _by_position(drawing: Drawing, values: Floats) -> Floats:
    """The values with their positions first, and all other axes as one."""
    positions = _position_axes(axis_names(drawing.array)) or ([0] if values.ndim == 1 else [])
    if not positions:
        raise CannotDraw("Its axes are not known to be a height and a width, or tokens. Name them with axes=[...].")
    moved = np.moveaxis(values, positions, range(len(positions)))
    return moved.reshape(*moved.shape[: len(positions)], math.prod(moved.shape[len(positions) :]))


def _summed(drawing: Drawing, values: Floats) -> list[Floats]:
    return [_laid_out(_by_position(drawing, values).sum(-1), drawing.array)]


def _length(drawing: Drawing, values: Floats) -> list[Floats]:
    return [_laid_out(np.linalg.norm(_by_position(drawing, values), axis=-1), drawing.array)]


def _laid_out(values: Floats, array: Array) -> Floats:
    """A map over time is a strip: it has too many positions to name each."""
    return values[None] if values.ndim == 1 and "time" in axis_names(array) else _on_grid(values, array.attrs)


def _on_grid(values: Floats, attrs: dict[str, Any]) -> Floats:
    patches, grid = values[int(attrs.get("prefix_tokens", 0)) :], attrs.get("grid")
    if values.ndim != 1 or not grid or math.prod(grid) != len(patches):
        return values
    return patches.reshape(grid).T if attrs.get("grid_transposed") else patches.reshape(grid)


def _shrink(values: Floats) -> Floats:
    """Block means, down to a size that the page can afford."""
    for axis, length in enumerate(values.shape):
        if length > _LONGEST_SIDE:
            starts = np.linspace(0, length, _LONGEST_SIDE, endpoint=False).astype(int)
            counts = np.expand_dims(np.diff(starts, append=length), 1 - axis)
            values = np.add.reduceat(values, starts, axis) / counts
    return values


def _quantise(values: Floats, signed: bool, rounding: float = _ROUNDING) -> dict[str, Any]:
    """A map as bytes, with the words that say which values its colours stand for."""
    shrunk = _shrink(values) if values.ndim == 2 else values
    finite = np.isfinite(shrunk)
    known = shrunk[finite].astype(np.float64)
    levels, words, is_flat = np.full(shrunk.shape, 127.0 * signed), "no finite value", True
    if known.size:
        low, high = float(known.min()), float(known.max())
        largest = max(abs(low), abs(high))
        is_flat = high - low <= rounding * largest
        words = f"{(low + high) / 2:.4g} everywhere" + (f", to within {high - low:.1g}" if high > low else "")
        if not is_flat:
            # A few extreme pixels of a gradient map would leave all the others in one colour.
            top = float(np.percentile(np.abs(known), 99)) if known.size > 4096 else largest
            top = top if top - (0 if signed else low) > rounding * largest else largest
            bottom = -top if signed else low
            levels[finite] = np.rint(254 * np.clip((known - bottom) / (top - bottom), 0, 1))
            words = _span(bottom, top)
            if _span(low, high) != words:
                words = f"colours {words}{', clipped' if top < largest else ''}; values {_span(low, high)}"
        if shrunk.shape != values.shape:
            words += f"; averaged down to {shrunk.shape[0]}×{shrunk.shape[1]}"
    if not finite.all():
        words += "; magenta is not finite"
    encoded = base64.b64encode(np.where(finite, levels, NOT_FINITE).astype(np.uint8).tobytes()).decode()
    return {"shape": shrunk.shape, "range": words, "flat": is_flat, "bytes": encoded}


def _span(low: float, high: float) -> str:
    """With enough digits to tell the two ends apart."""
    digits = 3 + max(0, int(math.log10(max(abs(low), abs(high)) / (high - low))))
    return f"{low:.{digits}g} to {high:.{digits}g}"


def colours(signed: bool) -> list[list[int]]:
    """Red, green and blue for each level of a map."""
    from matplotlib import colormaps

    return list(colormaps["RdBu_r" if signed else "turbo"](np.linspace(0, 1, 255), bytes=True)[:, :3].tolist())


def axis_names(array: Array) -> list[str]:
    """The axes after the sample's, without the number that tells apart two sizes of one meaning."""
    return [re.sub(r"_\d+$", "", axis) for axis in array.row_axes]


def position_choice(run: RunResults) -> str:
    """The run's `positions=`. Empty if it keeps all."""
    choice = str(resolved_keys(run).get("positions", "all"))
    return "" if choice == "all" else printable(choice)


def token_column(drawing: Drawing) -> str:
    """The column of `samples` that spells the positions of the map's last sequence. Empty if none does."""
    run, array = drawing.run, drawing.array
    if drawing.is_narrowed:
        # A shortened axis does not say whose it was, unless it is packed, or the samples have no other sequence.
        has_others = "image" in run.previews or "decoder_mask" in run.samples or "mask_2" in run.samples
        is_main = not has_others if array.starts is None else array.axes[0] == "token"
        return "tokens" if is_main and "positions" in run.samples else ""
    axes = axis_names(array)
    last = max((place for place, name in enumerate(axes) if name in (*SEQUENCES, "key")), default=None)
    if last is None:
        return "" if any(name in ("time", "feature", "channel") for name in axes) else "tokens"
    if array.starts is None and (masks := array.attrs.get(MASKS)):
        return str(masks[last].replace("mask", "tokens"))
    return "tokens" if axes[last] == "key" else f"{axes[last]}s"


def row_bytes(array: Array) -> int:
    return array.nbytes // max(1, array.samples)


def depth(run: RunResults, layer: str) -> float:
    """Sorts layers in the order in which they run. Those that never do come last."""
    return float(run.provenance.get("outline", {}).get("depth", {}).get(module_name(layer), math.inf))
