"""The output for `stats`: each sample's moments of each unit, which the store merges."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from hookrun.capturing.taps import Wanted
from hookrun.common.causes import Finding
from hookrun.common.records import Column, Findings, Key
from hookrun.diagnosis import Diagnosis
from hookrun.runner.batch_result import BatchResult
from hookrun.runner.engine import Engine
from hookrun.runner.outputs import (
    Computed,
    Output,
    RunRequest,
    check_positions,
    chosen_positions,
    padding_findings,
    sound_padding,
)
from hookrun.runner.setup import Setup
from hookrun.store.summaries import FIELDS, STATS
from hookrun.tensors.axes import POSITIONS, Axes, Layout, SampleTensor
from hookrun.tensors.reductions import swamping

_CPU_PIECE, _GPU_PIECE = 1 << 17, 1 << 25  # values in float64 at once; on the CPU they stay in its cache
_NO_UNITS = Finding(
    "no_units",
    "hookrun cannot tell which of its axes are positions, and which are units.",
    "Name the axes that follow the sample's, as in axes=[token,feature].",
    skips=True,
)


@dataclass(frozen=True, kw_only=True)
class Stats(Output):
    """The summaries of one layer's outputs."""

    layer: str

    @classmethod
    def asked_by(cls, run: RunRequest) -> Iterable[Self]:
        return [cls(layer=layer) for layer in run.layers.values() if run.config.stats]

    @property
    def kinds(self) -> tuple[str, ...]:
        return (STATS,)

    def needs(self, setup: Setup) -> Wanted:
        return {self.layer: ("activation",)}

    def check(self, setup: Setup, diagnosis: Diagnosis) -> Findings:
        findings = {}
        check_positions(
            self.layer, [diagnosis.tensors[key].layout for key in diagnosis.keys(self.layer, "activation")], setup
        )
        for key, found in diagnosis.targets[0].findings_at(self.layer, "activation").items():
            if (layout := diagnosis.layout(key)) is not None:
                found += padding_findings(diagnosis, layout, found) if _has_units(layout) else [_NO_UNITS]
            findings[_stats_key(key)] = [finding for finding in found if finding.cause != "ragged"]
        return findings

    def compute(self, result: BatchResult, engine: Engine) -> Mapping[Key, Computed | Column]:
        config, columns = engine.setup.config, {}
        for key in result.keys(self.layer, "activation"):
            rows = chosen_positions(result.tensors[key], result, engine).with_margins(result.batch.margins)
            layout = engine.diagnosis.layout(key) or Layout(
                0, rows.tensor.ndim, row_shape=rows.tensor.shape[1:], axes=rows.axes
            )
            if _has_units(layout) and _units(rows.axes, rows.tensor.shape[1:]) == _units(layout.axes, layout.row_shape):
                attrs = {"stats": config.stats, "stats_top": config.stats_top}
                found, caveat = SampleTensor.plain(moments(rows, config.stats)), sound_padding(rows.axes, result.batch)
                columns[_stats_key(key)] = Computed(found, attrs=attrs, caveat=caveat)
        return columns

    def rehearse(self, result: BatchResult, engine: Engine) -> tuple[Mapping[Key, Computed | Column], Findings]:
        keys = result.keys(self.layer, "activation")
        return self.compute(result, engine), {
            _stats_key(key): swamping(chosen_positions(result.tensors[key], result, engine)) for key in keys
        }


def _stats_key(key: Key) -> Key:
    return key._replace(name=STATS + key.path)


def _position_dims(axes: Axes) -> list[int]:
    return axes.index(*POSITIONS, "key", "fold")


def _units(axes: Axes, row_shape: Sequence[int]) -> list[int]:
    return [size for dim, size in enumerate(row_shape, 1) if dim not in _position_dims(axes)]


def _has_units(layout: Layout) -> bool:
    """Whether every axis but those of positions is the same for all samples."""
    positions = _position_dims(layout.axes)
    return layout.axes.positions_known and all(each.axis + 1 in positions for each in layout.axes.follows)


def moments(rows: SampleTensor, stats: Iterable[str]) -> Tensor:
    """(sample, field, unit) in float64, over real positions. A field that none of `stats` needs is zero."""
    tensor, dims = rows.tensor.detach(), _position_dims(rows.axes)
    tensor = tensor.cpu() if tensor.is_mps else tensor  # which has no float64
    shape, units = tensor.shape, [dim for dim in range(1, tensor.ndim) if dim not in dims]
    values = tensor.permute(0, *units, *dims).reshape(shape[0], math.prod(shape[dim] for dim in units), -1)
    real, places = _positions(rows, dims, tensor.device)
    found = values.new_zeros((len(FIELDS), *values.shape[:2]), dtype=torch.float64)
    lines = max(1, (_CPU_PIECE if values.is_cpu else _GPU_PIECE) // values.shape[2])
    samples_at_once = max(1, lines // values.shape[1])
    for start in range(0, len(values), samples_at_once):
        some = slice(start, start + samples_at_once)
        for first in range(0, values.shape[1], lines):
            part = slice(first, first + lines)
            _fill(found[:, some, part], values[some, part], None if real is None else real[some, None], set(stats))
    if places is not None:
        found[-1] = places.gather(1, found[-1].long())
    return found.transpose(0, 1)


def _positions(rows: SampleTensor, dims: list[int], device: torch.device) -> tuple[Tensor | None, Tensor | None]:
    """(sample, position), flattened: which are real, and where each lies in a row that its batch has not padded."""
    masks = [rows.real_along(dim) for dim in dims]
    if all(mask is None for mask in masks):
        return None, None
    count = len(rows.tensor)
    real, places = torch.ones(count, 1, dtype=torch.bool, device=device), torch.zeros(count, 1, device=device).long()
    for dim, mask in zip(dims, masks, strict=True):
        steps = torch.arange(rows.tensor.shape[dim], device=device)
        mask = torch.ones_like(steps, dtype=torch.bool).expand(count, -1) if mask is None else mask.to(device)
        length = (mask * (steps + 1)).amax(1, keepdim=True)
        real = (real[:, :, None] & mask[:, None]).flatten(1)
        places = ((places * length)[:, :, None] + steps).flatten(1)
    return real, places


def _fill(found: Tensor, values: Tensor, real: Tensor | None, stats: set[str]) -> None:
    """`found` is (field, sample, unit), and `values` (sample, unit, position)."""
    count, mean, squares, active, peak, position = found
    if not values.is_floating_point() or values.element_size() < 4:
        values = values.float() if values.is_floating_point() else values.double()
    count[...] = values.shape[2] if real is None else real.sum(2)
    if stats & {"max", "top"}:
        candidates = values if real is None else values.masked_fill(~real, -math.inf)
        # NumPy finds the place several times as fast, where the positions are adjacent.
        is_adjacent = candidates.is_cpu and candidates.is_contiguous()
        places = torch.from_numpy(candidates.numpy().argmax(2)) if is_adjacent else candidates.max(2).indices
        peak[...], position[...] = candidates.gather(2, places[..., None])[..., 0], places
    if real is not None:
        values = values.masked_fill(~real, 0)
    if "active" in stats:  # booleans are summed far more slowly than floats, of which float32 counts to 2^24
        flags = torch.empty_like(values, dtype=values.dtype if values.shape[2] < 1 << 24 else torch.float64)
        active[...] = torch.gt(values, 0, out=flags).sum(2)
    exact = values.to(torch.float64, copy=True)
    mean[...] = exact.sum(2) / count.clamp(min=1)
    if "std" in stats:
        exact -= mean[..., None]
        squares[...] = (exact if real is None else exact.masked_fill_(~real, 0)).square_().sum(2)
