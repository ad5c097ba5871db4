"""Record activations, gradients and attributions from PyTorch models, with no silent hook."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hookrun.analysis.comparing import compare
    from hookrun.analysis.probing import probe
    from hookrun.api import run
    from hookrun.capturing.hooks import find_hooks
    from hookrun.errors import BadInput, HookrunError, RunFailed, SkippedUnderStrict
    from hookrun.live import capture
    from hookrun.store import NotStored
    from hookrun.store import open_results as open

__version__ = "0.1.0"
__all__ = [
    "BadInput",
    "HookrunError",
    "NotStored",
    "RunFailed",
    "SkippedUnderStrict",
    "capture",
    "compare",
    "find_hooks",
    "open",
    "probe",
    "run",
]

_HOMES = {
    "run": ("api", "run"),
    "capture": ("live", "capture"),
    "compare": ("analysis.comparing", "compare"),
    "probe": ("analysis.probing", "probe"),
    "find_hooks": ("capturing.hooks", "find_hooks"),
    "NotStored": ("store", "NotStored"),
    "open": ("store", "open_results"),
}


def __getattr__(name: str) -> Any:
    """Imports on first use, so that `import hookrun` and `hookrun.open` do not wait for torch."""
    if name not in __all__:
        raise AttributeError(f"module 'hookrun' has no attribute {name!r}")
    module, attribute = _HOMES.get(name, ("errors", name))
    return getattr(import_module(f"hookrun.{module}"), attribute)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
