"""What `stats` cost beside a plain forward pass, and `compare` beside ckatorch. Exits 1 if two sides' values differ.

    python benchmarks/analysis.py stats [--samples 512]
    python benchmarks/analysis.py compare [--samples 5000] [--peer-pairs 20]

Both use every convolution of timm's resnet18, with random weights, on random pictures. Each side runs in a process of
its own, whose peak memory is reported. A rate for `stats` is the slope between a short run and a long one, which leaves
out start-up and the dry runs.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

KEYS = ["model=resnet18", "model.pretrained=false", "dataset=synthetic", "layers=type:Conv2d", "overwrite=true"]
PLAIN = """
import sys, timm, torch
model, samples = timm.create_model("resnet18").eval(), int(sys.argv[1])
with torch.inference_mode():
    for start in range(0, samples, 8):
        model(torch.randn(min(8, samples - start), 3, 224, 224))
"""
OURS = """
import json, sys, time, hookrun
compare, start = hookrun.compare, time.perf_counter()
values = compare(sys.argv[1])["values"].tolist()
print(json.dumps([time.perf_counter() - start, values]))
"""
PEER = """
import json, sys, time, hookrun, torch
from ckatorch import cka_base
start = time.perf_counter()
layers = [torch.from_numpy(layer.activation[:]) for layer in hookrun.open(sys.argv[1]).layers().values()]
values = [float(cka_base(layers[a], layers[b], unbiased=True)) for a, b in json.loads(sys.argv[2])]
print(json.dumps([time.perf_counter() - start, values]))
"""


def measure(*arguments):
    """The seconds, the peak memory in MB, and the output of a fresh Python."""
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        start = time.perf_counter()
        process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=output, stderr=errors)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        output.seek(0), errors.seek(0)
        if status:
            sys.exit(errors.read())
        return seconds, usage.ru_maxrss / 1000, output.read()


def stats(folder, samples):
    short, long = samples // 4, samples + samples // 4
    asked = ["hook=none", "stats=[mean,std,max,active,top]", f"output={folder / 'stats.h5'}"]
    sides = {
        "plain forward pass": lambda count: measure("-c", PLAIN, count),
        "hookrun, all five stats": lambda count: measure("-m", "hookrun", *KEYS, *asked, f"dataset.limit={count}"),
    }
    print(f"| | ms a picture | against plain | MB at {short:,} | MB at {long:,} |\n|---|---|---|---|---|")
    costs = []
    for name, run in sides.items():
        few, many = run(short), run(long)
        costs.append(1000 * (many[0] - few[0]) / samples)
        print(f"| {name} | {costs[-1]:.1f} | {costs[-1] / costs[0]:.2f} | {few[1]:,.0f} | {many[1]:,.0f} |")
    return 0


def compare(folder, samples, peer_pairs):
    path = folder / "pooled.h5"
    small = ["dataset.shape=[3,64,64]", f"dataset.limit={samples}"]  # the pooled features are as wide at any size
    measure("-m", "hookrun", *KEYS, *small, "hook=forward", "reduce=mean", f"output={path}")
    _, memory, printed = measure("-c", OURS, path)
    seconds, ours = json.loads(printed)
    pairs = np.transpose(np.triu_indices(len(ours), 1))
    tried = np.random.default_rng(0).permutation(pairs)[:peer_pairs].tolist()
    _, peer_memory, printed = measure("-c", PEER, path, json.dumps(tried))
    peer_seconds, theirs = json.loads(printed)
    gap = max(abs(ours[a][b] - value) for (a, b), value in zip(tried, theirs, strict=True))
    print(f"| CKA of {len(ours)} layers on {samples:,} samples | pairs | seconds | MB |\n|---|---|---|---|")
    print(f"| hookrun, with standard errors | all {len(pairs)} | {seconds:.1f} | {memory:,.0f} |")
    print(f"| ckatorch | {len(tried)} | {peer_seconds:.1f} | {peer_memory:,.0f} |")
    print(f"\nThe values differ by at most {gap:.1g}.")
    return int(not gap < 1e-6)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=("stats", "compare"))
    parser.add_argument("--samples", type=int)
    parser.add_argument("--peer-pairs", type=int, default=20, help="ckatorch takes a pair of layers at a time")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if arguments.what == "stats":
            return stats(Path(folder), arguments.samples or 512)
        return compare(Path(folder), arguments.samples or 5000, arguments.peer_pairs)


if __name__ == "__main__":
    sys.exit(main())
