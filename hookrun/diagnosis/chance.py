"""Which tensors depend on random numbers, from watching the generators and following what is drawn."""

from collections.abc import Callable, Collection
from typing import Any

import torch

from hookrun.capturing.forcing import READS
from hookrun.capturing.forward import Call, Function, OperationTap
from hookrun.capturing.values import storage_of
from hookrun.common.records import Key, output_key
from hookrun.tensors import trees
from hookrun.tensors.batch import Arguments


class RandomFlow(OperationTap):
    """`generators()` gives the state of every generator. A number that is drawn and never used taints nothing."""

    def __init__(self, layers: Collection[str], generators: Callable[[], object]) -> None:
        super().__init__()
        self.at, self._generators, self._state = layers, generators, generators()
        self.keys: set[Key] = set()
        self.attending: set[tuple[str, int]] = set()  # the calls that are given random values
        self._tainted: dict[int, torch.Tensor] = {}  # by storage, which covers views; held, so that none is reused
        self._steers = False  # a random number reached Python, and may decide whatever follows

    def handle(self, name: str, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._steers |= self._drew()
        given = self._is_tainted((args, kwargs))
        result = function(*args, **kwargs)
        if self._drew() or given:
            self._steers |= given and name in READS
            made = (
                args[0] if name == "__setitem__" else None if name.endswith("_like") and "rand" not in name else result
            )
            self._tainted |= {storage_of(tensor): tensor for tensor in trees.tensors(made)}
        return result

    def enter(self, call: Call, given: Arguments) -> Arguments:
        if self._is_tainted(given) or self._steers:
            self.attending.add((call.layer, call.number))
        return call.map_inputs(self._note, given)

    def leave(self, call: Call, output: Any) -> Any:
        return call.map_outputs(self._note, output)

    def finished(self, output: Any) -> None:
        for path, leaf in trees.leaves(output).items():
            self._note(output_key(path), leaf)

    def _note(self, key: Key, leaf: Any) -> Any:
        if self._is_tainted(leaf) or self._steers:
            self.keys.add(key)
        return leaf

    def _is_tainted(self, value: Any) -> bool:
        return any(storage_of(tensor) in self._tainted for tensor in trees.tensors(value))

    def _drew(self) -> bool:
        before, self._state = self._state, self._generators()
        return before != self._state
