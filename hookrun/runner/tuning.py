"""Choices that change the speed and nothing else. Each follows from the model and the machine, never from a timing."""

import platform
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import torch

from hookrun.attribution.methods import Method
from hookrun.capturing.hooks import installed_hooks
from hookrun.capturing.rewrites import Rewrites
from hookrun.common.messages import log
from hookrun.common.records import GRADIENT_KINDS
from hookrun.common.schema import Config
from hookrun.diagnosis import Diagnosis
from hookrun.diagnosis.dry import difference
from hookrun.errors import HookrunError
from hookrun.runner import machine
from hookrun.runner.bench import Bench
from hookrun.runner.engine import Engine, Outcome
from hookrun.runner.mapping import draws_curves

_WORTH_REWRITING = 1 << 15  # bytes in a sample's largest tensor; below this the mode costs more than it saves
_LARGEST_TO_COPY = 2 << 30  # bytes of weights
_CPU_BATCH_BYTES = 32 << 20  # of the largest tensor, for every two cores
_GPU_BATCH_BYTES = 192 << 20
_STORED_BATCH_BYTES = 128 << 20


def plain_example(engine: Engine, bench: Bench) -> Outcome:
    """The first example's tensors in full precision, with no rewrite."""
    with engine.in_full_precision():
        return next(engine.record(bench.dry.examples[: 1 if engine.diagnosis.runs_alone else 2]))


def set_rewrites(engine: Engine, bench: Bench, plain: Outcome) -> None:
    """The boldest rewrites under which the example's tensors stay within rounding of the model's own."""
    for rewrites in _candidates(engine.diagnosis, bench):
        engine.rewrites = rewrites
        try:
            with engine.in_full_precision():
                engine.once(plain.batch.samples, beneath=rewrites.planner())
                if engine.diagnosis.data_dependent:  # what follows a layer may then differ from batch to batch
                    rewrites.keep_operations_apart()
                errors = _distances(engine.once(plain.batch.samples), plain)
        except HookrunError:
            raise
        except Exception:  # such as `view` on a channels-last tensor
            continue
        # A flipped ReLU moves a gradient far more than rounding moves anything else.
        if errors["values"] <= bench.placement.rounding and errors["gradients"] <= 1e-2 and rewrites.describe():
            return
    engine.rewrites = None


def _candidates(diagnosis: Diagnosis, bench: Bench) -> Iterator[Rewrites]:
    config, repairs, device = bench.config, diagnosis.repairs, bench.placement.device.type
    if config.modes.fast_path != "auto" or config.precision == "float64" or not config.modes.eval:
        return
    if diagnosis.random or repairs.keep_graph or repairs.force_grad:
        return
    if diagnosis.largest_bytes < _WORTH_REWRITING or bench.model_bytes > _LARGEST_TO_COPY:
        return
    onednn = device == "cpu" and torch.backends.mkldnn.is_available() and platform.machine() in ("x86_64", "AMD64")
    if device == "cpu" or (device == "cuda" and bench.placement.half):
        yield Rewrites(channels_last=True, onednn_convolutions=onednn, onednn_linear=onednn and _mkl_is_slow())
    yield Rewrites(channels_last=False, onednn_convolutions=False, onednn_linear=onednn and _mkl_is_slow())


def _mkl_is_slow() -> bool:
    """torch multiplies float32 matrices with MKL, which leaves AVX-512 unused on AMD. Without that it beats oneDNN."""
    return torch.backends.cpu.get_cpu_capability() == "AVX512" and _is_amd()


def _is_amd() -> bool:
    with suppress(OSError), Path("/proc/cpuinfo").open() as description:
        return "AuthenticAMD" in description.read(256)
    return "AuthenticAMD" in platform.processor()


def suits_lanes(bench: Bench, diagnosis: Diagnosis, methods: Iterable[Method]) -> bool:
    """Only a library's model is known to keep no state outside its modules, which two threads would then share."""
    config = bench.config
    from_library = bench.loaded.provenance.get("source") in ("timm", "torchvision", "hf")
    borrowed_code = (
        config.model.trust_remote_code or bench.samples.runs_user_code or bool(installed_hooks(bench.layers))
    )
    swaps_state = "randomization" in config.metrics or any(method.hooks_model for method in methods)
    on_cpu = bench.placement.device.type == "cpu"
    return on_cpu and from_library and not (borrowed_code or swaps_state or diagnosis.repairs.copy_saved)


def _distances(ours: Outcome, theirs: Outcome) -> dict[str, float]:
    """The largest relative difference among the gradients, and among the other tensors."""
    found = {"values": 0.0 if ours.rows.keys() == theirs.rows.keys() else float("inf"), "gradients": 0.0}
    for key in ours.rows.keys() & theirs.rows.keys():
        group = "gradients" if key.kind in GRADIENT_KINDS else "values"
        found[group] = max(found[group], difference(ours.rows[key].tensor, theirs.rows[key].tensor))
    if ours.scores is not None and theirs.scores is not None:
        found["values"] = max(found["values"], difference(ours.scores, theirs.scores))
    return found


def half_precision_error(engine: Engine, plain: Outcome) -> dict[str, float]:
    errors = _distances(engine.once(plain.batch.samples, plain.predicted), plain)
    gradients = f" and gradients by {errors['gradients']:.1%}" if engine.diagnosis.needs_graph else ""
    log.info("On the first sample, half precision moves activations by %s%s.", f"{errors['values']:.1%}", gradients)
    return errors


def batch_size(bench: Bench, diagnosis: Diagnosis, stored_bytes: int) -> int:
    config = bench.config
    if isinstance(config.batch_size, int):
        return config.batch_size
    if diagnosis.coupled and config.modes.eval and diagnosis.runs_alone:
        return 1
    if diagnosis.coupled or diagnosis.random:  # the values depend on it, so the machine must not decide
        return 32
    on_cpu = bench.placement.device.type == "cpu"
    budget = _CPU_BATCH_BYTES * max(machine.usable_cores() // 2, 1) if on_cpu else _GPU_BATCH_BYTES
    fitting = min(budget // max(diagnosis.largest_bytes, 1), _STORED_BATCH_BYTES // max(stored_bytes, 1), 256)
    if on_cpu and diagnosis.largest_bytes >= _WORTH_REWRITING:
        fitting = min(fitting, 4 * machine.usable_cores())
    if bench.dry.examples[0].padding:  # the examples may be the shortest texts, and padding is wasted work
        fitting = min(fitting, 16 if on_cpu else 64)
    return max(1 << max(fitting.bit_length() - 1, 0), 1 if diagnosis.runs_alone else 2)


def group_size(bench: Bench, diagnosis: Diagnosis, methods: Iterable[Method], batch_size: int) -> int:
    """A method that runs each sample many times fills its batches with that one, and so saves its work often."""
    reruns = any(method.reruns or draws_curves(bench.config.metrics) for method in methods)
    one_by_one = reruns and bench.config.batch_size == "auto" and diagnosis.runs_alone and not diagnosis.coupled
    return 1 if one_by_one else batch_size


def workers(config: Config) -> int:
    asked = config.workers
    return asked if isinstance(asked, int) else min(machine.usable_cores(), 16)
