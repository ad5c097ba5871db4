"""Shortcuts that change the speed and nothing else. Each is tried on the examples, and none follows from a timing."""

import platform
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import torch

from hookrun.capturing.rewrites import RewriteOptions, Rewrites
from hookrun.capturing.tail import FindTail
from hookrun.common.records import GRADIENT_KINDS
from hookrun.diagnosis import Diagnosis
from hookrun.diagnosis.dry import difference
from hookrun.errors import HookrunError
from hookrun.runner.batch_result import BatchResult
from hookrun.runner.engine import Engine
from hookrun.runner.setup import Setup
from hookrun.tensors import positions
from hookrun.tensors.words import token_axis

WORTH_REWRITING = 1 << 15  # bytes in a sample's largest tensor; below this the mode costs more than it saves
_WIDE_HEAD = 32  # classes, below which a head costs next to nothing
_LARGEST_TO_COPY = 2 << 30  # bytes of weights
_LARGEST_FOR_WINOGRAD = 256 << 20  # whose form of a weight is four times as large


def choose_rewrites(engine: Engine, plain: Sequence[BatchResult]) -> RewriteOptions | None:
    """The boldest rewrites under which the first example's tensors stay within rounding of the model's own."""
    for options in _candidates(engine.diagnosis, engine.setup):
        try:
            rewrites = replace(planned_rewrites(engine, options), fewest_tiles=0)  # a lone sample tries them all
            tried = engine.run(engine.first_samples, replace(engine.strategy, rewrites=rewrites))
            if rewrites.describe() and _is_close(tried, plain, engine):
                return options
        except HookrunError:
            raise
        except Exception:  # such as `view` on a channels-last tensor
            pass
        engine.setup.derived.pop(options, None)
    return None


def planned_rewrites(engine: Engine, options: RewriteOptions) -> Rewrites:
    """Planned on another example than the one that they are tried on, and kept for as long as the model is."""

    def plan() -> Rewrites:
        rewrites, others = Rewrites(options), engine.setup.examples[-len(engine.first_samples) :]
        engine.run(others, replace(engine.strategy, half=False), taps=[rewrites.planner()])
        if engine.diagnosis.batching.data_dependent:  # what follows a layer may then differ from batch to batch
            rewrites.keep_operations_apart()
        return rewrites

    return engine.setup.once(options, plan)


def may_rewrite(setup: Setup, diagnosis: Diagnosis) -> bool:
    config, repairs = setup.config, diagnosis.repairs
    if setup.placement.is_narrow:
        return False
    if config.modes.fast_path != "auto" or config.precision == "float64" or not config.modes.eval:
        return False
    if diagnosis.batching.random or diagnosis.batching.keeps_state or repairs.keep_graph or repairs.force_grad:
        return False
    return diagnosis.model.largest_bytes >= WORTH_REWRITING and setup.model_bytes <= _LARGEST_TO_COPY


def _candidates(diagnosis: Diagnosis, setup: Setup) -> Iterator[RewriteOptions]:
    if not may_rewrite(setup, diagnosis):
        return
    device = setup.placement.device.type
    onednn = device == "cpu" and torch.backends.mkldnn.is_available() and platform.machine() in ("x86_64", "AMD64")
    linear = onednn and _mkl_is_slow()
    if device == "cpu" or (device == "cuda" and setup.placement.half):
        winograd = onednn and not linear and setup.model_bytes <= _LARGEST_FOR_WINOGRAD  # its products are MKL's
        yield RewriteOptions(channels_last=True, onednn_convolutions=onednn, onednn_linear=linear, winograd=winograd)
    yield RewriteOptions(onednn_linear=linear)


def _mkl_is_slow() -> bool:
    """torch multiplies float32 matrices with MKL, which leaves AVX-512 unused on AMD. Without that it beats oneDNN."""
    return torch.backends.cpu.get_cpu_capability() == "AVX512" and _is_amd()


def _is_amd() -> bool:
    with suppress(OSError), Path("/proc/cpuinfo").open() as description:
        return "AuthenticAMD" in description.read(256)
    return "AuthenticAMD" in platform.processor()


def distances(ours: Sequence[BatchResult], theirs: Sequence[BatchResult]) -> dict[str, float]:
    """The largest relative difference among the gradients, and among the other tensors."""
    found = {"values": 0.0, "gradients": 0.0}
    for one, other in zip(ours, theirs, strict=True):
        if one.tensors.keys() != other.tensors.keys():
            found["values"] = float("inf")
        for key in one.tensors.keys() & other.tensors.keys():
            group = "gradients" if key.kind in GRADIENT_KINDS else "values"
            found[group] = max(found[group], difference(one.tensors[key].tensor, other.tensors[key].tensor))
        if one.scores is not None and other.scores is not None:
            found["values"] = max(found["values"], difference(one.scores, other.scores))
    return found


def _is_close(ours: Sequence[BatchResult], theirs: Sequence[BatchResult], engine: Engine) -> bool:
    """A flipped ReLU moves a gradient far more than rounding moves anything else."""
    errors = distances(ours, theirs)
    return errors["values"] <= engine.placement.rounding and errors["gradients"] <= 1e-2


class LastToken:
    """The shortcuts for a text that is read at its last token. They share one plain pass of two examples."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._diagnosis = engine, engine.diagnosis
        self._samples = engine.setup.examples[-2:] if engine.strategy.batch_limit > 1 else engine.first_samples

    @cached_property
    def _plain(self) -> tuple[list[BatchResult], FindTail | None]:
        finder = FindTail(end) if (end := self._diagnosis.stop_after) else None
        whole = replace(self._engine.strategy, shortcuts=False, stop_after=None)
        return self._engine.run(self._samples, whole, taps=[finder] if finder else []), finder

    def only_head_follows(self) -> bool:
        """Whether a language model's pass would stop after its last block, where predictions cost next to nothing."""
        readout = self._diagnosis.targets[0].readout
        layout = readout.layouts.get(readout.logits or "")
        if self._engine.strategy.stop_after is None or layout is None or "token" not in layout.axes.names:
            return False
        with suppress(Exception):
            return (finder := self._plain[1]) is not None and not finder.mixes_later
        return False

    def head(self) -> str | None:
        """A language model's head, if it is read at one position, and gives the same there when it gets no other."""
        engine, head = self._engine, self._diagnosis.model.last_leaf
        if head is None or engine.setup.config.modes.fast_path != "auto" or engine.strategy.stop_after:
            return None
        for readout in (facts.readout for facts in self._diagnosis.targets):
            layout = readout.layouts.get(readout.logits or "")
            is_wide = layout and layout.axes.names == ("token", "feature") and layout.row_shape[1] >= _WIDE_HEAD
            if not is_wide or readout.source[1] is not None or readout.is_continued:
                return None
        around = (kind for layer in engine.layers.ancestors(head) for kind in engine.wanted.get(layer, ()))
        if head in engine.wanted or {"activation", "gradient"}.intersection(around):
            return None
        with suppress(Exception):  # such as a head that takes other arguments
            if _is_close(engine.run(self._samples, replace(engine.strategy, head=head)), self._plain[0], engine):
                return head
        return None

    def tail(self) -> frozenset[str]:
        """For a pass that stores only each text's last position: the weights that are needed at no other."""
        engine, diagnosis, samples = self._engine, self._diagnosis, self._samples
        over_tokens = all(token_axis(facts.layout.axes) is not None for facts in diagnosis.tensors.values())
        if not over_tokens or not may_rewrite(engine.setup, diagnosis) or engine.strategy.batch_limit < 2:
            return frozenset()
        with suppress(Exception):
            (plain, *_), finder = self._plain
            weights = finder.weights if finder else frozenset()
            ours = engine.run(samples, replace(engine.strategy, reads_last=True, tail=weights))[0].tensors
            theirs = {key: positions.narrowed(rows, "last", samples) for key, rows in plain.tensors.items()}
            errors = (
                difference(ours[key].row(at), theirs[key].row(at)) for key in theirs for at in range(len(samples))
            )
            if max(errors) <= engine.placement.rounding:
                return weights
        return frozenset()
