"""The taps that put other values in the place of a layer's input, its output or its heads' results."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from hookrun.capturing.attention import HeadsTap
from hookrun.capturing.forward import Call, Calls, Tap
from hookrun.capturing.repairs import Repairs
from hookrun.capturing.torch_private import version
from hookrun.capturing.values import Unwrapped, unwrap
from hookrun.common.records import Key
from hookrun.tensors import trees
from hookrun.tensors.batch import Arguments

Changes = Mapping[Key, Callable[[Unwrapped], Tensor]]  # each gives what takes the place of `data`


class Replace(Tap):
    """Replaces inputs and outputs of layers by a function of themselves.

    The caller of a layer that works in place may ignore the result and read its own tensor, so that is kept right too.
    """

    def __init__(self, changes: Changes, repairs: Repairs) -> None:
        self.at = {key.layer for key in changes}
        self._changes, self._repairs = changes, repairs
        self._given: dict[Call, list[tuple[Tensor, Tensor, int]]] = {}  # the caller's, the layer's, and its version

    @contextmanager
    def attached(self, calls: Calls) -> Iterator[None]:
        self._at_home = calls.model.at_home
        yield

    def enter(self, call: Call, given: Arguments) -> Arguments:
        changed = call.map_inputs(lambda key, leaf: self._replaced(key, leaf, in_place=False), given)
        pairs = zip(trees.tensors(given), trees.tensors(changed), strict=True)
        self._given[call] = [(theirs, ours, version(ours)) for theirs, ours in pairs]
        return changed

    def leave(self, call: Call, output: Any) -> Any:
        given = self._given.pop(call)
        works_in_place = call.layer not in self._repairs.pure or any(version(ours) != n for _, ours, n in given)
        written = {id(ours): theirs for theirs, ours, before in given if version(ours) != before and ours is not theirs}
        in_place = works_in_place or call.layer in self._repairs.aliased
        output = call.map_outputs(lambda key, leaf: self._replaced(key, leaf, in_place), output)
        for theirs, ours, _ in given:
            if id(ours) in written:
                theirs.copy_(ours)
        return trees.map_tensors(lambda tensor: written.get(id(tensor), tensor), output)

    def _replaced(self, key: Key, leaf: Any, in_place: bool) -> Any:
        if key not in self._changes:
            return leaf
        plain = unwrap(leaf)
        changed = self._changes[key](plain._replace(data=self._at_home(plain.data))).to(plain.data.device)
        return plain.rebuild(plain.data.copy_(changed) if in_place else changed)


class ReplaceHeads(Tap):
    """It comes last, so that the gradient of a recorded attention map passes through the change."""

    rank = 1

    def __init__(self, changes: Changes) -> None:
        self.at, self._changes = {key.layer for key in changes}, changes

    @contextmanager
    def attached(self, calls: Calls) -> Iterator[None]:
        def open_keys() -> list[Key]:
            return [key for call in calls.open if (key := call.key("heads")) in self._changes]

        def change(heads: Tensor) -> Tensor:
            for key in open_keys():
                heads = self._changes[key](unwrap(calls.model.at_home(heads))).to(heads.device)
            return heads

        with HeadsTap(lambda: bool(open_keys()), change):
            yield
