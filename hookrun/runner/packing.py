"""From a batch's tensors on the device to the columns that the store takes."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hookrun.common.causes import Finding
from hookrun.common.records import NO_LABEL, Chunk, Column, Key
from hookrun.runner.bench import Bench
from hookrun.runner.engine import Outcome
from hookrun.runner.requests import Form, Request
from hookrun.tensors.axes import SampleTensor
from hookrun.tensors.batch import Batch
from hookrun.tensors.reductions import REDUCED_KINDS, reduce_rows

PREVIEWS, _PREVIEW_SIDE = 16, 224
_OUT_OF_RANGE = Finding(
    "float16_range", "Some values overflow or vanish in float16, so it is stored as float32.", "dtype=float32"
)


class _Pending(NamedTuple):
    rows: SampleTensor
    attrs: dict[str, Any]
    spoilt: Tensor | None = None  # whether the cast to float16 lost the values
    exact: Tensor | None = None  # to be stored instead, if so


class Packer:
    """Holds no model, so that a pass can free its own."""

    def __init__(self, requests: Sequence[Request], bench: Bench, classes: int | None) -> None:
        self._requests, self.placement = requests, bench.placement
        self._picture, self._has_labels = bench.loaded.picture, bench.samples.labels is not None
        tokenizer = bench.loaded.input_spec.tokenizer
        predicts_tokens = classes and classes >= getattr(tokenizer, "vocab_size", math.inf)
        self._tokenizer = tokenizer if predicts_tokens else None
        self._methods = {method.stored_name for request in requests for method in request.methods}
        self._forms: dict[Key, list[Form]] = {}
        self.map_fix = "Choose an earlier layer, or another target."

    def forms(self, key: Key) -> list[Form]:
        if key not in self._forms:
            self._forms[key] = list(dict.fromkeys(request.form for request in self._requests if request.wants(key)))
        return self._forms[key]

    def pack(self, outcome: Outcome) -> Callable[[], Chunk]:
        """Reduces and casts on the device, and starts the copy. The function returned waits for it."""
        batch = outcome.batch
        pending = {
            key: _Pending(SampleTensor.plain(tensor, *names), {})
            for key, (tensor, names) in self._extras(outcome).items()
        }
        for key, rows in outcome.rows.items():
            for form in self.forms(key):
                reduced = reduce_rows(rows, form.reduce, batch.mask) if key.kind in REDUCED_KINDS else rows
                dtype = "float32" if key.group == "metrics" and form.dtype == "float16" else form.dtype
                pending[key._replace(variant=str(form))] = _cast(reduced, dtype, self._attrs(key, reduced, batch))
        parts = [(entry.rows.tensor, entry.rows.sizes, entry.spoilt) for entry in pending.values()]
        wait = self.placement.download([tensor for part in parts for tensor in part if tensor is not None])
        indices, described, findings = [s.index for s in batch.samples], self._describe(outcome), outcome.findings

        def finish() -> Chunk:
            arrays, chunk = iter(wait()), Chunk(indices, described, findings)
            for (key, entry), part in zip(pending.items(), parts, strict=True):
                values, sizes, spoilt = (None if tensor is None else next(arrays) for tensor in part)
                if spoilt and entry.exact is not None:
                    values = entry.exact.detach().float().cpu().numpy()
                    chunk.findings.setdefault(key, []).append(_OUT_OF_RANGE)
                assert values is not None
                chunk.columns[key] = Column(values, entry.rows.axes.names, sizes, entry.attrs)
                if self.is_map(key) and (
                    fault := map_fault(values, self.map_fix if key.layer else "Choose another target.")
                ):
                    chunk.findings.setdefault(key, []).append(fault)
            return chunk

        return finish

    def is_map(self, key: Key) -> bool:
        return key.kind in self._methods and key.group != "metrics"

    def _attrs(self, key: Key, rows: SampleTensor, batch: Batch) -> dict[str, Any]:
        attrs: dict[str, Any] = {"grid": rows.axes.grid, "prefix_tokens": rows.axes.prefix} if rows.axes.grid else {}
        if self.is_map(key) and (size := batch.samples[0].picture_size()):
            attrs["input_size"] = size
        return attrs

    def _extras(self, outcome: Outcome) -> dict[Key, tuple[Tensor, tuple[str, ...]]]:
        batch, target = outcome.batch, outcome.target
        found = {
            "prediction": (outcome.predicted, ()),
            "target": (None if target is None else target.to(self.placement.dtype), ()),
            "mask": (batch.mask, ("token",)),
        }
        extras = {Key("", 0, name, "samples"): (t, axes) for name, (t, axes) in found.items() if t is not None}
        first = batch.samples[0]
        if self._picture and first.index < PREVIEWS and first.picture_size():
            # From the samples, since the model may have written to the batch.
            pictures = torch.stack([self._picture(sample.inputs[0].float()) for sample in batch.samples])
            extras[Key("", 0, "image", "previews")] = _thumbnails(pictures), ("channel", "height", "width")
        return extras

    def _describe(self, outcome: Outcome) -> dict[Key, Column]:
        samples = outcome.batch.samples
        columns = {
            "id": Column(np.array([sample.id for sample in samples], dtype=object)),
            "digest": Column(np.array([sample.digest for sample in samples], dtype=object)),
        }
        if self._has_labels or any(sample.label is not None for sample in samples):
            columns["label"] = Column(
                np.array([NO_LABEL if s.label is None else s.label for s in samples], dtype=np.int64)
            )
        if samples[0].tokens is not None:
            longest = max(len(sample.tokens or ()) for sample in samples)
            padded = [[*(sample.tokens or ()), *[""] * (longest - len(sample.tokens or ()))] for sample in samples]
            columns["tokens"] = Column(np.array(padded, dtype=object), ("token",))
        if self._tokenizer is not None and outcome.predicted is not None:
            words = [self._tokenizer.decode([token]) for token in outcome.predicted.tolist()]
            columns["predicted_token"] = Column(np.array(words, dtype=object))
        return {Key("", 0, name, "samples"): column for name, column in columns.items()}


def _cast(rows: SampleTensor, dtype: str, attrs: dict[str, Any]) -> _Pending:
    exact = rows.tensor
    if not exact.is_floating_point():
        return _Pending(rows, attrs)
    stored = SampleTensor(
        (exact.cpu() if dtype == "float64" and exact.is_mps else exact).to(getattr(torch, dtype)), rows.axes, rows.sizes
    )
    if dtype != "float16":
        return _Pending(stored, attrs)
    before = exact.reshape(len(exact), -1).nan_to_num(0, 0, 0)
    peaks = before.abs().amax(1).float()
    # Below 2^-17 a row's largest value keeps fewer than eight of its bits, and the smaller ones soon none.
    return _Pending(stored, attrs, ((peaks > 65504) | ((peaks > 0) & (peaks < 2.0**-17))).any(), exact)


def map_fault(values: NDArray[Any], fix: str) -> Finding | None:
    flat = values.reshape(len(values), -1)
    lows, highs = flat.min(1), flat.max(1)
    if not (np.isfinite(lows).all() and np.isfinite(highs).all()):
        return Finding("not_finite", "The map holds an infinity or a NaN for at least one sample.", fix)
    if flat.shape[1] > 1 and (lows == highs).any():
        return Finding("constant_map", "The map is the same at every position for at least one sample.", fix)
    return None


def _thumbnails(pictures: Tensor) -> Tensor:
    height, width = pictures.shape[2:]
    if (shrink := _PREVIEW_SIDE / max(height, width)) < 1:
        size = max(round(height * shrink), 1), max(round(width * shrink), 1)
        pictures = torch.nn.functional.interpolate(pictures, size, mode="bilinear", antialias=True)
    return (pictures.clamp(0, 1) * 255).round().to(torch.uint8)
