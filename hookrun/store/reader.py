"""`hookrun.open`: a results file's runs, report and layers."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from hookrun.common.messages import RunLabels, count, did_you_mean, log
from hookrun.common.patterns import BY_TYPE, match_names, match_types
from hookrun.common.records import INDEX_GROUPS
from hookrun.common.verdicts import ReportRow, escaped, module_name
from hookrun.errors import BadInput
from hookrun.store.array import NotStored
from hookrun.store.arrays import Tensors
from hookrun.store.damage import damaged_rows
from hookrun.store.source import ResultsFile
from hookrun.store.tables import read_columns, stack_runs, swept_values


class RunResults:
    """One run of a results file. `run["layer4"].activation[:8]` reads eight samples.

    Iterating gives the names of its layers.

    Attributes:
        index: Its place in the sweep, from 0.
        rows: Its rows of the report, as named tuples.
        samples: `id`, `label`, `prediction` and the other arrays that describe each sample.
        tokens: Under `layout=packed`, the `sample`, `position`, `id`, `start` and `end` of each token.
        decoder_tokens: The same for a decoder's own tokens.
        words: The same under `reduce=word`.
        attributions: The maps of the model's input, by method. A layer's maps lie with that layer.
        metrics: The maps' scores, as `METHOD.METRIC` or `LAYER/METHOD.METRIC`.
        previews: Small copies of a few samples, as `image`, with the `row` of each.
    """

    def __init__(self, source: ResultsFile, index: int, rows: list[ReportRow]) -> None:
        self.index, self.rows = index, rows
        self._source, self._path = source, f"runs/{index}"
        self.samples = Tensors(source, f"{self._path}/samples")
        self.tokens, self.decoder_tokens, self.words = (Tensors(source, f"{self._path}/{g}") for g in INDEX_GROUPS)
        self.attributions = Tensors(source, f"{self._path}/attributions", [row for row in rows if not row.layer])
        self.metrics = Tensors(source, f"{self._path}/metrics")
        self.previews = Tensors(source, f"{self._path}/previews")

    def __repr__(self) -> str:
        return f"<run {self.index}: {' '.join(self.overrides)}>"

    @cached_property
    def overrides(self) -> tuple[str, ...]:
        """The overrides as they were typed, with each sweep narrowed to this run's value."""
        with self._source.reading():
            return tuple(map(str, self._source.get(self._path).attrs["overrides"]))

    @cached_property
    def config(self) -> str:
        """The resolved config, as YAML."""
        return str(self._source.read(f"{self._path}/config"))

    @cached_property
    def provenance(self) -> dict[str, Any]:
        """What the run was computed with: the model, the data, the device and the libraries' versions."""
        with self._source.reading():
            return dict(json.loads(self._source.read(f"{self._path}/provenance")))

    @property
    def report(self) -> list[dict[str, Any]]:
        """This run's rows of the report as records, for `pandas.DataFrame`."""
        return [row._asdict() for row in self.rows]

    @cached_property
    def unreadable(self) -> dict[int, tuple[str, str]]:
        """The id and the reason of each sample that was left out, by its position in the dataset."""
        if not self._source.names(f"{self._path}/unreadable"):
            return {}
        columns = (self._source.read(f"{self._path}/unreadable/{name}") for name in ("index", "id", "reason"))
        return {index: (name, reason) for index, name, reason in zip(*columns, strict=False)}

    @cached_property
    def _rows_by_layer(self) -> dict[str, list[ReportRow]]:
        layers: dict[str, list[ReportRow]] = {}
        for row in self.rows:
            if row.layer:
                layers.setdefault(row.layer, []).append(row)
        return layers

    def rows_of(self, layer: str) -> list[ReportRow]:
        """The report's rows of one layer.

        Args:
            layer: Its name in the file. The rows of the model's input have an empty one.
        """
        return self._rows_by_layer.get(layer, []) if layer else [row for row in self.rows if not row.layer]

    def layers(self, pattern: str | Iterable[str] | None = None) -> dict[str, Tensors]:
        """The tensors of each layer that the run asked for, skipped ones included, by the layer's name.

        Args:
            pattern: A layer pattern such as `blocks.*.attn`, or several, to keep only the layers that match.
                `relu` matches each call to that layer: `relu@0`, `relu@1`.
        """
        modules = {site: module_name(site) for site in self._rows_by_layer}
        if pattern is None:
            return {site: self[site] for site in modules}
        names, matches = list(dict.fromkeys(modules.values())), set()
        for each in [pattern] if isinstance(pattern, str) else pattern:
            matches.update([each] if each in modules else self._match(each, names))
        return {site: self[site] for site, module in modules.items() if site in matches or module in matches}

    def _match(self, pattern: str, names: list[str]) -> list[str]:
        outline = self.provenance.get("outline", {})
        if not outline and re.search(r"^type:|(^|[.-])-\d", pattern):
            log.warning("The file does not describe its model, so %s is matched by the stored names alone.", pattern)
        if pattern.startswith(BY_TYPE):
            return match_types(pattern, outline.get("types", {}))
        return match_names(pattern, names, outline.get("numbered"))

    @cached_property
    def _settings(self) -> dict[str, set[str]]:
        """By key, the ways to write its value: as typed, and as it was resolved."""
        resolved = resolved_keys(self)
        resolved = {**resolved, "hook": list(resolved["hook"])} if "hook" in resolved else resolved
        settings: dict[str, set[str]] = {}
        for text in (*self.overrides, *(f"{key}={value}" for key, value in resolved.items())):
            key, _, value = _plain(text).partition("=")
            settings.setdefault(key, set()).add(value)
        return settings

    def __iter__(self) -> Iterator[str]:
        return iter(self._rows_by_layer)

    def __contains__(self, layer: str) -> bool:
        return escaped(layer) in self._rows_by_layer

    def __getitem__(self, layer: str) -> Tensors:
        site = escaped(layer)
        if site in self._rows_by_layer:
            return Tensors(self._source, f"{self._path}/layers/{site}", self._rows_by_layer[site])
        if f"{site}@0" in self._rows_by_layer:
            raise NotStored(f"{layer} is called several times a pass. Name one call, such as {layer}@0.")
        hint = did_you_mean(layer, self) or f" It has: {', '.join(list(self)[:8]) or 'none'}."
        raise NotStored(f"Run {self.index} has no layer {layer!r}.{hint}")


class Results:
    """An open results file. Close it, or use it in a `with` block. Iterating gives its runs.

    One that holds a single run also stands for that run: `results["layer4"]`, `results.samples`.

    Attributes:
        path: Where the file lies.
        runs: Its runs, in the sweep's order.
        rows: The report's rows, as named tuples.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._source = source = ResultsFile(path)
        with source.reading():
            columns = [source.read(f"report/{name}") for name in ReportRow._fields]
            self.rows = [ReportRow(*values) for values in zip(*columns, strict=True)]
            by_run: dict[int, list[ReportRow]] = {index: [] for index in sorted(map(int, source.get("runs")))}
            for row in self.rows:
                by_run[row.run].append(row)
        self.runs = [RunResults(source, index, rows) for index, rows in by_run.items()]

    def __repr__(self) -> str:
        return f"<hookrun results {self.path}: {count(len(self.runs), 'run')}>"

    def __fspath__(self) -> str:
        return str(self.path)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the file. An array that is read later opens it again."""
        self._source.close()

    @property
    def report(self) -> list[dict[str, Any]]:
        """The report as records, for `pandas.DataFrame`."""
        return [row._asdict() for row in self.rows]

    @property
    def swept(self) -> dict[str, list[Any]]:
        """The swept keys in the order in which they were typed, each with its value in every run."""
        return swept_values([run.overrides for run in self.runs], self.runs[0].provenance.get("swept", ()))

    def to_pandas(self) -> Any:
        """A `pandas.DataFrame` with a row for each run and sample: `run`, the swept keys, and the columns of `samples`.

        Where a column has the name of a swept key, as in a sweep of `target`, it is `samples/target`.
        """
        known: dict[int | None, Any] = {}
        keys = {"run": [run.index for run in self.runs], **self.swept}
        return stack_runs(keys, [read_columns(run.samples, known) for run in self.runs])

    def select(self, *overrides: str, **values: Any) -> list[RunResults]:
        """The runs that have all these values, typed or by default: `select("modes.eval=false", seed=1)`.

        Args:
            *overrides: Values as on the command line, each `KEY=VALUE`.
            **values: Values by key.
        """
        typed = [text for line in overrides for text in re.split(r"\s+(?=[+~]*[\w./@]+=)", line)]
        wanted = [_plain(text).partition("=")[::2] for text in (*typed, *(f"{k}={v}" for k, v in values.items()))]
        known = {key for run in self.runs for key in run._settings} if wanted else set()
        for key in {key for key, _ in wanted} - known:
            log.warning("No run has the key %s.%s", key, did_you_mean(key, known, 1))
        return [run for run in self.runs if all(value in run._settings.get(key, ()) for key, value in wanted)]

    def run(self, *overrides: str | int, **values: Any) -> RunResults:
        """The one run with this index, or with these values: `run(0)`, `run("seed=1")`, `run(seed=1)`.

        Args:
            *overrides: An index, which counts from the end if negative, or values as `KEY=VALUE`.
            **values: Values by key.

        Raises:
            NotStored: No run matches, or several do.
        """
        indices = [index for index in overrides if not isinstance(index, str)]
        found = self.select(*(text for text in overrides if isinstance(text, str)), **values)
        return self._only([run for run in found if all(i in (run.index, run.index - len(self.runs)) for i in indices)])

    def _only(self, found: list[RunResults], how: str = "match") -> RunResults:
        if len(found) == 1:
            return found[0]
        label = RunLabels(self.runs)
        choices = [f"{run.index}: {label(run)}" for run in (found or self.runs)[:8]]
        raise NotStored(
            f"{len(found) or 'No'} runs of {self.path} {how}. Choose one with .run(INDEX) or .run('KEY=VALUE'), "
            f"such as {'; '.join(choices)}."
        )

    def __iter__(self) -> Iterator[RunResults]:
        return iter(self.runs)

    def __contains__(self, layer: str) -> bool:
        return any(layer in run for run in self.runs)

    def __getitem__(self, layer: str) -> Tensors:
        """A layer that only one run has."""
        return self._only([run for run in self.runs if layer in run] or self.runs[:1], f"have {layer}")[layer]

    def layers(self, pattern: str | Iterable[str] | None = None) -> dict[str, Tensors]:
        """The tensors of the layers of all runs, by the layer's name.

        Args:
            pattern: A layer pattern such as `blocks.*.attn`, or several, to keep only the layers that match.

        Raises:
            NotStored: Several runs have one of these layers. Choose a run first.
        """
        patterns = pattern if pattern is None or isinstance(pattern, str) else list(pattern)  # each run reads them
        return {site: self[site] for run in self.runs for site in run.layers(patterns)}

    @property
    def samples(self) -> Tensors:
        """The only run's `id`, `label`, `prediction` and other arrays that describe each sample."""
        return self.run().samples

    @property
    def tokens(self) -> Tensors:
        """The only run's index of its packed tokens: `sample`, `position`, `id`, `start` and `end`."""
        return self.run().tokens

    @property
    def attributions(self) -> Tensors:
        """The only run's maps of the model's input, by method."""
        return self.run().attributions

    @property
    def metrics(self) -> Tensors:
        """The only run's scores of its maps."""
        return self.run().metrics

    @property
    def config(self) -> str:
        """The only run's resolved config, as YAML."""
        return self.run().config

    @property
    def provenance(self) -> dict[str, Any]:
        """What the only run was computed with."""
        return self.run().provenance

    @property
    def decoder_tokens(self) -> Tensors:
        """The only run's index of its decoder's packed tokens."""
        return self.run().decoder_tokens

    @property
    def words(self) -> Tensors:
        """The only run's index of its packed words."""
        return self.run().words

    @property
    def previews(self) -> Tensors:
        """The only run's small copies of a few samples."""
        return self.run().previews

    @property
    def unreadable(self) -> dict[int, tuple[str, str]]:
        """The id and the reason of each sample that the only run left out, by its position in the dataset."""
        return self.run().unreadable

    @property
    def overrides(self) -> tuple[str, ...]:
        """The only run's overrides, as they were typed."""
        return self.run().overrides

    @property
    def index(self) -> int:
        """The only run's place in the sweep."""
        return self.run().index

    def rows_of(self, layer: str) -> list[ReportRow]:
        """The only run's rows of the report for one layer.

        Args:
            layer: Its name in the file. The rows of the model's input have an empty one.
        """
        return self.run().rows_of(layer)

    def damaged_rows(self) -> Iterator[tuple[str, int]]:
        """Reads every tensor, and yields the dataset and the row wherever a checksum fails or the tensor is gone."""
        return damaged_rows(self._source, [run.index for run in self.runs])


def open_results(path: str | os.PathLike[str]) -> Results:
    """Open a results file. Only its report is read at once, and nothing that it names is run.

    Args:
        path: A file that `hookrun` or `hookrun.run` wrote.

    Returns:
        The file's runs and report. Arrays are read when they are sliced.

    Raises:
        BadInput: The file is missing, unfinished, damaged, or not hookrun's.
    """
    if not isinstance(path, str | os.PathLike):
        raise BadInput(f"hookrun.open takes the path of a results file, not {path!r:.80}.")
    return Results(Path(path).expanduser())


def resolved_keys(run: RunResults) -> dict[str, Any]:
    """The values of the keys that can change a run's tensors, by their dotted names."""
    keys: dict[str, Any] = run.provenance.get("job", {}).get("config", {})
    return keys


def _plain(override: str) -> str:
    """An override without the marks that can be typed in several ways."""
    bare = re.sub(r"""^\++|[\s'"\[\]]""", "", override)
    return re.sub(r"\b(True|False)\b", lambda word: word[0].lower(), bare.replace("=None", "=null"))
