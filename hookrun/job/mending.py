"""Going on after the user mended or removed an unreadable sample, with the finished rows that still hold."""

import numpy as np

from hookrun.common.messages import count, log
from hookrun.common.records import Identity, PassRecord
from hookrun.data import Samples
from hookrun.job.fingerprint import is_same
from hookrun.runner.outputs import sample_key
from hookrun.runner.plan import Pass, Plan
from hookrun.store.disk import to_json
from hookrun.store.segments import Segment
from hookrun.store.work import PassFolder, Work

Places = dict[tuple[str, str], tuple[int, Identity]]  # by id and digest: where a sample now is, and what it is


def follow_mended_data(plan: Plan, work: Work) -> bool:
    """Renumber the finished samples, and drop those that changed. False if the data has none of them."""
    passes = [(planned, work.folder(planned.name), _places(planned.setup.samples)) for planned in plan.passes]
    if not any(
        (name, digest) in places
        for _, folder, places in passes
        for segment in folder.segments()
        for name, _, digest in segment.identities()
    ):
        return False
    dropped = sum(_renumber(*each) for each in passes)
    again = f", but for {count(dropped, 'sample')}, which will be computed again" if dropped else ""
    log.warning("The data has changed since the stop at an unreadable sample. The work so far is kept%s.", again)
    return True


def _places(samples: Samples) -> Places:
    identities = enumerate(map(samples.identify, range(len(samples))))
    return {(name, digest): (index, (name, label, digest)) for index, (name, label, digest) in identities}


def _renumber(planned: Pass, folder: PassFolder, places: Places) -> int:
    """Returns how many samples were dropped."""
    if not folder.indexes():
        return 0
    # A mean over the dataset goes into every row, and a column that came or went is in every row or in none.
    all_changed = planned.edits.means or _columns(folder.load_record()) != _columns(planned.record)
    dropped = 0
    for segment in folder.segments():
        matches = [(was, places.get((was[0], was[2]))) for was in segment.identities()]
        indices = list({now[0]: None for was, now in matches if now is not None and is_same(was, now[1])})
        is_whole = not all_changed and 0 < len(indices) == len(matches) and segment.is_intact(read_all=False)
        if is_whole and _same_cells(segment, planned.setup.samples, indices):
            segment.indices, segment.unreadable = indices, {}
            segment.save()
        else:
            dropped += len(matches)
            segment.delete()
    return dropped


def _columns(record: PassRecord) -> set[str]:
    return {key.name for key in record.row_bytes if key.group == "samples"}


def _same_cells(segment: Segment, samples: Samples, indices: list[int]) -> bool:
    """Whether the table's other columns hold what the segment stored. A sample's digest does not cover them."""
    with segment.data_path.open("rb") as data:
        for name, cells in samples.stored_columns(indices).items():
            blocks = segment.blocks.get(sample_key(f"column_{name}")) or segment.blocks.get(sample_key(name))
            if not blocks or to_json(np.concatenate([block.read(data) for block in blocks])) != to_json(cells):
                return False
    return True
