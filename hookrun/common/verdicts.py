"""The report: what was found in the dry runs and what was seen in the real one, as a row for each tensor."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from hookrun.common.causes import CAUSES, Finding, Stored, Tally, causes_in
from hookrun.common.records import GRADIENT_KINDS, Findings, Key
from hookrun.common.schema import WEIGHT_GRADIENT

_UNKNOWN = Finding(
    "unknown", "Nothing was recorded, and no known cause fits.", "Report this as a bug, with the model.", skips=True
)
_STEERED_AWAY = Finding(
    "never_called",
    "The unedited model calls it, but under the edit no sample does.",
    "Record another layer.",
    skips=True,
)


class ReportRow(NamedTuple):
    """The verdict on one tensor of one run."""

    run: int
    layer: str
    tensor: str
    status: str
    cause: str
    calls: int
    samples_fired: int
    samples: int
    detail: str
    fix: str

    @property
    def kind(self) -> str:
        """`gradient` for `gradient.1.0`."""
        return self.tensor.partition(".")[0]

    @property
    def why_skipped(self) -> str:
        what = f"{self.tensor} of {self.layer}" if self.layer else self.tensor
        outcome = "was skipped" if self.status == "skipped" else "did nothing"
        return f"The {what} {outcome} ({self.cause}). {self.detail} Fix: {self.fix or 'none known.'}"

    @property
    def fails_strict(self) -> bool:
        causes = causes_in(self.cause)
        is_missing = self.status == "skipped" and not any(cause.passes_strict for cause in causes)
        return is_missing or any(cause.fails_strict for cause in causes)

    @property
    def outcome(self) -> str:
        """The status, or for a row that fired with a cause, `repaired` or `warning`."""
        if self.status != "fired" or not self.cause:
            return self.status
        return "repaired" if all(cause.repaired for cause in causes_in(self.cause)) else "warning"


def site_name(layer: str, call: int, calls: int) -> str:
    """The name of one call to a layer, in the file and in the report."""
    name = escaped(layer)
    return f"{name}@{call}" if calls > 1 else name


def module_name(site: str) -> str:
    return re.sub("%2[F5]", lambda code: "/" if code[0] == "%2F" else "%", re.sub(r"@\d+$", "", site))


def escaped(name: str) -> str:
    """A name that HDF5 takes for one step of a path. A `%` is escaped only where it could be misread."""
    return re.sub("%(?=2[F5])", "%25", name).replace("/", "%2F")


def count_calls(keys: Iterable[Key]) -> dict[str, int]:
    """How many times each layer is called in a pass, at most."""
    calls: dict[str, int] = {}
    for key in keys:
        calls[key.layer] = max(calls.get(key.layer, 0), key.call + 1)
    return calls


def report_rows(
    run: int, layers: Mapping[str, str], findings: Findings, tallies: Mapping[Key, Tally], samples: int
) -> list[ReportRow]:
    """The rows of one run. `findings` and `tallies` hold its keys alone, with their variants cleared.

    A finding on a column of the samples bears on every value, and so goes on every row that has some.
    """
    stored_kinds = {key._replace(name=key.kind) for key in tallies}
    keys = [*tallies, *(key for key in findings if key not in tallies and key not in stored_kinds)]
    keys = [key for key in keys if key.group in ("layers", "attributions")]
    calls = count_calls(keys)
    caveats = [finding for key, found in findings.items() if key.group == "samples" for finding in found]
    by_layer: dict[str, list[Key]] = {}
    for key in sorted(keys, key=lambda key: (key.call, key.kind)):
        by_layer.setdefault(key.layer, []).append(key)
    called = {key.layer for key in tallies} | {
        key.layer for key, found in findings.items() if not any(map(_says_not_called, found))
    }
    absent = _STEERED_AWAY if any(key.kind == "edit" for key in tallies) else _UNKNOWN
    rows = []
    for name, layer in [*layers.items(), ("", "")]:
        for key in by_layer.get(layer, ()):
            tally = tallies.get(key, Tally())
            status = "skipped" if not tally.fired else "fired" if tally.fired == samples else "partial"
            known = [*findings.get(key, ()), *caveats]
            known += [absent] if status == "skipped" and not any(finding.skips for finding in known) else []
            found = _explain(key, known, tally, status, calls[layer], samples)
            rows.append(
                ReportRow(
                    run,
                    site_name(name, key.call, calls[layer]),
                    key.name,
                    status,
                    ",".join(found),
                    calls[layer] if layer in called else 0,
                    tally.fired,
                    samples,
                    " ".join(finding.detail for finding in found.values()),
                    next((finding.fix for finding in found.values() if finding.fix), ""),
                )
            )
    return rows


def _says_not_called(finding: Finding) -> bool:
    return finding.skips and CAUSES[finding.cause].not_called


def _explain(key: Key, known: list[Finding], tally: Tally, status: str, calls: int, samples: int) -> dict[str, Finding]:
    """The findings that hold for a row, by cause, those that explain an absence first."""
    if status == "skipped":
        return {finding.cause: finding for finding in known if finding.skips}
    found = []
    if status == "partial":
        share = f"It exists for {tally.fired} of {samples} samples; the other rows are NaN."
        partial = Finding("data_dependent", share, "Keep the rows that the layer's `fired` flags.")
        if key.kind == "stats":
            partial = Finding("data_dependent", f"They are of the {tally.fired} of {samples} samples that have it.")
        found.append(partial)
        found += [finding for finding in known if finding.skips and not _says_not_called(finding)]
    found += [finding for finding in known if not finding.skips]
    stored = Stored(key.name, key.kind in (*GRADIENT_KINDS, WEIGHT_GRADIENT), calls, tally)
    for name, cause in CAUSES.items():
        if cause.detect and (detail := cause.detect(stored)):
            found.append(Finding(name, detail))
    if any(finding.cause == "nested_tensor" for finding in found):  # which says the same
        found = [finding for finding in found if finding.cause != "ragged"]
    by_cause: dict[str, Finding] = {}
    for finding in found:
        first = by_cause.setdefault(finding.cause, finding)
        if finding.cause == "foreign_hook" and finding.detail not in first.detail:  # each hook is named
            by_cause[finding.cause] = replace(first, detail=f"{first.detail} {finding.detail}")
    return by_cause
