"""From the outputs of a batch, on the device, to the chunk that the store takes."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from hookrun.common.causes import Finding
from hookrun.common.records import MASKS, SEQUENCE_AXES, Chunk, Column, Key, Packing
from hookrun.errors import RunFailed
from hookrun.runner.device import Placement
from hookrun.runner.outputs import Computed, mask_names
from hookrun.tensors.axes import SampleTensor
from hookrun.tensors.batch import DECODER, MAIN, Batch
from hookrun.tensors.positions import sequence_axis
from hookrun.tensors.reductions import REDUCED_KINDS
from hookrun.tensors.words import token_axis

_SEQUENCES = {MAIN: "token", DECODER: "decoder_token"}
_OUT_OF_RANGE = Finding(
    "float16_range", "Some values overflow or vanish in float16, so it is stored as float32.", "dtype=float32"
)


class _Cast(NamedTuple):
    values: Tensor
    sizes: Tensor | None
    spoilt: Tensor | None = None  # whether the cast to float16 lost the values


def pack(
    chunk: Chunk,
    columns: Mapping[Key, Computed | Column],
    placement: Placement,
    batch: Batch,
    layout: str,
    positions: str = "all",
) -> Callable[[], Chunk]:
    """Casts on the device and starts the copy. The function returned waits for it, and fills `chunk`."""
    columns = {key: _as_stored(each, batch) if isinstance(each, Computed) else each for key, each in columns.items()}
    pending = {key: (column, _cast(column)) for key, column in columns.items() if isinstance(column, Computed)}
    packings = {
        key: _packing(key, column.rows, batch)
        for key, (column, _) in pending.items()
        if layout == "packed" and (positions == "all" or _is_over_chosen(key, column.rows))
    }
    flags = {key: packing[2] for key, packing in packings.items() if packing}
    wait = placement.download([*flags.values(), *_present(tensor for _, cast in pending.values() for tensor in cast)])

    def finish() -> Chunk:
        arrays = iter(wait())
        real = {key: next(arrays) for key in flags}
        for key, column in columns.items():
            if isinstance(column, Column):
                chunk.columns[key] = column
                continue
            values, sizes, spoilt = (None if tensor is None else next(arrays) for tensor in pending[key][1])
            assert values is not None
            if spoilt:
                values = column.rows.tensor.detach().float().cpu().numpy()
                chunk.findings.setdefault(key, []).append(_OUT_OF_RANGE)
            for finding in filter(None, (column.caveat, column.inspect and column.inspect(values))):
                chunk.findings.setdefault(key, []).append(finding)
            chunk.columns[key] = Column(values, column.rows.axes.stored_names, sizes, dict(column.attrs))
            if packing := packings.get(key):
                chunk.columns[key].packing = Packing(*packing[:2], real[key])
        return chunk

    return finish


def _as_stored(column: Computed, batch: Batch) -> Computed:
    """At the dataset's positions. The axes that `samples/mask` does not describe get their real sizes."""
    rows = column.rows.with_margins(batch.margins)
    main = {each.axis for each in rows.axes.follow("same") if each.input == MAIN}
    others = [each.axis for each in rows.axes.follow("same", "strided", "window") if each.axis not in main]
    sizes, attrs = rows.sizes, column.attrs
    for axis in (axis for axis in others if axis + 1 in rows.masks):
        if sizes is None:
            sizes = rows.tensor.new_tensor(rows.tensor.shape[1:], dtype=torch.int64).repeat(len(rows.tensor), 1)
        flags, sizes = rows.masks[axis + 1], sizes.clone()
        sizes[:, axis] = (flags * torch.arange(1, flags.shape[1] + 1, device=flags.device)).amax(1)
    by_name = {axis for axis, name in enumerate(rows.axes.stored_names) if name in SEQUENCE_AXES}
    if batch.mask is not None and main != by_name:
        named = mask_names(batch)
        masks = {each.axis: named.get(each.input, "") for each in rows.axes.follow("same")}
        attrs = {**attrs, MASKS: [masks.get(axis, "") for axis in range(rows.tensor.ndim - 1)]}
    return column._replace(rows=replace(rows, sizes=sizes), attrs=attrs)


def _is_over_chosen(key: Key, rows: SampleTensor) -> bool:
    """The token index lists only what `positions=` chose. A map, or an attention's keys, has the other tokens too."""
    is_chosen = (axis := token_axis(rows.axes)) is not None and sequence_axis(rows.axes) == axis + 1
    return key.kind in REDUCED_KINDS and (is_chosen or "word" in rows.axes.names)


def _packing(key: Key, rows: SampleTensor, batch: Batch) -> tuple[str, int, Tensor] | None:
    """For a tensor with one axis of tokens or words: their name, the axis, and which are real."""
    if key.group == "samples":
        return None
    if "word" in rows.axes.names:
        axis, sequence = rows.axes.names.index("word"), "word"
    elif len(rows.axes.follows) == len(rows.axes.follow("same")) == 1 and rows.axes.follows[0].input in _SEQUENCES:
        axis, sequence = rows.axes.follows[0].axis, _SEQUENCES[rows.axes.follows[0].input]
        if sequence != "token" and batch.samples[0].decoder_tokens is None:
            return None
    else:
        return None
    if (real := rows.real_along(axis + 1)) is None:
        raise RunFailed(
            f"For {batch.samples[0].id!r}, the {key.name} of {key.layer} does not have a position for each token, "
            "so it cannot be packed. Use layout=padded."
        )
    return sequence, axis, real


def _present(tensors: Iterable[Tensor | None]) -> Iterable[Tensor]:
    return (tensor for tensor in tensors if tensor is not None)


def _cast(column: Computed) -> _Cast:
    exact, sizes, dtype = column.rows.tensor, column.rows.sizes, column.dtype
    if dtype is None or not exact.is_floating_point():
        return _Cast(exact, sizes)
    stored = (exact.cpu() if dtype == "float64" and exact.is_mps else exact).to(getattr(torch, dtype))
    if dtype != "float16":
        return _Cast(stored, sizes)
    peaks = exact.reshape(len(exact), -1).nan_to_num(0, 0, 0).abs().amax(1).float()
    # Below 2^-17 a row's largest value keeps fewer than eight of its bits, and the smaller ones soon none.
    return _Cast(stored, sizes, ((peaks > 65504) | ((peaks > 0) & (peaks < 2.0**-17))).any())
