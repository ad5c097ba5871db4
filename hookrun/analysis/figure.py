"""A figure of chosen samples' maps: over their pictures, or over their tokens."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hookrun.analysis.columns import SampleTable
from hookrun.analysis.features import Rows
from hookrun.analysis.writing import caption, drawing
from hookrun.common.conditions import Classes
from hookrun.common.messages import RunLabels, log, printable, some
from hookrun.errors import BadInput
from hookrun.report.maps import WHOLE_MODEL, CannotDraw, Drawing, drawings, preview_rows, token_column
from hookrun.store import RunResults

Pictures = Mapping[int, NDArray[Any]]  # by row: (channel, height, width), as the model saw it
ReadPictures = Callable[[RunResults, Sequence[int]], Pictures]

USUAL_SAMPLES, MOST_SAMPLES, _MOST_MAPS = 8, 64, 12
_ACROSS, _PANEL_INCHES = 8, 1.15
_LINE_CHARACTERS, _MOST_TOKENS = 100, 512
_ERROR = "#c00000"


@dataclass
class _Maps:
    """One method at one layer, for the chosen samples. None where a sample has no map."""

    title: str
    run: RunResults
    rows: list[int | None]
    values: list[NDArray[Any] | None]
    on_picture: bool  # False where its positions are not known to be those of the first run's picture
    spelling: str  # the column of `samples` that holds its tokens
    is_narrowed: bool  # to the tokens that `positions=` chose

    @property
    def is_signed(self) -> bool:
        return any((values < 0).any() for values in self.values if values is not None)

    @property
    def colours(self) -> Any:
        from matplotlib import colormaps

        return colormaps["RdBu_r" if self.is_signed else "inferno"].with_extremes(bad="grey")


def export_figure(
    runs: Sequence[RunResults],
    rows: Rows,
    path: Path,
    read_pictures: ReadPictures,
    layers: Sequence[str] | None = None,
    tensor: str | None = None,
) -> None:
    """`rows` are the first run's. The other runs' maps of those samples are found by id."""
    ids = runs[0].samples.id[rows].tolist()
    maps = _read_maps(_choose(runs, layers, tensor), runs, ids)
    columns = {run: SampleTable(run) for run in dict.fromkeys([runs[0], *(each.run for each in maps)])}
    verdicts = {run: _Verdicts(each) for run, each in columns.items()}
    titles = [verdicts[runs[0]].title(row, name) for row, name in zip(rows.tolist(), ids, strict=True)]
    flat = [each for each in maps if all(values is None or values.ndim == 1 for values in each.values)]
    if len(flat) == len(maps) and all(each.spelling in each.run.samples for each in maps):
        _draw_texts(path, maps, titles)
        return
    pictures = _pictures(runs[0], rows.tolist(), read_pictures) if len(flat) < len(maps) else {}
    _draw_panels(path, maps, titles, [pictures.get(row) for row in rows.tolist()], verdicts)


def _choose(runs: Sequence[RunResults], layers: Sequence[str] | None, tensor: str | None) -> list[Drawing]:
    """Attribution maps where there are any, or else attention, or else the size of the activations."""
    found = stored = [each for run in runs for each in drawings(run)]
    if layers:
        found = [each for each in found if each.layer in each.run.layers(layers)]
    if tensor:
        found = [each for each in found if tensor in (each.method, each.method.split()[0].rstrip(":"))]
    if not found:
        names = some((f"{each.method} of {each.layer}" for each in stored), 8)
        raise BadInput(
            f"No map fits --layers and --tensor. The file has: {names}."
            if stored
            else "The file has no maps. Record some, as with attribution=gradcam, or export a table: -o samples.csv."
        )
    best = max(min(each.rank for each in found), 1)
    found = list({(each.array.address, each.method): each for each in found if each.rank <= best}.values())
    if len(found) > _MOST_MAPS:
        log.warning("The first %d of %d maps are drawn. --layers, --tensor and --run choose.", _MOST_MAPS, len(found))
    return found[:_MOST_MAPS]


def _read_maps(chosen: Sequence[Drawing], runs: Sequence[RunResults], ids: Sequence[str]) -> list[_Maps]:
    label, maps, reasons = RunLabels(runs), [], []
    for each in chosen:
        places = {name: row for row, name in enumerate(each.run.samples.id[:])}
        rows = [places.get(name) for name in ids]
        try:
            with np.errstate(all="ignore"):
                values = [None if row is None else _map(each, row) for row in rows]
        except CannotDraw as reason:
            reasons.append(f"The {each.method} of {each.layer} cannot be drawn. {reason}")
            continue
        apart = [word for word in label(each.run).split() if not word.startswith(("layers=", "attribution="))]
        parts = [each.method, *([] if each.layer == WHOLE_MODEL else [each.layer]), *apart]
        placed = each.on_picture and _sees_alike(each.run, runs[0])
        title = "\n".join(caption(part, 24) for part in parts)
        maps.append(_Maps(title, each.run, rows, values, placed, token_column(each), each.is_narrowed))
    if not maps:
        raise BadInput(reasons[0])
    for text in reasons:
        log.warning("%s", text)
    return maps


def _map(chosen: Drawing, row: int) -> NDArray[Any] | None:
    values = chosen.maps(row)[0]
    return values if np.isfinite(values).any() else None


def _pictures(run: RunResults, rows: Sequence[int], read_pictures: ReadPictures) -> Pictures:
    if "image" in run.previews and run.previews.image.attrs.keys() & {"waveform", "montage"}:
        pictures = _previews(run, rows)  # a sound, a volume or a video has no other picture
        if alone := len(rows) - len(pictures):
            log.info("The file has previews of a few samples only, so for %d the maps are drawn alone.", alone)
        return pictures
    try:
        pictures, reason = dict(read_pictures(run, rows)), "They have changed or gone since the run."
    except BadInput as error:
        pictures, reason = {}, str(error)
    if lacking := [row for row in rows if row not in pictures]:
        pictures |= _previews(run, lacking)
        alone = sum(row not in pictures for row in lacking)
        log.warning(
            "The pictures of %d samples cannot be read again, so for %d the maps are drawn alone, "
            "and for %d over the file's small previews. %s",
            *(len(lacking), alone, len(lacking) - alone, reason),
        )
    return pictures


def _previews(run: RunResults, rows: Sequence[int]) -> dict[int, NDArray[Any]]:
    return {row: run.previews.image.row(place) / 255 for place, row in enumerate(preview_rows(run)) if row in rows}


class _Verdicts:
    """What a run says of each sample, in words."""

    def __init__(self, columns: SampleTable) -> None:
        self._rights = columns.rights()
        self._columns = {
            name: columns[name] for name in ("label", "prediction", "predicted_token", "confidence") if name in columns
        }

    def _name(self, column: str, row: int) -> str:
        values = self._columns.get(column)
        if not isinstance(values, Classes) or not values.indices[row] >= 0:
            return ""
        [name] = Classes([values.indices[row]], values.names).as_names()
        return _cut(printable(name).split(",")[0]) if values.names else f"class {name}"

    def prediction(self, row: int) -> tuple[str, str]:
        """With its colour. An error is also marked with a cross, for print in grey."""
        tokens, is_wrong = self._columns.get("predicted_token"), self._rights is not None and self._rights[row] == 0
        name = self._name("prediction", row) if tokens is None else f"“{caption(tokens[row], 16)}”"
        confidence = self._columns.get("confidence")
        if name and confidence is not None and confidence.dtype.kind == "f":
            name += f" {confidence[row]:.0%}"
        return (f"✗ {name}", _ERROR) if is_wrong else (name and f"→ {name}", "black")

    def title(self, row: int, sample_id: str) -> tuple[str, str]:
        predicted, colour = self.prediction(row)
        return "\n".join(filter(None, [caption(sample_id, 18), self._name("label", row), predicted])), colour


def _cut(name: str) -> str:
    return name if len(name) <= 16 else f"{name[:15]}…"


def _scaled(values: NDArray[Any]) -> NDArray[Any]:
    """Within -1 and 1, with zero kept. A few extreme pixels would leave all the others in one colour."""
    sizes = np.abs(values[np.isfinite(values)])
    peak = (np.percentile(sizes, 99) if sizes.size > 4096 else 0) or sizes.max() or 1
    return np.where(np.isfinite(values), np.clip(values / peak, -1, 1), np.nan)


def _draw_panels(
    path: Path,
    maps: Sequence[_Maps],
    titles: Sequence[tuple[str, str]],
    pictures: Sequence[NDArray[Any] | None],
    verdicts: Mapping[RunResults, _Verdicts],
) -> None:
    """A column for each sample, with its picture on top and a row for each map."""
    has_pictures = any(picture is not None for picture in pictures)
    across, bands, depth = min(len(titles), _ACROSS), math.ceil(len(titles) / _ACROSS), has_pictures + len(maps)
    with drawing(path, 1.3 + _PANEL_INCHES * across, 0.4 + bands * (0.4 + _PANEL_INCHES * depth)) as figure:
        grid = figure.subplots(bands * depth, across, squeeze=False, subplot_kw={"xticks": [], "yticks": []})
        for place in range(len(titles), bands * across):
            for axes in grid[-depth:, place % across]:
                axes.set_axis_off()
        for place, ((title, colour), picture) in enumerate(zip(titles, pictures, strict=True)):
            column = grid[place // across * depth :, place % across][:depth]
            column[0].set_title(title, color=colour, fontsize=6.5)
            column[0].spines[:].set(color=colour, linewidth=2 if colour == _ERROR else 0.8)
            if picture is not None:
                column[0].imshow(np.moveaxis(picture, 0, -1).clip(0, 1))
            elif has_pictures:
                _say(column[0], "no picture")
            for axes, each in zip(column[has_pictures:], maps, strict=True):
                _draw_map(axes, each, place, picture if each.on_picture else None)
                if not place % across:
                    axes.set_ylabel(each.title, fontsize=6.5)
                if (row := each.rows[place]) is not None:
                    predicted, own_colour = verdicts[each.run].prediction(row)
                    if not title.endswith(predicted):
                        axes.set_xlabel(predicted, color=own_colour, fontsize=6.5)
        _add_scales(figure, grid, maps, "right")


def _sees_alike(run: RunResults, other: RunResults) -> bool:
    """Another run may have cropped the pictures otherwise."""
    one, two = (each.provenance.get("model", {}).get("preprocessing") for each in (run, other))
    return bool(one == two)


def _say(axes: Any, words: str) -> None:
    axes.set_box_aspect(1)
    axes.text(0.5, 0.5, words, ha="center", va="center", color="grey", transform=axes.transAxes)


def _draw_map(axes: Any, maps: _Maps, place: int, picture: NDArray[Any] | None) -> None:
    values = maps.values[place]
    if values is None:
        _say(axes, "no map")
        return
    values, style = _scaled(values), {"cmap": maps.colours, "vmin": -int(maps.is_signed), "vmax": 1}
    if values.ndim == 1 or (len(values) == 1 and picture is None):
        axes.plot(values.ravel(), linewidth=0.6, color="black")
        axes.set_box_aspect(1)
    elif picture is None:
        axes.imshow(values, interpolation="nearest", **style)
    else:
        extent = (0, picture.shape[2], picture.shape[1], 0)
        axes.imshow(picture.mean(0), "gray", vmin=0, vmax=1, extent=extent)
        axes.imshow(values, interpolation="bilinear", interpolation_stage="data", alpha=0.7, extent=extent, **style)


def _add_scales(figure: Any, axes: Any, maps: Sequence[_Maps], location: str) -> None:
    from matplotlib.cm import ScalarMappable
    from matplotlib.colors import Normalize

    for is_signed, colours in {each.is_signed: each.colours for each in maps}.items():
        scale = ScalarMappable(Normalize(-int(is_signed), 1), colours)
        bar = figure.colorbar(scale, ax=axes, location=location, shrink=0.5, aspect=30, pad=0.01, fraction=0.05)
        bar.set_ticks([-1, 0, 1] if is_signed else [0, 1])
        bar.set_label("share of each map's peak", fontsize=6.5)


def _draw_texts(path: Path, maps: Sequence[_Maps], titles: Sequence[tuple[str, str]]) -> None:
    """Each sample's tokens, once for each map, on their values' colours."""
    from matplotlib.patches import Rectangle

    words: list[tuple[float, float, str, str, Any]] = []  # column, line, text, its colour, and the colour behind it
    line = 0.0
    for place, (title, colour) in enumerate(titles):
        words.append((0, line, "   ".join(title.split("\n")), colour, None))
        for each in maps:
            values, row = each.values[place], each.rows[place]
            words.append((0, line + 1, each.title.replace("\n", ", "), "grey", None))
            line, column = line + 2, 0.0
            tokens = [] if row is None else each.run.samples[each.spelling].row(row).tolist()
            if row is not None and each.is_narrowed and each.run.samples[each.spelling].starts is None:
                tokens = [tokens[at] for at in np.flatnonzero(each.run.samples["positions"].row(row))]
            if values is None or len(values) != len(tokens):
                words.append((0, line, "no map over these tokens", "grey", None))
                continue
            if len(tokens) > _MOST_TOKENS:
                log.warning("Only the first %d tokens of a long text are drawn.", _MOST_TOKENS)
            levels = (_scaled(values) + 1) / 2 if each.is_signed else _scaled(values)
            for token, fill in zip(tokens[:_MOST_TOKENS], each.colours(levels), strict=False):
                text = caption(token.replace("Ġ", " ").replace("▁", " "), 40) or " "
                if column + len(text) > _LINE_CHARACTERS:
                    line, column = line + 1, 0
                words.append((column, line, text, "white" if fill[:3] @ (0.3, 0.6, 0.1) < 0.5 else "black", fill))
                column += len(text) + 0.3
        line += 1.6
    with drawing(path, 6.8, 0.8 + 0.16 * line) as figure:
        axes = figure.add_subplot(xlim=(0, _LINE_CHARACTERS + 1), ylim=(line, -0.6))
        axes.set_axis_off()
        for column, down, text, ink, fill in words:
            font = {} if fill is None else {"family": "monospace"}
            axes.text(column, down, text, color=ink, va="center", fontsize=7.5, in_layout=False, **font)
            if fill is not None:
                axes.add_artist(Rectangle((column, down - 0.45), len(text), 0.9, color=fill, in_layout=False))
        _add_scales(figure, axes, maps, "bottom")
