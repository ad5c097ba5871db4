"""torchvision's datasets."""

import contextlib
import inspect
import os
import sys
from collections.abc import Container

from torchvision import datasets

from hookrun.common.messages import did_you_mean
from hookrun.common.schema import Config
from hookrun.common.usercode import blame
from hookrun.data.custom import Items
from hookrun.data.samples import Samples, check_keys
from hookrun.errors import BadInput
from hookrun.models.loaded import LoadedModel
from hookrun.tensors.seeding import seeded


def open_torchvision(config: Config, loaded: LoadedModel) -> Samples:
    dataset = config.dataset
    check_keys(dataset, "a torchvision dataset", "name", "root", "path", "split", "kwargs", "classes")
    known = {name.lower(): name for name in datasets.__all__ if name[0].isupper()}
    if not dataset.name:
        raise BadInput("dataset=torchvision needs dataset.name=, such as CIFAR10.")
    if dataset.name.lower() not in known:
        raise BadInput(f"torchvision has no dataset {dataset.name!r}.{did_you_mean(dataset.name.lower(), known)}")
    name = known[dataset.name.lower()]
    kind, kwargs = getattr(datasets, name), dict(dataset.kwargs)
    parameters = inspect.signature(kind).parameters
    root = dataset.root or dataset.path
    if "root" in parameters:
        if not root or (dataset.root and dataset.path):
            raise BadInput(f"{name} needs one folder, in which its files are or are to be put: dataset.root=.")
        kwargs["root"] = os.path.expanduser(root)
    elif root:
        raise BadInput(f"{name} reads no files, so dataset.root has no effect. Remove it.")
    if dataset.split is not None:
        kwargs |= _split(name, dataset.split, parameters)
    with blame(f"torchvision's {name}"), seeded(config.seed), contextlib.redirect_stdout(sys.stderr):
        try:
            made = kind(**kwargs)
        except RuntimeError as error:
            if "download=True" not in str(error):
                raise
            raise BadInput(f"{name} is not in {root}. Fetch it with dataset.kwargs.download=true.") from error
    return Items(config, loaded, made, {"kind": "torchvision", "name": name, "split": dataset.split})


def _split(name: str, split: str, parameters: Container[str]) -> dict[str, object]:
    """torchvision's datasets have three ways to name a split."""
    for key in ("split", "image_set"):
        if key in parameters:
            return {key: split}
    if "train" not in parameters:
        raise BadInput(f"{name} has no splits. Remove dataset.split.")
    if split not in ("train", "test"):
        raise BadInput(f"{name} has the splits train and test, not {split!r}.")
    return {"train": split == "train"}
