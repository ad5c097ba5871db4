"""Image-and-text models, against transformers on each sample alone."""

import pytest
import torch
from intake import save_pictures
from PIL import Image
from tiny_hf import save_two_towers

import hookrun

PROMPTS = ["a cat", "the dogs ran on a mat", "mat"]
LAYER = "vision_model.encoder.layers.0"


def assert_close(stored, true):
    torch.testing.assert_close(torch.as_tensor(stored), true.detach(), rtol=1e-3, atol=1e-5)


@pytest.fixture
def photos(tmp_path):
    return save_pictures(tmp_path / "photos", "mat/0.png", "mat/1.png", "a cat/2.png")


@pytest.mark.parametrize(("family", "padding"), [("CLIP", {"padding": True}), ("Siglip", {"padding": "max_length"})])
def test_prompts_make_a_classifier(tmp_path, photos, record, family, padding):
    model, processor = save_two_towers(tmp_path / "model", family)
    keys = {"model.name": str(tmp_path / "model"), "prompts": PROMPTS, "target": "label", "layers": LAYER}
    results, seen = record("hf", photos, **keys), []
    model.get_submodule(LAYER).register_forward_hook(lambda _, __, output: seen.append(output))
    for row, (name, label) in enumerate(zip(results.samples["id"][:], [0, 2, 2], strict=True)):
        given = processor(text=PROMPTS, images=Image.open(photos / name), max_length=9, **padding, return_tensors="pt")
        logit = model(**given).logits_per_image[0, label]
        assert_close(results.samples["target"][row], logit)
        assert_close(results[LAYER].gradient[row], torch.autograd.grad(logit, seen[-1])[0][0])


def test_what_prompts_cannot_do_is_refused(tmp_path, photos, record):
    save_two_towers(tmp_path / "model")
    keys = {"model.name": str(tmp_path / "model")}
    with pytest.raises(hookrun.BadInput, match="Give prompts="):
        record("hf", photos, **keys)
    with pytest.raises(hookrun.BadInput, match="has 12 tokens"):
        record("hf", photos, prompts=["cat " * 10], **keys)
    with pytest.raises(hookrun.BadInput, match="scores pictures against texts"):
        record("lstm", prompts=PROMPTS)


@pytest.mark.parametrize("name", ["pairs.csv", "pairs.feather", "shards"])
def test_a_table_of_pairs(tmp_path, photos, record, name):
    model, processor = save_two_towers(tmp_path / "model")
    pairs = [("mat/0.png", "a cat"), ("mat/1.png", "a dog"), ("mat/0.png", "the dogs ran"), ("a cat/2.png", "mat .")]
    (photos / "pairs.csv").write_text("image,caption\n" + "".join(f"{name},{text}\n" for name, text in pairs))
    if name != "pairs.csv":
        table = pytest.importorskip("pyarrow.csv").read_csv(photos / "pairs.csv")
        (photos / "shards").mkdir()
        for file in ("pairs.feather", "shards/0.arrow"):
            pytest.importorskip("pyarrow.feather").write_feather(table, photos / file)
    layers, seen = [LAYER, "text_model.encoder.layers.0"], {}
    dataset = {"path": str(photos / name), "root": str(photos)}
    results = record("hf", dataset, layers=layers, target=0, **{"model.name": str(tmp_path / "model")})
    for layer in layers:
        model.get_submodule(layer).register_forward_hook(lambda _, __, out, layer=layer: seen.update({layer: out}))
    for row, (file, text) in enumerate(pairs):
        score = model(**processor(text=text, images=Image.open(photos / file), return_tensors="pt")).logits_per_image
        assert_close(results.samples["target"][row], score[0, 0])
        for layer, gradient in zip(seen, torch.autograd.grad(score, [*seen.values()]), strict=True):
            assert_close(results[layer].activation.row(row), seen[layer][0])
            assert_close(results[layer].gradient.row(row), gradient[0])
    assert list(results.samples["caption"][:]) == [text for _, text in pairs]


def rollout(attentions, row):
    product = torch.eye(attentions[0].shape[-1])
    for attention in attentions:
        product = (attention[0].mean(0) + torch.eye(len(product))) / 2 @ product
    return product[row]


def test_maps_of_one_tower(tmp_path, photos, record):
    model, processor = save_two_towers(tmp_path / "model")
    model.set_attn_implementation("eager")
    (photos / "pairs.csv").write_text("image,text\nmat/0.png,a cat sat\nmat/1.png,dog\n")
    keys = {"model.name": str(tmp_path / "model"), "hook": "none", "attribution": ["rollout", "attention_relevance"]}
    prompted = record("hf", photos / "mat", prompts=["a cat sat", "dog"], target=0, **keys)
    paired = record("hf", photos / "pairs.csv", **keys)
    of_text = record("hf", photos / "pairs.csv", attribution_options={"rollout": {"tower": "text"}}, **keys)
    given = processor(text="a cat sat", images=Image.open(photos / "mat/0.png"), return_tensors="pt")
    output = model(**given, output_attentions=True)
    attentions, relevance = output.vision_model_output.attentions, torch.eye(17)
    for attention, gradient in zip(attentions, torch.autograd.grad(output.logits_per_image, attentions), strict=True):
        relevance = relevance + (attention * gradient)[0].relu().mean(0) @ relevance
    for results in (prompted, paired):
        assert_close(results.attributions["rollout"][0], rollout(attentions, 0)[1:].view(4, 4))
        assert_close(results.attributions["attention_relevance"][0], relevance[0, 1:].view(4, 4))
    assert_close(of_text.attributions["rollout"].row(0), rollout(output.text_model_output.attentions, -1))
