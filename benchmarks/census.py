"""Take `layers=[**]` through many architectures, and check sampled tensors against finite differences.

    python benchmarks/census.py [NAME ...]

Prints a Markdown table. Exits 1 on a crash, an `unknown` cause, or a tensor that disagrees.
"""

import argparse
import logging
import random
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import timm
import torch
import torchvision
from torch import nn

import hookrun

TIMM = """
    resnet18 resnest14d densenet121 efficientnet_b0 mobilenetv3_small_100 ghostnet_050 regnety_002 rexnet_100
    convnext_atto repvgg_a0 dla34 hrnet_w18_small nf_regnet_b0 legacy_xception inception_next_atto
    deit_tiny_patch16_224 deit_tiny_distilled_patch16_224 swin_tiny_patch4_window7_224 swinv2_cr_tiny_224
    cait_xxs24_224 xcit_nano_12_p16_224 levit_128s pit_ti_224 mobilevit_xxs efficientformer_l1 poolformer_s12
    pvt_v2_b0 coat_lite_tiny crossvit_tiny_240 convit_tiny eva02_tiny_patch14_224 edgenext_xx_small
    tiny_vit_5m_224 efficientvit_m0 fastvit_t8 resmlp_12_224 gmlp_ti16_224 maxvit_rmlp_pico_rw_256 mambaout_femto
"""
TORCHVISION = "alexnet squeezenet1_1 googlenet shufflenet_v2_x0_5 mnasnet0_5 mobilenet_v2 vit_b_32 swin_v2_t"
ARCHITECTURES = TIMM.split() + [f"torchvision/{name}" for name in TORCHVISION.split()]
CHECKED_LAYERS, STEP = 6, 1e-6
ACTIVATION_TOLERANCE, GRADIENT_TOLERANCE = 1e-3, 5e-2


def build(name):
    """Random weights, made to matter: no zero head or layer scale, and batch norm statistics that fit the data."""
    torch.manual_seed(0)
    if name.startswith("torchvision/"):
        model, shape = torchvision.models.get_model(name.partition("/")[2]), (3, 224, 224)
    else:
        model = timm.create_model(name, num_classes=1000)
        shape = model.pretrained_cfg["input_size"]
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.abs().max() < 1e-3:
                parameter.normal_(0, 0.05)
        for module in model.modules():
            if isinstance(module, nn.modules.batchnorm._BatchNorm):
                module.momentum = None
        model.train()(torch.randn(8, *shape))
    return model.eval(), torch.randn(3, *shape)


def with_hook(model, module, sample, change):
    with module.register_forward_hook(lambda _, __, output: change(output)), torch.no_grad():
        return model(sample)[0]


def errors(model, name, stored, sample, predicted):
    """Of the activation by norm, and of the gradient along a random direction, in units of its norm."""
    module, seen = model.get_submodule(name), []
    with_hook(model, module, sample, lambda output: seen.append(output.clone()))
    if len(seen) != 1:
        return None
    [true] = seen
    activation, gradient = (torch.from_numpy(stored[kind][-1]).double() for kind in ("activation", "gradient"))
    # Max pooling has no derivative at a tie, so values that occur twice (ReLU's zeros, a pooling's copies) stay put.
    _, which, counts = true.unique(return_inverse=True, return_counts=True)
    direction = torch.randn_like(true) * (counts[which] == 1)
    step = STEP * true.abs().mean().clamp(min=1e-3)
    up, down = (with_hook(model, module, sample, lambda out, s=s: out + s * direction) for s in (step, -step))
    slope = (up - down)[predicted] / (2 * step)
    return (
        float((activation.flatten() - true.flatten()).norm() / true.norm().clamp(min=1e-30)),
        float((gradient.flatten() @ direction.flatten() - slope).abs() / gradient.norm().clamp(min=1e-5)),
    )


def examine(name, folder):
    model, x = build(name)
    with hookrun.run(model, x, layers=["**"], output=Path(folder) / "census.h5", overwrite=True) as results:
        rows = results.rows
        for module in model.modules():  # so that the reference's plain hooks fire too
            if hasattr(module, "fused_attn"):
                module.fused_attn = False
        model.double()
        names = [r.layer for r in rows if (r.tensor, r.status, r.calls) == ("gradient", "fired", 1)]
        random.Random(0).shuffle(names)
        predicted, found = int(results.samples["prediction"][-1]), []
        while names and len(found) < CHECKED_LAYERS:
            layer = names.pop()
            found += filter(None, [errors(model, layer, results[layer], x[-1:].double(), predicted)])
    layers = {row.layer.partition("@")[0] for row in rows}
    skipped = {row.layer.partition("@")[0] for row in rows if row.status != "fired"}
    causes = Counter(c for _, c in {(r.layer.partition("@")[0], c) for r in rows for c in r.cause.split(",") if c})
    return len(layers), len(skipped), causes, np.max(found, 0)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=ARCHITECTURES)
    logging.getLogger("hookrun").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    print("| model | layers | with a skip | causes, by layers | activation error | gradient error |")
    print("|---|---:|---:|---|---:|---:|")
    failures = []
    for name in parser.parse_args().names:
        try:
            with tempfile.TemporaryDirectory() as folder:
                layers, skipped, causes, (activation, gradient) = examine(name, folder)
        except Exception as error:
            print(f"| {name} | crashed: {error!r} |", flush=True)
            failures.append(name)
            continue
        listed = ", ".join(f"{cause} {count}" for cause, count in sorted(causes.items(), key=lambda p: (-p[1], p[0])))
        print(f"| {name} | {layers} | {skipped} | {listed} | {activation:.0e} | {gradient:.0e} |", flush=True)
        if "unknown" in causes or not (activation <= ACTIVATION_TOLERANCE and gradient <= GRADIENT_TOLERANCE):
            failures.append(name)
    print(f"\nFailed: {', '.join(failures) or 'none'}")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
