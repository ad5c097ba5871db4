"""Plain PyTorch ways to get what hookrun records, and small real networks to try them on."""

import numpy as np
import timm
import torch
from torch import nn


def seeded(build, seed=0):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return build().eval()


def pictures(count=4, size=(32, 32), seed=1):
    return torch.randn(count, 3, *size, generator=torch.Generator().manual_seed(seed))


def lively(model, size=(32, 32)):
    """Random weights under which every layer matters: nothing starts at zero, and batch norm fits the data."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(2)
        for parameter in model.parameters():
            parameter += 0.3 * torch.randn_like(parameter) * (parameter.std().nan_to_num(0).clamp(min=0.1))
        for module in model.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.momentum = None
        model.train()(pictures(8, size))
    return model.eval()


def resnet(size=(64, 64)):
    return lively(seeded(lambda: timm.create_model("resnet18", num_classes=10, channels=(16, 24, 40, 48))), size)


def vit(size=(32, 32), **options):
    shape = {"img_size": size, "patch_size": 8, "embed_dim": 24, "depth": 3, "num_heads": 2, "num_classes": 10}
    return lively(seeded(lambda: timm.models.VisionTransformer(**shape | options)), size)


def swin():
    shape = {"img_size": 32, "patch_size": 2, "window_size": 4, "embed_dim": 12, "depths": (2, 2), "num_heads": (2, 3)}
    return lively(seeded(lambda: timm.models.SwinTransformer(**shape, num_classes=10, drop_path_rate=0)))


def top_logit(output):
    return output.amax(1)


def plain_hook(model, layer, *args, target=top_logit):
    """The activation and the gradient, for a layer whose output the model takes from the return value."""
    kept = []

    def keep(module, inputs, output):
        kept.append(output.detach().clone().requires_grad_())
        return kept[0].clone()

    with model.get_submodule(layer).register_forward_hook(keep):
        [gradient] = torch.autograd.grad(target(model(*args)).sum(), kept)
    return kept[0].detach().numpy(), gradient.numpy()


def assert_close(ours, theirs, tolerance=1e-4):
    """Within `tolerance` of the largest true value, which must not be zero."""
    ours, theirs = (np.asarray(t.detach() if isinstance(t, torch.Tensor) else t) for t in (ours, theirs))
    assert ours.shape == theirs.shape
    assert np.abs(theirs).max() > 0
    assert np.abs(ours - theirs).max() <= tolerance * np.abs(theirs).max()


def assert_close_by_norm(ours, theirs, tolerance=1e-2):
    ours, theirs = (np.asarray(t.detach() if isinstance(t, torch.Tensor) else t) for t in (ours, theirs))
    assert ours.shape == theirs.shape
    assert np.linalg.norm(ours - theirs) < tolerance * np.linalg.norm(theirs)


def row(results, layer, tensor):
    [found] = [row for row in results.rows if (row.layer, row.tensor) == (layer, tensor)]
    return found
