"""The report's rows, gathered by what happened to them."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from hookrun.store import RunResults
from hookrun.verdicts import Row

OUTCOMES = ("skipped", "partial", "warning", "repaired", "fired")

# The causes after which a tensor is right. Any other cause on a row that fired is something to beware of.
_REPAIRS = {
    *("fused_attention", "direct_forward", "weights_used_directly", "replaced", "compiled", "overwritten", "reused"),
    *("returns_input", "nested_tensor", "batch_axis", "no_batch_axis", "ragged", "checkpointed"),
    *("module_hook_fails", "frozen", "backward_fails"),
}


def outcome(row: Row) -> str:
    if row.status != "fired" or not row.cause:
        return row.status
    return "repaired" if _REPAIRS.issuperset(row.cause.split(",")) else "warning"


@dataclass
class Group:
    """The rows that share an outcome and a cause."""

    outcome: str
    cause: str
    rows: list[Row] = field(default_factory=list)

    @property
    def fixes(self) -> dict[str, list[Row]]:
        fixes: dict[str, list[Row]] = {}
        for row in self.rows:
            if row.fix:
                fixes.setdefault(row.fix, []).append(row)
        return fixes


def by_cause(rows: Iterable[Row]) -> list[Group]:
    """The gravest outcomes first, and among them the commonest causes."""
    groups: dict[tuple[str, str], Group] = {}
    for row in rows:
        key = (outcome(row), row.cause)
        groups.setdefault(key, Group(*key)).rows.append(row)
    rank = {name: place for place, name in enumerate(OUTCOMES)}
    return sorted(groups.values(), key=lambda group: (rank.get(group.outcome, -1), -len(group.rows)))


def untrained_models(runs: Iterable[RunResults]) -> list[str]:
    models = (run.provenance.get("model") for run in runs)
    return [str(model.get("name")) for model in models if isinstance(model, dict) and model.get("weights") == "random"]
