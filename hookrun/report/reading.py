"""What the page's parts share in reading a run: the meaning of axes, and a limit on work."""

import math
import re
from dataclasses import dataclass

from hookrun.common.verdicts import module_name
from hookrun.store import Array, RunResults

MAX_ROW_BYTES = 256 << 20


@dataclass
class Allowance:
    """A number of bytes that may be spent, so that the page's size and time do not grow with the file."""

    left: int

    def spend(self, amount: int) -> bool:
        if amount > self.left:
            return False
        self.left -= amount
        return True


def meanings(array: Array) -> list[str]:
    """The axes after the sample's, without the number that tells apart two sizes of one meaning."""
    return [re.sub(r"_\d+$", "", axis) for axis in array.axes[1:]]


def row_bytes(array: Array) -> int:
    return array.nbytes // max(1, len(array))


def depth(run: RunResults, layer: str) -> float:
    """Sorts layers in the order in which they run. Those that never do come last."""
    return float(run.provenance.get("outline", {}).get("depth", {}).get(module_name(layer), math.inf))
