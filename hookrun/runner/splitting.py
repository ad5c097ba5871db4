"""From a pass's tensors to a row for each sample, by the layouts that the dry runs found."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from torch import Tensor

from hookrun.capturing.taps import Wanted
from hookrun.capturing.values import Value
from hookrun.common.causes import Finding, skips
from hookrun.common.records import Key
from hookrun.diagnosis import Diagnosis
from hookrun.runner.setup import Setup
from hookrun.tensors.axes import Axes, Layout, SampleTensor
from hookrun.tensors.batch import Batch, Sample


class Unforeseen(Exception):
    """A batch that cannot be split into samples in the way that the dry runs showed."""


class Splitter:
    """Raises `Unforeseen` for a batch that is unlike the dry runs', if its samples could run alone instead."""

    def __init__(self, setup: Setup, diagnosis: Diagnosis) -> None:
        self._setup, self._diagnosis = setup, diagnosis
        findings = [target.findings for target in diagnosis.targets]
        self.expected = [{key for key, found in each.items() if not skips(found)} for each in findings]  # by variant
        self._withheld = {key for each in findings for key, found in each.items() if _cannot_be_split(found)}

    def require_foreseen(self, keys: Iterable[Key], wanted: Wanted, batch: Batch, variant: int) -> None:
        """A tensor more or fewer than was expected may be that of only some of the samples."""
        expected = {key for key in self.expected[variant] if key.kind in wanted.get(key.layer, ())}
        found = {key for key in keys if key.kind in wanted[key.layer]}
        if found - self._withheld != expected:
            self._doubt(batch)

    def rows(self, values: Mapping[Key, Value], batch: Batch) -> dict[Key, SampleTensor]:
        """With the sample on axis 0, and zeros at the padding."""
        count, same_input = len(batch), self.is_like_examples(batch)
        sizes_now, usual = (self.input_size(sample) for sample in (batch.samples[0], self._setup.examples[0]))
        zoom = [size / other for size, other in zip(sizes_now, usual, strict=True)]
        found = {}
        for key, (tensor, sizes, _) in values.items():
            if key in self._withheld:
                continue
            layout = self._diagnosis.layout(key) or self._unseen_layout(tensor, batch)
            if count > 1 and not layout.holds(tensor, count, exactly=same_input and sizes is None):
                self._doubt(batch)
            elif tensor.numel():  # an empty tensor means that the sample was routed elsewhere
                found[key] = rows = layout.rows(tensor, count, batch.masks, sizes, zoom).without_padding()
                if len(rows.masks) < len(layout.axes.follow("same", "strided")):
                    self._doubt(batch)
        return found

    def is_like_examples(self, batch: Batch) -> bool:
        return batch.shapes == self._diagnosis.model.input_shapes

    def input_size(self, sample: Sample) -> tuple[int, ...]:
        """Of the volume, the video, the picture or the sound, if the model takes one."""
        inputs, volume = self._setup.dry.inputs, self._diagnosis.model.volume
        if volume:
            return volume.size(sample)
        if picture := next((each for each in inputs if each.is_picture), None):
            return picture.picture_size(sample)
        return (int(inputs[0].real(sample).sum()),) if inputs and sample.over_time else ()

    def _doubt(self, batch: Batch) -> None:
        if len(batch) > 1 and self._diagnosis.batching.accepts_batch_of_one:
            raise Unforeseen

    def _unseen_layout(self, tensor: Tensor, batch: Batch) -> Layout:
        """Of a tensor that the dry runs did not meet. The user's names serve where no position can be padding."""
        layout, names = Layout.guess(tensor), tuple(self._setup.config.axes or ())
        if names and all(mask.all() for mask in batch.masks.values()):
            return replace(layout, axes=Axes(names, positions_known=True))
        return layout


def _cannot_be_split(findings: Sequence[Finding]) -> bool:
    return any(finding.skips and finding.cause in ("no_batch_axis", "unsplit") for finding in findings)
