"""What a sweep of many runs, and a model of many layers, cost to make, show and verify.

    python benchmarks/scale.py [COUNT ...]

The model is tiny, so this times hookrun's own work. Each figure is CPU time, after the imports.
"""

import contextlib
import io
import sys
import tempfile
import time
from pathlib import Path

from torch import nn

from hookrun.cli import main


def chain(layers: int) -> nn.Module:
    return nn.Sequential(*(nn.Linear(4, 4) for _ in range(layers)), nn.Linear(4, 10_000))


def seconds(*arguments: str) -> float:
    start = time.process_time()
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as errors:
        status = main(list(arguments))
    if status:
        sys.exit(errors.getvalue() or f"hookrun {arguments[0]} ended with status {status}.")
    return time.process_time() - start


def measure(name: str, layers: int, *keys: str) -> str:
    model = ("model=custom", f"model.factory={__file__}:chain", f"model.kwargs={{layers:{layers}}}")
    data = ("dataset=synthetic", "dataset.shape=[4]", "dataset.limit=8")
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/results.h5"
        commands = (("-m", *model, *data, *keys, f"output={path}"), ("show", path), ("verify", path, "--trust"))
        times = " | ".join(f"{seconds(*command):.1f} s" for command in commands)
        return f"| {name} | {times} | {Path(path).stat().st_size / 1e6:.1f} MB |"


if __name__ == "__main__":
    measure("warm-up", 1, "hook=none")
    print("| job | run | `show` | `verify` | file |\n|---|---|---|---|---|")
    for count in map(int, sys.argv[1:] or (200, 1000)):
        print(measure(f"{count:,} runs", 1, "hook=none", f"target=range({count})"))
        print(measure(f"{count:,} layers", count, "hook=forward", "layers=*"))
