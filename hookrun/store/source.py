"""Opens a results file safely: it may be damaged, or come from a stranger."""

import os
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from hookrun.errors import BadInput, HookrunError

FORMAT, FORMAT_VERSION = "hookrun", 2
PADDED_VERSION = 1  # of a file with no packed array, which any hookrun reads
WORK_SUFFIX = ".partial"

_ROOT, _ELSEWHERE = -1, -2  # stand for the address of the root, and of a soft or external link
_MOST_OPEN = 256
_BUILT_IN_FILTERS = (h5py.h5z.FILTER_DEFLATE, h5py.h5z.FILTER_SHUFFLE, h5py.h5z.FILTER_FLETCHER32)


class ResultsFile:
    """The HDF5 file. It opens again in each process, and follows no link to another file or to a plugin."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._absolute = path.absolute()
        self._stamp: tuple[int, int] | None = None
        self._file: Any = None
        self._pid = 0
        self._opened: OrderedDict[int, Any] = OrderedDict()  # all three by address; here the latest used come last
        self._listed: dict[int, dict[str, int]] = {}
        self._kinds: dict[int, str] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_file": None, "_opened": OrderedDict(), "_listed": {}, "_kinds": {}}

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
        self._file = None

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Turns what h5py and the parsers say of a broken file into one message."""
        try:
            yield
        except HookrunError:
            raise
        except (OSError, KeyError, RuntimeError, ValueError, TypeError, AttributeError) as error:
            raise self.damaged(str(error)) from None

    def damaged(self, evidence: str) -> BadInput:
        return BadInput(f"{self.path} is damaged ({evidence}). Copy it again, or run its job again.")

    def find(self, path: str) -> Any:
        """The group or dataset at `path`, or None."""
        with self.reading():
            address = self.address(path)
            return None if address is None else self._node(address, path)

    def address(self, path: str) -> int | None:
        """Where the group or dataset at `path` lies in the file, or None. Hard links to one thing have one address."""
        self._root()
        parent, _, name = path.strip("/").rpartition("/")
        if not name:
            return _ROOT
        return self._links(parent).get(name)

    def members(self, path: str) -> dict[str, str]:
        """What each name in the group at `path` is: a `group`, an `array`, or the `scale` of an axis."""
        with self.reading():
            links = self._links(path)
            for name, address in links.items():
                if address not in self._kinds:
                    node = self._node(address, f"{path.rstrip('/')}/{name}")
                    is_array = isinstance(node, h5py.Dataset) and not node.is_scale
                    self._kinds[address] = "group" if isinstance(node, h5py.Group) else "array" if is_array else "scale"
            return {name: self._kinds[address] for name, address in links.items()}

    def _links(self, path: str) -> dict[str, int]:
        """The address of each member of a group. Each group is listed once, however many runs share it."""
        address = self.address(path)
        if address is None:
            return {}
        if address not in self._listed:
            with self.reading():
                group = self._node(address, path)
                names = list(group) if isinstance(group, h5py.Group) else []
                links = [group.id.links.get_info(name.encode()) for name in names]
                addresses = (link.u if link.type == h5py.h5l.TYPE_HARD else _ELSEWHERE for link in links)
                self._listed[address] = dict(zip(names, addresses, strict=True))
        return self._listed[address]

    def _node(self, address: int, path: str) -> Any:
        if address == _ROOT:
            return self._root()
        node = self._opened.pop(address, None)
        if node is None:
            node = None if address == _ELSEWHERE else _open_node(self._root(), path)
            if node is None or (isinstance(node, h5py.Dataset) and not _stands_alone(node)):
                raise BadInput(
                    f"{self.path} is not as hookrun wrote it: {path!r} refers to another place or to a plugin, "
                    "which hookrun does not follow."
                )
        self._opened[address] = node
        if len(self._opened) > _MOST_OPEN:
            self._opened.popitem(last=False)
        return node

    def get(self, path: str) -> Any:
        """The group or dataset at `path`, which a sound file has."""
        node = self.find(path)
        if node is None:
            raise self.damaged(f"it has no {path}")
        return node

    def names(self, path: str) -> list[str]:
        """The names in the group at `path`; none if there is no such group."""
        return list(self._links(path))

    def read(self, path: str) -> Any:
        """A whole dataset as Python's own lists, numbers and strings."""
        with self.reading():
            values = decoded(self.get(path))[()]
            return values if isinstance(values, str) else values.tolist()

    def mapped(self, dataset: Any) -> NDArray[Any] | None:
        """A dataset of plain numbers as a read-only view of the file, from which scattered rows come far quicker."""
        offset = None if dataset.chunks or dataset.dtype.kind not in "biufc" else dataset.id.get_offset()
        if offset is None or not dataset.size:
            return None
        with self.reading(), self._absolute.open("rb") as raw:
            status = os.fstat(raw.fileno())
            if (status.st_size, status.st_mtime_ns) != self._stamp:
                return None
            return np.asarray(np.memmap(raw, dataset.dtype, "r", offset, dataset.shape))

    def _root(self) -> Any:
        if self._file is None or self._pid != os.getpid():
            self._file, self._pid, self._opened = self._open(), os.getpid(), OrderedDict()
        return self._file

    def _open(self) -> Any:
        try:
            with self._absolute.open("rb") as raw:
                status = os.fstat(raw.fileno())
            file = h5py.File(self._absolute, "r")
        except OSError as error:
            raise BadInput(self._why_unopened(error)) from None
        try:
            self._check_format(file)
            stamp = (status.st_size, status.st_mtime_ns)
            if self._stamp not in (None, stamp):
                raise BadInput(f"{self.path} has been replaced since it was opened. Open it again.")
        except BaseException:
            file.close()
            raise
        self._stamp = stamp
        return file

    def _check_format(self, file: Any) -> None:
        if str(file.attrs.get("format")) != FORMAT:
            raise BadInput(f"{self.path} is an HDF5 file, but hookrun did not write it. Read it with h5py.")
        version = int(file.attrs["format_version"])
        if version > FORMAT_VERSION:
            raise BadInput(
                f"{self.path} has format version {version}, and this hookrun reads up to {FORMAT_VERSION}. "
                "Upgrade hookrun."
            )

    def _why_unopened(self, error: OSError) -> str:
        path = self.path
        if isinstance(error, FileNotFoundError):
            if Path(f"{path}{WORK_SUFFIX}").is_dir():
                return f"{path} is not finished. Run its command again, with output={path}, to go on."
            return f"There is no file {path}."
        if self._absolute.is_dir():
            inside = next(iter(sorted(path.glob("*.h5"))), None)
            return f"{path} is a folder, not a results file." + (f" Did you mean {inside}?" if inside else "")
        if error.errno:
            return f"Cannot open {path}: {os.strerror(error.errno)}."
        if "truncated" in str(error):
            return f"{path} is cut short, as by a copy that did not finish. Copy it again."
        if h5py.is_hdf5(self._absolute):
            return str(self.damaged(str(error)))
        return f"{path} is not a hookrun results file: it is not HDF5."


def decoded(dataset: Any) -> Any:
    """The dataset, giving `str` where it holds text."""
    return dataset.asstr(errors="replace") if h5py.check_string_dtype(dataset.dtype) else dataset


def _open_node(file: Any, path: str) -> Any:
    """As `file[path]`, but quicker. None for a named type."""
    node = h5py.h5o.open(file.id, path.strip("/").encode())
    if isinstance(node, h5py.h5d.DatasetID):
        return h5py.Dataset(node, readonly=True)
    return h5py.Group(node) if isinstance(node, h5py.h5g.GroupID) else None


def _stands_alone(dataset: Any) -> bool:
    properties = dataset.id.get_create_plist()
    filters = [properties.get_filter(index)[0] for index in range(properties.get_nfilters())]
    is_inside = properties.get_layout() != h5py.h5d.VIRTUAL and not properties.get_external_count()
    return is_inside and all(code in _BUILT_IN_FILTERS for code in filters)
