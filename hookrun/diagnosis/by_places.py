"""Holds the names that a tensor's axes got from their sizes to where its values were seen to come from."""

from dataclasses import dataclass, replace

from hookrun.common.records import Key
from hookrun.diagnosis import arranging
from hookrun.diagnosis.axes import Shape
from hookrun.diagnosis.following import Motion, View
from hookrun.diagnosis.places import Places
from hookrun.diagnosis.trials import Trials
from hookrun.tensors.axes import Axes, Follows
from hookrun.tensors.inputs import Volume


@dataclass(frozen=True)
class ByPlaces:
    trials: Trials
    volume: Volume | None
    has_one_input: bool

    def mended(
        self, key: Key, axes: Axes, shape: Shape, view: View, motion: Motion, folded: bool, is_declared: bool
    ) -> Axes:
        """`is_declared` says that the user gave the names."""
        found = self.trials.places(key) if len(shape) > 1 else None
        places = tuple(map(view, found)) if found and view(found[0]).shape == shape else None
        is_sequence = places is not None and len(places) == 1
        if key.kind in ("attention", "heads") and len(shape) > 2:
            varied = arranging.varied_axes(places) if places and not is_sequence else ()
            axes = arranging.with_heads(axes, shape, {*motion.sequence, *(motion.picture or ()), *varied}, folded)
            is_declared = True
        if len(axes.names) != len(shape):
            return axes
        if not places:
            is_guess = axes.index("token") and not (is_declared or motion.sequence or motion.picture)
            return _unknown(shape) if is_guess and self.trials.place_trace.mixes_places else axes
        if is_sequence:
            return self._in_sequence(axes, shape, places, is_declared) if len(axes.index("token")) == 1 else axes
        return axes if axes.follows else self._in_picture(axes, shape, places, is_declared)

    def _in_picture(self, axes: Axes, shape: Shape, places: Places, is_declared: bool) -> Axes:
        trace = self.trials.place_trace
        sides = [name for name in (self.volume.names if self.volume else ("height", "width")) if name != "channel"]
        if not is_declared and (on_sides := arranging.on_own_sides(axes, shape, places, sides)):
            axes = on_sides
        else:
            if not is_declared and arranging.is_contradicted(axes, shape, places):
                axes = _unknown(shape)
            if arranging.may_be_misread(axes, shape):
                axes = arranging.arranged(axes, shape, places, trace, self.has_one_input)
                axes = replace(axes, over_time="time" in sides) if self.volume and axes.grid else axes
        sizes = (dict(zip(sides, size, strict=True)) for size in trace.sizes)
        return replace(axes, displaced=all(arranging.is_displaced(axes, shape, places, each) for each in sizes))

    def _in_sequence(self, axes: Axes, shape: Shape, places: Places, is_declared: bool) -> Axes:
        """Tokens in another order cannot be matched by their numbers with a text's, or with moments."""
        if not is_declared and arranging.is_reordered(axes, shape, places):
            names = tuple("row" if name == "token" else name for name in axes.names)
            return Axes(names, True, follows=tuple(each._replace(how="other") for each in axes.follows))
        if axes.over_time and not axes.follow("window") and arranging.ends_in_padding(axes, shape, places):
            axes = replace(axes, follows=(*axes.follows, Follows(axes.index("token")[0] - 1, "", "unsure")))
        sizes = ({"token": size} for (size,) in self.trials.place_trace.sizes)
        is_off = all(arranging.is_displaced(axes, shape, places, each) for each in sizes)
        # The first sample may happen to fill a window that the model pads others to.
        return replace(axes, displaced=axes.over_time and (is_off or bool(axes.follow("unsure"))))


def _unknown(shape: Shape) -> Axes:
    return Axes(("",) * len(shape))
