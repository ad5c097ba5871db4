"""Results files made straight from arrays, with no model."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hookrun.common.records import Chunk, Column, Findings, Key, PassRecord, RunRecord
from hookrun.store.merge import merge
from hookrun.store.work import Work
from hookrun.store.writer import Writer

ACTIVATION, GRADIENT = Key("conv", 0, "activation"), Key("conv", 0, "gradient")


def sample_key(name: str) -> Key:
    return Key("", 0, name, "samples")


def run_record(index: int = 0, **fields: Any) -> RunRecord:
    defaults = {
        "overrides": (),
        "config": "seed: 0\n",
        "provenance": {},
        "layers": {"conv": "conv"},
        "kinds": ("activation", "gradient"),
        "variant": "",
        "compression": "none",
    }
    return RunRecord(index, **{**defaults, **fields})


def pass_record(samples: int, runs: Sequence[RunRecord] = (), findings: Findings | None = None) -> PassRecord:
    return PassRecord(list(runs) or [run_record()], samples, ["cat", "dog"], None, findings or {}, {})


def chunk(indices: Iterable[int], columns: dict[Key, Any], **fields: Any) -> Chunk:
    indices = list(indices)
    texts = {
        sample_key(name): Column(np.array([f"{name}-{index}" for index in indices], object))
        for name in ("id", "digest")
    }
    given = {key: values if isinstance(values, Column) else Column(values) for key, values in columns.items()}
    return Chunk(indices, texts | given, **fields)


def write_segments(output: Path, record: PassRecord, *sittings: Sequence[Chunk]) -> Work:
    """Each sitting has a writer of its own, and so at least one segment."""
    work = Work(output)
    work.locks.path.mkdir(parents=True, exist_ok=True)
    folder = work.folder("0")
    folder.save_record(record)
    for chunks in sittings:
        with Writer(folder.path, record, lambda _: None) as writer:
            for each in chunks:
                writer.add(lambda each=each: each)
    return work


def finish(work: Work, overwrite: bool = False) -> Path:
    merge(work, [work.folder("0")], overwrite, lambda _: None)
    work.remove()
    return work.output


def write_file(output: Path, record: PassRecord, *sittings: Sequence[Chunk]) -> Path:
    return finish(write_segments(output, record, *sittings))
