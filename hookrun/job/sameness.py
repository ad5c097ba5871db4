"""Whether what is on the disk came from the same job, and if not, what differs."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from hookrun.common.messages import count, log
from hookrun.common.records import Identity
from hookrun.errors import BadInput
from hookrun.job.plan import Fingerprint, Plan, PlannedPass
from hookrun.runner.identity import changed_samples, is_same, stored_samples
from hookrun.store import open_results
from hookrun.store.disk import to_json
from hookrun.store.work import PassFolder

_DIGESTS = {
    "weights": "the model's weights differ",
    "target": "the target function differs",
    "code": "the file of the model's factory, or of the preprocessing, was edited",
    "data": "the data differs: samples were added, removed, renamed or changed",
}


def origins_differ(old: Sequence[Fingerprint], new: Sequence[Fingerprint], ignoring: Iterable[str] = ()) -> str | None:
    """The first difference, as a clause. What is known of only one side does not count."""
    if len(old) != len(new):
        return f"it has {count(len(old), 'run')}, and this job has {len(new)}"
    for index, (was, now) in enumerate(zip(old, new, strict=True)):
        where = f" in run {index}" if len(new) > 1 else ""
        for key, value in now["config"].items():
            if key not in ignoring and to_json(before := was["config"].get(key, value)) != to_json(value):
                return f"{key} was {_shown(key, before)} and is now {_shown(key, value)}{where}"
        for key, clause in _DIGESTS.items():
            if key not in ignoring and key in was and key in now and was[key] != now[key]:
                return clause + where
        if "data" not in ignoring and not _behaves_alike(was, now):
            return f"the first sample's tensors differ{where}, so the model's code or the target function has changed"
    return None


def _behaves_alike(was: Fingerprint, now: Fingerprint) -> bool:
    if "example" not in was or "example" not in now:
        return True
    before, after = was["example"], now["example"]
    return len(before) == len(after) and all(abs(a - b) < 1e-3 for a, b in zip(before, after, strict=True))


def _shown(key: str, value: object) -> str:
    if value in (None, []):
        return "unset"
    return to_json(list(value) if key == "hook" and isinstance(value, dict) else value).replace('"', "")[:120]


def file_differs(output: Path, origins: Sequence[Fingerprint], passes: Sequence[PlannedPass] = ()) -> str | None:
    """Why a finished file is not this job's. The samples of `passes` are read and compared too."""
    try:
        with open_results(output) as results:
            difference = origins_differ([run.provenance["job"] for run in results.runs], origins)
            for planned in passes:
                difference = difference or _samples_differ(planned, stored_samples(results.runs[planned.runs[0].index]))
            return difference
    except (BadInput, KeyError, TypeError, AttributeError):
        return "it is not a results file that this hookrun can read"


def work_differs(planned: PlannedPass, folder: PassFolder) -> str | None:
    """Whether a sample has changed since its rows were computed."""
    finished = (pair for s in folder.segments() for pair in zip(s.indices, s.identities(), strict=True))
    return _samples_differ(planned, finished)


def follow_mended_data(plan: Plan, folders: Sequence[PassFolder]) -> bool:
    """Renumber the finished samples after the user mended or removed one. False if the data has none of them."""
    places = []
    for planned in plan.passes:
        found = ((planned.built.samples.identify(index), index) for index in range(planned.samples))
        places.append({(now[0], now[2]): (index, now) for now, index in found})
    finished = (
        (name, digest) in place
        for place, folder in zip(places, folders, strict=True)
        for segment in folder.segments()
        for name, _, digest in segment.identities()
    )
    if not any(finished):
        return False
    dropped = 0
    for place, folder in zip(places, folders, strict=True):
        for segment in folder.segments():
            matches = [(was, place.get((was[0], was[2]))) for was in segment.identities()]
            indices = {now[0]: None for was, now in matches if now is not None and is_same(was, now[1])}
            if indices and len(indices) == len(matches):
                segment.indices, segment.unreadable = list(indices), {}
                segment.save()
            else:
                dropped += len(matches)
                segment.delete()
    again = f", but for {dropped:,} samples that changed or lay beside one that did" if dropped else ""
    log.warning("The data has changed since the stop at an unreadable sample. The work so far is kept%s.", again)
    return True


def _samples_differ(planned: PlannedPass, finished: Iterable[tuple[int, Identity]]) -> str | None:
    for _, (name, _, _) in changed_samples(planned.built.samples, finished):
        return f"the data differs: the sample {name!r} has changed"
    return None
