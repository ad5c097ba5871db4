"""The arrays of one group of a results file."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from hookrun.common.messages import did_you_mean
from hookrun.common.verdicts import ReportRow
from hookrun.errors import optional
from hookrun.store.array import Array, NotStored
from hookrun.store.source import ResultsFile
from hookrun.store.tables import is_by_sample, read_columns


class Tensors(Mapping[str, Array]):
    """The arrays of one group, by name or as attributes. Those in a group below it are named `group/name`."""

    def __init__(self, source: ResultsFile, path: str, rows: Sequence[ReportRow] = ()) -> None:
        self._source, self._path, self._rows = source, path, rows

    def __repr__(self) -> str:
        return f"<{self._path}: {', '.join(self) or 'nothing stored'}>"

    @cached_property
    def _names(self) -> list[str]:
        def datasets(prefix: str) -> Iterator[str]:
            for name, kind in self._source.members(f"{self._path}/{prefix}").items():
                if kind == "array":
                    yield prefix + name
                elif kind == "group" and prefix.count("/") < 2:
                    yield from datasets(f"{prefix}{name}/")

        return list(datasets(""))

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __getitem__(self, name: str) -> Array:
        if name in self._names:
            return Array(self._source, f"{self._path}/{name}")
        for row in self._rows:
            if row.status == "skipped" and (
                f"{row.tensor}.".startswith(f"{name}.") or name.startswith(row.tensor + ".")
            ):
                raise NotStored(row.why_skipped)
        raise NotStored(
            f"{self._path} has no {name!r}.{did_you_mean(name, self)} It has: {', '.join(self) or 'nothing'}."
        )

    def __getattr__(self, name: str) -> Array:
        if name.startswith("_"):
            raise AttributeError(name)
        return self[name]

    def to_xarray(self, samples: Any = slice(None)) -> Any:
        """Read samples of each array into an `xarray.Dataset`.

        Args:
            samples: An index, a slice, a list of indices or a mask. By default, all.
        """
        by_sample = {name: array for name, array in self.items() if is_by_sample(array)}
        return optional("xarray").Dataset({name: array.to_xarray(samples) for name, array in by_sample.items()})

    def to_pandas(self) -> Any:
        """A `pandas.DataFrame` with a row for each sample. A cell with several values is an array, without padding."""
        return optional("pandas").DataFrame(read_columns(self, {}))
