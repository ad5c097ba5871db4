"""The audit: real rows are computed again from their sample alone, with no shortcut, and compared."""

import math
import random
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from hookrun.capturing.restore import contents_kept
from hookrun.common.causes import CAUSES, Finding
from hookrun.common.records import ALONE, GRADIENT_KINDS, NO_SHORTCUTS, Caution, Key
from hookrun.diagnosis import Diagnosis
from hookrun.diagnosis.batching import COUPLED, RANDOM, UNREPEATABLE
from hookrun.diagnosis.dry import difference
from hookrun.errors import HookrunError
from hookrun.runner.batch_result import BatchResult
from hookrun.runner.edits import Edit
from hookrun.runner.engine import Engine
from hookrun.runner.setup import Setup
from hookrun.runner.strategy import Strategy
from hookrun.tensors.batch import Batch, Sample
from hookrun.tensors.seeding import wobble

Group = TypeVar("Group")
Rows = dict[tuple[int, Key], Tensor]  # one sample's tensors, by variant and key

_SCORES, _TARGET = (Key("", 0, name, "samples") for name in ("prediction", "target"))
_EXACT_SHAPES = 8  # after so many, a shape is new only if it is half an octave from the others
_SHAKES = 4  # one may leave a lone number as it is
_FAINTEST_GRADIENT = 1e-7  # one that is zero on paper is all rounding


class Misled(Exception):
    """A row differs from its reference, so all that were computed in the same way must be computed again."""

    def __init__(self, caution: Caution) -> None:
        super().__init__(caution.reason)
        self.caution = caution


class _Claim(NamedTuple):
    """What a batch gave for one of its samples."""

    batch: Batch
    position: int
    rows: Rows
    predicted: Tensor | None
    strategy: Strategy

    @property
    def sample(self) -> Sample:
        return (self.batch.stored or self.batch).samples[self.position]


class Audit:
    """One process's audit of a pass. `choose` sees each group of samples in order, and `check` each batch's results."""

    def __init__(self, setup: Setup, diagnosis: Diagnosis, asked: int | str) -> None:
        self._setup, self._diagnosis = setup, diagnosis
        total = len(setup.samples)
        self._is_auto = asked == "auto" and diagnosis.batching.accepts_batch_of_one
        size = {"auto": _seeded_count(setup, diagnosis), "all": total, "none": 0}.get(str(asked), asked)
        size = min(int(size), total) if diagnosis.batching.accepts_batch_of_one else 0
        self._chosen = set(random.Random(setup.config.seed).sample(range(total), size))
        self._firsts: set[int] = set()  # of their shape, whose reference therefore runs to its end
        self._shapes: set[Hashable] = set()
        self._paths: dict[Hashable, list[Hashable]] = {}
        self._extremes: dict[Hashable, tuple[float, float, tuple[int, ...]]] = {}  # the first value, the record, whose
        self.edit_errors: dict[int, float] = {}  # the largest, of each sample whose edited rows were checked
        self._held: dict[int, _Claim] = {}
        self._unrepeatable = {
            (variant, key)
            for variant, target in enumerate(diagnosis.targets)
            for key, found in target.findings.items()
            if any(CAUSES[finding.cause].unrepeatable for finding in found)
        }
        if diagnosis.batching.unrepeatable_output:
            self._unrepeatable |= {(v, key) for v in range(len(diagnosis.targets)) for key in (_SCORES, _TARGET)}

    def choose(self, group: Group) -> Group:
        """Note which of a group's samples are to be checked, and hand it on."""
        if self._is_auto and isinstance(group, list):
            self._choose(group)
        return group

    def _choose(self, samples: Sequence[Sample]) -> None:
        """The last of a batch of a new shape, a sample with a new kind of padding, and the extremes of each input."""
        shapes = tuple(map(max, zip(*([*map(Tensor.size, sample.inputs)] for sample in samples), strict=True)))
        rough = tuple(round(2 * math.log2(size or 1)) for shape in shapes for size in shape)
        exact = shapes if len(self._shapes) < 2 * _EXACT_SHAPES and not samples[0].padding else rough
        if not {exact, rough} <= self._shapes:
            self._shapes |= {exact, rough}
            self._firsts.add(samples[-1].index)
            self._chosen.add(samples[-1].index)
        for sample, kind in zip(samples, self._paddings(samples), strict=True):
            if kind not in self._shapes and kind != ("padding",):
                self._shapes.add(kind)
                self._chosen.add(sample.index)
        for name, values in self._measures(samples):
            top, bottom = (samples[values.index(end(values))].index for end in (max, min))
            # Where values steer the model, it is an extreme's companions that suffer.
            whose = (top, bottom) if self._diagnosis.batching.data_dependent else (top,)
            first, record, _ = self._extremes.get(name, (min(values), max(values), whose))
            if name not in self._extremes or max(values) > record:
                self._extremes[name] = first, max(values), whose
            if max(values) - record > record - first:  # far beyond all before it, which cannot wait for the end
                self._chosen.update((top, bottom))

    def check(self, engine: Engine, results: Sequence[BatchResult]) -> dict[int, float]:
        """The error of each sample that was checked. Adds to the results' findings, or raises `Misled`."""
        batch = results[0].batch
        chosen, extreme = self._chosen | self._on_new_path(results[0]), self._extreme_samples()
        errors: dict[int, float] = {}
        for position, sample in enumerate(batch.samples):
            if sample.index in chosen or sample.index in extreme:
                claim = _Claim(batch, position, _rows(results, position), results[0].predicted, engine.strategy)
                if sample.index not in chosen:
                    self._held[sample.index] = claim
                    continue
                error, found = self._compare(engine, claim)
                errors |= {} if error is None else {sample.index: error}
                for (variant, key), finding in found.items():
                    results[variant].findings.setdefault(key, []).append(finding)
        for index in self._held.keys() - extreme:
            self._held.pop(index, None)
        return errors

    def edits_to_check(self, edits: Sequence[Edit], batch: Batch) -> dict[Edit, list[int]]:
        """The places in the batch to check under each edit: of a large sweep, one sample under a seeded few."""
        places = [place for place, sample in enumerate(batch.samples) if sample.index in self._chosen]
        if not (self._is_auto and places):
            return dict.fromkeys(edits, places)
        draws = random.Random(f"{self._setup.config.seed} {batch.samples[0].index}")
        some = draws.sample(
            [*edits], min((32 if _is_small(self._setup, self._diagnosis) else 1) + len(edits) // 48, len(edits))
        )
        places = places if _is_small(self._setup, self._diagnosis) else [draws.choice(places)]  # each costs two passes
        return {edit: [draws.choice(places)] for edit in some}

    def check_edit(
        self, results: Sequence[BatchResult], position: int, reference: Sequence[BatchResult], strategy: Strategy
    ) -> None:
        """Compare an edited row with that of a plain edited pass of its sample alone."""
        errors = self._errors(_rows(results, position), _rows(reference, 0))
        sample = results[0].batch.samples[position]
        if not (faulty := self._beyond_rounding(errors, strategy)):
            self.edit_errors[sample.index] = max([self.edit_errors.get(sample.index, 0), *errors.values()])
        elif strategy.shortcuts or not self._setup.keeps_batch:
            blame, remedy = ("a shortcut", "without") if strategy.shortcuts else ("its batch", "alone")
            reason = (
                f"The audit found that {blame} changed an edited row of {sample.id!r}, so all are computed {remedy}."
            )
            raise Misled(Caution(NO_SHORTCUTS if strategy.shortcuts else ALONE, reason))
        else:
            for variant, key in faulty:
                results[variant].findings.setdefault(key, []).append(COUPLED)

    def finish(self, engine: Engine) -> tuple[dict[int, float], list[Finding]]:
        """Check the extremes, which are known only now."""
        outcomes = {
            index: self._compare(engine, self._held[index]) for index in self._extreme_samples() & {*self._held}
        }
        errors = {index: error for index, (error, _) in outcomes.items() if error is not None}
        return errors, [finding for _, found in outcomes.values() for finding in found.values()]

    def _extreme_samples(self) -> set[int]:
        return {index for first, record, whose in [*self._extremes.values()] if record > first for index in whose}

    def _paddings(self, samples: Sequence[Sample]) -> list[Hashable]:
        """For each sample and marked input, whether it has padding before, after and among its real positions."""
        kinds: list[list[tuple[bool, ...]]] = [[] for _ in samples]
        for each in (each for each in self._setup.dry.inputs if each.is_marked):
            flags = [each.real(sample) for sample in samples]
            longest = max(map(len, flags))
            for own, sample, real in zip(kinds, samples, flags, strict=True):
                count, is_short = int(real.sum()), bool(sample.padding) and len(real) < longest
                before, after = (0, 0) if count == len(real) else each.margins(sample)
                own.append((before > 0, after > 0 or is_short, count + before + after < len(real)))
        return [("padding", *filter(any, own)) for own in kinds]

    def _measures(self, samples: Sequence[Sample]) -> Iterator[tuple[Hashable, list[float]]]:
        """Numbers for each sample, of which the largest is an extreme."""
        inputs = self._setup.dry.inputs
        for each in (each for each in inputs if each.is_marked):
            lengths = [float(each.real(sample).sum()) for sample in samples]
            yield from (((each.name, sign), [sign * length for length in lengths]) for sign in (1, -1))
        tensors = [sample.by_path for sample in samples]
        for path, first in tensors[0].items():
            is_plain = isinstance(first, Tensor) and first.layout == torch.strided and not first.is_complex()
            if is_plain and all(each[path].numel() for each in tensors) and all(path != e.marker for e in inputs):
                for sign, end in ((1, Tensor.max), (-1, Tensor.min))[: 1 + first.is_floating_point()]:
                    ends = (sign * float(end(each[path])) for each in tensors)
                    yield (path, sign), [math.inf if math.isnan(value) else value for value in ends]

    def _on_new_path(self, result: BatchResult) -> set[int]:
        """Where one shape of batch has several ways through the model, some of a batch may be taken the wrong one."""
        samples = result.batch.samples
        if not self._is_auto or result.path is None:
            return set()
        kinds = frozenset(self._paddings(samples))
        paths = self._paths.setdefault((kinds, len(samples) > 1), [result.path])
        if result.path == paths[0] or (result.path in paths and (len(samples) == 1 or samples[0].padding)):
            return set()
        paths += [result.path] if result.path not in paths else []
        values = next((values for _, values in self._measures(samples) if min(values) < max(values)), [0.0])
        return {samples[values.index(end(values))].index for end in (max, min)}

    def _compare(self, engine: Engine, claim: _Claim) -> tuple[float | None, dict[tuple[int, Key], Finding]]:
        """The largest error, or None if nothing could be compared; and the warnings for what cannot be mended."""
        strategy, sample = claim.strategy, claim.sample
        if claim.rows.keys() <= self._unrepeatable and claim.rows:
            return None, {}
        if len(claim.batch) == 1 and not strategy.has_shortcuts:
            return 0.0, {}
        is_whole = sample.index in self._firsts or not self._is_auto
        plain = (
            replace(strategy, shortcuts=False)
            if is_whole
            else replace(strategy, rewrites=None, head=None, tail=frozenset())
        )
        predicted = None if claim.predicted is None else claim.predicted[claim.position, None]
        with contents_kept(self._setup.dry.hook_variables):
            try:
                reference = _rows(engine.run([sample], plain, predicted), 0)
            except HookrunError:
                raise
            except Exception:  # as for a sequence too short for the model, which gives it no reference
                return None, {}
            errors = self._errors(claim.rows, reference)
            for shake in range(1, _SHAKES + 1):
                gradients = [at for at in self._beyond_rounding(errors, strategy) if at[1].kind in GRADIENT_KINDS]
                if not gradients or self._diagnosis.batching.data_dependent:  # a shake may take another branch
                    break
                shaken = engine.batch([sample], plain.strips).map_inputs(partial(_shaken, shake))
                noise = self._errors(_rows(engine.run_batch(shaken, plain, predicted), 0), reference)
                errors |= {at: 0.0 for at in gradients if errors[at] < 4 * noise.get(at, 0) < math.inf}
            faulty = self._beyond_rounding(errors, strategy)
            found = self._explain(engine, claim, reference, faulty) if faulty else {}
        self._unrepeatable |= found.keys()
        return max((error for at, error in errors.items() if at not in found), default=0.0), found

    def _explain(
        self, engine: Engine, claim: _Claim, reference: Rows, faulty: set[tuple[int, Key]]
    ) -> dict[tuple[int, Key], Finding]:
        """Find whether chance, a shortcut, the padding or the companions are to blame."""
        plain, position = replace(claim.strategy, shortcuts=False), claim.position
        predicted = None if claim.predicted is None else claim.predicted[position, None]

        def still_faulty(results: Sequence[BatchResult], at: int) -> set[tuple[int, Key]]:
            return faulty & self._beyond_rounding(self._errors(_rows(results, at), reference), plain)

        again = engine.run([claim.sample], replace(plain, seed_offset=1), predicted)
        found = dict.fromkeys(still_faulty(again, 0), RANDOM if again[0].drew else UNREPEATABLE)
        if not (faulty := faulty - found.keys()):
            return found
        _, key = next(at for at in reference | claim.rows if at in faulty)
        what = f"the {key.name}{f' of {key.layer}' if key.layer else ''} for {claim.sample.id!r}"
        samples = (claim.batch.stored or claim.batch).samples
        if claim.strategy.has_shortcuts and not still_faulty(engine.run(samples, plain, claim.predicted), position):
            reason = f"The audit found that a shortcut for speed changed {what}, so every row is computed without."
            raise Misled(Caution(NO_SHORTCUTS, reason))
        padded = claim.batch.select(torch.tensor([position]))
        if self._setup.keeps_batch and not still_faulty(engine.run_batch(padded, plain, predicted), 0):
            return found | dict.fromkeys(faulty, COUPLED)
        raise Misled(Caution(ALONE, f"The audit found that its batch changed {what}, so every sample is run alone."))

    def _errors(self, ours: Rows, reference: Rows) -> dict[tuple[int, Key], float]:
        errors = {}
        for at in (ours.keys() | reference.keys()) - self._unrepeatable:
            if at not in ours or at not in reference:
                errors[at] = math.inf if at[1].group == "layers" else 0.0
            elif at[1] == _TARGET:  # a difference of logits may be as small as their rounding
                errors[at] = difference(*(torch.stack([rows[at], rows[at].new_ones(())]) for rows in (ours, reference)))
            elif (error := difference(ours[at], reference[at])) and at[1].kind in GRADIENT_KINDS and error < math.inf:
                errors[at] = error if (ours[at] - reference[at]).abs().max() > _FAINTEST_GRADIENT else 0.0
            else:
                errors[at] = error
        return errors

    def _beyond_rounding(self, errors: dict[tuple[int, Key], float], strategy: Strategy) -> set[tuple[int, Key]]:
        """Rounding flips a few ReLUs, which moves a gradient far more than it moves a value."""
        values, gradients = (0.1, 0.3) if strategy.half else (5 * self._setup.placement.rounding, 0.1)
        return {at for at, error in errors.items() if error > (gradients if at[1].kind in GRADIENT_KINDS else values)}


def _seeded_count(setup: Setup, diagnosis: Diagnosis) -> int:
    """All of a small dataset, and of a large one a few in a thousand."""
    total = len(setup.samples)
    return (4096 if _is_small(setup, diagnosis) else 256) // total + total // 500 + 1


def _is_small(setup: Setup, diagnosis: Diagnosis) -> bool:
    return setup.model_bytes < 8 << 20 and diagnosis.model.largest_bytes < 1 << 20


def _shaken(shake: int, tensor: Tensor) -> Tensor:
    """Off by a few roundings. A gradient that this moves as far as its batch did is all rounding."""
    if not tensor.is_floating_point() or tensor.layout != torch.strided:
        return tensor
    shaken = tensor + (tensor * wobble(tensor, shake) * 4 * torch.finfo(tensor.dtype).eps).to(tensor.dtype)
    return torch.where(tensor == tensor.round(), tensor, shaken)  # flags and counts stay


def _rows(results: Sequence[BatchResult], position: int) -> Rows:
    rows: Rows = {}
    for result in results:
        own = {
            key: tensor for key, tensor in result.tensors.items() if key.kind in GRADIENT_KINDS or not result.variant
        }
        rows |= {(result.variant, key): tensor.row(position).clone() for key, tensor in own.items()}
        for key, tensor in ((_SCORES, result.scores), (_TARGET, result.target)):
            rows |= {} if tensor is None else {(result.variant, key): tensor[position].clone()}
    return rows
