"""Random inputs. Each depends on the seed and its own index alone."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch

from hookrun.common.schema import Config
from hookrun.data.samples import MAX_VALUES, Samples, check_keys, content_digest
from hookrun.errors import BadInput
from hookrun.models.loaded import LoadedModel
from hookrun.tensors.batch import Arguments, Sample
from hookrun.tensors.seeding import sample_seed

DEFAULT_COUNT = 16


class Synthetic(Samples):
    def __init__(self, config: Config, loaded: LoadedModel, make: Callable[[torch.Generator], Any]) -> None:
        provenance = {"kind": "synthetic", "seed": config.seed, "shape": config.dataset.shape}
        super().__init__(config, loaded, config.dataset.limit or DEFAULT_COUNT, provenance)
        self._make, self._constants = make, loaded.input_spec.text_constants
        self.preprocess_keys = () if config.dataset.shape else ("size",)
        if loaded.class_count:
            self.labels = [index % loaded.class_count for index in range(len(self))]

    def where(self, index: int) -> str:
        return f"synthetic sample {index}"

    def _load(self, index: int) -> Sample:
        value = self._make(torch.Generator().manual_seed(sample_seed(self._seed, index)))
        call = Arguments((), dict(value)) if isinstance(value, Mapping) else Arguments((value,), {})
        sample = self._feeder.fill(self._blank(index, content_digest(value)), call, self.where(index))
        if sample.mask is not None and sample.padding is None:
            sample.padding = {name: 0 for name in sample.kwargs if name not in self._constants}
        return sample

    def _extent(self) -> tuple[int, object]:
        return 2**62, None  # the seed settles every sample, so a few of them tell it all


def open_synthetic(config: Config, loaded: LoadedModel) -> Samples:
    check_keys(config.dataset, "synthetic data", "shape")
    shape = config.dataset.shape
    if shape is None:
        if loaded.input_spec.synthesize is None:
            raise BadInput(f"{loaded.name} does not say what shape it takes. Give one, as dataset.shape=[3,224,224].")
        return Synthetic(config, loaded, loaded.input_spec.synthesize)
    if not shape or min(shape) < 1 or math.prod(shape) > MAX_VALUES:
        raise BadInput(f"dataset.shape={shape} must be positive sizes, with at most {MAX_VALUES:,} values in all.")
    return Synthetic(config, loaded, lambda generator: torch.randn(*shape, generator=generator))
