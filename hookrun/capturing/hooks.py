"""The hooks that a model already has, and the tensors that it keeps."""

import inspect
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hookrun.capturing.forward import Call, Calls, Function, OperationTap, Tap, forward
from hookrun.capturing.frames import model_place, running_modules, short_place
from hookrun.capturing.layers import Layers
from hookrun.capturing.repairs import Repairs
from hookrun.capturing.restore import preserved, undoing_writes
from hookrun.capturing.torch_private import hook_tables, tensor_hook_tables, unwrap_hook
from hookrun.common.patterns import ROOT
from hookrun.tensors import trees
from hookrun.tensors.batch import Arguments, Batch
from hookrun.tensors.seeding import seeded

_REGISTRARS = {"register_hook": "tensor", "retain_grad": "retain_grad"}


class Hook(NamedTuple):
    """A hook that hookrun did not put there."""

    kind: str
    scope: str  # `module`, `global`, `parameter` or `tensor`
    owner: str  # the layer or parameter; for a tensor, the layer whose forward added the hook
    function: str
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.function} ({short_place(self.file, self.line)})" if self.file else self.function


class Installed(NamedTuple):
    """A hook, and where torch keeps it."""

    hook: Hook
    table: dict[int, Any]
    handle: int


def find_hooks(model: nn.Module, example_input: Any = None, **keywords: Any) -> list[Hook]:
    """Every hook on the model's modules and parameters, and every global one.

    Args:
        model: The module to search.
        example_input: A tensor, a tuple of arguments or a dict of keywords. If it is given, the model is run once and
            put back as it was, which also reveals the hooks that it adds during `forward`.
        **keywords: Further keyword arguments for that call.

    Returns:
        A named tuple for each hook: its `kind`, `scope`, `owner`, `function`, `file` and `line`.
    """
    layers = Layers(model)
    found = [entry.hook for entry in installed_hooks(layers)]
    if example_input is None:
        return found
    kwargs = dict(example_input) if isinstance(example_input, Mapping) else {}
    args = example_input if isinstance(example_input, tuple) else () if kwargs else (example_input,)
    made = TensorHooks(layers)
    device = next(model.parameters(), torch.empty(0)).device
    with undoing_writes(model), preserved(model), seeded(0, device), warnings.catch_warnings(action="ignore"):
        with torch.enable_grad():
            forward(layers, Batch([], args, kwargs | keywords), [Repairs(), made])
        added = [entry.hook for entry in installed_hooks(layers) if entry.hook not in found]
    return found + added + made.added


def installed_hooks(layers: Layers) -> list[Installed]:
    """The hooks that are on the model now, and the global ones, apart from hookrun's own."""
    model = layers.model
    owners = [
        ("global", "every module", hook_tables(None)),
        *(("module", layers.name_of(module) or ROOT, hook_tables(module)) for module in model.modules()),
        *(("parameter", name, tensor_hook_tables(tensor)) for name, tensor in model.named_parameters()),
        *(("tensor", name, tensor_hook_tables(tensor)) for name, tensor in model.named_buffers()),
    ]
    return [
        Installed(Hook(kind, scope, owner, *_identify(function)), table, handle)
        for scope, owner, tables in owners
        for kind, table in tables.items()
        for handle, function in table.items()
        if not (getattr(function, "__module__", None) or "").startswith("hookrun.capturing")
    ]


def hook_variables(layers: Layers) -> list[object]:
    """What the model's own hooks can reach by name, and so may collect their tensors in."""
    found: list[object] = []
    for entry in installed_hooks(layers):
        function, bound = unwrap_hook(entry.table[entry.handle])
        found += bound
        if inspect.isfunction(function) or inspect.ismethod(function):
            with suppress(ValueError):  # a variable that is not yet assigned
                variables = inspect.getclosurevars(function)
                found += [*variables.nonlocals.values(), *variables.globals.values(), *(function.__defaults__ or ())]
        own = getattr(getattr(function, "__self__", function), "__dict__", {})
        found += [own, *own.values()]
    return found


class Stashes(Tap):
    """Finds the layers whose output the model also keeps, as in `self.features = output`, and may read from there.

    It goes ahead of a tap that hands on copies, so only what was kept within the layer can be the output itself.
    """

    def __init__(self, layers: Collection[str]) -> None:
        self.at, self.layers = layers, set[str]()
        self._given: dict[Call, list[Tensor]] = {}
        self._made: list[tuple[str, Tensor]] = []

    @contextmanager
    def attached(self, calls: Calls) -> Iterator[None]:
        holders = [*map(vars, calls.model.model.modules()), *hook_variables(calls.model)]
        before = {id(tensor): tensor for tensor in _held(holders)}
        yield
        kept = {*map(id, _held(holders))} - before.keys()
        self.layers = {layer for layer, tensor in self._made if id(tensor) in kept}

    def enter(self, call: Call, given: Arguments) -> Arguments:
        self._given[call] = trees.tensors(given)
        return given

    def leave(self, call: Call, output: Any) -> Any:
        given = {*map(id, self._given.pop(call))}
        self._made += [(call.layer, tensor) for tensor in trees.tensors(output) if id(tensor) not in given]
        return output


def _held(values: Iterable[object], depth: int = 3) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif depth and isinstance(value, dict | list | tuple):
            yield from _held(value.values() if isinstance(value, dict) else value, depth - 1)


@contextmanager
def lifted(entry: Installed) -> Iterator[None]:
    """Take one hook off for a while, and put it back in its place."""
    before = dict(entry.table)
    del entry.table[entry.handle]
    try:
        yield
    finally:
        entry.table.clear()
        entry.table.update(before)


class TensorHooks(OperationTap):
    """Sees the tensor hooks that are added during a forward pass. Those that are `muted` do nothing."""

    def __init__(self, layers: Layers, muted: Callable[[Hook], bool] = lambda _: False) -> None:
        super().__init__()
        self.added: list[Hook] = []
        self._layers, self._muted = layers, muted

    def handle(self, name: str, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if name not in _REGISTRARS:
            return function(*args, **kwargs)
        tensor: Tensor = args[0]
        hook = _describe(self._layers, name, [*args, *kwargs.values()][-1])
        if hook not in self.added:
            self.added.append(hook)
        if name == "register_hook" and (self._muted(hook) or not tensor.requires_grad):
            return torch.empty(0, requires_grad=True).register_hook(lambda _: None)
        return function(*args, **kwargs) if tensor.requires_grad else None


def _describe(layers: Layers, registrar: str, function: Any) -> Hook:
    """Its file and line are those that added it."""
    owner = next(filter(None, map(layers.name_of, running_modules())), ROOT)
    name = _identify(function)[0] if registrar == "register_hook" else registrar
    return Hook(_REGISTRARS[registrar], "tensor", owner, name, *model_place())


def _identify(function: Any) -> tuple[str, str, int]:
    """The name, file and line of the code behind a hook, through partials and wrappers."""
    function = inspect.unwrap(unwrap_hook(function)[0])
    name = getattr(function, "__qualname__", type(function).__qualname__)
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    return (name, code.co_filename, code.co_firstlineno) if code else (name, "", 0)
