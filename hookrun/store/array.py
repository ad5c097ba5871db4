"""One array of a results file, read as it is sliced."""

import os
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from h5py.h5ds import get_label
from numpy.typing import DTypeLike, NDArray

from hookrun.common.records import MASKS, SEQUENCE_AXES, SEQUENCES
from hookrun.errors import BadInput, optional
from hookrun.store.resizing import resize_axis
from hookrun.store.scatter import ranges
from hookrun.store.segments import PACKED, TOKEN_AXIS
from hookrun.store.source import ResultsFile, decoded

_SCALE_ATTRS = ("DIMENSION_LIST", "DIMENSION_LABELS")


class NotStored(BadInput, KeyError, AttributeError):
    """The file has no such run, layer or tensor. For one that was skipped, the message has the cause and the fix."""

    def __str__(self) -> str:
        return str(self.args[0])


class Array:
    """One stored array. It is indexed as in NumPy, and reads only the rows asked for.

    Axis 0 is the sample, or under `layout=packed` the token. `row(i)` is sample i in both.
    """

    def __init__(self, source: ResultsFile, path: str) -> None:
        self.path = path
        self._source = source
        self._opened: tuple[int, Any] = (0, None)

    def __reduce__(self) -> tuple[Any, ...]:
        return Array, (self._source, self.path)

    def __repr__(self) -> str:
        axes = ", ".join(f"{axis}: {size}" for axis, size in zip(self.axes, self.shape, strict=True))
        return f"<{self.path} ({axes}) {self.dtype}>"

    @property
    def _dataset(self) -> Any:
        pid, dataset = self._opened
        if pid != os.getpid() or not dataset.id.valid:
            dataset = self._source.get(self.path)
            self._opened = (os.getpid(), dataset)
        return dataset

    @property
    def address(self) -> int | None:
        """Where it lies in the file. It is the same in all the runs that share the array."""
        return self._source.address(self.path)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._dataset.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        dtype: np.dtype[Any] = self._dataset.dtype
        return dtype

    @property
    def nbytes(self) -> int:
        return int(self._dataset.nbytes)

    @property
    def axes(self) -> tuple[str, ...]:
        """The name of each axis."""
        with self._source.reading():
            dataset = self._dataset
            labels = (get_label(dataset.id, number).decode(errors="replace") for number in range(dataset.ndim))
            return tuple(label or f"axis_{number}" for number, label in enumerate(labels))

    @property
    def row_axes(self) -> tuple[str, ...]:
        """The name of each axis of `row(i)`."""
        first, *axes = self.axes
        if self.starts is not None:
            axes.insert(self.attrs.get(TOKEN_AXIS, 0), first)
        return tuple(axes)

    @property
    def attrs(self) -> dict[str, Any]:
        """The array's attributes, such as `grid`, `prefix_tokens` and `input_size`."""
        with self._source.reading():
            attrs = self._dataset.attrs
            return {name: np.asarray(attrs[name]).tolist() for name in attrs if name not in _SCALE_ATTRS}

    @cached_property
    def starts(self) -> NDArray[np.int64] | None:
        """For a packed array, each sample's first row and then the number of rows. None for any other."""
        if (sequence := self.attrs.get(PACKED)) is None:
            return None
        starts = np.append(0, self._sample_column(f"{sequence}_count")[:].cumsum())
        if starts[-1] != len(self) or (np.diff(starts) < 0).any():
            raise self._source.damaged(f"samples/{sequence}_count does not add up to the rows of {self.path}")
        return starts

    @property
    def samples(self) -> int:
        """How many samples it holds."""
        return len(self) if self.starts is None else len(self.starts) - 1

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self[...], dtype)

    def __getitem__(self, index: Any) -> Any:
        parts = index if isinstance(index, tuple) else (index,)
        dataset = decoded(self._dataset)
        try:
            if all(_hdf5_takes(part) for part in parts):
                return dataset[parts]
            # HDF5 takes no unsorted list, mask or backward step: fetch the samples, and leave the rest to NumPy.
            first, *rest = parts
            if first is None or first is Ellipsis or (np.ndim(first) > 1 and np.asarray(first).dtype == bool):
                return dataset[...][parts]
            if not rest and isinstance(first, np.ndarray) and (mapped := self._mapped) is not None:
                return mapped[first]
            wanted = np.arange(len(self))[first]
            rows, places = np.unique(wanted, return_inverse=True)
            fetched = dataset[rows] if rows.size else dataset[:0]
            if isinstance(first, slice):
                return fetched[places][(slice(None), *rest)]
            return fetched[(places.reshape(wanted.shape), *rest)]
        except OSError as error:
            raise self._source.damaged(str(error)) from None

    @cached_property
    def _mapped(self) -> NDArray[Any] | None:
        return self._source.mapped(self._dataset)

    def read_into(self, buffer: NDArray[Any], start: int = 0) -> None:
        """Fill a contiguous NumPy array with consecutive rows.

        Args:
            buffer: The array, whose length says how many rows are read.
            start: The first row.
        """
        with self._source.reading():
            self._dataset.read_direct(buffer, np.s_[start : start + len(buffer)])

    def row(self, index: int) -> Any:
        """One sample's tensor without its padding, by `<name>_shape` or by the samples' mask.

        Args:
            index: The sample's place in the file.
        """
        sizes = self._source.find(f"{self.path}_shape")
        real = () if sizes is None else tuple(map(slice, sizes[index].tolist()))
        if self.starts is not None:
            index = range(self.samples)[index]
            tokens = self[(slice(*self.starts[index : index + 2].tolist()), *real)]
            return np.moveaxis(tokens, 0, self.attrs.get(TOKEN_AXIS, 0))
        values = self[(index, *real)]
        for axis, mask in self._masks.items() if sizes is None or MASKS in self.attrs else ():
            values = values.compress(mask[index][: values.shape[axis]], axis)
        return values

    @cached_property
    def _masks(self) -> dict[int, "Array"]:
        """The mask of each padded axis, counted without the sample's."""
        named, found = self.attrs.get(MASKS), {}
        for axis, (name, size) in enumerate(zip(self.axes[1:], self.shape[1:], strict=True)):
            mask = self._find_column(named[axis] if named else "mask" if name.startswith(SEQUENCE_AXES) else "")
            if mask is not None and mask.shape[1:] == (size,):
                found[axis] = mask
        return found

    def _real(self, rows: NDArray[np.int64]) -> NDArray[np.bool_]:
        """(row, position) flags the real positions of these samples, with one such axis for each padded one."""
        if self._source.find(f"{self.path}_shape") is None:
            masks = [mask[rows] for mask in self._masks.values()]
        else:
            sizes, names = Array(self._source, f"{self.path}_shape")[rows], self.axes[1:]
            padded = [axis for axis, name in enumerate(names) if name.startswith((*SEQUENCE_AXES, *SEQUENCES))]
            masks = [np.arange(self.shape[axis + 1]) < sizes[:, axis, None] for axis in padded or range(len(names))]
        real = np.ones(len(rows), bool)
        for mask in masks:
            real = real[..., None] & np.expand_dims(mask, tuple(range(1, real.ndim)))
        return real

    def _labels(self, rows: NDArray[np.int64]) -> Any:
        owners = rows if self.starts is None else np.searchsorted(self.starts, rows, "right") - 1
        return self._all_labels[owners]

    @cached_property
    def _all_labels(self) -> Any:
        return self._sample_column("label")[:]

    def at_input_size(self, index: int, size: Sequence[int] | None = None) -> NDArray[np.float32]:
        """One sample's map, resized linearly along each axis of positions. Tokens are first laid out on their grid.

        The positions lie as the input's do: depth or time, then height, then width. Other axes keep their places.

        Args:
            index: The sample's place in the file.
            size: (height, width), (depth or time, height, width) or (time,). By default, what the model saw.

        Raises:
            BadInput: The array is not a map of a picture, a volume, a video or a sound.
        """
        attrs, values = self.attrs, np.asarray(self.row(index), np.float32)
        names = [name.partition("_")[0] for name in self.row_axes]
        size = self.input_size(index) if size is None else size
        if "grid" in attrs and names[-1] in ("token", "key"):
            values, names = values[..., attrs.get("prefix_tokens", 0) :].reshape(*values.shape[:-1], *attrs["grid"]), []
            values = values.swapaxes(-2, -1) if attrs.get("grid_transposed") else values
        sides = {"time": 0, "depth": 0} if len(size) != 2 else {}
        sides |= {"height": -2, "width": -1} if len(size) > 1 else {}
        lengths = {axis: size[sides[name]] for axis, name in enumerate(names) if name in sides}
        if not len(size) or (not lengths and values.ndim < len(size)):
            raise BadInput(f"{self!r} is not a map of a picture. If its last two axes are one, give size=(H, W).")
        for axis, length in (lengths or dict(enumerate(size, values.ndim - len(size)))).items():
            values = resize_axis(values, axis - values.ndim, length)
        in_order = sorted(lengths, key=lambda axis: sides[names[axis]] % len(size))
        return np.moveaxis(values, in_order, list(lengths))

    def input_size(self, index: int) -> tuple[int, ...]:
        """The size of the input that one sample's map is of. Empty if the file does not say.

        Args:
            index: The sample's place in the file.
        """
        if "input_size" in self.attrs:
            return tuple(self.attrs["input_size"])
        sizes = self._find_column("input_size")
        return tuple(sizes[index].tolist()) if sizes is not None and sizes.ndim == 2 else ()

    def times(self, index: int) -> NDArray[np.float64]:
        """The second at the middle of each of one sample's real positions along `time`.

        They are spread evenly over the sample, and refused where the dry runs showed that to be far out.
        A token of the model's own, such as a class token, has NaN.

        Args:
            index: The sample's place in the file.

        Raises:
            BadInput: The array has no axis `time`, or the samples were not sound or video files.
        """
        names, frame_times = [name.partition("_")[0] for name in self.row_axes], self._find_column("frame_times")
        if "time" not in names or (frame_times is None and self._find_column("seconds") is None):
            raise BadInput(f"{self!r} has no axis that is known to run over the time of a sound or a video.")
        if self.attrs.get("displaced"):
            raise BadInput(
                f"{self!r} does not lie evenly over its input, which the model cuts or pads, so it has no times."
            )
        count = self.row(index).shape[names.index("time")]
        moments = np.delete(np.arange(count), self.attrs.get("extra_tokens", []))
        middles = np.full(count, np.nan)
        middles[moments] = (np.arange(len(moments)) + 0.5) / len(moments)
        if frame_times is None:
            return np.asarray(middles * self._sample_column("seconds")[index])
        frames = frame_times[index]
        return np.asarray(np.interp(middles * len(frames) - 0.5, np.arange(len(frames)), frames))

    def to_xarray(self, samples: Any = slice(None)) -> Any:
        """Read samples into an `xarray.DataArray`, with named axes and the samples' ids.

        Args:
            samples: An index, a slice, a list of indices or a mask. By default, all.
        """
        rows = np.atleast_1d(np.arange(self.samples)[samples])
        coords: dict[str, Any] = {}
        if self.starts is not None:
            counts = np.diff(self.starts)[rows]
            coords[f"{self.axes[0]}_sample"] = (self.axes[0], np.repeat(self._sample_column("id")[rows], counts))
            rows = ranges(self.starts[rows], counts)
        elif self.axes[0] == "sample":
            coords["sample"] = self._sample_column("id")[rows]
        name = self.path.rpartition("/")[2]
        return optional("xarray").DataArray(self[rows], dims=self.axes, coords=coords, name=name, attrs=self.attrs)

    def to_torch(self, labels: bool = False, mask: bool = False) -> Any:
        """A torch `Dataset` of the rows, which works with a `DataLoader`'s workers. A packed array's rows are tokens.

        Its `shuffled(batch_size)` gives batches of every row at the disk's speed.

        Args:
            labels: Give (row, label) in place of each row.
            mask: Give (row, mask), or (row, mask, label). The mask flags the row's real positions.
        """
        from hookrun.store.torch_rows import RowDataset

        if mask and self.starts is not None:
            raise BadInput(f"{self!r} is packed, so it has no padding and no mask.")
        if labels:
            self._sample_column("label")  # a file without labels is refused now
        return RowDataset(self, [read for read, asked in ((self._real, mask), (self._labels, labels)) if asked])

    def _find_column(self, name: str) -> "Array | None":
        """An array of the run's `samples`."""
        path = "/".join([*self.path.split("/")[:2], "samples", name])
        return Array(self._source, path) if name and self._source.address(path) is not None else None

    def _sample_column(self, name: str) -> "Array":
        if (column := self._find_column(name)) is None:
            raise NotStored(f"The samples of {self.path} have no {name!r}.")
        return column


def _hdf5_takes(part: Any) -> bool:
    if isinstance(part, slice):
        return part.step is None or part.step > 0
    return part is Ellipsis or (isinstance(part, int | np.integer) and not isinstance(part, bool))
