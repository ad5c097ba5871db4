"""Functions that the user names as `file.py:fn` or `package.module:fn`."""

import hashlib
import importlib
import importlib.util
import pkgutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from hookrun.common.messages import did_you_mean
from hookrun.common.textfiles import existing_path
from hookrun.errors import BadInput, HookrunError, explain

_loaded: dict[tuple[Path, bytes], ModuleType] = {}  # by content too, so a file edited in a notebook is read again


def load_function(spec: str, key: str) -> Callable[..., Any]:
    """The function or class that `spec` names. `key` is the config key that it came from, for messages."""
    source, _, name = spec.rpartition(":")
    if not source or not name:
        raise BadInput(f"{key}={spec} must name a function, as file.py:fn or package.module:fn.")
    with blame(f"{key}: importing {source}"):
        found: Any = _load_file(existing_path(source, key).resolve()) if _is_file(source) else _import(source, key)
    for part in name.split("."):
        if not hasattr(found, part):
            public = [known for known in dir(found) if not known.startswith("_")]
            home = getattr(found, "__name__", None)
            own = [known for known in public if getattr(getattr(found, known), "__module__", "") == home]
            hint = did_you_mean(part, public) or (f" It defines {', '.join(own[:10])}." if own else "")
            raise BadInput(f"{key}: {source} has no {name!r}.{hint}")
        found = getattr(found, part)
    if not callable(found):
        raise BadInput(f"{key}: {spec} is a {type(found).__name__}, not a function.")
    function: Callable[..., Any] = found
    return function


def load_builder(target: str | None, group: str) -> Callable[..., Any]:
    """The function that a group's `_target_` names."""
    with blame(f"{group}._target_={target}"):
        builder: Callable[..., Any] = pkgutil.resolve_name(str(target))
    return builder


def source_digest(spec: str) -> str | None:
    """The SHA-256 of the file that `spec` points into, or None if there is no such file."""
    source = spec.rpartition(":")[0]
    try:
        if not _is_file(source):
            _make_importable(Path.cwd())
            found = importlib.util.find_spec(source)
            source = found.origin or "" if found else ""
        return hashlib.sha256(Path(source).expanduser().read_bytes()).hexdigest()
    except (ImportError, OSError, ValueError):
        return None


@contextmanager
def blame(action: str) -> Iterator[None]:
    """Turn whatever the user's code raises into one message that points at their line."""
    try:
        yield
    except (HookrunError, MemoryError):
        raise
    except SystemExit as error:
        raise BadInput(
            f'{action} ended the program: {explain(error)}. Put script code under `if __name__ == "__main__":`.'
        ) from error
    except SyntaxError as error:
        raise BadInput(f"{action} raised SyntaxError: {error.msg} (at {error.filename}:{error.lineno})") from error
    except Exception as error:
        raise BadInput(f"{action} raised {explain(error)}") from error


def _is_file(source: str) -> bool:
    return source.endswith(".py") or "/" in source or "\\" in source


def _make_importable(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    importlib.invalidate_caches()


def _import(name: str, key: str) -> ModuleType:
    _make_importable(Path.cwd())
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # the module exists, and one of its own imports failed
        hint = did_you_mean(name, (file.stem for file in Path.cwd().glob("*.py")))
        raise BadInput(f"{key}: there is no module {name!r}, installed or in {Path.cwd()}.{hint}") from error


def _load_file(path: Path) -> ModuleType:
    source = path.read_bytes()
    if (path, source) in _loaded:
        return _loaded[path, source]
    # Inside a package the file needs its dotted name, or its relative imports fail.
    root = next((folder for folder in path.parents if not (folder / "__init__.py").exists()), path.parent)
    name = ".".join(path.relative_to(root).with_suffix("").parts)
    for folder in (Path.cwd(), root, path.parent):
        _make_importable(folder)
    module = sys.modules.get(name)
    imported_before = module is not None and Path(getattr(module, "__file__", None) or "").resolve() == path
    if module is None or not imported_before or any(known == path for known, _ in _loaded):
        if name in sys.stdlib_module_names or (module is not None and not imported_before):
            name = f"{name}_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"
        module = _execute(name, path, source)
    _loaded[path, source] = module
    return module


def _execute(name: str, path: Path, source: bytes) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, path, loader=SourceFileLoader(name, str(path)))
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        # Not through the loader, whose bytecode cache misses an edit made within the same second.
        exec(compile(source, path, "exec", dont_inherit=True), module.__dict__)
    except BaseException:
        del sys.modules[name]
        raise
    return module
