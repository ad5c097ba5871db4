"""Samples loaded ahead of the model: by threads, or by processes where the user's own code makes them."""

import multiprocessing
import os
import pickle
import signal
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing
from functools import partial
from typing import TypeVar

import torch

from hookrun.data.samples import Loaded, Samples
from hookrun.errors import UnreadableSample

Result = TypeVar("Result")
_inherited: list[Samples] = []  # in a worker process


def load_samples(samples: Samples, indices: Iterable[int], workers: int, ahead: int) -> Generator[Loaded, None, None]:
    """The samples at `indices` in order, with at most `ahead` of them loaded early by `workers` threads.

    The user's own code runs only in the thread that iterates, since it may draw from the global generators.
    That must be the thread that runs the model.
    """
    if workers < 1 or ahead < 1 or not samples.thread_safe:
        yield from map(partial(_load, samples), indices)
    else:
        yield from _ahead(ThreadPoolExecutor(workers, "hookrun-load"), partial(_load, samples), indices, ahead)


def load_in_processes(samples: Samples, indices: list[int], workers: int, ahead: int) -> Generator[Loaded, None, None]:
    """As `load_samples`, by forked processes. From the first sample that they cannot give, this one does the rest."""
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker, (samples,))
    done = 0
    with closing(_ahead(pool, _load_inherited, indices, max(ahead, 2 * workers))) as pickled:
        while done < len(indices):
            try:
                sample = pickle.loads(next(pickled))
            except Exception:  # such as a dataset that uses the GPU, or an item that cannot be pickled
                break
            if isinstance(sample, UnreadableSample):  # whether it is so here too decides
                break
            done += 1
            yield sample
    yield from load_samples(samples, indices[done:], 0, 0)


def _ahead(
    pool: Executor, load: Callable[[int], Result], indices: Iterable[int], ahead: int
) -> Generator[Result, None, None]:
    waiting: deque[Future[Result]] = deque()
    try:
        for index in indices:
            waiting.append(pool.submit(load, index))
            if len(waiting) > ahead:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def _load(samples: Samples, index: int) -> Loaded:
    try:
        return samples.load(index)
    except UnreadableSample as error:
        return error


def _load_inherited(index: int) -> bytes:
    """Plain bytes, since torch would send tensors through shared memory, of which a container has little."""
    return pickle.dumps(_load(_inherited[0], index))


def _start_worker(samples: Samples) -> None:
    _inherited.append(samples)
    torch.set_num_threads(1)
    for number in (signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2):  # the job answers these
        signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """A worker that outlived a killed job would keep the job's locks."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
