"""The outputs that spell a text's positions: its tokens, a decoder's, its words, and the index of a packed file."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, compress
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from hookrun.common.records import MASKS, Column, Findings, Key, Packing
from hookrun.diagnosis import Diagnosis
from hookrun.errors import BadInput
from hookrun.runner.batch_result import BatchResult
from hookrun.runner.engine import Engine
from hookrun.runner.outputs import Computed, Output, RunRequest, sample_key
from hookrun.runner.setup import Setup
from hookrun.tensors import positions
from hookrun.tensors.axes import Axes, SampleTensor
from hookrun.tensors.batch import DECODER, MAIN, Sample
from hookrun.tensors.words import words_of

Flags = NDArray[np.bool_]


@dataclass(frozen=True, kw_only=True)
class Tokens(Output):
    """`samples/tokens` and those of a decoder. Under `layout=packed`, also the groups that index them."""

    is_of_model = False

    @classmethod
    def asked_by(cls, run: RunRequest) -> Iterable[Self]:
        return [cls()]

    def check(self, setup: Setup, diagnosis: Diagnosis) -> Findings:
        if setup.config.layout == "packed" and MAIN not in setup.dry.batch(setup.examples[:1]).masks:
            raise BadInput(
                "layout=packed leaves out the padding of sequences, and these samples are no texts and have no mask. "
                "Remove it."
            )
        return {}

    def compute(self, result: BatchResult, engine: Engine) -> Mapping[Key, Computed | Column]:
        batch, packs = result.batch.stored or result.batch, engine.setup.config.layout == "packed"
        samples, columns = batch.samples, dict[Key, Column]()
        if samples[0].tokens is not None:
            columns[sample_key("tokens")] = _padded([sample.tokens or () for sample in samples], "token", object)
        if packs:
            main = next(each for each in engine.setup.dry.inputs if each.name == MAIN)
            real = _flags([main.real(sample).tolist() for sample in samples])
            known = {"id": [sample.token_ids for sample in samples], **_spans([s.offsets for s in samples])}
            rows = SampleTensor(torch.from_numpy(real), Axes(("token",)), masks={1: torch.from_numpy(real)})
            chosen = positions.flags(engine.setup.config.positions, rows, samples, "positions").numpy()
            columns = _packed(columns, "token", real, known, chosen)
        if samples[0].decoder_tokens is not None and DECODER in batch.masks:
            real = _flags([sample.kwargs[DECODER].tolist() for sample in samples])
            tokens = _padded([sample.decoder_tokens or () for sample in samples], "decoder_token", object)
            own, named = {sample_key("decoder_tokens"): tokens}, {MASKS: ["decoder_mask"]}
            if packs:
                ids = [sample.kwargs["decoder_input_ids"].tolist() for sample in samples]
                own = _packed(own, "decoder_token", real, {"id": ids})
            else:
                tokens.attrs = named
            columns |= own | {sample_key("decoder_mask"): Column(real, ("decoder_token",), attrs=named)}
        return columns


@dataclass(frozen=True, kw_only=True)
class Words(Output):
    """`samples/words`, under `reduce=word`."""

    is_of_model = False

    @classmethod
    def asked_by(cls, run: RunRequest) -> Iterable[Self]:
        return [cls(form=run.form)] if run.config.reduce == "word" else []

    def check(self, setup: Setup, diagnosis: Diagnosis) -> Findings:
        if setup.examples[0].offsets is None or not setup.examples[0].text:
            raise BadInput("reduce=word needs texts and a tokenizer. Use reduce=none or reduce=mean.")
        return {}

    def compute(self, result: BatchResult, engine: Engine) -> Mapping[Key, Computed | Column]:
        samples: Sequence[Sample] = result.batch.samples
        spans = [words_of(sample).spans for sample in samples]
        spelt = [[(s.text or "")[start:end] for start, end in own] for s, own in zip(samples, spans, strict=True)]
        columns = {sample_key("words"): _padded(spelt, "word", object)}
        if engine.setup.config.layout == "packed":
            return _packed(columns, "word", _flags([[True] * len(own) for own in spans]), _spans(spans))
        columns[sample_key("words")].sizes = np.array([[len(own)] for own in spans])
        return columns


def _padded(rows: Sequence[Sequence[Any]], axis: str, dtype: Any) -> Column:
    values = np.full((len(rows), max(1, *map(len, rows))), "" if dtype is object else 0, dtype)
    for row, own in zip(values, rows, strict=True):
        row[: len(own)] = own
    return Column(values, (axis,))


def _flags(rows: Sequence[Sequence[Any]]) -> Flags:
    return _padded(rows, "", bool).values


def _spans(offsets: Sequence[Any]) -> dict[str, list[Any]]:
    return {name: [own and [span[end] for span in own] for own in offsets] for end, name in enumerate(("start", "end"))}


def _packed(
    columns: dict[Key, Column], name: str, real: Flags, known: Mapping[str, Sequence[Any]], chosen: Flags | None = None
) -> dict[Key, Column]:
    """The columns of one sequence, with its index. The merge fills in `sample`, which counts the file's rows."""
    index = {"sample": np.zeros(real.shape, np.int32), "position": real.cumsum(1, dtype=np.int32) - 1}
    for field, rows in known.items():
        if all(row is not None for row in rows):
            index[field] = np.zeros(real.shape, np.int32)
            index[field][real] = [*chain.from_iterable(map(compress, rows, real))]
    columns = columns | {Key("", 0, field, f"{name}s"): Column(values, (name,)) for field, values in index.items()}
    real = real if chosen is None else chosen
    for column in columns.values():
        column.packing = Packing(name, 0, real)
    return columns | {sample_key(f"{name}_count"): Column(real.sum(1))}
