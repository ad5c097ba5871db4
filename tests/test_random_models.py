"""On random small models, no row differs from that of its sample alone, unless a true warning says so.

HOOKRUN_TEST_SEEDS=100:500 tries other seeds.
"""

import copy
import os
import random
from functools import partial

import pytest
import random_models
import torch
from random_models import Chance, Dense, Pair

import hookrun

SEEDS = range(*map(int, os.environ.get("HOOKRUN_TEST_SEEDS", "0:28").split(":")))
ONCE_FAILED = (39, 260, 312)  # left padding of a second text, a write to a frozen view's sibling, a padded sort
REDUCES = {"mean": torch.mean, "max": torch.amax, "last": lambda tensor, axis: tensor.select(axis, -1)}


def reference(model, sample, layers):
    """By layer, call and name: what plain hooks see on a fresh copy of the model."""
    model, found, zeros, calls = copy.deepcopy(model), {}, {}, dict.fromkeys(layers, 0)

    def keep(layer, module, _, output):
        call = calls[layer]
        calls[layer] += 1
        found[layer, call, "activation"] = output.detach().clone()
        if isinstance(module, Dense):  # in place, so that whatever shares its memory goes on doing so
            zeros[layer, call, "gradient"] = torch.zeros_like(output, requires_grad=True)
            output += zeros[layer, call, "gradient"]

    for layer, module in model.named_modules():
        if not any(module.children()):
            calls[layer] = 0
            module.register_forward_hook(partial(keep, layer))
    found |= zip(zeros, torch.autograd.grad(model(**sample).max(), [*zeros.values()]), strict=True)
    for (layer, call, name), tensor in [*found.items()]:
        parent, _, member = layer.rpartition(".")
        if isinstance(model.get_submodule(parent), Pair):
            found[parent, call, f"{name}.{('first', 'second').index(member)}"] = tensor
    return {key: tensor for key, tensor in found.items() if key[0] in layers}


def choose_layers(model, reduce, chance):
    modules = dict(model.named_modules())
    if reduce == "none":
        layers = [name for name, module in modules.items() if isinstance(module, Pair) or not any(module.children())]
    else:
        layers = [name for name, module in modules.items() if getattr(module, "tokens", None) is not None]
        layers = [name for name in layers if isinstance(modules[name], Dense)]
    return chance.sample(layers, chance.randint(1, len(layers))) if layers else []


def true_warnings(model, keys):
    """Those that excuse a row of this model."""
    is_random = any(isinstance(block, Chance) for block in model.blocks)
    couples = (random_models.BatchStatistics, random_models.Capacity, random_models.LateBranch)
    is_coupled = "batch_size" in keys and any(isinstance(block, couples) for block in model.blocks)
    return {*["random"] * is_random, *["samples_coupled", "unsplit", "padding_counted"] * is_coupled}


@pytest.mark.parametrize("seed", sorted({*SEEDS, *ONCE_FAILED}))
def test_no_row_is_wrong_without_a_cause(seed, tmp_path, monkeypatch):
    is_large = seed % 3 == 2 and seed not in ONCE_FAILED  # and so has brief dry runs, which lean on the audit
    monkeypatch.setattr("hookrun.runner.setup.LARGE_MODEL", 0 if is_large else 1 << 30)
    chance = random.Random(seed)
    torch.manual_seed(seed)
    model, data, alone, about = random_models.draw(chance)
    reduce = chance.choice(("none", "none", *REDUCES))
    layers = choose_layers(model, reduce, chance) or choose_layers(model, reduce := "none", chance)
    keys = {"reduce": reduce, "hook": chance.choice((["forward"], ["forward", "backward"], ["forward", "backward"]))}
    if chance.random() < 0.3:
        keys["batch_size"] = chance.choice((2, 3, 4))
    if all(block.is_steady for block in model.blocks) and not is_large:  # the audit would hide a dry run's fault
        keys["audit"] = "none"
    print(about, layers, keys, sep="\n")
    truths = [reference(model, sample, layers) for sample in alone]

    with hookrun.run(model, data, layers=layers, target="predicted", output=tmp_path / "a.h5", **keys) as results:
        rows = {(row["layer"], row["tensor"]): row for row in results.report}
        for index, truth in enumerate(truths):
            for (layer, call, name), want in truth.items():
                if "gradient" in name and "backward" not in keys["hook"]:
                    continue
                site = layer if (layer, name) in rows and not call else f"{layer}@{call}"
                row = rows[site, name]
                if true_warnings(model, keys) & {*row["cause"].split(",")}:
                    continue
                assert row["status"] != "skipped", row
                if "no_positions" in row["cause"] and not all((layer, call, name) in each for each in truths):
                    continue  # only later samples give it, and it says that it is whole
                got = torch.as_tensor(results[site][name].row(index)).squeeze()
                if reduce != "none":
                    want = REDUCES[reduce](want, model.get_submodule(layer).tokens)
                where = f"sample {index} of {row}"
                torch.testing.assert_close(got, want.squeeze(), rtol=1e-3, atol=1e-4, msg=lambda m: f"{where}: {m}")  # noqa: B023
