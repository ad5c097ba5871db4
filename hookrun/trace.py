"""What `hookrun.capture` yields."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from hookrun import trees
from hookrun.capturing.probes import Value
from hookrun.capturing.recorder import Recorder
from hookrun.diagnosis import Diagnosis
from hookrun.diagnosis.gradients import UNUSED
from hookrun.messages import did_you_mean
from hookrun.records import GRADIENT_KINDS, Finding, Findings, Key
from hookrun.store import NotStored
from hookrun.verdicts import Row, Tally, count_calls, report_rows, site_name

_NOT_RUN = Finding("never_called", "It has not run in this block.", "Call the model inside the with block.", True)
_NO_BACKWARD = Finding("no_target", "No backward pass has reached this forward pass.", "Call loss.backward().", True)
_NO_GRAPH = Finding("no_grad", "The model was called with the graph off.", "Call it outside torch.no_grad().", True)
_UNEXAMINED = Finding("batch_axis", "The arguments do not split into samples, so it is as the layer gave it.")
_WHOLE = "In your own batch it cannot be put in the samples' order, so it is as the layer gave it."
_SPLIT_ALONE = ("batch_axis", "no_batch_axis", "ragged")


@dataclass
class Take:
    """One forward pass."""

    recorder: Recorder
    diagnosis: Diagnosis
    count: int
    mask: Tensor | None
    output: Any

    def __post_init__(self) -> None:
        self._output_reached = False
        for tensor in trees.tensors(self.output):
            if tensor.grad_fn is not None:
                tensor.grad_fn.register_prehook(self._note_backward)
        self.output = None

    def _note_backward(self, _: Any) -> None:
        self._output_reached = True

    def read(self, layer: str) -> tuple[dict[Key, Tensor], Findings]:
        recorder, diagnosis = self.recorder, self.diagnosis
        values = {key: value for key, value in recorder.values.items() if key.layer == layer}
        findings = {key: list(found) for key, found in diagnosis.findings.items() if key.layer == layer}
        backward = self._output_reached or any(probe.zero.grad is not None for probe in recorder.probes.values())
        for key, probe in recorder.probes.items():
            if key.layer == layer and probe.zero.grad is not None:
                values[key] = probe.to_value(probe.zero.grad)
            elif key.layer == layer and not any(finding.skips for finding in findings.get(key, ())):
                findings.setdefault(key, []).append(UNUSED if backward else _NO_BACKWARD)
        for found in findings.values():
            found[:] = [_NO_GRAPH if finding.fix == "modes.no_grad=auto" else finding for finding in found]
            if not recorder.calls[layer] and not any(finding.skips for finding in found):
                found.append(_NOT_RUN)
        return {key: self._by_sample(key, value, findings) for key, value in values.items()}, findings

    def _by_sample(self, key: Key, value: Value, findings: Findings) -> Tensor:
        layout, found = self.diagnosis.layout(key), findings.setdefault(key, [])
        reordered = self.count > 1 and key in self.diagnosis.only_alone
        if layout and not reordered and (self.count == 1 or layout.fits(value.tensor, self.count)):
            return layout.rows(value.tensor, self.count, self.mask, value.sizes).tensor
        causes = [finding.cause for finding in found if finding.cause in _SPLIT_ALONE]
        found[:] = [finding for finding in found if finding.cause not in _SPLIT_ALONE]
        found.append(
            Finding(causes[0] if causes else "data_dependent", _WHOLE) if self.diagnosis.examined else _UNEXAMINED
        )
        return value.tensor


class LayerTrace(Mapping[str, Tensor]):
    """One call's tensors, as attributes or by name: `.activation`, `["gradient.1.0"]`."""

    def __init__(self, tensors: dict[str, Tensor], rows: list[Row]) -> None:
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
        self._takes: dict[str, Take] = {}

    def add(self, take: Take) -> None:
        for layer in take.recorder.wanted:
            earlier = self._takes.get(layer)
            # `forward_head` after `forward_features` must not wipe out the layers that only the first one runs.
            if (
                take.recorder.calls[layer]
                or earlier is None
                or earlier.recorder.layers.entry == take.recorder.layers.entry
            ):
                self._takes[layer] = take

    @property
    def rows(self) -> list[Row]:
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
        name = site if site in self.layers else site.replace("%2F", "/").rpartition("@")[0] or site.replace("%2F", "/")
        if name not in self.layers:
            raise NotStored(f"The layer {site!r} was not asked for.{did_you_mean(site, self.layers)}")
        sites = self._sites(name)
        if (escaped := site.replace("/", "%2F")) not in sites:
            raise NotStored(f"{name} is called {len(sites)} times a pass. Name one of {', '.join(sites)}.")
        return sites[escaped]

    def _sites(self, name: str) -> dict[str, LayerTrace]:
        layer, take = self.layers[name], self._takes.get(self.layers[name])
        tensors, findings = take.read(layer) if take else ({}, {})
        if not findings:
            findings = {Key(layer, 0, kind): [_NOT_RUN] for kind in self.kinds}
        count = take.count if take else 0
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
