"""What a sweep costs, how it scales, and whether it survives kills. Exits 1 if any tensor differs.

python benchmarks/sweeps.py sharing [--pictures FOLDER]
python benchmarks/sweeps.py scale
python benchmarks/sweeps.py kills
"""

import argparse
import importlib
import multiprocessing
import os
import random
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np

TINY_MODEL = """
import time
from torch import nn

class Tiny(nn.Sequential):
    def forward(self, x):
        time.sleep(self.pause)
        return super().forward(x)

def build(width=16, depth=2, pause=0.0):
    hidden = [nn.Sequential(nn.Linear(width if i else 8, width), nn.Tanh()) for i in range(depth)]
    model = Tiny(*hidden, nn.Linear(width, 4))
    model.pause = pause
    return model
"""


class Cost(NamedTuple):
    seconds: float
    peak_megabytes: float


def measure(*arguments: object, status: int = 0) -> Cost:
    """Runs the real command line in a process of its own."""
    with tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        process = subprocess.Popen([sys.executable, "-m", "hookrun", *map(str, arguments)], stdout=log, stderr=log)
        _, ending, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - start, os.waitstatus_to_exitcode(ending)
        if process.returncode != status:
            log.seek(0)
            sys.exit(f"hookrun exited with {process.returncode}:\n{log.read()}")
    return Cost(seconds, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3))


def tiny_job(samples: int) -> list[str]:
    Path("tiny.py").write_text(TINY_MODEL)
    np.save(f"{samples}.npy", np.random.default_rng(0).normal(size=(samples, 8)).astype(np.float32))
    return ["model=custom", "model.factory=tiny.py:build", f"dataset.path={samples}.npy", "device=cpu"]


def tensors(path: str, run: int) -> dict[str, np.ndarray]:
    with h5py.File(path) as file:
        layers = file[f"runs/{run}/layers"].items()
        return {
            f"{name}/{kind}": data[:] for name, group in layers for kind, data in group.items() if not data.is_scale
        }


def sharing(options: argparse.Namespace) -> None:
    data = [f"dataset.path={options.pictures}"] if options.pictures else ["dataset=synthetic"]
    job = ["model=deit_tiny", "model.pretrained=false", *data, f"dataset.limit={options.samples}", "overwrite=true"]
    commands = {
        "one run of 12 layers": [*job, "layers=blocks.*.attn", "output=one.h5"],
        "a sweep of 12 runs": ["-m", *job, "layers=glob(blocks.*.attn)", "output=sweep.h5"],
    }
    times: dict[str, list[float]] = {name: [] for name in commands}
    for _ in range(options.repeats):
        for name, command in commands.items():
            times[name].append(measure(*command).seconds)
    for name, seconds in times.items():
        print(f"{name}: {statistics.median(seconds):.1f} s ({min(seconds):.1f} to {max(seconds):.1f})")
    one, sweep = map(statistics.median, times.values())
    print(f"the sweep takes {sweep / one:.2f} times as long")
    worst = 0.0
    for block in range(12)[:: 12 // options.alone]:
        measure(*job, f"layers=blocks.{block}.attn", "output=alone.h5")
        alone, swept = tensors("alone.h5", 0), tensors("sweep.h5", block)
        if alone.keys() != swept.keys():
            sys.exit(f"run {block} has other tensors in the sweep than alone")
        worst = max(worst, *(np.abs(alone[name] - swept[name]).max() / np.abs(alone[name]).max() for name in alone))
    print(f"largest difference from a run made alone, relative to the largest value: {worst:.1e}")
    if not worst < 1e-4:
        sys.exit(1)


def scale(options: argparse.Namespace) -> None:
    costs = {}
    for samples in (10, options.samples // 10, options.samples):
        command = [*tiny_job(samples), "layers=[0,1]", "output=scale.h5", "overwrite=true"]
        costs[samples] = Cost(*np.median([measure(*command) for _ in range(options.repeats)], axis=0))
        print(f"{samples:,} samples: {costs[samples].seconds:.1f} s, {costs[samples].peak_megabytes:.0f} MB")
    start_up, small, large = costs.values()
    slower = (large.seconds - start_up.seconds) / (small.seconds - start_up.seconds)
    larger = large.peak_megabytes / small.peak_megabytes
    print(f"ten times the samples: {slower:.1f} times the time after start-up, {larger:.2f} times the memory")
    job = [*tiny_job(10), f"model.kwargs.depth={options.runs}"]
    wide = measure("-m", *job, "layers=[${n}.0]", f"+n=range(0,{options.runs})", "output=wide.h5")
    print(f"a sweep of {options.runs} runs, planned, run and merged: {wide.seconds:.1f} s")
    refused = measure("-m", *job, "seed=range(0,1000000)", status=2)
    print(f"a sweep of a million runs, refused: {refused.seconds:.1f} s")


def _run_quietly(arguments: Sequence[str]) -> None:
    from hookrun.cli import main

    with open("log.txt", "w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    sys.exit(main(arguments))


def _wait_until(condition: Callable[[], bool], process: multiprocessing.process.BaseProcess) -> float:
    while process.is_alive() and not condition():
        time.sleep(0.001)
    return time.time()


def kills(options: argparse.Namespace) -> None:
    os.environ["OMP_NUM_THREADS"] = "1"
    for name in ("hookrun.cli.running", "hookrun.report.terminal", "hookrun.job"):
        importlib.import_module(name)  # once, so that each forked attempt starts at once

    job = ["-m", *tiny_job(options.samples), "model.kwargs.width=1024", f"model.kwargs.pause={options.pause}"]
    job += ["batch_size=50", "seed=0,1", "layers=0,1", f"compression={options.compression}", "output=killed.h5"]
    output, work = Path("killed.h5"), Path("killed.h5.partial")

    def start() -> multiprocessing.process.BaseProcess:
        process = multiprocessing.get_context("fork").Process(target=_run_quietly, args=(job,))
        process.start()
        return process

    def finish(process: multiprocessing.process.BaseProcess) -> list[dict[str, np.ndarray]]:
        process.join()
        if process.exitcode or work.exists():
            sys.exit(f"exit status {process.exitcode}:\n{Path('log.txt').read_text()}")
        return [tensors(str(output), run) for run in range(4)]

    def is_merging() -> bool:
        return (work / "skeleton.draft").exists() or (work / "merging").exists() or output.exists()

    def check(found: list[dict[str, np.ndarray]], what: str) -> None:
        np.testing.assert_equal(found, truth, err_msg=what)

    process = start()
    began, merging, ended = (
        _wait_until(sign, process) for sign in (work.exists, is_merging, lambda: not work.exists())
    )
    truth, rng = finish(process), random.Random(options.seed)
    hit, most_lost = {"computing": 0, "merging": 0, "finished": 0}, 0.0
    spans = [merging - began, ended - merging]
    while (number := hit["computing"] + hit["merging"]) < options.kills:
        output.unlink()
        process = start()
        since = _wait_until(is_merging if number % 2 else work.exists, process)
        time.sleep(delay := rng.uniform(0, spans[number % 2]))
        if process.is_alive() and process.pid:
            os.kill(process.pid, signal.SIGKILL)
        killed = time.time()
        process.join()
        stage = "finished" if output.exists() else "merging" if is_merging() else "computing"
        hit[stage] += 1
        if stage == "computing":
            most_lost = max(most_lost, killed - max([since, *(p.stat().st_mtime for p in work.glob("*/*.index"))]))
        if stage == "finished":  # too late to count, so aim earlier
            spans[number % 2] = delay
            check([tensors(str(output), run) for run in range(4)], f"kill {number} left an incomplete output")
        check(finish(start()), f"after kill {number}")
    print(f"all tensors equal after each kill: {', '.join(f'{count} {stage}' for stage, count in hit.items())}")
    print(f"most work lost: {most_lost:.1f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)

    def command(function: Callable[[argparse.Namespace], None], **defaults: object) -> argparse.ArgumentParser:
        added = commands.add_parser(function.__name__)
        added.set_defaults(function=function)
        for name, default in defaults.items():
            added.add_argument(f"--{name}", type=type(default), default=default, help=f"default: {default}")
        return added

    pictures = command(sharing, samples=250, repeats=3, alone=12)
    pictures.add_argument("--pictures", type=os.path.abspath, help="a folder; default: synthetic pictures")
    command(scale, samples=100_000, repeats=3, runs=500)
    command(kills, kills=50, seed=0, samples=1000, pause=0.02, compression="none")
    options = parser.parse_args()
    folder = tempfile.mkdtemp(prefix="hookrun-benchmark-")
    try:
        os.chdir(folder)
        options.function(options)
    finally:
        shutil.rmtree(folder)


if __name__ == "__main__":
    main()
