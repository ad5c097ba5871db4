"""hookrun on texts of mixed length, beside a script that sorts, batches and skips the head. Exits 1 if they differ.

    python benchmarks/text.py [peers | scale] [--count N] [--model NAME]

The sides run in processes of their own and take turns. "A second" counts from the end of start-up (for hookrun, the
line with its plan) to the finished file. The texts are runs of words from the manual, of log-normal length.
"""

import argparse
import os
import random
import sys
import tempfile
from pathlib import Path

import h5py
import numpy as np
from speed import figures, measure, median, row

BLOCKS = "transformer.h.*"
WORKLOADS = {"last": "reduce=last", "all": "layout=packed"}


def script(name, corpus, output, keep, device):
    """What a careful user would write."""
    import pyarrow.parquet
    import torch
    from transformers import AutoModel, AutoTokenizer

    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name).to(device).eval()
    tokenizer.pad_token, states = tokenizer.eos_token, {}
    for number, block in enumerate(model.h):
        block.register_forward_hook(
            lambda _, __, out, n=number: states.update({n: out[0] if type(out) is tuple else out})
        )
    print("started")
    encoded = tokenizer(pyarrow.parquet.read_table(corpus)["text"].to_pylist()).input_ids
    counts = [len(ids) if keep == "all" else 1 for ids in encoded]
    starts, order = np.cumsum([0, *counts]), np.argsort([len(ids) for ids in encoded])
    with h5py.File(output, "w") as file, torch.inference_mode():
        stored = [file.create_dataset(str(n), (starts[-1], model.config.n_embd), "f4") for n in range(len(model.h))]
        for rows in np.split(order, range(32, len(order), 32)):
            model(
                **tokenizer.pad({"input_ids": [encoded[i] for i in rows]}, return_tensors="pt").to(device),
                use_cache=False,
            )
            for number, dataset in enumerate(stored):
                for index, state in zip(rows, states[number], strict=True):
                    end = len(encoded[index])
                    dataset[starts[index] : starts[index + 1]] = state[end - counts[index] : end].cpu()
    print("Results:")


def write_corpus(path, count):
    import pyarrow.parquet

    pages = sorted((Path(__file__).parents[1] / "docs").glob("*.md"))
    words, chance = [word for page in pages for word in page.read_text().split() if word.isalpha()], random.Random(0)
    spans = ((chance.randrange(len(words) - 300), min(chance.lognormvariate(3.2, 0.8), 299)) for _ in range(count))
    texts = [" ".join(words[start : start + 1 + int(length)]) for start, length in spans]
    pyarrow.parquet.write_table(pyarrow.table({"text": texts}), path)


class Bench:
    def __init__(self, options, scratch):
        self.options, self.scratch = options, Path(scratch)

    def paths(self, side, count):
        corpus, output = self.scratch / f"{count}.parquet", self.scratch / f"{side}.h5"
        if not corpus.exists():
            write_corpus(corpus, count)
        output.unlink(missing_ok=True)
        os.sync()  # so that no side pays for another's writing
        return corpus, output

    def hookrun(self, count, *keys):
        corpus, output = self.paths("hookrun", count)
        given = ["model=hf", f"model.name={self.options.model}", f"dataset.path={corpus}", "hook=forward"]
        return measure("-m", "hookrun", *given, f"device={self.options.device}", f"output={output}", *keys)

    def script(self, count, keep):
        return measure(__file__, "script", self.options.model, *self.paths("script", count), keep, self.options.device)

    def overhead(self):
        """By what share hookrun's file is larger than its tensors."""
        path = self.scratch / "hookrun.h5"
        with h5py.File(path) as file:
            return path.stat().st_size / sum(each["activation"].nbytes for each in file["runs/0/layers"].values()) - 1

    def gap(self):
        with h5py.File(self.scratch / "hookrun.h5") as ours, h5py.File(self.scratch / "script.h5") as theirs:
            pairs = ((ours[f"runs/0/layers/transformer.h.{n}/activation"][:], theirs[n][:]) for n in theirs)
            return max(np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs)


def peers(bench):
    count = bench.options.count
    row("workload", "side", "texts a second", "whole process, s", "peak memory, MB", "hookrun's lead", header=True)
    for keep, key in WORKLOADS.items():
        repeats = range(bench.options.repeats)
        turns = [(bench.hookrun(count, f"layers={BLOCKS}", key), bench.script(count, keep)) for _ in repeats]
        ours, theirs = zip(*turns, strict=True)
        row(f"every block, `{key}`", "hookrun", *figures(ours, count), "")
        row("", "script", *figures(theirs, count), f"{median(theirs).working / median(ours).working:.2f}")
        if bench.gap() > 1e-4:
            sys.exit("hookrun and the script did not compute the same tensors.")


def scale(bench):
    row("texts", "texts a second", "whole process, s", "peak memory, MB", "file beyond its tensors", header=True)
    for count in (bench.options.count, 10 * bench.options.count):
        cost = bench.hookrun(count, "layers=transformer.h.0", "layout=packed")
        row(f"{count:,}", *figures([cost], count), f"{bench.overhead():.1%}")


def main():
    parts = {part.__name__: part for part in (peers, scale)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", nargs="?", choices=parts, default="peers")
    parser.add_argument("--count", type=int, default=1000, help="how many texts")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2 of any size")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        parts[options.part](Bench(options, scratch))


if __name__ == "__main__":
    script(*sys.argv[2:]) if sys.argv[1:2] == ["script"] else main()
