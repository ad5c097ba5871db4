"""hookrun's command line beside its peers, on any folder of pictures. Exits 1 if two sides' tensors differ.

    python benchmarks/speed.py PICTURES [peers | gradients | memory | settings | start] [--only N ...]

The sides run in processes of their own and take turns. "A second" counts from the end of start-up (for hookrun, the
line with its plan) to the finished file.
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np

PEERS = Path(__file__).with_name("peers.py")
TIMM_NAMES = {"deit_tiny": "deit_tiny_patch16_224.fb_in1k", "resnet18": "resnet18.a1_in1k"}
TIMM_NAMES["vit_base_patch16_224"] = "vit_base_patch16_224"
ALL_ATTN = [f"blocks.{block}.attn" for block in range(12)]
DIAGNOSIS = """
from hookrun.runner.machine import tune_process
tune_process()
from hookrun.config import runs_from_keys
from hookrun.runner.setup import Setup, Supplied
setup = Setup(runs_from_keys({"model.pretrained": False}).config, Supplied())
print("started")
with setup.working():
    setup.diagnose({"blocks.11.attn": ("activation", "gradient")}, ["predicted"])
print("Results:")
"""


class Workload(NamedTuple):
    title: str
    model: str
    layers: list[str]
    keys: list[str]
    peers: list[str]


WORKLOADS = [
    Workload(
        "deit_tiny `blocks.11.attn`, with gradient",
        "deit_tiny",
        ALL_ATTN[-1:],
        [],
        ["tuned_backward", "captum_gradients", "hook_loop_backward"],
    ),
    Workload(
        "deit_tiny, all 12 `attn`, with gradient",
        "deit_tiny",
        ALL_ATTN,
        [],
        ["tuned_backward", "captum_gradients", "hook_loop_backward"],
    ),
    Workload("deit_tiny `blocks.2`", "deit_tiny", ["blocks.2"], ["hook=forward"], ["tuned", "torchlens", "hook_loop"]),
    Workload("resnet18 `layer4`", "resnet18", ["layer4"], ["hook=forward"], ["tuned", "torchlens", "hook_loop"]),
    Workload(
        "resnet18 Grad-CAM",
        "resnet18",
        ["layer4"],
        ["hook=none", "attribution=gradcam"],
        ["tuned_gradcam", "captum_gradcam", "grad_cam"],
    ),
]
GPU_WORKLOAD = Workload(
    "ViT-B `blocks.11.attn`, with gradient",
    "vit_base_patch16_224",
    ALL_ATTN[-1:],
    [],
    ["tuned_backward", "hook_loop_backward"],
)
INTEGRATED = Workload(
    "resnet18 integrated gradients",
    "resnet18",
    [],
    ["hook=none", "attribution=integrated_gradients"],
    ["captum_integrated_gradients"],
)


class Cost(NamedTuple):
    working: float  # seconds after start-up
    whole: float
    megabytes: float


def measure(*arguments):
    command = [sys.executable, "-u", *map(str, arguments)]
    started = began = ended = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    said = []
    for line in process.stdout:
        said.append(line)
        if re.match(r"started|1 run in 1 pass", line):
            began = time.perf_counter()
        elif line.startswith("Results:"):
            ended = time.perf_counter()
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = status
    if status:
        sys.exit(f"{' '.join(command)} failed:\n{''.join(said)}")
    return Cost(
        ended - began, time.perf_counter() - started, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
    )


class Bench:
    def __init__(self, options, scratch):
        self.options, self.scratch = options, Path(scratch)
        self.sources = sorted(
            path for path in Path(options.pictures).rglob("*") if path.suffix.lower() in (".jpg", ".jpeg", ".png")
        )

    @property
    def count(self):
        return self.options.count or len(self.sources)

    def folder(self, count):
        """Links to `count` pictures, going round the folder as often as need be."""
        folder = self.scratch / f"pictures{count}"
        if not folder.exists():
            folder.mkdir()
            for number in range(count):
                source = self.sources[number % len(self.sources)]
                (folder / f"{number:06}{source.suffix}").symlink_to(source.resolve())
        return folder

    def output(self, side):
        path = self.scratch / f"{side}.h5"
        path.unlink(missing_ok=True)
        os.sync()  # so that no side pays for another's writing
        return path

    def hookrun(self, workload, count, *keys):
        layers = [f"layers=[{','.join(workload.layers)}]"] if workload.layers else []
        given = [f"model={workload.model}", "model.pretrained=false", f"dataset.path={self.folder(count)}", *layers]
        given += [f"device={self.options.device}", f"output={self.output('hookrun')}"]
        return measure("-m", "hookrun", *given, *workload.keys, *keys)

    def peer(self, workload, count, peer):
        given = [TIMM_NAMES[workload.model], self.folder(count), self.output(peer), self.options.device]
        return measure(PEERS, peer, *given, self.options.peer_workers, *workload.layers)

    def in_turns(self, sides):
        turns = [{name: run() for name, run in sides.items()} for _ in range(self.options.repeats)]
        return {name: [turn[name] for turn in turns] for name in sides}

    def compare(self, workload, count):
        sides = {"hookrun": lambda: self.hookrun(workload, count)}
        peers = workload.peers[: self.options.peers]
        sides |= {peer: lambda peer=peer: self.peer(workload, count, peer) for peer in peers}
        costs = self.in_turns(sides)
        for side, found in costs.items():
            ratio = median(found).working / median(costs["hookrun"]).working
            gap = 0 if side == "hookrun" else largest_gap(self.scratch / "hookrun.h5", self.scratch / f"{side}.h5")
            row(
                workload.title * (side == "hookrun"),
                side,
                *figures(found, count),
                f"{ratio:.2f}",
                f"{gap:.0e}" * bool(gap),
            )
            if gap > 1e-2:
                sys.exit(f"hookrun and {side} did not compute the same tensors.")
        if self.options.device == "cpu" and peers[0].startswith("tuned"):
            from peers import floor

            row("", "the floor", f"{floor(TIMM_NAMES[workload.model], peers[0], *workload.layers):.3g}", *[""] * 4)


def median(costs):
    return Cost(*map(statistics.median, zip(*costs, strict=True)))


def figures(costs, count):
    rates, middle = sorted(count / cost.working for cost in costs), median(costs)
    return (
        f"{count / middle.working:.3g} ({rates[0]:.3g} to {rates[-1]:.3g})",
        f"{middle.whole:.1f}",
        f"{middle.megabytes:.0f}",
    )


def row(*cells, header=False):
    print("| " + " | ".join(cells) + " |" + ("\n" + "|---" * len(cells) + "|") * header, flush=True)


def largest_gap(ours, theirs):
    """By norm, over every tensor in the peer's file."""
    gaps = []

    def compare(name, dataset):
        if isinstance(dataset, h5py.Dataset):
            mine = file[f"runs/0/{'layers' if '/' in name else 'attributions'}/{name}"][...]
            mine = mine if mine.shape == dataset.shape else as_grad_cam_draws_it(mine, dataset.shape[1:])
            gaps.append(np.linalg.norm(mine - dataset[...]) / np.linalg.norm(dataset[...]))

    with h5py.File(ours) as file, h5py.File(theirs) as other:
        other.visititems(compare)
    return max(gaps)


def as_grad_cam_draws_it(maps, size):
    import cv2

    def scaled(image):
        return (image - image.min()) / (image.max() - image.min() + 1e-7)

    return np.stack([scaled(cv2.resize(scaled(each), size[::-1])) for each in maps])


COLUMNS = ("images a second (range)", "whole process, s", "peak memory, MB")


def peers(bench):
    row("workload", "side", *COLUMNS, "hookrun's lead", "difference", header=True)
    workloads = WORKLOADS + [GPU_WORKLOAD] * (bench.options.device != "cpu")
    for number in bench.options.only or range(1, len(workloads) + 1):
        bench.compare(workloads[number - 1], bench.count)


def gradients(bench):
    row("workload", "side", *COLUMNS, "hookrun's lead", "difference", header=True)
    bench.compare(INTEGRATED, 4)
    for steps in (10, 200):
        cost = bench.hookrun(INTEGRATED, 4, f"attribution_options.integrated_gradients.steps={steps}")
        row(f"the same, {steps} steps", "hookrun", *figures([cost], 4), "", "")


def memory(bench):
    row("images", *COLUMNS, header=True)
    for count in (250, 2500):
        row(str(count), *figures([bench.hookrun(WORKLOADS[0], count)], count))


def settings(bench):
    count = bench.count
    choices = ["batch_size=auto", *(f"batch_size={size}" for size in (4, 16, 32))]
    choices += [f"workers={workers}" for workers in (0, 1)] + ["modes.fast_path=true", "precision=bfloat16"]
    row("workload", "setting", *COLUMNS, header=True)
    for workload in [WORKLOADS[number - 1] for number in bench.options.only or (1, 4)]:
        sides = {
            key: lambda key=key, workload=workload: bench.hookrun(workload, count, key)
            for key in bench.options.keys or choices
        }
        for key, found in bench.in_turns(sides).items():
            row(workload.title, key, *figures(found, count))


def start(bench):
    readme = ["-m", "hookrun", "model=deit_tiny", "layers=[blocks.11.attn]"]
    sides = {
        "importing torch and timm": lambda: measure("-c", "import torch, timm"),
        "the README's command": lambda: measure(*readme, f"output={bench.output('hookrun')}"),
        "`hookrun show`": lambda: measure("-m", "hookrun", "show", bench.scratch / "hookrun.h5"),
        "`hookrun --help`": lambda: measure("-m", "hookrun", "--help"),
    }
    row("command", "whole process, s", header=True)
    for name, found in bench.in_turns(sides).items():
        row(name, f"{median(found).whole:.2f}")
    diagnoses = [measure("-c", DIAGNOSIS) for _ in range(bench.options.repeats)]
    row("the diagnosis within the README's command", f"{median(diagnoses).working:.2f}")


def main():
    parts = {part.__name__: part for part in (peers, gradients, memory, settings, start)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pictures")
    parser.add_argument("part", nargs="?", choices=parts, default="peers")
    parser.add_argument("--only", nargs="+", type=int, help="workloads, by their number from 1")
    parser.add_argument("--keys", nargs="+", help="the settings to compare, in place of the usual ones")
    parser.add_argument("--count", type=int, help="how many pictures; by default, all in the folder")
    parser.add_argument("--peers", type=int, help="how many of each workload's peers; the first is the tuned script")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--peer-workers", type=int, default=2, help="of the peers' DataLoader")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        parts[options.part](Bench(options, scratch))


if __name__ == "__main__":
    main()
