"""From the patterns that a user typed to a model's modules."""

import difflib
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cached_property, partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from hookrun.capturing.torch_private import COMPILED_PART
from hookrun.common.messages import did_you_mean
from hookrun.common.patterns import BY_TYPE, ROOT, Numbered, match_names, match_types, numbered_children
from hookrun.errors import BadInput


class Layers:
    """A model's modules. Each goes by its first name, which is the `Key.layer` of its tensors."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.entry: Callable[..., Any] = model  # what a forward pass calls
        self.contexts: tuple[AbstractContextManager[Any], ...] = ()  # that its placement needs around each pass
        self.home: torch.device | None = None  # where tensors are gathered, if the model lies on several devices
        self.by_name: dict[str, nn.Module] = {
            # torch.compile's wrapper is no part of the names that the user knows; what it wraps takes its place.
            ".".join(part for part in name.split(".") if part != COMPILED_PART) or ROOT: module
            for name, module in model.named_modules(remove_duplicate=False)
        }
        self._first_names = {id(module): name for name, module in reversed(self.by_name.items())}

    def __getitem__(self, name: str) -> nn.Module:
        return self.by_name[name]

    @cached_property
    def data_parallel(self) -> list[nn.DataParallel[Any]]:
        return [module for module in self.model.modules() if isinstance(module, nn.DataParallel)]

    def at_home(self, tensor: Tensor) -> Tensor:
        return tensor if self.home is None else tensor.to(self.home)

    def name_of(self, module: object) -> str | None:
        return self._first_names.get(id(module))

    def ancestors(self, name: str) -> list[str]:
        """The layers that contain this one, nearest first."""
        parts = name.split(".")
        return [] if name == ROOT else [*(".".join(parts[:end]) for end in range(len(parts) - 1, 0, -1)), ROOT]

    def as_patterns(self, given: Any) -> Any:
        """What a Python caller gave for `layers`, with each of the model's modules as its name."""
        if isinstance(given, list | tuple):
            return [self.as_patterns(each) for each in given]
        if isinstance(given, nn.Module) and self.name_of(given) is None:
            raise BadInput(f"The {type(given).__name__} given in layers is no part of the model.")
        return self.name_of(given) if isinstance(given, nn.Module) else given

    def select(self, patterns: Iterable[str]) -> dict[str, str]:
        """The name to store each matching layer under, to its first name."""
        return {name: self._first_names[id(self[name])] for pattern in patterns for name in self._match(pattern)}

    def outline(self, names: Collection[str]) -> dict[str, Any]:
        """What a reader needs to match patterns against these layers as against the model."""
        parents = {"", *(f"{parent}." for name in names for parent in self.ancestors(name))}
        return {"types": self._types(names), "numbered": {p: n for p, n in self._numbered.items() if p in parents}}

    @cached_property
    def _numbered(self) -> Numbered:
        return numbered_children(list(self.by_name))

    def _types(self, names: Iterable[str]) -> dict[str, list[str]]:
        return {name: [kind.__name__ for kind in type(self[name]).__mro__] for name in names}

    def _match(self, pattern: str) -> list[str]:
        if pattern.startswith(BY_TYPE):
            return self._of_type(pattern.removeprefix(BY_TYPE))
        names = list(self.by_name)
        found = match_names(pattern, names, self._numbered) or match_names(
            pattern.replace(f"{COMPILED_PART}.", ""), names
        )
        if not found:
            nearest = ", ".join(difflib.get_close_matches(pattern, names, 4, cutoff=0))
            raise BadInput(f"No layer matches {pattern!r}. The nearest are {nearest}; `hookrun layers` lists them all.")
        return found

    def _of_type(self, wanted: str) -> list[str]:
        types = self._types(self.by_name)
        found = match_types(wanted, types)
        if not found:
            known = sorted({kinds[0] for kinds in types.values()})
            hint = did_you_mean(wanted, known) or f" Its types are {', '.join(known)}."
            raise BadInput(f"The model has no layer of type {wanted!r}.{hint}")
        return found


class Weights:
    """Tells whose weight a tensor is, also where weight norm or another parametrisation makes it anew for each use."""

    def __init__(self, model: Layers, layers: Iterable[str]) -> None:
        self._modules = {layer: model[layer] for layer in layers}
        self._owners: dict[int, tuple[Tensor, list[str]]] = {}
        self.is_being_made = False
        for layer, module in self._modules.items():
            for tensor in (*module.parameters(), vars(module).get("weight")):
                self._add(layer, tensor)

    def owners(self, tensors: Iterable[Tensor]) -> list[str]:
        found = (self._owners[id(tensor)][1] for tensor in tensors if id(tensor) in self._owners)
        return list(dict.fromkeys(chain.from_iterable(found)))

    @contextmanager
    def watched(self) -> Iterator[None]:
        with ExitStack() as stack:
            for layer, module in self._modules.items():
                for maker in parametrisations(module):
                    stack.enter_context(maker.register_forward_pre_hook(self._begin))
                    stack.enter_context(maker.register_forward_hook(partial(self._end, layer)))
            yield

    def _begin(self, *_: Any) -> None:
        self.is_being_made = True

    def _end(self, layer: str, _: nn.Module, __: Any, weight: Any) -> None:
        self.is_being_made = False
        self._add(layer, weight)

    def _add(self, layer: str, tensor: Any) -> None:
        if isinstance(tensor, Tensor):
            self._owners.setdefault(id(tensor), (tensor, []))[1].append(layer)


def parametrisations(module: nn.Module) -> list[nn.Module]:
    """The children that compute the module's weights, and are no steps of its work."""
    return list(module.get_submodule("parametrizations").children()) if is_parametrized(module) else []
