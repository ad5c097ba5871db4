"""What one edit of a sweep costs in hookrun, beside a plain hook loop and the peers. Exits 1 if their values differ.

    python benchmarks/edits.py [channels] [heads] [--prompts FILE] [--peer-heads N] [--peer-channels N]

`channels` zeroes each channel of resnet18's layer3, and `heads` patches each head of GPT-2. hookrun makes every edit,
and its time includes the dry runs, the audit and the file. The other sides cost the same for each edit of a layer, so
they make a few, and their time is scaled to the whole sweep. No side's time has its imports or the loading of its
model in it. A peer that is not installed is left out.
"""

import argparse
import importlib.util
import json
import logging
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
from speed import measure, row

PROMPTS = Path(__file__).parents[1] / "configs" / "experiment" / "ioi.jsonl"
PHOTOGRAPHS = Path(__file__).parents[1] / "hookrun" / "data" / "photographs"
TOLERANCE = 1e-3


def timed(function, *arguments, **keywords):
    start = time.perf_counter()
    return function(*arguments, **keywords), time.perf_counter() - start


class PlanClock(logging.Handler):
    """Notes when hookrun logs its plan, which ends its start-up."""

    def emit(self, record):
        if " in 1 pass" in record.getMessage():
            self.planned = time.perf_counter()


def targets(results):
    """(run, sample)."""
    with results:
        return np.stack([run.samples["target"][:] for run in results.runs])


def require_same(side, theirs, ours):
    gap = float(np.abs(np.asarray(theirs) - ours).max())
    if not gap <= TOLERANCE:
        sys.exit(f"hookrun and {side} differ by {gap:.2g}.")
    return f"{gap:.0e}"


class Prompts:
    """The pairs, as the peers take them."""

    def __init__(self, options):
        from transformers import AutoTokenizer

        self.rows = [json.loads(line) for line in Path(options.prompts).read_text("utf-8").splitlines() if line.strip()]
        self.tokenizer = AutoTokenizer.from_pretrained(options.model)
        self.tokenizer.pad_token = self.tokenizer.eos_token
        self.answer, self.wrong = (self.batch(column)["input_ids"][:, 0] for column in ("answer", "wrong"))
        self.last = self.batch("text")["attention_mask"].sum(1) - 1

    def batch(self, column, side="right"):
        texts = [each[column] for each in self.rows]
        batch = dict(self.tokenizer(texts, padding=True, padding_side=side, return_tensors="pt"))
        if side == "left":
            batch["position_ids"] = (batch["attention_mask"].cumsum(1) - 1).clamp(min=0)
        return batch

    def target(self, logits):
        """Of logits at every position of a right-padded batch, or at the last alone."""
        rows, last = range(len(logits)), self.last if logits.shape[1] > 1 else 0
        return (logits[rows, last, self.answer] - logits[rows, last, self.wrong]).numpy()


def load_gpt2(name):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(name).eval()


def columns_of(head, config):
    size = config.n_embd // config.n_head
    return slice(head * size, (head + 1) * size)


# Each of these makes the passes that all patches share, and returns patch(layer, head).


def plain_loop(model, prompts):
    projections, sources, clean = [block.attn.c_proj for block in model.transformer.h], [], prompts.batch("text")
    handles = [each.register_forward_pre_hook(lambda _, given: sources.append(given[0])) for each in projections]
    model(**prompts.batch("corrupt"), use_cache=False)
    for handle in handles:
        handle.remove()

    def patch(layer, head):
        def hook(_, given):
            heads, part = given[0].clone(), columns_of(head, model.config)
            heads[..., part] = sources[layer][..., part]
            return heads

        with projections[layer].register_forward_pre_hook(hook):
            return prompts.target(model(**clean, use_cache=False).logits)

    return patch


def with_nnsight(model, prompts, tuned=False):
    """Tuned, it skips the blocks before the patch, and applies the head at the last position alone."""
    import nnsight

    wrapped, sources, outputs = nnsight.NNsight(model), [], []
    blocks, options = wrapped.transformer.h, {"use_cache": False, "logits_to_keep": int(tuned)}
    clean, corrupt = (prompts.batch(column, "left" if tuned else "right") | options for column in ("text", "corrupt"))
    with wrapped.trace(**corrupt):
        for block in blocks:
            sources.append(block.attn.c_proj.input)
    if tuned:
        with wrapped.trace(**clean):
            for block in blocks:
                outputs.append(block.output)

    def patch(layer, head):
        part = columns_of(head, model.config)
        with wrapped.trace(**clean):
            for before in range(layer if tuned else 0):
                blocks[before].skip(outputs[before])
            blocks[layer].attn.c_proj.input[..., part] = sources[layer][..., part]
            logits = nnsight.save(wrapped.output.logits)
        return prompts.target(logits)

    return patch


def with_tuned_nnsight(model, prompts):
    return with_nnsight(model, prompts, tuned=True)


def load_bridge(name):
    from transformer_lens.model_bridge import TransformerBridge

    return TransformerBridge.boot_transformers(name, device="cpu").eval()


def with_transformer_lens(model, prompts):
    clean, corrupt = (prompts.batch(column)["input_ids"] for column in ("text", "corrupt"))
    _, sources = model.run_with_cache(corrupt, names_filter=lambda name: name.endswith("hook_z"))

    def patch(layer, head):
        name = f"blocks.{layer}.attn.hook_z"

        def replace(heads, hook):
            heads[:, :, head] = sources[name][:, :, head]
            return heads

        return prompts.target(model.run_with_hooks(clean, fwd_hooks=[(name, replace)]))

    return patch


PEERS = {  # the module that it needs, what loads its model, and what sets it up
    "plain loop": ("transformers", load_gpt2, plain_loop),
    "nnsight": ("nnsight", load_gpt2, with_nnsight),
    "nnsight, tuned by hand": ("nnsight", load_gpt2, with_tuned_nnsight),
    "TransformerLens": ("transformer_lens", load_bridge, with_transformer_lens),
}


def patch_heads(name, prompts, layers, heads, output):
    """hookrun's side, in a process of its own that is set up as its command line's is."""
    from hookrun.runner import machine

    machine.tune_process()
    from hookrun import run

    model = load_gpt2(name)
    log, clock = logging.getLogger("hookrun"), PlanClock()
    log.setLevel(logging.INFO)
    log.addHandler(clock)
    sweep = {"edit.layer": [f"transformer.h.{at}.attn" for at in json.loads(layers)], "edit.head": range(int(heads))}
    keys = {"hook": "none", "target": "logit(answer)-logit(wrong)", "edit": {"kind": "patch", "source": "corrupt"}}
    results, working = timed(
        run, model, prompts, sweep=sweep, device="cpu", output=f"{output}.h5", overwrite=True, **keys
    )
    start_up = working - (time.perf_counter() - clock.planned)
    np.savez(output, targets=targets(results), working=working, start_up=start_up)


def heads(options, scratch):
    import torch

    prompts, config = Prompts(options), load_gpt2(options.model).config  # which warms the disk
    layers, numbers = range(config.n_layer)[-options.layers :], range(config.n_head)[: options.heads]
    count, saved = len(layers) * len(numbers), scratch / "heads.npz"
    # Another few heads in each layer, so that more of hookrun's are checked.
    per_layer = min(options.peer_heads, len(numbers))
    some = [(at, (at * per_layer + step) % len(numbers)) for at in range(len(layers)) for step in range(per_layer)]
    peers = {side: peer for side, peer in PEERS.items() if importlib.util.find_spec(peer[0])}
    for side in PEERS.keys() - peers:
        print(f"{side} is left out: pip install '.[bench]'", file=sys.stderr)
    turns, gaps = defaultdict(list), {}
    for _ in range(options.repeats):
        measure(__file__, "patch", options.model, options.prompts, [*layers], len(numbers), saved)
        with np.load(saved) as found:
            ours = found["targets"].reshape(len(layers), len(numbers), -1)
            turns["hookrun"].append(found["working"])
            turns["hookrun, after its start-up"].append(found["working"] - found["start_up"])
        for side, (module, load, set_up) in peers.items():
            importlib.import_module(module)
            model = load(options.model)
            with torch.no_grad():
                patch, shared = timed(set_up, model, prompts)
                values, seconds = zip(*(timed(patch, layers[at], head) for at, head in some), strict=True)
            gaps[side] = require_same(side, values, np.stack([ours[place] for place in some]))
            turns[side].append(shared + count * np.mean(seconds))
    row("side", "ms a patch (range)", "of the loop's", "largest difference", header=True)
    for side, seconds in turns.items():
        least, middle, most = np.quantile(seconds, [0, 0.5, 1]) * 1000 / count
        share = np.median(seconds) / np.median(turns["plain loop"])
        row(side, f"{middle:.0f} ({least:.0f} to {most:.0f})", f"{share:.2f}", gaps.get(side, ""))


def zero_channels(side, count, pictures, output):
    """One side, in a process of its own. It saves the targets, (channel, sample)."""
    import timm
    import torch
    from PIL import Image

    from hookrun import run

    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    paths = sorted(PHOTOGRAPHS.glob("*.jpg"))[: int(pictures)]
    x = torch.stack([transform(Image.open(path).convert("RGB")) for path in paths])
    if side == "hookrun":
        print("started")
        keys = {"edit": {"kind": "zero", "layer": "layer3"}, "sweep": {"edit.unit": range(int(count))}}
        values = targets(run(model, x, hook="none", device="cpu", output=f"{output}.h5", **keys))
    else:
        torch.set_grad_enabled(False)
        classes, values = model(x).argmax(1), []
        print("started")
        for unit in torch.arange(int(count)):
            with model.layer3.register_forward_hook(lambda _, __, out, unit=unit: out.index_fill(1, unit, 0)):
                values.append(model(x)[range(len(x)), classes].numpy())
    print("Results:")
    np.save(output, values)


def channels(options, scratch):
    most = options.channels
    sides = [("plain loop", min(options.peer_channels, most)), ("hookrun", max(most // 8, 1)), ("hookrun", most)]
    paths = [scratch / f"channels{number}.npy" for number in range(len(sides))]
    costs = [measure(__file__, "zero", *side, options.pictures, path) for side, path in zip(sides, paths, strict=True)]
    loop, _, ours = map(np.load, paths)
    require_same("the plain loop", loop, ours[: len(loop)])
    row("side", "channels", "ms a channel", "speed, against the loop", "peak memory, MB", header=True)
    for (side, count), cost in zip(sides, costs, strict=True):
        lead = costs[0].working / len(loop) / (cost.working / count)
        row(side, str(count), f"{1000 * cost.working / count:.0f}", f"{lead:.2f}", f"{cost.megabytes:,.0f}")


def main():
    parts = (channels, heads)  # in this order: a child's peak memory would count a model that this process holds
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", help="channels, heads; by default both")
    parser.add_argument("--model", default="openai-community/gpt2", help="a GPT-2 of any size")
    parser.add_argument("--prompts", default=PROMPTS, help="JSON Lines of text, corrupt, answer and wrong")
    parser.add_argument("--repeats", type=int, default=3, help="the turns that each side of `heads` takes")
    parser.add_argument("--layers", type=int, default=0, help="patches only the last N layers")
    parser.add_argument("--heads", type=int, help="patches only the first N heads of each")
    parser.add_argument("--peer-heads", type=int, default=1, help="how many heads a layer the other sides patch")
    parser.add_argument("--channels", type=int, default=256, help="hookrun zeroes this many, and an eighth as many")
    parser.add_argument("--peer-channels", type=int, default=16, help="how many the loop zeroes")
    parser.add_argument("--pictures", type=int, default=8, help="how many of the eight sample photographs")
    options = parser.parse_args()
    if unknown := {*options.parts} - {part.__name__ for part in parts}:
        parser.error(f"there is no part {unknown.pop()}")
    with tempfile.TemporaryDirectory() as scratch:
        for part in parts:
            if not options.parts or part.__name__ in options.parts:
                part(options, Path(scratch))


if __name__ == "__main__":
    child = {"zero": zero_channels, "patch": patch_heads}.get("".join(sys.argv[1:2]))
    child(*sys.argv[2:]) if child else main()
