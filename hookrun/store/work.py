"""The folder of unfinished work that lies beside the output."""

import shutil
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hookrun.common.records import Caution, Key, PassRecord, RunRecord
from hookrun.store.disk import load_json, save_json, to_json
from hookrun.store.locks import Locks
from hookrun.store.segments import Segment, caution_of, findings_from_json, findings_to_json, samples_in
from hookrun.store.source import WORK_SUFFIX

_WRITE_BACK_SECONDS = 120  # by then the kernel has put a file on the disk, and a power cut cannot harm it


class PassFolder:
    """The segments of one pass."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def save_record(self, record: PassRecord) -> None:
        saved = {
            **vars(record),
            "runs": [vars(run) for run in record.runs],
            "findings": findings_to_json(record.findings),
            "row_bytes": list(record.row_bytes.items()),
        }
        self.path.mkdir(exist_ok=True)
        save_json(self.path / f"{zlib.crc32(to_json(saved).encode()):08x}.record", saved)

    def load_record(self) -> PassRecord:
        """The newest record, with whatever other processes had different in their provenance."""
        *others, saved = map(load_json, sorted(self.path.glob("*.record"), key=lambda path: path.stat().st_mtime))
        runs = []
        for number, run in enumerate(saved["runs"]):
            provenance, unlike = run["provenance"], []
            for other in others:
                differing = {k: v for k, v in other["runs"][number]["provenance"].items() if provenance.get(k) != v}
                differing.pop("job", None)
                if differing and differing not in unlike:
                    unlike.append(differing)
            if unlike:
                provenance["also_computed_with"] = unlike
            runs.append(RunRecord(**{**run, "overrides": tuple(run["overrides"]), "kinds": tuple(run["kinds"])}))
        row_bytes = {Key(*key): size for key, size in saved["row_bytes"]}
        return replace(
            PassRecord(**saved), runs=runs, findings=findings_from_json(saved["findings"]), row_bytes=row_bytes
        )

    def indexes(self) -> list[Path]:
        return sorted(self.path.glob("*.index"))

    def count_samples(self) -> int:
        """Quick, and exact unless work was done twice."""
        return sum(map(samples_in, self.indexes()))

    def segments(self) -> Iterator[Segment]:
        """One at a time, oldest first."""
        return (segment for segment in map(Segment.load, self.indexes()) if segment is not None)

    def caution(self) -> Caution:
        """The highest that any process has found to be needed."""
        return max((Caution(*load_json(path)) for path in self.path.glob("*.caution")), default=Caution())

    def raise_caution(self, caution: Caution) -> None:
        save_json(self.path / f"{caution.level}.caution", caution)

    def drop_careless(self) -> list[int]:
        """Delete what was computed with less caution than is needed, and return its samples. One process gets each."""
        level, dropped = self.caution().level, []
        for path in self.indexes() if level else ():
            if caution_of(path) < level and (segment := Segment.load(path)):
                with suppress(FileNotFoundError):
                    path.unlink()
                    dropped += [*segment.indices, *segment.unreadable]
                    segment.delete()
        return dropped

    def finished(self, samples: int, count_unreadable: bool) -> NDArray[np.bool_]:
        """A flag for each sample. Deletes a segment that repeats finished samples, or has lost its data.

        Not for use once the merge has begun, which frees the data.
        """
        self.drop_careless()
        stored, left_out = np.zeros(samples, bool), np.zeros(samples, bool)
        for segment in self.segments():
            if stored[segment.indices].any() or not segment.data_path.exists():
                segment.delete()
            else:
                stored[segment.indices] = left_out[list(segment.unreadable)] = True
        return stored | left_out if count_unreadable else stored

    def drop_damaged(self, alone: bool) -> None:
        """Segments are not synced as they are written, so those that a power cut could have hit are read in full."""
        times = {}
        for path in self.indexes():
            with suppress(FileNotFoundError):
                times[path] = path.stat().st_mtime
        recent = max(times.values(), default=0) - _WRITE_BACK_SECONDS
        committed = set()
        for path, modified in times.items():
            segment = Segment.load(path)
            if segment is not None and segment.is_intact(read_all=alone and modified > recent):
                committed.add(segment.data_path)
            else:
                path.unlink(missing_ok=True)
        if alone:
            for path in {*self.path.glob("*.data"), *self.path.glob("*.draft")} - committed:
                path.unlink()


class Work:
    def __init__(self, output: Path) -> None:
        self.output = output
        self.path = Path(f"{output}{WORK_SUFFIX}")
        self.locks = Locks(self.path / "locks")
        self.merging = self.path / "merging"  # the results file, while segments are moved into it
        self.met_unreadable = self.path / "met-unreadable"  # allows the data to be mended before the resume

    def folder(self, name: str) -> PassFolder:
        return PassFolder(self.path / f"pass-{name}")

    def load_job(self) -> list[dict[str, Any]] | None:
        """What each run was made from."""
        saved: list[dict[str, Any]] | None = load_json(self.path / "job.json")
        return saved

    def save_job(self, runs: list[dict[str, Any]]) -> None:
        save_json(self.path / "job.json", runs)

    def is_foreign(self) -> bool:
        """Whether something else has this folder's name. It is never emptied or removed."""
        try:
            names = [entry.name for entry in self.path.iterdir()]
        except FileNotFoundError:
            return False
        except NotADirectoryError:
            return True
        return bool(names) and "locks" not in names

    def begun_passes(self) -> set[Path]:
        return {index.parent for index in self.path.glob("pass-*/*.index")}

    def holds_results(self) -> bool:
        return self.merging.exists() or bool(self.begun_passes())

    def is_spent(self) -> bool:
        """Whether all that it held is in the output, as after a kill just before the folder's removal."""
        if self.merging.exists():
            return self.merging.samefile(self.output)
        return not any(self.path.glob("pass-*/*.data"))

    def clear(self) -> None:
        """Passes go before the job's description, so that a kill leaves no results of an unknown job."""
        self.merging.unlink(missing_ok=True)
        for entry in sorted(self.path.iterdir(), key=lambda entry: entry.name == "job.json"):
            if entry.is_file():
                entry.unlink()
            elif entry != self.locks.path:
                shutil.rmtree(entry)

    def remove(self) -> None:
        self.locks.release()
        self.clear()
        shutil.rmtree(self.path, ignore_errors=True)
