"""What a tensor's axes mean, from the sizes that the model makes and from how they follow the input's size."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from hookrun.diagnosis.dry import DryRuns
from hookrun.diagnosis.following import Motion
from hookrun.diagnosis.ops import SizeTrace
from hookrun.tensors.axes import Axes

Shape = tuple[int, ...]
_MAX_PREFIX = 8


@dataclass
class AxisNamer:
    """What is known of the picture, if the model takes one."""

    picture: Shape | None  # its height and width
    grids: set[Shape]  # heights and widths seen in the model
    joins: set[Shape]  # the lengths of the token sequences that the model concatenates
    grids_move: bool  # they follow the picture's size
    declared_prefix: int | None
    declared_axes: Sequence[str]  # by the user
    is_text: bool

    @classmethod
    def of(cls, dry: DryRuns, sizes: SizeTrace, grids_move: bool, declared_axes: Sequence[str]) -> "AxisNamer":
        prefixes = [getattr(module, "num_prefix_tokens", None) for module in dry.layers.model.modules()]
        prefix = next((count for count in prefixes if isinstance(count, int)), None)
        picture = next((each.picture_size(dry.examples[0]) for each in dry.inputs if each.is_picture), None)
        return cls(picture, sizes.grids, sizes.joins, grids_move, prefix, declared_axes, dry.examples[0].is_text)

    def name_axes(
        self, shape: Shape, motion: Motion, attention: bool, folded: bool, is_local: Callable[[int], bool]
    ) -> Axes:
        """`is_local(axis)` says whether a change to a part of the picture shows at the matching part of that axis."""
        if attention and len(shape) == 2:
            return self.name_axes((1, *shape), _shifted(motion, 1), attention, folded, is_local)
        in_picture = bool(self.picture) and not motion.sequence
        if attention:
            names = ("window",) * (len(shape) - 3) + ("head", "query", "key")
        elif len(self.declared_axes) == len(shape):
            names = tuple(self.declared_axes)
        elif folded and len(self.declared_axes) == len(shape) - 1:
            names = ("fold", *self.declared_axes)
        elif folded and in_picture and len(shape) == 4:  # frames, or a Siamese network's branches
            inner = self.name_axes(shape[1:], _shifted(motion, -1), attention, False, lambda axis: is_local(axis + 1))
            return replace(inner, names=("fold", *inner.names))
        elif folded and in_picture and len(shape) == 2 and not self._patches(shape[0]):
            return Axes(("fold", "feature"))
        elif found := (
            self._in_picture(shape, motion.picture, is_local)
            if in_picture
            else _in_sequence(shape, motion, self.grids, self.is_text)
        ):
            names = found
        else:
            has_none = len(shape) <= 1 or (motion.is_settled and not motion.sequence and not motion.picture)
            return Axes(("feature",) if len(shape) == 1 else ("",) * len(shape), has_none, follows=motion.follows)
        if "time" in names and "height" not in names:  # as the user named a sequence
            names = tuple("token" if name == "time" else name for name in names)
            return Axes(names, True, follows=motion.follows, over_time=True)
        tokens = [axis for axis, name in enumerate(names) if name in ("token", "query", "key")]
        is_patches = self.picture and tokens and "window" not in names and tokens[-1] not in motion.sequence
        if is_patches and self.grids_move and motion.picture is not None:
            is_patches = tokens[-1] in motion.picture
        prefix, grid = (self._patches(shape[tokens[-1]]) if is_patches else None) or (0, None)
        return Axes(names, True, prefix, grid, motion.follows)

    def _in_picture(
        self, shape: Shape, moving: list[int] | None, is_local: Callable[[int], bool]
    ) -> tuple[str, ...] | None:
        stands_still = moving == [] and self.grids_move
        if len(shape) >= 2 and (starts := self._grid_starts(shape, moving)):
            others = ["channel"] if len(shape) == 3 else [""] * (len(shape) - 2)
            is_pooled = len(shape) == 3 and shape[starts[0] :][:2] in self.grids
            may_be_tokens = len(shape) == 2 and any(map(self._patches, shape))
            if len(starts) == 1 and len(shape) <= 3 and (is_pooled or not stands_still) and not may_be_tokens:
                return (*others[: starts[0]], "height", "width", *others[starts[0] :])
            return None
        tokens = [axis for axis, size in enumerate(shape) if self._patches(size) and not stands_still]
        if moving:
            tokens = [axis for axis in tokens if axis in moving] or (moving if len(shape) == 2 else [])
        if len(shape) == 2 and tokens:
            if tokens[0] == 0:
                return "token", "feature"
            return ("channel", "token") if moving or is_local(1) else None  # or as many features as there are patches
        is_windows = len(shape) == 3 and any(shape[0] * shape[1] == h * w for h, w in self._all_grids())
        if is_windows and not stands_still:
            return ("window", "token", "feature") if shape[0] > 1 or not self._patches(shape[2]) else None
        if len(shape) == 3 and 1 in tokens and shape[2] > 1 and shape[1:] not in self.grids:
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
        """Those seen, and their halvings: patches are also merged by reshaping."""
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


def _in_sequence(shape: Shape, motion: Motion, grids: set[Shape], is_text: bool) -> tuple[str, ...] | None:
    moving = motion.sequence
    if {*(motion.picture or ())} - {*moving}:
        return None
    if len(moving) == 2 and moving[0] + 1 == moving[1] == len(shape) - 1:
        if len({each.input for each in motion.follows if each.how == "unsure"}) == 1:
            return None
        return (*(["head"] if len(shape) == 3 else [""] * (len(shape) - 2)), "query", "key")
    if len(moving) != 1:
        return None
    others = {2: ["feature" if moving == [0] else "channel"], 3: ["head", "feature"]}.get(len(shape))
    if len(shape) == 3 and moving != [0] and (motion.is_convolved or shape[1:] in grids):  # as of a spectrogram
        others = ["channel", ""]
    elif len(shape) == 3 and (not is_text or moving == [2]):  # such as a sound's chunks, or a spectrogram's patches
        others = None
    others = others or [""] * (len(shape) - 1)
    return (*others[: moving[0]], "token", *others[moving[0] :])


def _shifted(motion: Motion, by: int) -> Motion:
    """For the same row with an axis more, or one fewer, at its front."""
    return replace(
        motion,
        sequence=[axis + by for axis in motion.sequence],
        picture=motion.picture and [axis + by for axis in motion.picture if axis + by >= 0],
        follows=tuple(each._replace(axis=each.axis + by) for each in motion.follows),
    )
