"""Choices that change the speed and nothing else. Each follows from the model and the machine, never from a timing."""

import copy
import math
import multiprocessing
import platform
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import TypeVar

import torch

from hookrun.capturing.forward import Calls
from hookrun.capturing.hooks import installed_hooks
from hookrun.capturing.layers import Layers
from hookrun.capturing.rewrites import RewriteOptions, Rewrites
from hookrun.capturing.tail import FindTail
from hookrun.capturing.taps import Wanted
from hookrun.common.records import GRADIENT_KINDS
from hookrun.common.schema import Config
from hookrun.diagnosis import Diagnosis
from hookrun.diagnosis.dry import difference
from hookrun.errors import HookrunError
from hookrun.runner import machine
from hookrun.runner.batch_result import BatchResult
from hookrun.runner.engine import Engine
from hookrun.runner.grouping import Grouping, length
from hookrun.runner.setup import Setup
from hookrun.tensors.seeding import seeded
from hookrun.tensors.words import token_axis

Item = TypeVar("Item")
Result = TypeVar("Result")

REPLICAS = 2
_WORTH_REWRITING = 1 << 15  # bytes in a sample's largest tensor; below this the mode costs more than it saves
_WORTH_FORKING = 128  # samples
_WIDE_HEAD = 32  # classes, below which a head costs next to nothing
_LARGEST_TO_COPY = 2 << 30  # bytes of weights
_CPU_BATCH_BYTES = 32 << 20  # of the largest tensor, for every two cores
_GPU_BATCH_BYTES = 192 << 20
_STORED_BATCH_BYTES = 128 << 20
_CPU_TOKENS, _CPU_TOKEN_BYTES = 1024, 256 << 20  # a batch of sequences and its largest tensor, for every two cores
_GPU_TOKENS = 16384, 2 << 30


def choose_rewrites(engine: Engine, plain: Sequence[BatchResult]) -> RewriteOptions | None:
    """The boldest rewrites under which the first example's tensors stay within rounding of the model's own."""
    for options in _candidates(engine.diagnosis, engine.setup):
        try:
            rewrites = planned_rewrites(engine, options)
            errors = distances(engine.run(engine.first_samples, replace(engine.strategy, rewrites=rewrites)), plain)
        except HookrunError:
            raise
        except Exception:  # such as `view` on a channels-last tensor
            errors = {}
        # A flipped ReLU moves a gradient far more than rounding moves anything else.
        is_close = errors and errors["values"] <= engine.placement.rounding and errors["gradients"] <= 1e-2
        if is_close and rewrites.describe():
            return options
        engine.setup.derived.pop(options, None)
    return None


def planned_rewrites(engine: Engine, options: RewriteOptions) -> Rewrites:
    """Planned on another example than the one that they are tried on, and kept for as long as the model is."""
    if options not in engine.setup.derived:
        rewrites = Rewrites(options)
        others = engine.setup.examples[-len(engine.first_samples) :]
        engine.run(others, replace(engine.strategy, half=False), taps=[rewrites.planner()])
        if engine.diagnosis.batching.data_dependent:  # what follows a layer may then differ from batch to batch
            rewrites.keep_operations_apart()
        engine.setup.derived[options] = rewrites
    planned: Rewrites = engine.setup.derived[options]
    return planned


def may_rewrite(setup: Setup, diagnosis: Diagnosis) -> bool:
    config, repairs = setup.config, diagnosis.repairs
    if setup.placement.is_narrow:
        return False
    if config.modes.fast_path != "auto" or config.precision == "float64" or not config.modes.eval:
        return False
    if diagnosis.batching.random or diagnosis.batching.keeps_state or repairs.keep_graph or repairs.force_grad:
        return False
    return diagnosis.model.largest_bytes >= _WORTH_REWRITING and setup.model_bytes <= _LARGEST_TO_COPY


def _candidates(diagnosis: Diagnosis, setup: Setup) -> Iterator[RewriteOptions]:
    if not may_rewrite(setup, diagnosis):
        return
    device = setup.placement.device.type
    onednn = device == "cpu" and torch.backends.mkldnn.is_available() and platform.machine() in ("x86_64", "AMD64")
    if device == "cpu" or (device == "cuda" and setup.placement.half):
        yield RewriteOptions(channels_last=True, onednn_convolutions=onednn, onednn_linear=onednn and _mkl_is_slow())
    yield RewriteOptions(channels_last=False, onednn_convolutions=False, onednn_linear=onednn and _mkl_is_slow())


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


def batch_size(setup: Setup, diagnosis: Diagnosis, stored_bytes: int) -> int:
    config, batching = setup.config, diagnosis.batching
    if isinstance(config.batch_size, int):
        return config.batch_size
    if batching.coupled and config.modes.eval and batching.accepts_batch_of_one:
        return 1
    if batching.coupled or batching.random:  # the values depend on it, so the machine must not decide
        return 32
    on_cpu = setup.placement.device.type == "cpu"
    budget = _CPU_BATCH_BYTES * max(machine.usable_cores() // 2, 1) if on_cpu else _GPU_BATCH_BYTES
    fitting = min(budget // max(diagnosis.model.largest_bytes, 1), _STORED_BATCH_BYTES // max(stored_bytes, 1), 256)
    if on_cpu and diagnosis.model.largest_bytes >= _WORTH_REWRITING:
        fitting = min(fitting, 4 * machine.usable_cores())
    if setup.examples[0].padding:  # the examples may be the shortest texts, and padding is wasted work
        fitting = min(fitting, 16 if on_cpu else 64)
    return max(1 << max(fitting.bit_length() - 1, 0), 1 if batching.accepts_batch_of_one else 2)


def grouping(setup: Setup, diagnosis: Diagnosis, size: int, stored_bytes: int, wanted: Wanted) -> Grouping:
    """Sequences are sorted by length, unless their order could show in the values. `stored_bytes` are the example's."""
    example, batching = setup.examples[0], diagnosis.batching
    is_sequence = bool(example.padding) or example.token_ids is not None
    if not is_sequence or batching.coupled or batching.random or not batching.accepts_batch_of_one:
        return Grouping(size, accepts_one=batching.accepts_batch_of_one)
    if setup.config.batch_size != "auto":
        return Grouping(size, sorts=size > 1)
    cores, own = max(machine.usable_cores() // 2, 1), max(length(example), 1)
    tokens, memory = (
        (cores * _CPU_TOKENS, cores * _CPU_TOKEN_BYTES) if setup.placement.device.type == "cpu" else _GPU_TOKENS
    )
    fitting = own * min(memory / max(diagnosis.model.largest_bytes, 1), _STORED_BATCH_BYTES / max(stored_bytes, 1))
    maps = [diagnosis.tensors[key].layout.row_shape for layer in wanted for key in diagnosis.keys(layer, "attention")]
    heads = sum(math.prod(shape[:-2]) for shape in maps)
    return Grouping(
        size, True, max(min(tokens, int(fitting)), 1), _STORED_BATCH_BYTES // (4 * heads) if heads else None
    )


def workers(config: Config) -> int:
    asked = config.workers
    return asked if isinstance(asked, int) else min(machine.usable_cores(), 16)


def processes(setup: Setup, count: int) -> int:
    """For the user's own loading code. Two could share a file's position, so only the user asks for more than one."""
    if not setup.samples.runs_user_code or setup.samples.holds == "text" or sys.platform != "linux":
        return 0
    if multiprocessing.current_process().daemon:  # which may have no children
        return 0
    asked = setup.config.workers
    return asked if isinstance(asked, int) else int(count >= _WORTH_FORKING)


def suits_replicas(setup: Setup, diagnosis: Diagnosis) -> bool:
    """Only a library's model is known to keep no state outside its modules, which two threads would then share."""
    from_library = setup.model.provenance.get("source") in ("timm", "torchvision", "hf")
    runs_foreign_code = (
        setup.config.model.trust_remote_code or setup.samples.runs_user_code or bool(installed_hooks(setup.layers))
    )
    on_cpu = setup.placement.device.type == "cpu"
    changes_shared = diagnosis.repairs.copy_saved or (diagnosis.needs_graph and bool(diagnosis.repairs.several))
    return on_cpu and from_library and not runs_foreign_code and not changes_shared


def on_replicas(
    engine: Engine, work: Callable[[Engine, Item], Result], items: Iterable[Item]
) -> Generator[Result, None, None]:
    """`work` on each item, in order, two at once and each on half of the cores.

    Threads that share one operation wait for each other after it, and for longer when decoding takes a core from one.
    If `items` raises, the results that were under way come first.
    """
    own, stopping = threading.local(), threading.Event()
    spare = [engine.replica(_sharing_weights(engine.layers), stopping) for _ in range(REPLICAS)]

    def run(item: Item) -> Result:
        if not hasattr(own, "engine"):
            own.engine = spare.pop()
        return work(own.engine, item)

    waiting: deque[Future[Result]] = deque()
    with ExitStack() as stack:
        # The replicas set and reset torch's global state in no order, so it is held for them here.
        stack.enter_context(seeded(engine.seed))
        stack.enter_context(engine.diagnosis.repairs.attached(Calls(engine.layers, [])))
        stack.callback(torch.set_num_threads, threads := torch.get_num_threads())
        torch.set_num_threads(threads // REPLICAS)
        pool = ThreadPoolExecutor(REPLICAS, "hookrun-replica")
        stack.callback(pool.shutdown, cancel_futures=True)
        stack.callback(stopping.set)
        remaining, failure = iter(items), None
        while True:
            try:
                waiting.append(pool.submit(run, next(remaining)))
            except StopIteration:
                break
            except Exception as error:
                failure = error
                break
            if len(waiting) > REPLICAS:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
        if failure:
            raise failure


def _sharing_weights(layers: Layers) -> Layers:
    """Each replica puts hooks on modules of its own."""
    model = layers.model
    return Layers(copy.deepcopy(model, {id(tensor): tensor for tensor in chain(model.parameters(), model.buffers())}))


def only_head_follows(engine: Engine) -> bool:
    """Whether a language model's pass would stop after its last block, where its predictions cost next to nothing."""
    end, readout = engine.strategy.stop_after, engine.diagnosis.targets[0].readout
    layout = readout.layouts.get(readout.logits or "")
    if end is None or layout is None or "token" not in layout.axes.names:
        return False
    engine.run(engine.first_samples, replace(engine.strategy, shortcuts=False), taps=[finder := FindTail(end)])
    return not finder.mixes_later


def choose_head(engine: Engine, plain: Sequence[BatchResult]) -> str | None:
    """A language model's head, if it is read at one position, and gives the same there when it gets no other."""
    diagnosis, model, head = engine.diagnosis, engine.layers, engine.diagnosis.model.last_leaf
    if head is None or engine.setup.config.modes.fast_path != "auto" or engine.strategy.stop_after:
        return None
    for facts in diagnosis.targets:
        layout = facts.readout.layouts.get(facts.readout.logits or "")
        is_wide = layout and layout.axes.names == ("token", "feature") and layout.row_shape[1] >= _WIDE_HEAD
        if not is_wide or facts.readout.source[1] is not None or facts.readout.is_continued:
            return None
    outer = model.ancestors(head)
    if head in engine.wanted or any({"activation", "gradient"} & {*engine.wanted.get(layer, ())} for layer in outer):
        return None
    samples = engine.setup.examples[-2:] if engine.strategy.batch_limit > 1 else engine.first_samples
    with suppress(Exception):  # such as a head that takes other arguments
        whole = plain if samples is engine.first_samples else engine.run(samples, engine.strategy)
        errors = distances(engine.run(samples, replace(engine.strategy, head=head)), whole)
        return head if errors["values"] <= engine.placement.rounding and errors["gradients"] <= 1e-2 else None
    return None


def choose_tail(engine: Engine) -> frozenset[str]:
    """For a pass that stores only each text's last position: the weights that are needed at no other."""
    diagnosis, setup, end = engine.diagnosis, engine.setup, engine.diagnosis.stop_after
    over_tokens = all(token_axis(facts.layout.axes) is not None for facts in diagnosis.tensors.values())
    if end is None or not over_tokens or not may_rewrite(setup, diagnosis) or engine.strategy.batch_limit < 2:
        return frozenset()
    samples, finder, plain = setup.examples[-2:], FindTail(end), replace(engine.strategy, reads_last=True)
    with suppress(Exception):
        theirs = engine.run(samples, replace(plain, shortcuts=False), taps=[finder])[0].tensors
        ours = engine.run(samples, replace(plain, tail=finder.weights))[0].tensors
        errors = [difference(ours[key].row(at), theirs[key].row(at)) for key in theirs for at in range(len(samples))]
        return finder.weights if max(errors) <= engine.placement.rounding else frozenset()
    return frozenset()
