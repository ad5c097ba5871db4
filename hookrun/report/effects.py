"""What the edits of a sweep did to the target."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hookrun.common.messages import count, table, wrap
from hookrun.report.estimates import Accuracy, Columns, Estimate
from hookrun.store import Results, RunResults, resolved_keys

MOST_EFFECTS = 10
ESTIMATE_NOTE = "gradient times change, not a run of the edited model. It can miss a large effect."


@dataclass(frozen=True)
class Effect:
    """One edited run. Its `change` is the target minus the unedited target."""

    run: RunResults
    keys: dict[str, Any]  # its values of the swept keys
    change: Estimate
    unedited: Estimate
    share: float | None  # of the way from the unedited target to the source's, as a ratio of means
    accuracy: Accuracy | None
    accuracy_unedited: Accuracy | None
    is_estimate: bool

    @property
    def causes(self) -> str:
        """Why the edit did nothing, in any of its layers."""
        skipped = (row for row in self.run.rows if row.tensor == "edit" and row.fails_strict)
        return ", ".join(dict.fromkeys(row.cause for row in skipped))

    @property
    def text(self) -> str:
        notes = [
            self.causes,
            f"{self.change.left_out:,} not finite" if self.change.left_out and self.change.samples else "",
        ]
        return self.change.text("+") + "".join(f" ({note})" for note in notes if note)


def edit_effects(results: Results) -> list[Effect]:
    """Of the runs that have an edit and a target, in their order."""
    edited = [any(row.tensor == "edit" for row in run.rows) for run in results.runs]
    if not any(edited):
        return []
    swept, columns = results.swept, Columns()
    found = (
        _effect(run, {key: values[place] for key, values in swept.items()}, columns)
        for place, run in enumerate(results.runs)
        if edited[place]
    )
    return [effect for effect in found if effect]


def _effect(run: RunResults, keys: dict[str, Any], columns: Columns) -> Effect | None:
    after, before, source = (columns.get(run, name) for name in ("target", "target_unedited", "target_source"))
    if after is None or before is None:
        return None
    share = None
    with np.errstate(all="ignore"):
        change = after.astype(np.float64) - before
        if source is not None:
            gap = source.astype(np.float64) - before
            both = np.isfinite(change + gap)
            share = float(change[both].sum() / gap[both].sum())
    is_estimate = bool(resolved_keys(run).get("edit.estimate"))
    accuracy = None if is_estimate else columns.accuracy(run)
    unedited = Estimate.of(before), share, accuracy, columns.accuracy(run, "prediction_unedited")
    return Effect(run, keys, Estimate.of(change), *unedited, is_estimate)


def effect_table(effects: Sequence[Effect], most: int = MOST_EFFECTS) -> tuple[list[str], list[list[str]]]:
    """The header and the rows of the largest effects. A column that says nothing is left out."""
    shown = sorted(effects, key=lambda effect: -abs(effect.change.mean) if effect.change.samples else 1)[:most]
    columns = {"run": [str(effect.run.index) for effect in shown]}
    columns |= {key: [value_text(effect.keys[key]) for effect in shown] for key in effects[0].keys}
    columns["effect"] = [effect.text for effect in shown]
    if len({effect.is_estimate for effect in effects}) > 1:
        columns["estimate"] = ["yes" if effect.is_estimate else "no" for effect in shown]
    if len({effect.unedited.text() for effect in effects}) > 1:
        columns["unedited"] = [effect.unedited.text() for effect in shown]
    if any(effect.share is not None for effect in shown):
        shares = (math.nan if effect.share is None else effect.share for effect in shown)
        columns["share"] = [f"{share:+.0%}" if math.isfinite(share) else "-" for share in shares]
    if any(effect.accuracy and effect.accuracy.samples for effect in shown):
        columns["accuracy"] = [str(effect.accuracy or "-") for effect in shown]
    return list(columns), [list(row) for row in zip(*columns.values(), strict=True)]


def effect_notes(effects: Sequence[Effect]) -> Iterator[str]:
    """The sentences that say how to read the effects."""
    first, samples = effects[0], max(effect.change.samples + effect.change.left_out for effect in effects)
    spread = (
        f"the mean over {samples:,} samples, ± its standard error" if samples > 1 else "of one sample, so with no error"
    )
    yield f"An effect is the edited target minus the unedited: {spread}."
    if any(effect.share is not None for effect in effects):
        yield "Its share is of the mean gap from the unedited target to the source's."
    if len({effect.unedited.text() for effect in effects}) == 1:
        yield f"Unedited, the target is {first.unedited.text()}."
    if first.accuracy_unedited and len({effect.accuracy_unedited for effect in effects}) == 1:
        yield f"Unedited, the accuracy is {first.accuracy_unedited.in_words}."
    if broken := sum(effect.change.left_out > 0 for effect in effects):
        yield f"In {count(broken, 'run')}, samples whose target is not finite are left out."


def estimate_note(effects: Sequence[Effect]) -> str:
    """Empty if every effect was measured."""
    estimates = sum(effect.is_estimate for effect in effects)
    which = "Each effect is" if estimates == len(effects) else f"In {count(estimates, 'run')}, the effect is"
    return f"{which} an estimate: {ESTIMATE_NOTE}" if estimates else ""


def effect_lines(effects: Sequence[Effect], *, everything: bool = False) -> Iterator[str]:
    """For the terminal."""
    header, rows = effect_table(effects, len(effects) if everything else MOST_EFFECTS)
    yield from wrap(" ".join(filter(None, (estimate_note(effects), *effect_notes(effects)))))
    yield ""
    if len(rows) < len(effects):
        yield f"The {len(rows)} largest of {len(effects):,} effects:"
    yield from table(header, rows)


def value_text(value: Any) -> str:
    """A swept key's value, as it is typed."""
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
