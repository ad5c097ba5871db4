"""Where a run's arrays lie in the file, and what their axes are called."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import count
from typing import NamedTuple

from hookrun.common.records import Findings, Key, RunIndex, RunRecord, value_kind
from hookrun.common.schema import TENSORS
from hookrun.common.verdicts import ReportRow, count_calls, escaped, report_rows, site_name
from hookrun.store.layout import ArrayLayout, PassLayout


class Part(NamedTuple):
    """One dataset of a pass."""

    key: Key
    role: str = "values"  # or `shape`, `fired`

    def __str__(self) -> str:
        return repr((*self.key, self.role))


class RunView:
    """One run's share of a pass."""

    def __init__(self, layout: PassLayout, run: RunRecord, stored: list[Key], explained: list[Key]) -> None:
        """`stored` and `explained` are the keys that the run wants, of the layout's arrays and of its findings."""
        self._layout, self._run = layout, run
        self._stored = [key for key in stored if key in layout.arrays]
        self._summarised = [key for key in stored if key in layout.summaries]
        self._findings: Findings = {}
        for key in sorted(explained, key=lambda key: bool(key.variant)):
            self._findings.setdefault(key._replace(variant=""), []).extend(layout.findings[key])

    def report(self) -> list[ReportRow]:
        tallies = {key._replace(variant=""): self._layout.arrays[key].tally for key in self._stored}
        tallies |= {key._replace(variant=""): self._layout.summaries[key].tally for key in self._summarised}
        return report_rows(self._run.index, self._run.layers, self._findings, tallies, self._layout.rows)

    def groups(self) -> Iterator[tuple[tuple[str, ...], dict[str, Part]]]:
        """The path of each group below the run, with its datasets by name."""
        return ((path, self._members(keys, known)) for path, keys, known in self._sites(self._stored))

    def summaries(self) -> Iterator[tuple[tuple[str, ...], Key]]:
        """The path of each summary's group below the run."""
        for path, keys, known in self._sites(self._summarised):
            named = {key.name.replace("/", "%2F"): key for key in keys} | _bare_names(keys, known)
            yield from (((*path, name), key) for name, key in named.items())

    def _sites(self, wanted: list[Key]) -> Iterator[tuple[tuple[str, ...], list[Key], list[Key]]]:
        """Each group's path, with those of `wanted` that lie there, and the keys there that have findings."""
        if not wanted:
            return
        everything = (*self._stored, *self._summarised, *self._findings)
        calls = count_calls(key for key in everything if key.group in ("layers", "attributions"))
        names: dict[str, list[str]] = {}
        for name, layer in self._run.layers.items():
            names.setdefault(layer, []).append(name)
        known = by_site(self._findings)
        for (group, layer, call), keys in by_site(wanted).items():
            explained = known.get((group, layer, call), [])
            if not layer:
                yield (group,), keys, explained
            for name in names.get(layer, ()):
                yield (group, site_name(name, call, calls.get(layer, 1))), keys, explained

    def _members(self, keys: list[Key], known: list[Key]) -> dict[str, Part]:
        arrays, in_layer = self._layout.arrays, keys[0].group == "layers"
        named = {escaped(key.name): key for key in keys}
        if in_layer:
            named |= _bare_names(keys, known)
        members = {name: Part(key) for name, key in named.items()}
        members |= {f"{name}_shape": Part(key, "shape") for name, key in named.items() if arrays[key].has_sizes}
        partial = {name: key for name, key in named.items() if arrays[key].partial}
        if partial and in_layer:
            first = partial.get("activation", next(iter(partial.values())))
            members["fired"] = Part(first, "fired")
            partial = {name: key for name, key in partial.items() if arrays[key].presence != arrays[first].presence}
        return members | {f"{name}_fired": Part(key, "fired") for name, key in partial.items()}


def run_views(layout: PassLayout) -> list[tuple[RunRecord, RunView]]:
    index = RunIndex(layout.record.runs)
    stored, explained = index.share_out([*layout.arrays, *layout.summaries]), index.share_out(layout.findings)
    return [(run, RunView(layout, run, stored[run.index], explained[run.index])) for run in layout.record.runs]


def by_site(keys: Iterable[Key]) -> dict[tuple[str, str, int], list[Key]]:
    sites: dict[tuple[str, str, int], list[Key]] = {}
    for key in keys:
        sites.setdefault((key.group, key.layer, key.call), []).append(key)
    return sites


def _bare_names(stored: list[Key], known: list[Key]) -> dict[str, Key]:
    """`activation` for `activation.0`, unless that was skipped. A gradient's bare name follows its tensor's."""
    by_name = {key.name: key for key in stored}
    links = {}
    for kind in dict.fromkeys(key.kind for key in stored if key.kind not in by_name):
        path = _first_path(value_kind(kind), stored, known) or _first_path(kind, stored, known)
        if kind + path in by_name:
            links[kind] = by_name[kind + path]
    return links


def _first_path(kind: str, stored: list[Key], known: list[Key]) -> str:
    present, foreseen = ([key.path for key in keys if key.kind == kind and key.path] for keys in (stored, known))
    paths = foreseen if set(present) <= set(foreseen) else present + foreseen
    if all(part.isdecimal() for path in paths for part in path.split(".")[1:]):
        paths.sort(key=lambda path: [int(part) for part in path.split(".")[1:]])
    return paths[0] if paths else ""


def name_axes(arrays: Mapping[Key, ArrayLayout]) -> dict[Part, list[tuple[str, int]]]:
    """Each dataset's axes after the first, with their sizes. In a group, one name has one size."""
    named: dict[Part, list[tuple[str, int]]] = {}
    packed = {array.sequence for array in arrays.values() if array.sequence}  # the run has their scales
    for keys in by_site(arrays).values():
        reserved = {
            *TENSORS,
            *packed,
            "sample",
            "preview",
            "fired",
            "class",
            "output_class",
            *(key.name for key in keys),
        }
        sizes = dict.fromkeys(reserved, -1)
        for key in sorted(keys, key=lambda key: key.kind != "activation"):
            array = arrays[key]
            meanings = [escaped(axis) or f"axis_{number}" for number, axis in enumerate(array.axes, 1)]
            named[Part(key)] = _claim(zip(meanings, array.shape, strict=True), sizes)
            if array.has_sizes:
                named[Part(key, "shape")] = _claim([("axis", len(array.shape))], sizes)
            if array.partial:
                named[Part(key, "fired")] = []
    return named


def _claim(axes: Iterable[tuple[str, int]], sizes: dict[str, int]) -> list[tuple[str, int]]:
    claimed: dict[str, int] = {}
    for meaning, size in axes:
        names = (meaning if number == 1 else f"{meaning}_{number}" for number in count(1))
        claimed[next(name for name in names if name not in claimed and sizes.setdefault(name, size) == size)] = size
    return list(claimed.items())
