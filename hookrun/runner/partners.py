"""`edit.source`: each sample's partner, from another column of its row or from a second dataset."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from hookrun.common.messages import did_you_mean, some
from hookrun.data import Samples, open_samples
from hookrun.errors import BadInput
from hookrun.runner.edits import Change
from hookrun.runner.setup import Setup
from hookrun.tensors import positions
from hookrun.tensors.batch import Sample


class Partners:
    def __init__(self, setup: Setup, source: str) -> None:
        self._setup, self._source = setup, source
        columns = [*setup.samples.table(), *setup.examples[0].extras]
        self._is_column = source in columns
        if not self._is_column and not os.path.exists(os.path.expanduser(source)):
            hint = did_you_mean(source, columns) or f" The columns are {some(columns, 12)}."
            raise BadInput(f"edit.source={source} is neither a column of the data nor a file or a folder.{hint}")

    @classmethod
    def of(cls, setup: Setup, source: str) -> "Partners":
        return setup.once((cls, source), lambda: cls(setup, source))

    def load(self, sample: Sample) -> Sample:
        """The partner's input, with the sample's own label and columns, by which its target is read."""
        if self._is_column:
            partner = self._setup.samples.partner(sample, self._source)
        else:
            partner = self._dataset.load(self._place(sample.id))
        partner = self._setup.as_prompt(partner)
        return replace(partner, index=sample.index, label=sample.label, extras=partner.extras | sample.extras)

    def digest(self) -> str | None:
        """Of a second dataset. A column is part of the first one's."""
        return None if self._is_column else self._dataset.fingerprint()

    def check(self, changes: Sequence[Change]) -> None:
        """Refuse a sample that has no partner, or a text whose tokens do not line up with its partner's."""
        samples = self._setup.samples
        for name in () if self._is_column else samples.table()["id"]:
            self._place(name)
        choices = dict.fromkeys(change.at for change in changes)
        for index in range(len(samples)) if choices and samples.holds == "text" else ():
            pair = (sample := samples.load(index)), self.load(sample)
            lengths = [int(each.mask.sum()) for each in pair if each.mask is not None]
            for choice in choices if len(lengths) == 2 else ():
                keys = ("edit.at", f"In the partner from edit.source={self._source}, edit.at")
                counts = [len(positions.chosen(choice, *each)) for each in zip(pair, lengths, keys, strict=True)]
                if counts[0] != counts[1]:
                    raise misaligned(samples.where(index), choice, *counts)

    @cached_property
    def _dataset(self) -> Samples:
        config = self._setup.config
        whole = replace(config.dataset, path=os.path.expanduser(self._source), limit=None, where=None, pick="first")
        return open_samples(replace(config, dataset=whole, target="predicted"), self._setup.model)

    @cached_property
    def _places(self) -> dict[str, int]:
        return {name: place for place, name in enumerate(self._dataset.table()["id"])}

    def _place(self, name: str) -> int:
        if name not in self._places:
            raise BadInput(
                f"edit.source={self._source} has no sample {name!r}. Partners are joined by id, "
                f"and its ids are {some(map(repr, self._places), 3)}."
            )
        return self._places[name]


def misaligned(where: str, choice: str, own: object, theirs: object) -> BadInput:
    fix = "Make" if choice in ("last", "-1") else "Choose positions that agree, such as edit.at=last, or make"
    return BadInput(
        f"{where} does not line up with its partner: edit.at={choice} gives {own} positions of the one and {theirs} of "
        f"the other. {fix} the two equally long."
    )
