"""What `hookrun.capture` yields."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from hookrun.common.causes import Finding, Tally
from hookrun.common.messages import did_you_mean
from hookrun.common.records import GRADIENT_KINDS, Findings, Key
from hookrun.common.verdicts import ReportRow, count_calls, escaped, module_name, report_rows, site_name
from hookrun.store import NotStored

_NOT_RUN = Finding("never_called", "It has not run in this block.", "Call the model inside the with block.", True)


class LayerResult(NamedTuple):
    """One layer's part of a forward pass, as it stands."""

    tensors: dict[Key, Tensor]
    findings: Findings
    samples: int


class LayerTrace(Mapping[str, Tensor]):
    """One call's tensors, as attributes or by name: `.activation`, `["gradient.1.0"]`."""

    def __init__(self, tensors: dict[str, Tensor], rows: list[ReportRow]) -> None:
        self._tensors, self._rows = tensors, rows

    def __repr__(self) -> str:
        return f"<{', '.join(f'{name} {tuple(tensor.shape)}' for name, tensor in self._tensors.items()) or 'nothing'}>"

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def __getitem__(self, name: str) -> Tensor:
        row = next((row for row in self._rows if name in (row.tensor, row.kind)), None)
        if row is None:
            raise NotStored(f"{name} was not asked for; this layer has {', '.join(row.tensor for row in self._rows)}.")
        if row.status == "skipped":
            raise NotStored(row.why_skipped)
        return self._tensors[row.tensor]

    def __getattr__(self, name: str) -> Tensor:
        if name.startswith("_"):
            raise AttributeError(name)
        return self[name]


class Trace(Mapping[str, LayerTrace]):
    """The latest tensors of each layer, named as in a results file. They stay readable after the block."""

    def __init__(self, layers: dict[str, str], kinds: tuple[str, ...]) -> None:
        self.layers, self.kinds = layers, kinds
        self._readers: dict[str, Callable[[], LayerResult]] = {}

    def hold(self, layer: str, read: Callable[[], LayerResult]) -> None:
        self._readers[layer] = read

    @property
    def rows(self) -> list[ReportRow]:
        return [row for name in self.layers for site in self._sites(name).values() for row in site._rows]

    @property
    def report(self) -> list[dict[str, Any]]:
        """A record for each tensor, with the columns of a results file's report."""
        return [row._asdict() for row in self.rows]

    def __iter__(self) -> Iterator[str]:
        return (site for name in self.layers for site in self._sites(name))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, site: str) -> LayerTrace:
        name = site if site in self.layers else module_name(site)
        if name not in self.layers:
            raise NotStored(f"The layer {site!r} was not asked for.{did_you_mean(site, self.layers)}")
        sites = self._sites(name)
        if (stored := escaped(site)) not in sites:
            raise NotStored(f"{name} is called {len(sites)} times a pass. Name one of {', '.join(sites)}.")
        return sites[stored]

    def _sites(self, name: str) -> dict[str, LayerTrace]:
        layer = self.layers[name]
        tensors, findings, count = self._readers[layer]() if layer in self._readers else LayerResult({}, {}, 0)
        findings = findings or {Key(layer, 0, kind): [_NOT_RUN] for kind in self.kinds}
        tallies = {key: _tally(key, tensor, count) for key, tensor in tensors.items()}
        rows = report_rows(0, {name: layer}, findings, tallies, count)
        calls = count_calls([*tensors, *findings])[layer]
        sites = {}
        for site in dict.fromkeys(row.layer for row in rows):
            own = {key.name: tensor for key, tensor in tensors.items() if site_name(name, key.call, calls) == site}
            sites[site] = LayerTrace(own, [row for row in rows if row.layer == site])
        return sites


def _tally(key: Key, tensor: Tensor, count: int) -> Tally:
    spoilt = (~tensor.isfinite()).reshape(
        len(tensor) if tensor.ndim and tensor.numel() else 1, -1 if tensor.numel() else 0
    )
    return Tally(count, key.kind not in GRADIENT_KINDS or bool(tensor.any()), int(spoilt.any(1).sum()))
