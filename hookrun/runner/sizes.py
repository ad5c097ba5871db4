"""How large a pass's arrays will be, from the first example's rows and the lengths of all the texts."""

from collections.abc import Mapping
from contextlib import closing

import numpy as np

from hookrun.common.messages import format_bytes, log
from hookrun.common.records import MASKS, SEQUENCE_AXES, Column, Key
from hookrun.data import load_samples
from hookrun.data.samples import Lengths
from hookrun.runner.setup import Setup
from hookrun.tensors.batch import Sample

_TEXT_BYTES = 36  # HDF5's pointer to a string and its entry in the heap, beside the characters
_FILE_BYTES = 48 << 10  # of a file with next to nothing in it
_SPOT_CHECKS = 128


def row_bytes(setup: Setup, example: Mapping[Key, Column]) -> dict[Key, int]:
    """The mean for a sample of each array, as it is stored. Says so if padding more than doubles the file."""
    lengths = setup.lengths or _spot_lengths(setup)
    if new := setup.config.generate.max_new_tokens:  # as if no response ended early
        grown = {"decoder_tokens": np.array([1 + new])} if setup.examples[0].decoder_tokens else {}
        lengths = lengths | (grown or {name: counts + new for name, counts in lengths.items()})
    padded, packed = ({key: _bytes(c, lengths, setup, packs) for key, c in example.items()} for packs in (False, True))
    if setup.config.layout == "packed":
        return packed
    large, small = (_FILE_BYTES + len(setup.samples) * sum(each.values()) for each in (padded, packed))
    if large > 2 * small:
        log.warning(
            "Each text is padded to the longest, of %s tokens, which makes the file about %s. "
            "With layout=packed it would be %s.",
            f"{lengths['tokens'].max():,}",
            *map(format_bytes, (large, small)),
        )
    return padded


def _bytes(column: Column, lengths: Lengths, setup: Setup, packs: bool) -> int:
    row = column.values[:1]
    size = float(sum(_TEXT_BYTES + len(str(text)) for text in row.flat) if row.dtype == object else row.nbytes)
    sequences = _sequences(column)
    for name in sequences:
        if (every := lengths.get(name)) is not None and every.any():
            is_packed = packs and len(sequences) == 1 and row.dtype != bool
            own = (
                len(setup.examples[0].decoder_tokens or ()) if name == "decoder_tokens" else _tokens(setup.examples[0])
            )
            size *= float(every.mean() if is_packed else every.max()) / max(own, 1)
    return round(size)


def _sequences(column: Column) -> list[str]:
    """For each axis that grows with a text, which of the `Lengths` it follows."""
    usual = ["mask" if name in (*SEQUENCE_AXES, "word") else name.replace("token", "mask") for name in column.axes]
    return [mask.replace("mask", "tokens") for mask in column.attrs.get(MASKS, usual) if mask.endswith("mask")]


def _tokens(sample: Sample) -> int:
    return 0 if sample.mask is None else len(sample.mask)


def _spot_lengths(setup: Setup) -> Lengths:
    """The texts of a user's own dataset are measured only here and there, since each is a call into their code."""
    if setup.samples.holds != "text":
        return {}
    indices = np.unique(np.linspace(0, len(setup.samples) - 1, _SPOT_CHECKS).astype(int)).tolist()
    with closing(load_samples(setup.samples, indices, workers=0, ahead=0)) as loaded:
        return {"tokens": np.array([_tokens(sample) if isinstance(sample, Sample) else 0 for sample in loaded])}
