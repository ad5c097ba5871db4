"""Weights from a file: found under the usual wrappers and prefixes, and loaded whole or not at all."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hookrun.common.messages import some
from hookrun.common.textfiles import existing_path
from hookrun.errors import BadInput
from hookrun.models.caveats import warn
from hookrun.models.classes import declared_classes
from hookrun.tensors.files import load_tensor_file

_WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_AVERAGED = re.compile(r"(?<![a-z])(ema|swa|averaged)(?![a-z])", re.IGNORECASE)


class Misfit(BadInput):
    """A checkpoint's keys, shapes or ties are not the model's. `tensors` is the state dict in it that fits best."""

    def __init__(self, message: str, tensors: dict[str, Tensor], classes: list[str] | None) -> None:
        super().__init__(message)
        self.tensors, self.classes = tensors, classes

    def __reduce__(self) -> tuple[Any, ...]:
        return BadInput, self.args  # a launcher pickles the error, and has no use for the weights


class _Candidate(NamedTuple):
    """Tensors in the file that may be the model's."""

    place: str  # the dictionary keys and the prefix that they were found under
    tensors: dict[str, Tensor]
    beside: list[str]  # keys of the same dictionary that lack the prefix


def load_checkpoint(module: nn.Module, typed: str) -> list[str] | None:
    """Load the file that the user `typed` into `module`. Gives the class names saved with the weights, if any."""
    path = existing_path(typed, "model.checkpoint")
    if path.is_dir():
        raise BadInput(
            f"model.checkpoint: {path} is a folder. Name the file of weights in it, "
            f"or, if transformers saved it, use model=hf model.name={path}."
        )
    state = module.state_dict(keep_vars=True)
    names = _unwrapped_names(state)
    wanted = {name: state[key] for name, key in names.items()}
    # Older versions of a library saved buffers that newer ones recompute.
    recomputed = set(_unwrapped_names(dict(module.named_buffers()))) - set(wanted)
    content = load_tensor_file(path)
    candidates = list(_candidates(content, wanted))
    if not candidates:
        raise BadInput(f"model.checkpoint: {path} holds no state dict. Save one with torch.save(model.state_dict()).")
    fitting = [candidate for candidate in candidates if not _faults(candidate.tensors, wanted, recomputed)]
    if not fitting:
        nearest = max(candidates, key=lambda candidate: len(candidate.tensors.keys() & wanted.keys()))
        faults = "\n  ".join(_faults(nearest.tensors, wanted, recomputed))
        message = f"model.checkpoint: {path} does not fit the model.\n  {faults}\n{_advice(nearest, wanted)}"
        raise Misfit(message, nearest.tensors, _saved_classes(content))
    chosen = _choose(fitting, typed)
    module.load_state_dict({names[name]: value for name, value in chosen.tensors.items() if name in names}, False)
    if tied := _overwritten_ties(wanted, chosen.tensors):
        raise Misfit(
            f"model.checkpoint: the model ties {some(tied)} to one tensor, and {path} holds different values for "
            "them. Build the model untied, as it was trained.",
            chosen.tensors,
            _saved_classes(content),
        )
    return _saved_classes(content)


def _overwritten_ties(state: Mapping[str, Tensor], saved: Mapping[str, Tensor]) -> list[str]:
    """The names of tensors that share memory in the loaded model, so that one's saved values replaced another's."""
    sharing = defaultdict(list)
    for name, tensor in state.items():
        if name in saved and isinstance(tensor, Tensor) and tensor.layout == torch.strided and not tensor.is_meta:
            sharing[tensor.untyped_storage().data_ptr()].append(name)
    shared = (names for names in sharing.values() if len(names) > 1)
    return next((names for names in shared if not all(holds(state[name], saved[name]) for name in names)), [])


def holds(tensor: Tensor, saved: Tensor) -> bool:
    """Whether a model's `tensor` has the `saved` values, as far as its dtype can."""
    return tensor.shape == saved.shape and torch.allclose(tensor, saved.to(tensor), rtol=0, atol=0, equal_nan=True)


def _saved_classes(content: Mapping[Any, Any]) -> list[str] | None:
    """Looks beside the weights, and one level down, as in Lightning's `hyper_parameters`."""
    holders = [content, *(value for value in content.values() if isinstance(value, Mapping))]
    return next(filter(None, map(declared_classes, holders)), None)


def _unwrapped_names(keys: Collection[str]) -> dict[str, str]:
    """Each key by its name without the parts that DataParallel, torch.compile and FSDP add."""
    names = {_WRAPPERS.sub("", key): key for key in keys}
    return names if len(names) == len(keys) else {key: key for key in keys}


def _candidates(content: Any, wanted: Collection[str], place: str = "") -> Iterator[_Candidate]:
    if not isinstance(content, Mapping) or place.count("/") > 3:
        return
    keys = [key for key, value in content.items() if isinstance(key, str) and _is_entry(key, value)]
    tensors = {name: content[key] for name, key in _unwrapped_names(keys).items()}
    if tensors:
        prefixes = {""} | {
            name[: dot.end()] for name in tensors for dot in re.finditer(r"\.", name) if name[dot.end() :] in wanted
        }
        for prefix in sorted(prefixes):
            inside = {name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)}
            yield _Candidate(place + prefix, inside, [name for name in tensors if not name.startswith(prefix)])
    for key, value in content.items():
        yield from _candidates(value, wanted, f"{place}{key}/")


def _is_entry(key: str, value: object) -> bool:
    return isinstance(value, Tensor) or key.endswith("_extra_state")


def _faults(found: Mapping[str, Tensor], wanted: Mapping[str, Tensor], recomputed: Collection[str]) -> list[str]:
    loaded = {id(wanted[name]) for name in found if name in wanted}  # tied weights are often saved once
    missing = [
        name for name, value in wanted.items() if id(value) not in loaded and not name.endswith("num_batches_tracked")
    ]
    unexpected = [name for name in found if name not in wanted and name not in recomputed]
    reshaped = [
        f"{name} is {tuple(found[name].shape)} in the file and {tuple(wanted[name].shape)} in the model"
        for name in _reshaped(found, wanted)
    ]
    kinds = {"Missing from the file": missing, "Not in the model": unexpected, "Of another shape": reshaped}
    return [f"{kind} ({len(keys)}): {some(keys, 5)}" for kind, keys in kinds.items() if keys]


def _reshaped(found: Mapping[str, Tensor], wanted: Mapping[str, Tensor]) -> list[str]:
    shaped = (name for name, value in wanted.items() if isinstance(value, Tensor) and not nn.parameter.is_lazy(value))
    return [name for name in shaped if name in found and found[name].shape != wanted[name].shape]


def _advice(nearest: _Candidate, wanted: Mapping[str, Tensor]) -> str:
    reshaped = _reshaped(nearest.tensors, wanted)
    sizes = {nearest.tensors[name].shape[:1] for name in reshaped}
    if len(sizes) == 1 and len(reshaped) <= 4 and (size := sizes.pop()) != wanted[reshaped[0]].shape[:1] and size:
        return (
            f"If it was trained on {size[0]} classes, build the model with as many: model.kwargs.num_classes={size[0]} "
            "for timm and torchvision, num_labels for hf, or whatever your own factory takes."
        )
    return "Choose the model and model.kwargs that it was trained with, or build the model in a model.factory."


def _choose(fitting: list[_Candidate], path: str) -> _Candidate:
    plain = [candidate for candidate in fitting if not _AVERAGED.search(candidate.place)] or fitting
    chosen, places = plain[0], ", ".join(repr(candidate.place) for candidate in fitting)
    if len(plain) > 1:
        raise BadInput(
            f"model.checkpoint: {path} holds several sets of weights that fit the model, under {places}. "
            "Save the one that you mean to a file of its own."
        )
    fix = "Save the weights that you mean to a file of their own."
    if len(fitting) > 1:
        detail = f"{path} holds weights under {places}. Using {chosen.place!r}, which is not an average."
        warn("weights_assumed", detail, fix)
    elif chosen.beside:
        warn(
            "weights_assumed", f"{path}: using the weights under {chosen.place!r}, and not {some(chosen.beside)}.", fix
        )
    return chosen
