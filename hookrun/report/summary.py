"""The report's rows, gathered by what happened to them."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from hookrun.common.verdicts import ReportRow
from hookrun.store import RunResults

OUTCOMES = ("skipped", "partial", "warning", "repaired", "fired")


@dataclass
class Group:
    """The rows that share an outcome and a cause."""

    outcome: str
    cause: str
    rows: list[ReportRow] = field(default_factory=list)

    @property
    def fixes(self) -> dict[str, list[ReportRow]]:
        fixes: dict[str, list[ReportRow]] = {}
        for row in self.rows:
            if row.fix:
                fixes.setdefault(row.fix, []).append(row)
        return fixes


def by_cause(rows: Iterable[ReportRow]) -> list[Group]:
    """The gravest outcomes first, and among them the commonest causes."""
    groups: dict[tuple[str, str], Group] = {}
    for row in rows:
        key = (row.outcome, row.cause)
        groups.setdefault(key, Group(*key)).rows.append(row)
    rank = {name: place for place, name in enumerate(OUTCOMES)}
    return sorted(groups.values(), key=lambda group: (rank.get(group.outcome, -1), -len(group.rows)))


def untrained_models(runs: Iterable[RunResults]) -> list[str]:
    models = (run.provenance.get("model") for run in runs)
    return [str(model.get("name")) for model in models if isinstance(model, dict) and model.get("weights") == "random"]
