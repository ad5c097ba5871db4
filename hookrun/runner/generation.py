"""`generate`: the step that turns prompts into longer samples, which are then recorded like any others.

A whole pass over prompt and response must give the logits of the steps, or else its tensors would not be theirs.
"""

import inspect
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from hookrun.capturing.forward import Tap, forward
from hookrun.capturing.taps import as_wanted
from hookrun.common.records import Column, Findings, Key
from hookrun.diagnosis import Diagnosis
from hookrun.errors import BadInput, HookrunError, RunFailed, explain
from hookrun.runner.batch_result import BatchResult
from hookrun.runner.edit_plan import EditPlan
from hookrun.runner.editing import Editor
from hookrun.runner.edits import UNEDITED
from hookrun.runner.engine import Engine
from hookrun.runner.grouping import Grouping
from hookrun.runner.outputs import Computed, Output, RunRequest, sample_key
from hookrun.runner.setup import Setup
from hookrun.runner.strategy import Strategy
from hookrun.tensors import trees
from hookrun.tensors.batch import DECODER, MAIN, Batch, Sample

_CACHES = ("cache", "past_key_values")  # as versions of transformers name the argument and the output
_CLOSE_CALL = 2e-5  # of the logits' size: a batch's rounding could decide between two tokens that are nearer than this


@dataclass(frozen=True, kw_only=True)
class Responses(Output):
    """`samples/response`."""

    @classmethod
    def asked_by(cls, run: RunRequest) -> Iterable[Self]:
        return [cls()] if run.config.generate.max_new_tokens else []

    def check(self, setup: Setup, diagnosis: Diagnosis) -> Findings:
        facts, tokenizer = diagnosis.targets[0], setup.model.input_spec.tokenizer
        if facts.readout.logits is None or (facts.classes or 0) < tokenizer.vocab_size:
            raise BadInput(f"generate needs a language model, and {setup.model.name} gives no logits for its tokens.")
        if "token" not in facts.readout.layouts[facts.readout.logits].axes.names:
            raise BadInput(
                f"generate checks each step against the logits of every position, and {setup.model.name} gives those "
                "of the last alone. Have its forward return them all."
            )
        if diagnosis.batching.random or diagnosis.batching.coupled:
            raise BadInput(
                "generate needs a model that gives a text the same values each time, so that those recorded are those "
                "that chose the response. This one draws random numbers or mixes its samples. Use modes.eval=true."
            )
        return {}

    def compute(self, result: BatchResult, engine: Engine) -> Mapping[Key, Computed | Column]:
        texts = map(engine.setup.samples.encoder.decode, (sample.response or [] for sample in result.batch.samples))
        return {sample_key("response"): Column(np.array([*texts], object))}


class _Way(NamedTuple):
    together: bool
    cached: bool


@dataclass
class _Draft:
    """One sample's response so far."""

    prompt: Sample
    chance: torch.Generator  # on the CPU and seeded by sample, so that neither the device nor the batch matters
    tokens: list[int] = field(default_factory=list)
    marks: list[Tensor] = field(default_factory=list)  # of each step's logits
    had_close_call: bool = False
    is_done: bool = False


class Generation:
    """Generates under the one edit that such a pass has, if any."""

    def __init__(self, engine: Engine, grouping: Grouping, edits: EditPlan) -> None:
        self._engine, self._grouping, self._edits, setup = engine, grouping, edits, engine.setup
        self._edit = next(iter(edits.edits), UNEDITED)
        self._settings, self._samples, model = setup.config.generate, setup.samples, engine.layers.model
        self._parameters = inspect.signature(model.forward).parameters
        declared = getattr(model, "generation_config", None)
        ends = getattr(declared, "eos_token_id", None)
        ends = setup.model.input_spec.tokenizer.eos_token_id if ends is None else ends
        self._ends = set(ends) if isinstance(ends, list) else {ends}
        self._has_decoder = "decoder_input_ids" in setup.examples[0].kwargs
        self._first = getattr(declared, "forced_bos_token_id", None) if self._has_decoder else None
        self._sequence = DECODER if self._has_decoder else MAIN
        self._cache = next((name for name in _CACHES if name in self._parameters), "")
        readout = engine.diagnosis.targets[0].readout
        self._adds_tokens = bool(readout.layouts[readout.logits or ""].axes.follow("other"))  # as a soft prompt does
        # A frozen layer needs the unedited values of each new token too.
        caches = bool(self._cache and setup.examples[0].padding and not self._edit.frozen) and not self._adds_tokens
        self._ways = [_Way(together, cached) for cached in (True, False)[not caches :] for together in (True, False)]
        self._failed = setup.once(Generation, set[_Way])
        self._most = self._settings.max_new_tokens or 0

    def rehearse(self) -> None:
        """Two steps on the first sample, so that a model that cannot generate is refused before any work is done."""
        self._most = min(self._most, 2)
        self.responded([self._samples.load(self._engine.setup.examples[0].index)])

    def responded(self, prompts: Sequence[Sample]) -> list[list[Sample]]:
        """The prompts with their responses, in batches. A way that fails is not tried again."""
        for way in [*(way for way in self._ways[:-1] if way not in self._failed), self._ways[-1]]:
            try:
                if (batches := self._checked(self._drafts(prompts, way))) is not None:
                    return batches
                failure: HookrunError = BadInput(
                    f"Given prompt and response at once, {self._engine.setup.model.name} has other values for "
                    f"{prompts[0].id!r} than it had while generating, so those cannot be recorded. generate needs a "
                    "model, and an edit, under which no token changes those before it."
                )
            except HookrunError:
                raise
            except Exception as error:
                failure = RunFailed(f"While generating for {prompts[0].id!r} the model raised {explain(error)}.")
                failure.__cause__ = error
            self._failed.add(way)
        raise failure

    def _drafts(self, prompts: Sequence[Sample], way: _Way) -> list[_Draft]:
        size = self._engine.strategy.batch_limit if way.together and prompts[0].padding else 1
        drafts = []
        for start in range(0, len(prompts), size):
            drafts += self._steps(prompts[start : start + size], way.cached)
        is_exact = size == 1 or len(prompts) == 1 or self._engine.strategy.half
        return [self._steps([d.prompt], way.cached)[0] if d.had_close_call and not is_exact else d for d in drafts]

    def _steps(self, prompts: Sequence[Sample], cached: bool) -> list[_Draft]:
        seeds = (zlib.crc32(f"generate {self._engine.seed} {each.id}".encode(errors="replace")) for each in prompts)
        drafts = [_Draft(each, torch.Generator().manual_seed(seed)) for each, seed in zip(prompts, seeds, strict=True)]
        first = batch = self._whole(drafts)
        output = None
        for step in range(self._most):
            if step:
                batch = self._next(first, drafts, step, output) if cached else self._whole(drafts)
            last = batch.masks[self._sequence].sum(1, keepdim=True) - 1
            logits, output = self._logits(batch, last, cached)
            self._choose(drafts, logits[:, 0].cpu())
            if all(draft.is_done for draft in drafts):
                break
        return drafts

    def _whole(self, drafts: Sequence[_Draft]) -> Batch:
        return self._engine.batch([self._samples.with_response(draft.prompt, draft.tokens) for draft in drafts])

    def _next(self, first: Batch, drafts: Sequence[_Draft], step: int, output: Any) -> Batch:
        """The newest token of each sample. In the cache they follow the prompts' padding, which stays masked."""
        mask = first.kwargs[DECODER if self._has_decoder else "attention_mask"]
        ids = mask.new_tensor([draft.tokens[-1:] for draft in drafts])
        longer, before = torch.cat([mask, mask.new_ones(len(mask), step)], 1), mask.sum(1, keepdim=True) + step - 1
        if self._has_decoder:
            kwargs = {"attention_mask": first.kwargs["attention_mask"], "decoder_input_ids": ids, DECODER: longer}
            kwargs["encoder_outputs"] = (output["encoder_last_hidden_state"],)
        else:
            kwargs = {name: tensor.gather(1, before - step) for name, tensor in first.kwargs.items()}
            kwargs |= {"input_ids": ids, "attention_mask": longer}
            kwargs |= {"position_ids": before} if "position_ids" in self._parameters else {}
        samples = [
            replace(each, cached=count) for each, count in zip(first.samples, before[:, 0].tolist(), strict=True)
        ]
        masks = {**first.masks, self._sequence: torch.ones_like(ids, dtype=torch.bool)}
        return Batch(samples, (), kwargs | {self._cache: output[self._cache]}, first.labels, masks)

    def _logits(self, batch: Batch, places: Tensor, cached: bool) -> tuple[Tensor, Any]:
        """(sample, place, token) for `places` of shape (sample, place), and the model's output."""
        engine, strategy, options = self._engine, replace(self._engine.strategy, head=None), dict[str, Any]()
        taps = engine.taps(batch, strategy, *self._edit_taps(batch, strategy), fuses=False)
        if "logits_to_keep" in self._parameters and not self._edits_head(taps) and not self._adds_tokens:
            options["logits_to_keep"], places = places.unique(return_inverse=True)
        if cached:
            options["use_cache"] = True
        with engine.running(batch, graph=False), engine.placement.autocast(strategy.half):
            output = forward(engine.layers, replace(batch, kwargs=batch.kwargs | options), taps).output
        logits = trees.leaves(output)[engine.diagnosis.targets[0].readout.logits or ""].detach()
        if self._adds_tokens:
            logits = logits[:, -batch.masks[self._sequence].shape[1] :]
        return logits[torch.arange(len(batch), device=places.device)[:, None], places].float(), output

    def _edit_taps(self, batch: Batch, strategy: Strategy) -> list[Tap]:
        edit, base = self._edit, [BatchResult(batch, 0, {}, None, None)]
        if batch.samples[0].cached:  # patches are of the prompt, which the cache holds by now
            edit = replace(edit, changes=tuple(change for change in edit.changes if change.kind != "patch"))
        if not edit.changes:
            return []
        if edit.frozen or edit.source:
            base = self._engine.run_batch(batch, strategy, wanted=as_wanted(edit.sites()))
        return Editor(self._engine, base, strategy, self._edits.sources).taps([edit], [{}])

    def _edits_head(self, taps: Sequence[Tap]) -> bool:
        """Whether a tap lies after the model's body, where it needs every position."""
        layers = self._engine.layers
        body = {*getattr(layers.model, "base_model", layers.model).modules()} - {layers.model}
        return any(layers[name] not in body for tap in taps for name in tap.at)

    def _choose(self, drafts: Sequence[_Draft], logits: Tensor) -> None:
        temperature = self._settings.temperature
        for draft, own in zip(drafts, logits, strict=True):
            if draft.is_done:
                continue
            if own.isnan().any():
                raise RunFailed(f"While generating for {draft.prompt.id!r} the model's logits hold a NaN.")
            scores = own.double()
            if temperature:  # the largest of logits plus Gumbel noise is a draw from their softmax
                scores = scores - temperature * torch.empty_like(scores).exponential_(generator=draft.chance).log()
            (best, second), (token, _) = (part.tolist() for part in scores.topk(2))
            token = token if draft.tokens or self._first is None else self._first
            draft.had_close_call |= best - second <= _CLOSE_CALL * (1 + abs(best))
            draft.tokens.append(token)
            draft.marks.append(_marks(own, torch.tensor(token)))
            draft.is_done = token in self._ends

    def _checked(self, drafts: Sequence[_Draft]) -> list[list[Sample]] | None:
        """The finished samples in batches, if a whole pass over each gives the logits that its steps had."""
        by_index = {draft.prompt.index: draft for draft in drafts}
        batches = self._grouping.batches([self._samples.with_response(d.prompt, d.tokens) for d in drafts])
        tolerance = 0.1 if self._engine.strategy.half else 10 * self._engine.placement.rounding
        limit = self._engine.strategy.batch_limit
        for samples in (each[start : start + limit] for each in batches for start in range(0, len(each), limit)):
            batch, own = self._engine.batch(samples), [by_index[sample.index] for sample in samples]
            ends = batch.masks[self._sequence].sum(1, keepdim=True) - 2
            back = torch.arange(max(len(draft.tokens) for draft in own), device=ends.device).flip(0)
            logits = self._logits(batch, (ends - back).clamp(min=0), cached=False)[0].cpu()
            for draft, rows in zip(own, logits, strict=True):
                steps, whole = torch.stack(draft.marks), _marks(rows[-len(draft.tokens) :], torch.tensor(draft.tokens))
                if not (steps - whole).abs().max() <= tolerance * steps.abs().max():
                    return None
        return batches


def _marks(logits: Tensor, tokens: Tensor) -> Tensor:
    """A few numbers that any change to a step's logits would move: the chosen one's, and some from all over."""
    spread = logits[..., :: max(logits.shape[-1] // 32, 1)].nan_to_num(0, 0, 0)
    return torch.cat([logits.gather(-1, tokens[..., None]), spread], -1)
