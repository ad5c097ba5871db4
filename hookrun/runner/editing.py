"""The tap that makes edits, from what the unedited pass of a batch and that of its partners gave."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from hookrun.capturing.forward import Tap
from hookrun.capturing.replacing import Replace, ReplaceHeads
from hookrun.capturing.taps import Wanted, as_wanted
from hookrun.capturing.values import Unwrapped
from hookrun.common.records import Key
from hookrun.data import load_samples
from hookrun.errors import BadInput, HookrunError, explain
from hookrun.runner.batch_result import BatchResult
from hookrun.runner.edits import Change, Edit, edit_function, laid_out, position_sums, read_vector
from hookrun.runner.engine import Engine
from hookrun.runner.grouping import Grouping
from hookrun.runner.partners import Partners, misaligned
from hookrun.runner.strategy import Strategy
from hookrun.tensors import positions
from hookrun.tensors.axes import SampleTensor
from hookrun.tensors.batch import Batch, Sample
from hookrun.tensors.seeding import wobble
from hookrun.tensors.targets import BatchView

Sizes = dict[Key, Tensor]  # the squared norm of what an edit changed in each sample, by the key of its report row
_Rewrite = Callable[[Key, SampleTensor], Tensor]


class Editor:
    """Edits for one batch. `base` is what the unedited model gave for it, with every tensor that an edit touches."""

    def __init__(self, engine: Engine, base: Sequence[BatchResult], strategy: Strategy, sources: Wanted) -> None:
        self._engine, self._base, self._strategy, self._sources = engine, base, strategy, sources
        self.batch, self._diagnosis = base[0].batch, engine.diagnosis
        self.partners, self._aligned = cache(self._run_partners), cache(self._align)
        self.gaps: dict[Edit, str] = {}  # what of an edit could not be made, as the samples took different ways
        self._unpartnered: set[tuple[str | None, Key]] = set()

    def close(self) -> None:
        del self.partners, self._aligned

    def taps(
        self,
        edits: Sequence[Edit],
        sizes: Sequence[Sizes],
        owners: Tensor | None = None,
        extra: dict[Key, Tensor] | None = None,
    ) -> list[Tap]:
        """For a batch of one copy of the samples for each edit, or of the samples `owners` under a single edit.

        `extra` are whole tensors to put in place, after the edits.
        """
        batch = self.batch if owners is None else self.batch.select(owners)
        steps: dict[Key, list[tuple[int, _Rewrite]]] = {}
        for copy, edit in enumerate(edits):
            for layer in edit.frozen:
                for key in {*self._diagnosis.keys(layer, "activation"), *self._base[0].keys(layer, "activation")}:
                    kept = self._base[0].tensors.get(key)
                    hold = partial(self._held, kept.tensor, owners) if kept else partial(self._unheld, edit)
                    steps.setdefault(key, []).append((copy, hold))
            for change in edit.changes:
                for key in (key for _, layer in change.layers for key in change.keys(layer, self._diagnosis)):
                    if change.kind == "patch":  # the partners' pass cannot begin within this one
                        self._aligned(change.source, change.at, key)
                    steps.setdefault(key, []).append(
                        (copy, partial(self._step, edit, change, batch, owners, sizes[copy]))
                    )
        for key, tensor in (extra or {}).items():
            steps.setdefault(key, []).append((0, partial(self._held, tensor, owners)))
        changes = {key: partial(self._rewritten, key, found, batch, len(edits)) for key, found in steps.items()}
        heads = {key: change for key, change in changes.items() if key.kind == "heads"}
        others = Replace({key: changes[key] for key in changes.keys() - heads.keys()}, self._strategy.repairs)
        return [others, *([ReplaceHeads(heads)] if heads else [])]

    def changed(self, change: Change, key: Key, rows: SampleTensor, batch: Batch, owners: Tensor | None) -> Tensor:
        """The rows' tensor with the change made."""
        tensor = rows.tensor
        if change.kind == "zero":
            values = torch.zeros_like(tensor)
        elif change.kind == "scale":
            values = tensor * change.scale
        elif change.kind == "add":
            values = tensor + change.scale * self._derived(self._vector, change.vector, change.unit, key).to(tensor)
        elif change.kind == "mean":
            values = self._engine.setup.derived.get((dataset_means, key), tensor).to(tensor)
        elif change.kind == "patch":
            aligned = self._aligned(change.source, change.at, key)
            values = tensor if aligned is None else aligned if owners is None else aligned[owners]
        elif change.kind == "custom":
            values = _custom(self._derived(edit_function, change.factory), rows, batch)
        else:  # `nudge`, with which hookrun tries whether the part reaches the target
            values = tensor + change.scale * wobble(tensor[0]) * (1 + tensor.abs().nan_to_num(0, 0, 0).mean())
        return torch.where(change.part(rows, batch.samples), values.to(tensor.dtype), tensor)

    def size(self, before: Tensor, after: Tensor) -> Tensor:
        """The squared norm of the change to each sample, or zero if it is no more than rounding."""
        moved = (after.detach() != before.detach()).reshape(len(before), -1)
        before, after = (each.detach().float().reshape(len(each), -1) * moved for each in (before, after))
        change, rounding = (after - before).square().sum(1), 1e-2 if self._strategy.half else 1e-5
        return change.masked_fill(change <= rounding**2 * before.square().sum(1), 0)

    def _step(
        self,
        edit: Edit,
        change: Change,
        batch: Batch,
        owners: Tensor | None,
        sizes: Sizes,
        key: Key,
        rows: SampleTensor,
    ) -> Tensor:
        after, row = self.changed(change, key, rows, batch, owners), key._replace(name="edit")
        sizes[row] = sizes.get(row, 0) + self.size(rows.tensor, after)
        self.note_gap(edit, change, key)
        return after

    def note_gap(self, edit: Edit, change: Change, key: Key) -> None:
        if (change.source, key) in self._unpartnered:
            self.gaps[edit] = f"{key.layer} ran for only one of a sample and its partner, and was not patched there"
        elif change.kind == "mean" and (dataset_means, key) not in self._engine.setup.derived:
            self.gaps[edit] = f"{key.layer} ran only under the edit, and has no mean"

    def _unheld(self, edit: Edit, key: Key, rows: SampleTensor) -> Tensor:
        self.gaps[edit] = f"{key.layer} ran only under the edit, so there was no unedited output to hold it at"
        return rows.tensor

    def _held(self, kept: Tensor, owners: Tensor | None, _: Key, rows: SampleTensor) -> Tensor:
        kept, real = (kept if owners is None else kept[owners]).to(rows.tensor.dtype), rows.real()
        return kept if real is None else torch.where(real, kept, rows.tensor)

    def _rewritten(
        self, key: Key, steps: Sequence[tuple[int, _Rewrite]], batch: Batch, copies: int, plain: Unwrapped
    ) -> Tensor:
        """A layer's own tensor, with each copy of the batch in it changed by its steps."""
        layout, count = self._diagnosis.tensors[key].layout, len(batch)
        value = plain.to_value(plain.data)
        if not value.tensor.numel():
            return plain.data
        parts = list(layout.rows(value.tensor, count * copies, {}).tensor.split(count))
        # Answers that are fed in after the prompts make a tensor longer, and are not edited.
        known = self._base[0].tensors.get(key)
        is_continued = known is not None and any(each.readout.is_continued for each in self._diagnosis.targets)
        prompt = tuple(map(slice, (None, *known.tensor.shape[1:]))) if known and is_continued else (slice(None),)
        for copy, step in steps:
            sizes = None if value.sizes is None else value.sizes[copy * count :][:count]
            axes = known.axes if known else layout.axes
            rows = SampleTensor(parts[copy][prompt], axes, sizes).masked_by(batch.masks)
            edited, parts[copy] = step(key, rows), parts[copy].clone()
            parts[copy][prompt] = edited[tuple(map(slice, parts[copy][prompt].shape))]
        return put_back(torch.cat(parts), plain, partial(layout.split, count=count * copies))

    def _derived(self, make: Callable[..., Any], *arguments: Any) -> Any:
        return self._engine.setup.once((make.__name__, *arguments), partial(make, *arguments))

    def _vector(self, name: str, unit: tuple[int, ...] | None, key: Key) -> Tensor | None:
        return laid_out(read_vector(name), unit, self._diagnosis.tensors[key].layout)

    def _run_partners(self, source: str) -> list[tuple[Sample, list[BatchResult], int]]:
        """For each sample: its partner, the results of the partner's batch, and its place in that."""
        engine, first = self._engine, self._base[0]
        partners = [Partners.of(engine.setup, source).load(each) for each in (self.batch.stored or self.batch).samples]
        together = all(each.stacks_with(partners[0]) for each in partners)
        found = []
        for places in [slice(None)] if together else [slice(at, at + 1) for at in range(len(partners))]:
            predicted = None if first.predicted is None else first.predicted[places]
            results = engine.run(partners[places], self._strategy, predicted, wanted=self._sources)
            found += [(sample, results, place) for place, sample in enumerate(results[0].batch.samples)]
        return found

    def _align(self, source: str, at: str, key: Key) -> Tensor | None:
        """The unedited tensor, with the partners' values at the chosen positions. None if one of them lacks it."""
        own, partners = self._base[0].tensors.get(key), self.partners(source)
        if own is None or any(key not in results[0].tensors for _, results, _ in partners):
            self._unpartnered.add((source, key))
            return None
        aligned = own.tensor.clone()
        for row, (partner, results, place) in enumerate(partners):
            theirs = results[0].tensors[key].part(slice(place, place + 1))
            ours = own.part(slice(row, row + 1))
            mine, others = _places(at, ours, self.batch.samples[row]), _places(at, theirs, partner)
            if [*map(len, mine)] != [*map(len, others)]:
                where = self._engine.setup.samples.where(partner.index)
                raise misaligned(where, at, *(tuple(map(len, each)) for each in (mine, others)))
            aligned[row][torch.meshgrid(mine, indexing="ij") if mine else ()] = theirs.tensor[0][
                torch.meshgrid(others, indexing="ij") if others else ()
            ]
        return aligned


def dataset_means(engine: Engine, keys: Sequence[Key]) -> dict[Key, Tensor]:
    """Each tensor's mean over all samples and real positions, from a pass of its own over the data."""
    setup, size, wanted = engine.setup, engine.strategy.batch_size, as_wanted((key.layer, key.kind) for key in keys)
    sums: dict[Key, tuple[Tensor, Tensor]] = {}
    indices = range(len(setup.samples))
    with closing(load_samples(setup.samples, indices, workers=1, ahead=2 * size)) as loaded:
        prompts = (setup.as_prompt(each) if isinstance(each, Sample) else each for each in loaded)
        grouping = Grouping(size, accepts_one=engine.diagnosis.batching.accepts_batch_of_one)
        for group in grouping.groups(indices, prompts, skips=True):
            for first, *_ in engine.record(group, wanted=wanted) if isinstance(group, list) else ():
                for key in first.tensors.keys() & keys:
                    total, count = position_sums(first.tensors[key])
                    before = sums.get(key, (0, 0))
                    sums[key] = total + before[0], count + before[1]
    return {key: total / count for key, (total, count) in sums.items()}


def _places(at: str, rows: SampleTensor, sample: Sample) -> list[Tensor]:
    """For one sample: the real, and chosen, indices along each axis."""
    if (at != "all" or sample.response is not None) and (dim := positions.sequence_axis(rows.axes)) is not None:
        rows = replace(
            rows, masks={**rows.masks, dim: positions.flags(at, rows, [sample], "edit.at", prompt_only=True)}
        )
    flags = [(rows.real_along(dim), size) for dim, size in enumerate(rows.tensor.shape) if dim]
    return [
        torch.arange(size, device=rows.tensor.device) if real is None else real[0].nonzero()[:, 0]
        for real, size in flags
    ]


def put_back(rows: Tensor, plain: Unwrapped, split: Callable[[Tensor], Tensor]) -> Tensor:
    """Rows with the sample on axis 0, in the form of the tensor that they came from."""
    data = torch.empty_like(plain.data)
    if (value := plain.to_value(data)).sizes is None:
        view = split(value.tensor)
        view.copy_(rows.reshape(view.shape))
        return data
    origins = plain.to_value(torch.arange(1, data.numel() + 1, device=data.device).view(data.shape)).tensor
    return plain.data.flatten().index_put((origins[origins > 0] - 1,), rows[origins > 0]).view(data.shape)


def _custom(function: Callable[[Tensor, Any], Any], rows: SampleTensor, batch: Batch) -> Tensor:
    """The function gets the tensor and the batch at the positions that the dataset has."""
    given = rows.with_margins(batch.margins).tensor
    try:
        tensor = function(given.clone(), BatchView(batch.stored or batch))
    except (HookrunError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise BadInput(f"edit.factory raised {explain(error)}. It is called as fn(tensor, batch).") from error
    if not isinstance(tensor, Tensor) or tensor.shape != given.shape:
        got = f"the shape {tuple(tensor.shape)}" if isinstance(tensor, Tensor) else type(tensor).__name__
        raise BadInput(
            f"edit.factory returned {got}. It must return a tensor of its first one's, {tuple(given.shape)}."
        )
    for axis, name, _ in rows.axes.follow("same"):
        tensor = tensor.narrow(axis + 1, batch.margins.get(name, (0, 0))[0], rows.tensor.shape[axis + 1])
    return tensor
