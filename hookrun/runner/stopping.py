"""When a pass may end after the last layer asked for: only where a whole pass has shown that none is called again."""

from collections.abc import Hashable, Sequence
from typing import Any

from hookrun.capturing.forward import Call, CallName, StopPass, Tap
from hookrun.capturing.taps import PathTrace
from hookrun.tensors.batch import Batch

Shapes = tuple[tuple[int, ...], ...]


class WholePasses:
    """What the passes were like that ran to their end with the calls that were foreseen. Replicas share one."""

    def __init__(self, shapes: Shapes) -> None:
        self._shapes = {shapes}
        self._reads: set[Hashable] = {()}

    def tap(self, after: CallName, batch: Batch, trace: PathTrace | None) -> "EarlyStop":
        """A layer may be called more often for another size. Tokens may have any length between two that were seen."""
        seen, shapes = [*self._shapes], batch.shapes
        is_known = shapes in seen
        if batch.samples[0].token_ids is not None:
            is_known = any(_within(each, shapes) for each in seen) and any(_within(shapes, each) for each in seen)
        return EarlyStop(after, self._reads if is_known else set(), trace)

    def note(self, batch: Batch, tap: "EarlyStop") -> None:
        """A value that the model reads after that call could decide on another."""
        if tap.reads == tap.read_so_far():
            self._shapes.add(batch.shapes)
            self._reads.add(tap.reads)


def _within(inner: Shapes, outer: Shapes) -> bool:
    def sizes(shapes: Shapes) -> Sequence[int]:
        return [size for shape in shapes for size in shape]

    is_alike = [*map(len, inner)] == [*map(len, outer)]
    return is_alike and all(ours <= theirs for ours, theirs in zip(sizes(inner), sizes(outer), strict=True))


class EarlyStop(Tap):
    """Ends the pass when one call has returned, if what the model read until then is `known`.

    It goes after the taps that must still see that call.
    """

    def __init__(self, after: CallName, known: set[Hashable], trace: PathTrace | None) -> None:
        self.at, self._after, self._known, self._trace = after[:1], after, known, trace
        self.reads: Hashable = None

    def read_so_far(self) -> Hashable:
        return tuple(self._trace.reads) if self._trace else ()

    def leave(self, call: Call, output: Any) -> Any:
        if (call.layer, call.number) == self._after:
            self.reads = self.read_so_far()
            if self.reads in self._known:
                raise StopPass
        return output
