"""Load samples beside the compute."""

from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

from hookrun.data.samples import Samples
from hookrun.errors import UnreadableSample
from hookrun.tensors.batch import Sample

Loaded = Sample | UnreadableSample


def load_samples(samples: Samples, indices: Iterable[int], workers: int, ahead: int) -> Generator[Loaded, None, None]:
    """The samples at `indices` in order, with at most `ahead` of them loaded early by `workers` threads.

    The user's own code runs only in the thread that iterates, since it may draw from the global generators.
    That must be the thread that runs the model.
    """

    def load(index: int) -> Loaded:
        try:
            return samples.load(index)
        except UnreadableSample as error:
            return error

    if workers < 1 or ahead < 1 or not samples.thread_safe:
        yield from map(load, indices)
        return
    pool = ThreadPoolExecutor(workers, "hookrun-load")
    waiting: deque[Future[Loaded]] = deque()
    try:
        for index in indices:
            waiting.append(pool.submit(load, index))
            if len(waiting) > ahead:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
