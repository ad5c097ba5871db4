"""Curves and heat maps, as positions in percent that the page's template turns into SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np

from hookrun.report.effects import Effect, value_text
from hookrun.report.estimates import Estimate
from hookrun.report.maps import colours, depth, group_runs
from hookrun.store import RunResults

MOST_CHARTS = 12
_LONGEST_TICK = 22
_ROW_PIXELS, _TALLEST = 26, 640


class Tick(NamedTuple):
    at: float
    text: str


class Point(NamedTuple):
    """`low` and `high` are the ends of its error bar. A point whose value is not finite has no `y`."""

    x: float
    y: float | None
    low: float
    high: float
    text: str


class Cell(NamedTuple):
    x: float
    y: float
    colour: str
    text: str


@dataclass
class Chart:
    title: str
    x_name: str
    y_name: str
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    height: int = 240
    points: list[Point] = field(default_factory=list)
    zero: float = 0.0
    cells: list[Cell] = field(default_factory=list)
    cell_size: tuple[float, float] = (0, 0)
    legend: tuple[str, str, str] = ("", "", "")  # the low end, the colours, the high end


def effect_charts(effects: Sequence[Effect]) -> tuple[list[Chart], int]:
    """The charts, and how many more there was no room for. Past two swept keys, there is one for each of the rest."""
    values = {key: list(dict.fromkeys(effect.keys[key] for effect in effects)) for key in effects[0].keys}
    varying = [key for key in values if len(values[key]) > 1]
    longest = sorted(varying, key=lambda key: (not key.startswith("edit."), -len(values[key])))[:2]
    axes = [key for key in varying if key in longest]
    groups: dict[str, list[Effect]] = {}
    for effect in effects if axes else ():
        title = " ".join(f"{key}={value_text(effect.keys[key])}" for key in varying if key not in axes)
        groups.setdefault(title, []).append(effect)
    charts = []
    for title, group in list(groups.items())[:MOST_CHARTS]:
        name = "estimated effect" if any(effect.is_estimate for effect in group) else "effect"
        if len(axes) == 2:
            charts.append(_heat_map(title, name, axes[0], axes[1], group))
        else:
            entries = [(effect.keys[axes[0]], effect.change, _describe(effect, name)) for effect in group]
            charts.append(_curve(title, axes[0], name, entries))
    return charts, len(groups) - len(charts)


def _describe(effect: Effect, name: str) -> str:
    keys = " ".join(f"{key}={value_text(value)}" for key, value in effect.keys.items())
    accuracy = f", accuracy {effect.accuracy}" if effect.accuracy and effect.accuracy.samples else ""
    return f"Run {effect.run.index}, {keys}: {name} {effect.text}{accuracy}"


def lens_charts(runs: Sequence[RunResults], labels: Any) -> tuple[list[Chart], int]:
    """The lens by depth, for each set of runs that differ only in their layers, and how many more sets there are."""
    groups = group_runs([run for run in runs if any(row.tensor == "lens" for row in run.rows)], "layers")
    charts = []
    for group in groups[:MOST_CHARTS]:
        read = {layer: run for run in group for layer, tensors in run.layers().items() if "lens" in tensors}
        entries = [_lens_entry(read[layer], layer) for layer in sorted(read, key=lambda name: depth(read[name], name))]
        if entries:
            charts.append(_curve(labels(*group), "layer", "target", entries))
    return charts, max(0, len(groups) - MOST_CHARTS)


def _lens_entry(run: RunResults, layer: str) -> tuple[str, Estimate, str]:
    tensors = run[layer]
    estimate = Estimate.of(tensors["lens"])
    text = f"{layer}: {estimate.text()}" + (f" ({estimate.left_out:,} not finite)" if estimate.left_out else "")
    if "lens_prediction" in tensors and "prediction" in run.samples:
        same = np.asarray(tensors["lens_prediction"]) == np.asarray(run.samples["prediction"])
        text += f"; it predicts what the model does for {same.mean():.0%} of the samples"
    return layer, estimate, text


def _curve(title: str, x_name: str, y_name: str, entries: Sequence[tuple[Any, Estimate, str]]) -> Chart:
    values = [value for value, _, _ in entries]
    if all(type(value) in (int, float) and math.isfinite(value) for value in values) and min(values) < max(values):
        entries = sorted(entries, key=lambda entry: entry[0])
        first, last = entries[0][0], entries[-1][0]
        places = [3 + 94 * (value - first) / (last - first) for value, _, _ in entries]
        marks = _round_numbers(first, last, whole=all(isinstance(value, int) for value in values))
        x_ticks = [Tick(3 + 94 * (mark - first) / (last - first), f"{mark:g}") for mark in marks]
    else:
        places = [100 * (place + 0.5) / len(values) for place in range(len(values))]
        x_name, x_ticks = _named_axis(x_name, values, across=True)
    bars = [(each.mean, each.error if each.samples > 1 else 0) for _, each, _ in entries]
    ends = [0, *(mean + side * error for mean, error in bars for side in (-1, 1) if math.isfinite(mean + error))]
    low, high = (min(ends), max(ends)) if any(ends) else (-1, 1)

    def height(value: float) -> float:
        return 96 - 92 * (value - low) / (high - low)

    points = [
        Point(x, height(mean) if math.isfinite(mean) else None, height(mean - error), height(mean + error), text)
        for x, (mean, error), (_, _, text) in zip(places, bars, entries, strict=True)
    ]
    y_ticks = [Tick(height(mark), f"{mark:g}") for mark in _round_numbers(low, high)]
    return Chart(title, x_name, y_name, x_ticks, y_ticks, points=points, zero=height(0))


def _heat_map(title: str, name: str, down: str, across: str, effects: Sequence[Effect]) -> Chart:
    rows, columns = (
        {value: place for place, value in enumerate(dict.fromkeys(effect.keys[key] for effect in effects))}
        for key in (down, across)
    )
    top = max((abs(effect.change.mean) for effect in effects if math.isfinite(effect.change.mean)), default=0)
    scale = [f"rgb({red},{green},{blue})" for red, green, blue in colours(signed=True)]

    def colour(effect: Effect) -> str:
        if not math.isfinite(effect.change.mean):
            return "magenta"
        return (
            "grey"
            if effect.causes and not effect.change.mean
            else scale[round(127 + 127 * effect.change.mean / (top or 1))]
        )

    width, height = 100 / len(columns), 100 / len(rows)
    cells = [
        Cell(width * columns[each.keys[across]], height * rows[each.keys[down]], colour(each), _describe(each, name))
        for each in effects
    ]
    x_name, x_ticks = _named_axis(across, list(columns), across=True)
    y_name, y_ticks = _named_axis(down, list(rows), across=False)
    legend = (f"{name} {-top:.3g}", ",".join([*scale[::32], scale[-1]]), f"{top:+.3g}")
    pixels = min(_ROW_PIXELS * len(rows), _TALLEST)
    return Chart(title, x_name, y_name, x_ticks, y_ticks, pixels, cells=cells, cell_size=(width, height), legend=legend)


def _named_axis(name: str, values: Sequence[Any], across: bool) -> tuple[str, list[Tick]]:
    """The axis's name, and as many ticks as fit on a phone. What all the names share goes into the axis's."""
    texts = [value_text(value) for value in values]
    if len(texts) > 1:
        parts = [text.split(".") for text in texts]
        start = _shared_start(parts)
        end = _shared_start([each[len(start) :][::-1] for each in parts])[::-1]
        if (start or end) and all(isinstance(value, str) for value in values):
            name = f"{name} ({'.'.join([*start, '*', *end])})"
            texts = [".".join(each[len(start) : len(each) - len(end)]) for each in parts]
    texts = [text if len(text) <= _LONGEST_TICK else f"…{text[1 - _LONGEST_TICK :]}" for text in texts]
    room = max(1, 42 // (max(map(len, texts)) + 1)) if across else 32
    step = math.ceil(len(texts) / room)
    return name, [Tick(100 * (place + 0.5) / len(texts), texts[place]) for place in range(0, len(texts), step)]


def _shared_start(names: list[list[str]]) -> list[str]:
    """The parts that all the names begin with, short of the whole of any."""
    columns = zip(*(parts[:-1] for parts in names), strict=False)
    return [column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns)]


def _round_numbers(low: float, high: float, whole: bool = False) -> list[float]:
    from matplotlib.ticker import MaxNLocator

    marks = MaxNLocator(6, steps=[1, 2, 5, 10], integer=whole).tick_values(low, high)
    return [float(mark) + 0.0 for mark in marks if low <= mark <= high]
