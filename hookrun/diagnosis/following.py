"""Which axes of a tensor follow which input, from runs in which one input at a time has another size or content."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from hookrun.capturing.values import Value
from hookrun.common.records import Key
from hookrun.diagnosis.ops import SizeTrace
from hookrun.tensors.axes import Follows
from hookrun.tensors.batch import Sample
from hookrun.tensors.inputs import Input

View = Callable[[Tensor], Tensor]  # from a tensor of one sample to the part whose axes are in question


class Trial(NamedTuple):
    """A run of one sample, as far as the model got."""

    values: dict[Key, Value]
    sizes: SizeTrace
    completed: bool


@dataclass
class Motion:
    """What the runs showed of one tensor's axes."""

    sequence: list[int] = field(default_factory=list)  # those that follow a sequence
    picture: list[int] | None = None  # those that follow a picture's height; None if no resized run got that far
    follows: tuple[Follows, ...] = ()
    is_settled: bool = True  # it was seen at another size of every input
    is_multiple: bool = False  # an axis gains several positions for each that a sequence gains
    is_convolved: bool = False  # at each length of a sequence, its last two axes are those that a convolution made


class Following:
    """Varies each input of one example. `run` gives the tensors of a sample alone, and `base` those of the example."""

    def __init__(self, inputs: Sequence[Input], example: Sample, base: Trial, run: Callable[[Sample], Trial]) -> None:
        self._inputs, self._example, self._base, self._run = inputs, example, base, run
        self._resized = [list(self._resize(each)) for each in inputs]
        self._disturbed = cache(self._disturb)

    @property
    def grids_move(self) -> bool:
        """False where the model brings every picture to one size, so that nothing in it follows the input's."""
        pictures = (trials for each, trials in zip(self._inputs, self._resized, strict=True) if each.is_picture)
        return any(trial.sizes.grids - self._base.sizes.grids for trials in pictures for _, trial in trials)

    def motion(self, key: Key, view: View) -> Motion:
        motion = Motion(is_settled=bool(self._inputs) and key in self._base.values)
        if key not in self._base.values:
            return motion
        shape = view(self._base.values[key].tensor).shape
        unreached, explained = [], set()
        for number, (each, trials) in enumerate(zip(self._inputs, self._resized, strict=True)):
            seen = [
                (size, view(trial.values[key].tensor).shape, trial) for size, trial in trials if key in trial.values
            ]
            is_reached = bool(seen)  # if only in another form, as where the example filled just one window
            seen = [entry for entry in seen if len(entry[1]) == len(shape)]
            moving = [axis for axis in range(len(shape)) if any(other[axis] != shape[axis] for _, other, _ in seen)]
            motion.is_settled &= bool(seen)
            if each.is_picture:
                motion.picture = [*(motion.picture or ()), *moving] if seen else motion.picture
            elif not is_reached:
                unreached.append(number)
            else:
                motion.is_convolved |= bool(moving) and all(other[1:] in trial.sizes.grids for _, other, trial in seen)
                for axis in moving:
                    how = _relation(
                        [(size, other[axis], trial) for size, other, trial in seen],
                        each.size(self._example),
                        shape[axis],
                    )
                    gains = ((other[axis] - shape[axis]) / (size - each.size(self._example)) for size, other, _ in seen)
                    motion.is_multiple |= how == "other" and min(gains) >= 2
                    explained |= {axis} if how == "same" else set()
                    if how == "other" and not each.may_strip:
                        unreached.append(number)
                    elif each.is_marked or how == "window":
                        motion.follows += (Follows(axis, each.name, how),)
                    if how == "other" and _grows_with_padding(seen, axis, each.size(self._example), shape[axis]):
                        motion.follows += (Follows(axis, each.name, "unsure"),)
                motion.sequence += moving
        for number in dict.fromkeys(unreached):
            self._add_by_content(motion, number, key, view, explained)
        motion.sequence = sorted(set(motion.sequence))
        return motion

    def is_local(self, key: Key, view: View, axis: int) -> bool:
        """Whether a change to some rows of the picture shows most at the matching part of this axis."""
        number = next(number for number, each in enumerate(self._inputs) if each.is_picture)
        return self._peaks_match(number, key, view, axis)

    def _resize(self, each: Input) -> Iterator[tuple[int, Trial]]:
        size = each.size(self._example)
        if each.is_picture:
            far = size // 2 if size >= 64 else 2 * size
            yield far, self._run(each.take(self._example, torch.arange(far) % size))
            return
        near = size - 1 if size > 2 else size + 1
        yield near, (trial := self._run(each.resized(self._example, near)))
        # A stride hides a small change, and a window hides any that makes the sequence shorter.
        window = max((after for before, after in trial.sizes.padded if before == near), default=0)
        sizes = [max(window, size) + 1] if window else []
        for far in [*sizes, *([size // 2] if size > 5 else []), 2 * size + 1]:
            yield far, (trial := self._run(each.resized(self._example, far)))
            if trial.completed:
                return

    def _add_by_content(self, motion: Motion, number: int, key: Key, view: View, explained: set[int]) -> None:
        """For a sequence that the model takes at one length only. The `explained` axes are another sequence's."""
        each, shape = self._inputs[number], view(self._base.values[key].tensor).shape
        if not each.is_marked:
            return
        width, taken = each.size(self._example), {axis for axis, _, _ in motion.follows} | explained
        strides = {1, *self._base.sizes.total_strides()}
        axes = [a for a, size in enumerate(shape) if a not in taken and any(size * k == width for k in strides)]
        axes = [axis for axis in axes if axis not in motion.sequence or not taken]
        local = [axis for axis in axes if self._peaks_match(number, key, view, axis)]
        motion.follows += tuple(Follows(a, each.name, "same" if shape[a] == width else "strided") for a in local)
        doubtful = {*motion.sequence, *(axes if len(shape) > 1 and not local else ())} - {*local} - taken
        unsure = sorted(doubtful) if doubtful and self._changes(number, key) else []
        motion.follows += tuple(Follows(axis, each.name, "unsure") for axis in unsure)
        motion.sequence += local or unsure

    def _disturb(self, number: int) -> tuple[Trial, list[tuple[slice, Trial]]]:
        """The example with no padding marked, and then with other content at each of three places."""
        each = self._inputs[number]
        size = each.size(self._example)
        whole = each.marked(self._example, torch.ones(size, dtype=torch.bool))
        starts = dict.fromkeys(size * part // 8 for part in (1, 4, 7))
        places = [slice(start, start + max(size // 16, 1)) for start in starts]
        return self._run(whole), [(place, self._run(each.disturbed(whole, place))) for place in places]

    def _changes(self, number: int, key: Key) -> bool:
        plain, others = self._disturbed(number)
        ours = [trial.values[key].tensor for trial in (plain, *(trial for _, trial in others)) if key in trial.values]
        return any(not torch.equal(ours[0], other) for other in ours[1:])

    def _peaks_match(self, number: int, key: Key, view: View, axis: int) -> bool:
        width = self._inputs[number].size(self._example)
        plain, others = self._disturbed(number)
        for place, trial in others:
            if key not in plain.values or key not in trial.values:
                return False
            before, after = (view(each.values[key].tensor).float() for each in (plain, trial))
            if before.shape != after.shape:
                return False
            size = before.shape[axis]
            change = (after - before).nan_to_num(0, 0, 0).movedim(axis, 0).reshape(size, -1).norm(dim=1)
            is_blurred = size > 16 or 8 <= size < width  # a stride's kernel reaches into the next position
            slack = size // 8 if self._inputs[number].is_picture else int(is_blurred)
            start, stop = place.start * size // width - slack, -(-place.stop * size // width) + slack
            if not change.any() or not start <= int(change.argmax()) < stop:
                return False
        return True


def _relation(seen: Sequence[tuple[int, int, Trial]], length: int, size: int) -> Literal["same", "window", "other"]:
    """From the sequence's length and the axis's: in each resized run, and for the example."""
    offsets = {size - length, *(after - before for before, after, _ in seen)}
    if offsets == {0}:
        return "same"
    if all((before, after) in trial.sizes.trimmed for before, after, trial in seen):
        return "window"
    is_padded = all(before == after or (before, after) in trial.sizes.padded for before, after, trial in seen)
    return "window" if is_padded and len(offsets) > 1 and min(offsets) >= 0 else "other"


def _grows_with_padding(seen: Sequence[tuple[int, torch.Size, Trial]], axis: int, length: int, size: int) -> bool:
    """Whether a strided axis has positions for what the model added to the sequence, to fill a window."""
    padded = (entry for entry in seen if any(before == entry[0] for before, _ in entry[2].sizes.padded))
    return any(size < length and shape[axis] > size * given / length + 2 for given, shape, _ in padded)
