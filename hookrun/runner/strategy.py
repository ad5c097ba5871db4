"""How batches are run: their size, their precision, the repairs and the shortcuts."""

from dataclasses import dataclass, replace

from hookrun.capturing.forward import CallName
from hookrun.capturing.repairs import Repairs
from hookrun.capturing.rewrites import Rewrites
from hookrun.common.records import ALONE
from hookrun.diagnosis import Diagnosis


@dataclass(frozen=True)
class Strategy:
    """How batches are run. An engine that meets a surprise goes on with a more careful one."""

    repairs: Repairs
    batch_size: int = 1
    batch_limit: int = 1 << 30  # the largest batch that is known to work
    half: bool = False
    rewrites: Rewrites | None = None
    stop_after: CallName | None = None  # where it is set, the pass gives no predictions
    head: str | None = None  # a language model's, which is applied only at the position that is read
    reads_last: bool = False  # only each text's last position is stored, so no other counts
    tail: frozenset[str] = frozenset()  # and these weights are applied only there
    shortcuts: bool = True  # False turns off the rewrites, the early stop and the head's
    strips: bool = True  # a sample alone is run without its padding
    seed_offset: int = 0

    @property
    def has_shortcuts(self) -> bool:
        return self.shortcuts and bool(self.rewrites or self.stop_after or self.head or self.tail)

    def with_caution(self, level: int, diagnosis: Diagnosis) -> "Strategy":
        is_alone = level >= ALONE and diagnosis.batching.accepts_batch_of_one
        return replace(self, shortcuts=not level, batch_limit=1 if is_alone else self.batch_limit)

    @classmethod
    def plain(cls, diagnosis: Diagnosis) -> "Strategy":
        """In full precision, with no shortcut."""
        return (
            cls(diagnosis.repairs, batch_limit=1) if diagnosis.batching.needs_batch_of_one else cls(diagnosis.repairs)
        )
