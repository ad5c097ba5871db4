"""A DataLoader or a stream, taken apart into items that can be fetched by index."""

from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from itertools import islice
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, RandomSampler, SubsetRandomSampler, default_collate

from hookrun.common.messages import log
from hookrun.errors import BadInput
from hookrun.tensors import trees


def unwrapped(source: Any) -> tuple[Any, Callable[[list[Any]], Any] | None]:
    """A DataLoader's dataset, and its `collate_fn` if that is the user's own."""
    if not isinstance(source, DataLoader):
        return source, None
    if source.batch_sampler is None:
        raise BadInput("A DataLoader with batch_size=None may yield samples or batches. Give a dataset of samples.")
    return source.dataset, None if source.collate_fn is default_collate else source.collate_fn


def indexable(dataset: Any, limit: int | None, name: str) -> Any:
    if (
        isinstance(dataset, Sized)
        and hasattr(dataset, "__getitem__")
        and not isinstance(dataset, IterableDataset | str)
    ):
        return dataset
    if not isinstance(dataset, Iterable) or isinstance(dataset, str):
        raise BadInput(f"{name} is or gives a {type(dataset).__name__}, not a Dataset, a DataLoader or an array.")
    if limit is None and not isinstance(dataset, Sized):
        raise BadInput(f"{name} is a stream, which is held in memory and may never end. Set dataset.limit=.")
    return [trees.map_tensors(Tensor.clone, item) for item in islice(dataset, limit)]


def visiting_order(source: Any, count: int) -> Sequence[int]:
    """The positions in the dataset that a DataLoader would visit, but never shuffled."""
    if not isinstance(source, DataLoader) or isinstance(source.dataset, IterableDataset):
        return range(count)
    sampler = getattr(source.batch_sampler, "sampler", source.batch_sampler)
    if isinstance(sampler, SubsetRandomSampler) or (isinstance(sampler, RandomSampler) and len(sampler) == count):
        log.warning(
            "The DataLoader shuffles. hookrun takes the same samples in the dataset's order; ids are positions."
        )
        return sorted(map(int, sampler.indices)) if isinstance(sampler, SubsetRandomSampler) else range(count)
    visited = [int(position) for batch in source.batch_sampler or () for position in batch]
    return range(count) if visited == list(range(count)) else visited


def first_of_batch(batch: Any) -> Any:
    """The one sample of a batch that the user's `collate_fn` made."""
    if isinstance(batch, Tensor | np.ndarray):
        if batch.shape[:1] != (1,):
            raise BadInput(
                f"collate_fn made the shape {tuple(batch.shape)} of one sample. The batch axis must be first."
            )
        return batch[0]
    if isinstance(batch, Mapping):
        return {key: first_of_batch(value) for key, value in batch.items()}
    if isinstance(batch, list | tuple):
        if len(batch) == 1 and getattr(batch[0], "shape", ())[:1] != (1,):  # a list with an entry for each sample
            return batch[0]
        return tuple(map(first_of_batch, batch))
    return batch
