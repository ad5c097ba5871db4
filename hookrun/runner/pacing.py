"""How large the batches are, and how many workers load them. That follows from the model and the machine alone."""

import math
import multiprocessing
import sys

from hookrun.capturing.taps import Wanted
from hookrun.common.schema import Config
from hookrun.diagnosis import Diagnosis
from hookrun.runner import machine
from hookrun.runner.fast import WORTH_REWRITING
from hookrun.runner.grouping import Grouping, length
from hookrun.runner.setup import Setup

_WORTH_FORKING = 128  # samples
_CPU_BATCH_BYTES = 32 << 20  # of the largest tensor, for every two cores
_GPU_BATCH_BYTES = 192 << 20
_STORED_BATCH_BYTES = 128 << 20
_CPU_TOKENS, _CPU_TOKEN_BYTES = 1024, 256 << 20  # a batch of sequences and its largest tensor, for every two cores
_GPU_TOKENS = 16384, 2 << 30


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
    if on_cpu and diagnosis.model.largest_bytes >= WORTH_REWRITING:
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
