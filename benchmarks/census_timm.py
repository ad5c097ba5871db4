"""The census's timm models: the smallest member of each family, on small pictures."""

from dataclasses import replace
from functools import partial

import timm
import torch
from census_reference import Layout, LeftOut, Subject, convolution_layout, patch_layout
from torch import nn

MAX_PARAMETERS = 150e6  # 600 MB, which a run holds several times over
SAMPLES, SIZE = 3, 64

# Finding these takes minutes, so they are listed. A family that is not is searched.
SMALLEST = """
    beit_base_patch16_224 eca_botnext26ts_256 test_byobnet cait_xxs24_224 coat_tiny convit_tiny convmixer_768_32
    test_convnext cpubone_nano crossvit_tiny_240 csatv2 cs3darknet_focus_s cspnext_tiny davit_tiny deepseek_vit_412m
    deit_tiny_distilled_patch16_224 densenet121 dla46x_c dpn48b edgenext_xx_small efficientformer_l1
    efficientformerv2_s0 test_efficientnet efficientvim_m1 efficientvit_b0 efficientvit_m0 emo_1m
    eva02_tiny_patch14_224 fasternet_t0 fastvit_t8 focalnet_tiny_srf gcvit_xxtiny gemma4_vit_167m ghostnet_050
    hardcorenas_b hgnetv2_b0 hiera_tiny_224 sam2_hiera_tiny hrnet_w18_small iformer_t inception_next_atto
    inception_resnet_v2 inception_v3 inception_v4 lcnetv2_small levit_128s lowformer_b0 test_mambaout test_coatnet
    poolformer_s12 gmlp_ti16_224 lcnet_035 mobilenetv5_base mobilevit_xxs mvitv2_tiny naflexvit_base_patch16_gap
    nasnetalarge nest_tiny nextvit_small test_nfnet pit_ti_224 pnasnet5large pvt_v2_b0 qwen3_vit_88m rdnet_tiny
    regnetx_002 repghostnet_050 repvit_m0_9 res2net50_26w_4s resnest14d test_resnet resnetv2_18 rexnet_100 selecsls42
    legacy_seresnet18 sequencer2d_s shvit_s1 skresnet18 starnet_s050 swiftformer_xs swin_tiny_patch4_window7_224
    swinv2_tiny_window8_256 swinv2_cr_tiny_224 tiny_vit_5m_224 tinynext_t tnt_s_patch16_224 tresnet_m
    twins_svt_small vgg11 visformer_tiny test_vit vit_tiny_r_s16_p8_224 test_vit_relpos samvit_base_patch16_224
    vitamin_small_224 volo_d1_224 ese_vovnet19b_slim_dw legacy_xception xception41 xcit_nano_12_p16_224
"""
# The families that cannot take that size, or would have too few positions.
SIZES = {
    "inception_resnet_v2": 107,
    "inception_v3": 107,
    "inception_v4": 107,
    "eva": 56,
    "deepseek_vit": 84,
    "gemma4_vit": 96,
    "crossvit": 240,
    "efficientformer": 224,
    "vision_transformer_hybrid": 96,
    "swin_transformer": 112,
}
# Where even the smallest member is large, it gets fewer or narrower blocks.
SHRUNK = {
    "beit": {"depth": 2, "embed_dim": 96},
    "cait": {"depth": 3},
    "davit": {"embed_dims": (24, 48, 96, 192)},
    "deepseek_vit": {"depth": 2},
    "gemma4_vit": {"depth": 2},
    "hiera": {"embed_dim": 24},
    "hieradet_sam2": {"embed_dim": 24},
    "naflexvit": {"depth": 2, "embed_dim": 96},
    "qwen3_vit": {"depth": 2},
    "sequencer": {"layers": (1, 1, 1, 1)},
    "swin_transformer": {"embed_dim": 24},
    "swin_transformer_v2": {"embed_dim": 24},
    "swin_transformer_v2_cr": {"embed_dim": 24},
    "tnt": {"depth": 2},
    "twins": {"depths": (2, 2, 2, 2)},
    "vision_transformer_sam": {"depth": 3, "embed_dim": 96},
    "vitamin": {"depth": 2},
}
# In float32 their rounding passes the tolerance: on grids so small, one flipped ReLU moves the whole gradient.
IN_FLOAT64 = ("dla", "inception_v3", "inception_v4", "selecsls")
# CSATv2's spatial attention runs across the batch. Its values hide that, and the audit finds it in the gradients.
TRUE_WARNINGS = {"csatv2": frozenset({"recomputed"})}


def families():
    return {family: partial(build, family) for family in timm.list_modules()}


def parameters_of(name, **options):
    with torch.device("meta"):
        return sum(parameter.numel() for parameter in timm.create_model(name, **options).parameters())


def build(family):
    members = timm.list_models(module=family)
    name = next((name for name in SMALLEST.split() if name in members), None) or min(members, key=parameters_of)
    size = SIZES.get(family, SIZE)
    options = {"num_classes": 10, **SHRUNK.get(family, {})}
    if getattr(timm.get_pretrained_cfg(name), "fixed_input_size", False):
        options["img_size"] = size
    model = timm.create_model(name, **options)
    if (count := sum(parameter.numel() for parameter in model.parameters())) > MAX_PARAMETERS:
        raise LeftOut(f"{name} has {count / 1e6:.0f} million parameters, and the limit is {MAX_PARAMETERS / 1e6:.0f}")
    make_weights_matter(model, torch.randn(8, 3, size, size))
    pictures = torch.randn(SAMPLES, 3, size, size)
    if family in IN_FLOAT64:
        model, pictures = model.double(), pictures.double()
    subject = Subject(model, pictures, list(pictures.split(1)), torch.max, partial(layout, model))
    subject.true_warnings = TRUE_WARNINGS.get(family, frozenset())
    # Rounding flips a few of ReLU's and max pooling's units between a batch and a sample alone.
    return subject if family in IN_FLOAT64 else replace(subject, gradient_tolerance=5e-2)


@torch.no_grad()
def make_weights_matter(model, pictures):
    """No zero head or layer scale, and batch norm statistics that fit the data."""
    for parameter in model.parameters():
        if parameter.abs().max() < 1e-3:
            parameter.normal_(0, 0.05)
    if norms := [module for module in model.modules() if isinstance(module, nn.modules.batchnorm._BatchNorm)]:
        for norm in norms:
            norm.momentum = None
        model.train()(pictures)
    model.eval()


def layout(model, name, module, shapes):
    """That of a convolution, or of a stage or a final norm whose number of channels timm declares."""
    [shape] = shapes
    if isinstance(module, nn.Conv2d):
        return convolution_layout(name, module, shape)
    stages = getattr(model, "feature_info", [])
    channels = {stage["module"]: stage["num_chs"] for stage in getattr(stages, "info", stages)}.get(name)
    if name in ("norm", "encoder") and len(shape) == 3:
        channels = model.num_features
    if shape[0] != 1 or shape[1:].count(channels) != 1:
        return None
    if len(shape) == 4 and shape[2] > 1:
        return {1: Layout((1, 2)), 3: Layout((0, 1))}.get(shape.index(channels))
    if len(shape) == 3 and shape[2] == channels and shape[1] > 1:
        found = patch_layout(shape[1], any("cls_token" in name for name, _ in model.named_parameters()))
        if hasattr(model, "reroll") and name.startswith("blocks."):  # Hiera's own way back to the picture's order
            cells = model.reroll(torch.arange(shape[1]).view(1, -1, 1), int(name.partition(".")[2]))
            found = found._replace(order=tuple(cells.flatten().tolist()))
        return found
    return None
