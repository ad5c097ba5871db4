"""Integrated gradients' baselines and automatic steps, against captum."""

import numpy as np
import pytest
import torch
from intake import noise
from torch import nn
from torchvision.transforms import functional

from hookrun.errors import BadInput

attr = pytest.importorskip("captum.attr")
NAME = "integrated_gradients"


def keys(**options):
    return {"attribution": NAME, "attribution_options": {NAME: {"steps": 4, **options}}, "hook": "none", "target": 1}


@pytest.mark.parametrize("token", ["pad", "mask"])
def test_a_token_baseline_keeps_the_added_tokens(record, text_models, token):
    transformers = pytest.importorskip("transformers")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(text_models["bert"])
    tokenizer, texts = transformers.AutoTokenizer.from_pretrained(text_models["bert"]), ["a cat", "the dogs ran"]
    maps = record(model, texts, batch_size=2, **keys(baseline=token)).attributions[NAME]
    for row, text in enumerate(texts):
        ids = tokenizer(text, return_tensors="pt").input_ids
        blank = ids.clone()
        blank[0, 1:-1] = getattr(tokenizer, f"{token}_token_id")
        method = attr.LayerIntegratedGradients(lambda ids: model(ids).logits, model.get_input_embeddings())
        np.testing.assert_allclose(maps.row(row), method.attribute(ids, blank, 1, n_steps=4)[0].detach(), atol=1e-5)


def test_a_picture_starts_from_a_file_a_number_or_its_blur(record, tmp_path):
    torch.manual_seed(0)
    model, picture = nn.Sequential(nn.Conv2d(3, 2, 3), nn.Tanh(), nn.AdaptiveAvgPool2d(1), nn.Flatten()), noise(12, 12)
    noise(12, 12, seed=1).save(tmp_path / "start.png")
    point, start = (functional.to_tensor(each)[None] for each in (picture, noise(12, 12, seed=1)))
    blur = functional.gaussian_blur(nn.functional.pad(point, [5] * 4, mode="replicate"), 11, 5.0)[..., 5:-5, 5:-5]
    plain = {"preprocess": {"size": 12, "resize": 12, "mean": [0, 0, 0], "std": [1, 1, 1]}}
    for choice, baseline in {str(tmp_path / "start.png"): start, 0.5: 0.5, "blur": blur}.items():
        ours = record(model, [picture], **keys(baseline=choice), **plain).attributions[NAME]
        true = attr.IntegratedGradients(model).attribute(point, baseline, 1, n_steps=4)
        np.testing.assert_allclose(ours, true.detach(), atol=1e-6)
    for choice, message in {"pad": "needs text", "blurr": "zero, pad, mask, blur"}.items():
        with pytest.raises(BadInput, match=message):
            record(model, [picture], **keys(baseline=choice), **plain)


def test_auto_gives_each_sample_the_steps_that_it_needs(record):
    class Steep(nn.Module):
        def forward(self, x):
            return torch.sigmoid(x - 0.37 * x.detach().new_tensor(400.0)).expand(-1, 2)

    x = torch.tensor([[400.0], [149.0]])
    few = record(Steep(), x, **keys())
    assert (few.rows[0].cause, few.rows[0].fix) == ("incomplete_map", f"attribution_options.{NAME}.steps=auto")
    together, alone = (record(Steep(), x, batch_size=size, **keys(steps="auto")) for size in (2, 1))
    np.testing.assert_allclose(together.attributions[NAME][:, 0], Steep()(x)[:, 1], rtol=0.05)
    np.testing.assert_allclose(together.attributions[NAME], alone.attributions[NAME], rtol=1e-5)
    steps = together.metrics[f"{NAME}.steps"][:]
    assert steps[0] > steps[1] == 32 and together.rows[0].cause == ""
