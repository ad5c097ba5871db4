"""The user's own Dataset or DataLoader: made by a factory, or handed over from Python."""

from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    IterableDataset,
    RandomSampler,
    SubsetRandomSampler,
    default_collate,
)

from hookrun.common.conditions import Classes
from hookrun.common.messages import log
from hookrun.common.records import NO_LABEL
from hookrun.common.schema import Config
from hookrun.common.usercode import blame, load_function, source_digest
from hookrun.data import arrays, columns
from hookrun.data.collating import Whole, as_batch, as_item, first_of_batch, has_whole, unmarked
from hookrun.data.labels import clean, given_classes, number_names, whole_number
from hookrun.data.routing import is_numeric
from hookrun.data.samples import TRIES, Samples, check_keys, content_digest, content_size
from hookrun.errors import BadInput, UnreadableSample, explain
from hookrun.models.caveats import collect_caveats
from hookrun.models.classes import declared_classes, find_classes
from hookrun.models.loaded import LoadedModel, evaluating
from hookrun.tensors import trees
from hookrun.tensors.batch import Arguments, Sample
from hookrun.tensors.inputs import collate
from hookrun.tensors.seeding import seeded


def open_custom(config: Config, loaded: LoadedModel) -> Samples:
    check_keys(config.dataset, "a dataset from a factory (use dataset.kwargs)", "factory", "kwargs", *columns.KEYS)
    spec = config.dataset.factory
    if not spec:
        raise BadInput("dataset=custom needs dataset.factory=file.py:fn.")
    with seeded(config.seed):
        factory = load_function(spec, "dataset.factory")
    with blame(f"dataset.factory={spec}"), seeded(config.seed):
        made = factory(**config.dataset.kwargs)
    provenance = {"kind": "custom", "factory": spec, "factory_sha256": source_digest(spec)}
    return (arrays.Arrays if _is_arrays(made) else Items)(config, loaded, made, provenance)


def open_supplied(config: Config, loaded: LoadedModel, supplied: Any) -> Samples:
    if _is_arrays(supplied):
        check_keys(config.dataset, "arrays given from Python", *columns.KEYS)
        return arrays.Arrays(config, loaded, supplied, {"kind": "arrays"})
    check_keys(config.dataset, "a dataset given from Python", *columns.KEYS)
    return Items(config, loaded, supplied, {"kind": "custom", "type": type(supplied).__name__})


def _is_arrays(value: Any) -> bool:
    if isinstance(value, tuple):
        return bool(value) and all(isinstance(part, Tensor | np.ndarray) for part in value)
    return isinstance(value, Tensor | np.ndarray | Mapping)


class Items(Samples):
    """Whatever has `__getitem__`: its items are tensors, pictures, texts, or tuples or dicts of them."""

    runs_user_code = True

    def __init__(self, config: Config, loaded: LoadedModel, source: Any, provenance: dict[str, Any]) -> None:
        self._name = provenance.get("factory") or provenance.get("name") or provenance["type"]
        self._keys, self._reads_text = config.dataset, loaded.input_spec.takes == "text"
        self._columns: dict[tuple[str, ...], tuple[str | None, str | None]] = {}
        with blame(f"Reading {self._name}"), seeded(config.seed):
            dataset, self._collate = _unwrapped(source)
            self._dataset = _indexable(dataset, config.dataset.limit, self._name)
            self._order = _visiting_order(source, len(self._dataset))
        ids = None if isinstance(self._order, range) else [str(position) for position in self._order]
        classes = given_classes(config.dataset) or _declared_classes(dataset)
        super().__init__(config, loaded, len(self._order), provenance, ids=ids, class_names=classes)
        self._item_bytes = 0
        self._stored_classes, self._outputs = classes, loaded.output_names
        self._keeps_lists = False
        self._look_at_first_item()
        if self._collate is not None:
            self._settle_lists(loaded.module)

    def where(self, index: int) -> str:
        return f"{self._name}, item {self._order[index]}"

    def table(self) -> dict[str, Any]:
        """Reads every item. The columns are its label, its id, and its fields that hold one number or text."""
        rows: list[dict[str, Any]] = []
        for index in range(len(self)):
            sample = self._blank(index, "")
            with self._seeded(index), suppress(UnreadableSample):
                self._split(self._item(index), sample)
            fields = {n: v.item() if getattr(v, "shape", None) == () else v for n, v in sample.extras.items()}
            rows.append({name: value for name, value in fields.items() if isinstance(value, str | int | float)})
            rows[-1] |= {"id": sample.id, "label": NO_LABEL if sample.label is None else sample.label}
        found: dict[str, Any] = {name: [row.get(name) for row in rows] for name in set().union(*rows)}
        labels = found.pop("label")
        return found | ({"label": Classes(labels, self.class_names or ())} if set(labels) != {NO_LABEL} else {})

    def _look_at_first_item(self) -> None:
        for index in range(min(len(self), TRIES)):
            try:
                with self._seeded(index):
                    item = self._item(index)
            except UnreadableSample:
                continue
            call = self._split(item, self._blank(index, ""))
            inputs = call.flat().values()
            if any(isinstance(value, Image.Image) for value in inputs):
                self.holds = "pictures"
            elif any(isinstance(value, str) for value in inputs):
                self.holds = "text"
            self._item_bytes = content_size(item)
            return

    def _settle_lists(self, module: nn.Module) -> None:
        """Where the `collate_fn` gives lists of tensors, they are stacked, unless the model runs only on the lists."""
        with suppress(UnreadableSample), collect_caveats(quiet=True), seeded(self._seed):
            stacked, self._keeps_lists = self._load(0), True
            listed = self._load(0)
            self._keeps_lists = listed.is_batch and (stacked.is_batch or not _runs(module, stacked))

    def _item(self, index: int) -> Any:
        try:
            item = self._dataset[self._order[index]]
            if self._collate is not None:
                item = first_of_batch(self._collate([item]), item, keeps_lists=self._keeps_lists)
            else:
                item = as_item(item)
            if isinstance(item, Image.Image):
                item.load()
        except (BadInput, MemoryError):
            raise
        except Exception as error:
            raise UnreadableSample(self._id(index), f"{self._name} raised {explain(error)}") from error
        # A dataset may hand out one buffer again and again.
        return trees.map_tensors(lambda tensor: tensor.detach().clone(), item, in_objects=has_whole(item))

    def _load(self, index: int) -> Sample:
        item = self._item(index)
        try:
            digest = content_digest(item)
        except OSError as error:  # Pillow decodes a picture only now
            raise UnreadableSample(self._id(index), f"{error} ({self.where(index)})") from error
        sample = self._blank(index, digest)
        call = self._split(item, sample)
        sample.extras = unmarked(sample.extras)
        if not has_whole(call):
            return self._feeder.fill(sample, call, self.where(index))
        sample.is_batch, (sample.args, sample.kwargs) = True, as_batch(call)
        return sample

    def _split(self, item: Any, sample: Sample) -> Arguments:
        """The part of `item` that goes to the model. The rest goes into `sample`."""
        if isinstance(item, Mapping):
            return self._split_mapping(item, sample)
        if self._keys.input_column or self._keys.label_column not in (None, columns.NONE):
            raise BadInput(
                f"dataset.input_column and .label_column pick from dicts, which {self._name} does not yield."
            )
        if isinstance(item, Whole):
            labels = (getattr(item.value, name, None) for name in ("y", "label"))
            if not self._keys.label_column and (found := [label for label in labels if label is not None]):
                sample.extras["label"], sample.label = found[0], self._class_of(found[0], sample)
            if named := self._feeder.router.attributes(item.value):
                return Arguments((), {name: Whole(tensor) for name, tensor in named.items()})
        if not isinstance(item, tuple | list) or all(isinstance(part, int | float) for part in item):
            return Arguments((item,), {})
        rest: Sequence[Any]
        if isinstance(item[0], Mapping) and len(item) == 2 and not isinstance(item[1], Mapping):  # (inputs, label)
            call, rest = self._split_mapping(item[0], sample), item[1:]
        else:
            call, rest = self._feeder.router.from_sequence(item)
        sample.extras |= {str(position): part for position, part in enumerate(item)}
        if rest:
            sample.extras["label"] = rest[0]
            sample.label = None if self._keys.label_column else self._class_of(rest[0], sample)
        return call

    def _split_mapping(self, item: Mapping[str, Any], sample: Sample) -> Arguments:
        router, chosen = self._feeder.router, self._keys.input_column
        label_key, id_key = self._label_and_id_keys(tuple(map(str, item)))
        sample.extras |= item
        if label_key is not None:
            sample.label = self._class_of(item[label_key], sample)
        if id_key is not None:
            sample.id = clean(item[id_key].tolist() if hasattr(item[id_key], "tolist") else item[id_key])
        if chosen:
            return Arguments((item[str(columns.find(item, (), chosen, "dataset.input_column", self._name))],), {})
        claimed = router.claimed(item)
        inputs = {key: value for key, value in item.items() if is_numeric(value) or key in claimed}
        if self._reads_text and "input_ids" not in item:
            inputs |= {key: value for key, value in item.items() if columns.simplify(key) in columns.TEXTS}
        if label_key in claimed:
            label_key = None
        return router.from_mapping({key: value for key, value in inputs.items() if key not in (label_key, id_key)})

    def _label_and_id_keys(self, keys: tuple[str, ...]) -> tuple[str | None, str | None]:
        if keys not in self._columns:
            chosen = self._keys.label_column
            free = [key for key in keys if key not in (*self._feeder.router.claimed(keys), self._keys.input_column)]
            self._columns[keys] = (
                columns.find(keys if chosen else free, columns.LABELS, chosen, "dataset.label_column", self._name),
                columns.find_ids(free),
            )
        return self._columns[keys]

    def _class_of(self, value: Any, sample: Sample) -> int | None:
        if isinstance(value, Whole):
            value = value.value[0] if isinstance(value.value, list | tuple) else value.value
        if not isinstance(value, str):
            label = whole_number(value)
        elif self._stored_classes:
            label = number_names([clean(value)], self._stored_classes, lambda _: self.where(sample.index))[0][0]
        else:  # the other items' names are not known, so only the model's can number it
            self.labels_are_text, self.class_names = True, self._outputs
            return find_classes([value], self._outputs or ()).get(value)
        return None if label is None else self._renumbered(label, sample.index)

    def _extent(self) -> tuple[int, object]:
        # An item costs a call into the user's code, however small it is.
        return max(self._item_bytes, 2**15) * len(self), None


def _runs(module: nn.Module, sample: Sample) -> bool:
    weight = next((each for each in module.parameters() if each.is_floating_point()), torch.empty(()))
    batch = collate([sample]).map_inputs(lambda t: t.to(weight if t.is_floating_point() else weight.device))
    try:
        with evaluating(module):
            module(*batch.args, **batch.kwargs)
    except Exception:
        return False
    return True


def _declared_classes(dataset: Any) -> list[str] | None:
    """The names of a dataset's integer labels, also through a `Subset` or a `ConcatDataset`."""
    if getattr(dataset, "target_transform", None):
        return None
    if names := getattr(dataset, "wnids", None) or declared_classes(dataset):  # torchvision's ImageNet has wnids
        return list(names)
    if isinstance(features := getattr(dataset, "features", None), Mapping):  # the `datasets` library
        return getattr(features.get("label") or features.get("labels"), "names", None)
    if hasattr(dataset, "indices") and hasattr(dataset, "dataset"):
        return _declared_classes(dataset.dataset)
    parts = [_declared_classes(part) for part in dataset.datasets] if isinstance(dataset, ConcatDataset) else []
    return parts[0] if parts and all(part == parts[0] for part in parts) else None


def _unwrapped(source: Any) -> tuple[Any, Callable[[list[Any]], Any] | None]:
    """A DataLoader's dataset, and its `collate_fn` if that is the user's own."""
    if not isinstance(source, DataLoader):
        return source, None
    if source.batch_sampler is None:
        raise BadInput("A DataLoader with batch_size=None may yield samples or batches. Give a dataset of samples.")
    return source.dataset, None if source.collate_fn is default_collate else source.collate_fn


def _indexable(dataset: Any, limit: int | None, name: str) -> Any:
    has_items = isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")
    if has_items and not isinstance(dataset, IterableDataset | str):
        return dataset
    if not isinstance(dataset, Iterable) or isinstance(dataset, str):
        raise BadInput(f"{name} is or gives a {type(dataset).__name__}, not a Dataset, a DataLoader or an array.")
    if limit is None and not isinstance(dataset, Sized):
        raise BadInput(
            f"{name} is a stream, which is held in memory and may never end. "
            "Set dataset.limit=, with no dataset.where or dataset.pick."
        )
    return [trees.map_tensors(Tensor.clone, item) for item in islice(dataset, limit)]


def _visiting_order(source: Any, count: int) -> Sequence[int]:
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
