"""Two batches at once on a CPU, each on half of the cores.

Threads that share one operation wait for each other after it, and for longer when decoding takes a core from one.
"""

import copy
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from itertools import chain
from typing import TypeVar

import torch

from hookrun.capturing.layers import Layers
from hookrun.runner.engine import Engine
from hookrun.tensors.seeding import seeded

Item = TypeVar("Item")
Result = TypeVar("Result")
LANES = 2


def in_lanes(
    engine: Engine, work: Callable[[Engine, Item], Result], items: Iterable[Item]
) -> Generator[Result, None, None]:
    """`work` on each item, in order. If `items` raises, the results that were under way come first."""
    own, stopping = threading.local(), threading.Event()
    spare = [engine.twin(_sharing_weights(engine.layers), stopping) for _ in range(LANES)]

    def run(item: Item) -> Result:
        if not hasattr(own, "engine"):
            own.engine = spare.pop()
        return work(own.engine, item)

    waiting: deque[Future[Result]] = deque()
    with ExitStack() as stack:
        # The lanes set and reset torch's global state in no order, so it is held for them here.
        stack.enter_context(seeded(engine.seed))
        stack.enter_context(engine.diagnosis.repairs.applied(engine.layers))
        stack.callback(torch.set_num_threads, threads := torch.get_num_threads())
        torch.set_num_threads(threads // LANES)
        pool = ThreadPoolExecutor(LANES, "hookrun-lane")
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
            if len(waiting) > LANES:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
        if failure:
            raise failure


def _sharing_weights(layers: Layers) -> Layers:
    """Each lane puts hooks on modules of its own."""
    model = layers.model
    return Layers(copy.deepcopy(model, {id(tensor): tensor for tensor in chain(model.parameters(), model.buffers())}))
