"""Two batches at once on a CPU, each through a copy of the model that shares its weights."""

import copy
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from itertools import chain
from typing import TypeVar

import torch

from hookrun.capturing.forward import Calls
from hookrun.capturing.hooks import installed_hooks
from hookrun.capturing.layers import Layers
from hookrun.diagnosis import Diagnosis
from hookrun.runner.engine import Engine
from hookrun.runner.setup import Setup
from hookrun.tensors.seeding import seeded

Item = TypeVar("Item")
Result = TypeVar("Result")

REPLICAS = 2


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
