"""Weights from a file: found under the usual wrappers and prefixes, and loaded whole or not at all."""

import re
from collections import OrderedDict, defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hookrun.common.messages import some
from hookrun.common.textfiles import existing_path
from hookrun.common.usercode import blame
from hookrun.errors import BadInput
from hookrun.models.caveats import warn
from hookrun.models.classes import declared_classes
from hookrun.tensors.files import how_to_convert, load_tensor_file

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
    versions: dict[str, Any]  # of the layers that saved them, which tell `load_state_dict` of older formats


def load_checkpoint(module: nn.Module, typed: str, key: str | None = None) -> list[str] | None:
    """Load the weights under `key` in the file that the user `typed`. Gives the class names saved with them, if any."""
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
    passed_over: list[str] = []
    content = load_tensor_file(path, passed_over)
    candidates = list(_candidates(content, wanted))
    if not candidates and passed_over:
        raise BadInput(how_to_convert(path, passed_over[0]))
    if not candidates:
        raise BadInput(f"model.checkpoint: {path} holds no state dict. Save one with torch.save(model.state_dict()).")
    if key is not None:
        candidates = _under(key, candidates, typed)
    fitting = [candidate for candidate in candidates if not _faults(candidate.tensors, wanted, recomputed)]
    fitting = fitting or [candidate for candidate in candidates if _converts(module, candidate, names)]
    if not fitting:
        nearest = max(candidates, key=lambda candidate: len(candidate.tensors.keys() & wanted.keys()))
        faults = "\n  ".join(_faults(nearest.tensors, wanted, recomputed))
        message = f"model.checkpoint: {path} does not fit the model.\n  {faults}\n{_advice(nearest, wanted)}"
        raise Misfit(message, nearest.tensors, _saved_classes(content))
    chosen = _choose(fitting, typed, key)
    with blame(f"model.checkpoint: loading {path}"):
        module.load_state_dict(_state_dict(chosen, names), False)
    if tied := _overwritten_ties(wanted, chosen.tensors):
        raise Misfit(
            f"model.checkpoint: the model ties {some(tied)} to one tensor, and {path} holds different values for "
            "them. Build the model untied, as it was trained.",
            chosen.tensors,
            _saved_classes(content),
        )
    return _saved_classes(content)


def _state_dict(candidate: _Candidate, names: Mapping[str, str]) -> dict[str, Any]:
    state = OrderedDict((names.get(name, name), value) for name, value in candidate.tensors.items())
    vars(state)["_metadata"] = candidate.versions
    return state


def _converts(module: nn.Module, candidate: _Candidate, names: Mapping[str, str]) -> bool:
    """Whether the model's own loader takes keys that are not the model's, as those of an older `weight_norm`."""
    try:
        return not any(module.load_state_dict(_state_dict(candidate, names), True) or ())
    except Exception:
        return False


def _overwritten_ties(state: Mapping[str, Tensor], saved: Mapping[str, Tensor]) -> list[str]:
    """The names of tensors that share memory in the loaded model, so that one's saved values replaced another's."""
    sharing = defaultdict(list)
    for name, tensor in state.items():
        if name in saved and _is_plain(tensor):
            sharing[tensor.untyped_storage().data_ptr()].append(name)
    shared = (names for names in sharing.values() if len(names) > 1)
    return next((names for names in shared if not all(holds(state[name], saved[name]) for name in names)), [])


def _is_plain(value: object) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided and not (value.is_meta or value.is_quantized)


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
    keys = [key for key, value in content.items() if isinstance(key, str) and _is_entry(key, value, wanted)]
    tensors = {name: content[key] for name, key in _unwrapped_names(keys).items()}
    if tensors:
        prefixes = {""} | {
            name[: dot.end()] for name in tensors for dot in re.finditer(r"\.", name) if name[dot.end() :] in wanted
        }
        for prefix in sorted(prefixes):
            inside = {name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)}
            beside = [name for name in tensors if not name.startswith(prefix)]
            yield _Candidate(place + prefix, inside, beside, _versions(content, prefix))
    for key, value in content.items():
        yield from _candidates(value, wanted, f"{place}{key}/")


def _versions(state: object, prefix: str) -> dict[str, Any]:
    saved = {_WRAPPERS.sub("", f"{layer}."): facts for layer, facts in getattr(state, "_metadata", {}).items()}
    return {layer[len(prefix) : -1]: facts for layer, facts in saved.items() if layer.startswith(prefix)}


def _is_entry(key: str, value: object, wanted: Collection[str]) -> bool:
    """A quantised layer also saves dtypes and tuples. torch's `AveragedModel` adds a count that is no weight."""
    if isinstance(value, Tensor):
        return key in wanted or key != "n_averaged"
    parts = _WRAPPERS.sub("", key).split(".")
    is_wanted = any(".".join(parts[start:]) in wanted for start in range(len(parts)))
    return key.endswith("_extra_state") or (is_wanted and not isinstance(value, Mapping))


def _under(key: str, candidates: list[_Candidate], path: str) -> list[_Candidate]:
    """`teacher` finds `state/teacher/backbone.`, and so does `state.teacher`."""
    if found := [candidate for candidate in candidates if _dotted(key) in _dotted(candidate.place)]:
        return found
    places = [candidate.place.rstrip("./") for candidate in candidates if candidate.place]
    others = f"It has some under {some(places, 8)}." if places else "It holds one set, so remove the key."
    raise BadInput(f"model.checkpoint_key: {path} has no weights under {key!r}. {others}")


def _dotted(place: str) -> str:
    return _WRAPPERS.sub("", f".{place.replace('/', '.').strip('.')}.")


def _faults(found: Mapping[str, Tensor], wanted: Mapping[str, Tensor], recomputed: Collection[str]) -> list[str]:
    loaded = {id(wanted[name]) for name in found if name in wanted}  # tied weights are often saved once
    missing = [
        name for name, value in wanted.items() if id(value) not in loaded and not name.endswith("num_batches_tracked")
    ]
    unexpected = [name for name in found if name not in wanted and name not in recomputed]
    reshaped = [
        f"{name} is {tuple(getattr(found[name], 'shape', ()))} in the file and {tuple(wanted[name].shape)} in the model"
        for name in _reshaped(found, wanted)
    ]
    kinds = {"Missing from the file": missing, "Not in the model": unexpected, "Of another shape": reshaped}
    return [f"{kind} ({len(keys)}): {some(keys, 5)}" for kind, keys in kinds.items() if keys]


def _reshaped(found: Mapping[str, Tensor], wanted: Mapping[str, Tensor]) -> list[str]:
    shaped = (name for name, value in wanted.items() if isinstance(value, Tensor) and not nn.parameter.is_lazy(value))
    return [name for name in shaped if name in found and getattr(found[name], "shape", None) != wanted[name].shape]


def _advice(nearest: _Candidate, wanted: Mapping[str, Tensor]) -> str:
    reshaped = _reshaped(nearest.tensors, wanted)
    sizes = {getattr(nearest.tensors[name], "shape", ())[:1] for name in reshaped}
    if len(sizes) == 1 and len(reshaped) <= 4 and (size := sizes.pop()) != wanted[reshaped[0]].shape[:1] and size:
        return (
            f"If it was trained on {size[0]} classes, build the model with as many: model.kwargs.num_classes={size[0]} "
            "for timm and torchvision, num_labels for hf, or whatever your own factory takes."
        )
    return "Choose the model and model.kwargs that it was trained with, or build the model in a model.factory."


def _choose(fitting: list[_Candidate], path: str, key: str | None) -> _Candidate:
    if key is None:
        best = [candidate for candidate in fitting if not _AVERAGED.search(candidate.place)] or fitting
    else:
        best = [candidate for candidate in fitting if _dotted(candidate.place) == _dotted(key)] or fitting
    chosen, places = best[0], ", ".join(repr(candidate.place.rstrip("./")) for candidate in fitting)
    fix = "Choose with model.checkpoint_key=."
    if len(best) > 1:
        raise BadInput(f"model.checkpoint: {path} holds several sets of weights that fit, under {places}. {fix}")
    place = chosen.place.rstrip("./")
    if key is None and len(fitting) > 1:
        warn("weights_assumed", f"{path} holds weights under {places}. Using {place!r}, which is not an average.", fix)
    elif key is None and chosen.beside:
        warn("weights_assumed", f"{path}: using the weights under {place!r}, and not {some(chosen.beside)}.", fix)
    return chosen
