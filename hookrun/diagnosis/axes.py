"""What a tensor's axes mean, from the sizes that the model makes and from how they follow the input's size."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from hookrun.diagnosis.dry import DryRuns
from hookrun.diagnosis.ops import OpTrace
from hookrun.tensors.axes import Axes

Shape = tuple[int, ...]
_MAX_PREFIX = 8


@dataclass
class AxisNamer:
    """What is known of the input."""

    picture: Shape | None = None  # its height and width
    length: int | None = None  # of a sequence with a mask
    grids: set[Shape] = field(default_factory=set)  # heights and widths seen in the model
    declared_prefix: int | None = None
    declared_axes: Sequence[str] = ()  # by the user
    joins: set[Shape] = field(default_factory=set)  # the lengths of the token sequences that the model concatenates

    @classmethod
    def of(cls, dry: DryRuns, ops: OpTrace, declared_axes: Sequence[str]) -> "AxisNamer":
        example = dry.examples[0]
        prefixes = [getattr(module, "num_prefix_tokens", None) for module in dry.layers.model.modules()]
        prefix = next((count for count in prefixes if isinstance(count, int)), None)
        length = None if example.mask is None else len(example.mask)
        return cls(example.picture_size(), length, ops.grids, prefix, declared_axes, ops.joins)

    def name_axes(self, shape: Shape, resized: Shape | None, attention: bool, folded: bool = False) -> Axes:
        """`resized` is the row's shape for an input of another height or length, where the model got that far."""
        moving = None
        if resized is not None and len(resized) == len(shape):
            moving = [axis for axis, sizes in enumerate(zip(shape, resized, strict=True)) if sizes[0] != sizes[1]]
        if attention and len(shape) == 2:
            shape, moving = (1, *shape), moving and [axis + 1 for axis in moving]
        if attention:
            names = ("window",) * (len(shape) - 3) + ("head", "query", "key")
        elif len(self.declared_axes) == len(shape):
            names = tuple(self.declared_axes)
        elif folded and len(self.declared_axes) == len(shape) - 1:
            names = ("fold", *self.declared_axes)
        elif folded and self.picture and len(shape) == 4:  # frames, or a Siamese network's branches
            inner = self.name_axes(shape[1:], resized and resized[1:], attention)
            return replace(inner, names=("fold", *inner.names))
        elif folded and self.picture and len(shape) == 2 and not self._patches(shape[0]):
            return Axes(("fold", "feature"))
        elif found := (self._in_picture(shape, moving) if self.picture else self._in_sequence(shape, moving)):
            names = found
        else:
            return Axes(("feature",) if len(shape) == 1 else ("",) * len(shape), len(shape) <= 1 or moving == [])
        tokens = [axis for axis, name in enumerate(names) if name in ("token", "query", "key")]
        masked = tuple(axis for axis in tokens if shape[axis] == self.length and (moving is None or axis in moving))
        patches = self._patches(shape[tokens[-1]]) if self.picture and tokens and "window" not in names else None
        prefix, grid = patches or (0, None)
        return Axes(names, True, prefix, grid, masked)

    def _in_sequence(self, shape: Shape, moving: list[int] | None) -> tuple[str, ...] | None:
        if moving is None:
            moving = [axis for axis, size in enumerate(shape) if size == self.length]
            moving = moving[:1] if len(shape) <= 2 else moving
        if len(moving) == 2 and moving[0] + 1 == moving[1] == len(shape) - 1:
            return ("head",) * (len(shape) == 3) + ("",) * (len(shape) - 2) * (len(shape) != 3) + ("query", "key")
        if len(moving) != 1:
            return None
        others = {2: ["feature" if moving == [0] else "channel"], 3: ["head", "feature"]}.get(len(shape))
        others = others or [""] * (len(shape) - 1)
        return (*others[: moving[0]], "token", *others[moving[0] :])

    def _in_picture(self, shape: Shape, moving: list[int] | None) -> tuple[str, ...] | None:
        if len(shape) >= 2 and (starts := self._grid_starts(shape, moving)):
            others = ["channel"] if len(shape) == 3 else [""] * (len(shape) - 2)
            if len(starts) == 1 and len(shape) <= 3:
                return (*others[: starts[0]], "height", "width", *others[starts[0] :])
            return None
        tokens = [axis for axis, size in enumerate(shape) if self._patches(size)]
        if moving:
            tokens = [axis for axis in tokens if axis in moving] or (moving if len(shape) == 2 else [])
        if len(shape) == 2 and tokens:
            return ("token", "feature") if tokens[0] == 0 else ("channel", "token")
        if len(shape) == 3 and any(shape[0] * shape[1] == height * width for height, width in self._all_grids()):
            return ("window", "token", "feature") if shape[0] > 1 or not self._patches(shape[2]) else None
        if len(shape) == 3 and 1 in tokens:
            return ("head", "query", "key") if shape[1] == shape[2] else ("head", "token", "feature")
        return None

    def _grid_starts(self, shape: Shape, moving: list[int] | None) -> list[int]:
        """The axes that could be a height with the width after it."""
        starts = [axis for axis in range(len(shape) - 1) if shape[axis : axis + 2] in self._all_grids()]
        if moving and moving[0] in starts:
            return [moving[0]]
        if moving and len(shape) == 3 and not starts and moving in ([0], [1]) and self.picture:
            height, width = shape[moving[0] : moving[0] + 2]
            in_proportion = abs(height * self.picture[1] - width * self.picture[0]) <= 2 * max(self.picture)
            return moving if in_proportion and not self._patches(height) else []
        if len(starts) == 2 and shape[1:] == (1, 1):
            return [1]
        return starts

    def _all_grids(self) -> set[Shape]:
        """Those ops, and their halvings: patches are also merged by reshaping."""
        grids: set[Shape] = set()
        for height, width in self.grids | {self.picture or (1, 1)}:
            grids.add((height, width))
            while min(height, width) > 3:
                height, width = -(-height // 2), -(-width // 2)
                grids.add((height, width))
        return grids

    def _patches(self, tokens: int) -> tuple[int, tuple[int, int]] | None:
        """The prefix and the grid that add up to this many tokens."""
        assert self.picture is not None
        height, width = self.picture
        cuts = {
            (height // size, width // size) for size in range(2, min(height, width)) if not height % size + width % size
        }
        for grids, longest in ((self.grids, _MAX_PREFIX), (self._all_grids() if self.grids else cuts, 1)):
            for rows, columns in sorted(grids, reverse=True):
                prefix = tokens - rows * columns
                allowed = range(longest + 1 if rows * columns >= 16 else 2)
                if rows * columns > 1 and prefix in ((0, self.declared_prefix) if self.declared_prefix else allowed):
                    patches_first = any(join[:1] == (tokens - prefix,) and sum(join) == tokens for join in self.joins)
                    return None if prefix and patches_first else (prefix, (rows, columns))
        return None
