"""The manual's six jobs, run as it prints them, against each library's own way to the same tensors."""

import re
import runpy
import shlex
from pathlib import Path

import h5py
import numpy as np
import pytest
import timm
import torch
import torchvision
from intake import noise, save_pictures
from PIL import Image

from hookrun.models.builtin import LSTMClassifier
from hookrun.models.downloads import Unavailable, hub_file

MANUAL = (Path(__file__).parents[1] / "docs" / "models.md").read_text("utf-8")
PROMPTS = ["the cat sat on a mat.", "a dog", "the dogs ran"]


@pytest.fixture
def job(hookrun_cli, tmp_path):
    """Runs the manual's command that holds `mark`, with some keys changed, and opens its run."""
    files = []

    def run(mark, *changes):
        command = next(line for line in MANUAL.splitlines() if line.startswith("hookrun ") and mark in line)
        changed = {change.partition("=")[0] for change in changes}
        kept = [word for word in shlex.split(command)[1:] if word.partition("=")[0] not in changed]
        outcome = hookrun_cli(*kept, *changes, "device=cpu", f"output={len(files)}.h5")
        assert outcome.status == 0, outcome.err
        files.append(h5py.File(tmp_path / f"{len(files)}.h5"))
        return files[-1]["runs/0"]

    yield run
    for file in files:
        file.close()


@pytest.fixture(params=["tiny", pytest.param("published", marks=pytest.mark.download)])
def hf_model(request, tmp_path):
    """The name of a published model, or the folder of a tiny one of its kind."""
    tiny_hf = pytest.importorskip("tiny_hf")

    def get(kind, published):
        if request.param == "tiny":
            return str(getattr(tiny_hf, f"save_{kind}")(tmp_path / kind))
        try:
            hub_file(published, ["model.safetensors"], seconds=10)
        except Unavailable as reason:
            pytest.skip(str(reason))
        return published

    return get


def assert_close(stored, truth, tolerance=1e-4):
    truth = truth.detach().numpy()
    assert stored.shape == truth.shape
    assert np.abs(truth).max() > 0
    assert np.abs(stored - truth).max() <= tolerance * np.abs(truth).max()


def outputs_of(module):
    seen = []
    module.register_forward_hook(lambda _module, _inputs, output: seen.append(output))
    return seen


def unpadded(layer, name, index):
    sizes = layer[f"{name}_shape"][index]
    return layer[name][index][tuple(slice(size) for size in sizes)]


@pytest.mark.parametrize("prefix", ["model.", "module."])
def test_a_fine_tuned_resnet_with_a_table_from_excel(job, tmp_path, prefix):
    torch.manual_seed(1)
    model = timm.create_model("resnet18", num_classes=5, zero_init_last=False).eval()
    state = {prefix + key: value for key, value in model.state_dict().items()}
    torch.save({"epoch": 9, "state_dict": state} if prefix == "model." else state, tmp_path / "best.ckpt")
    classes = {"tulip": 4, "daisy": 0, "rose": 3, "iris": 1, "poppy": 2}
    names = [f"bed 1/{name}, été.JPG" for name in classes]
    save_pictures(tmp_path, *names)
    rows = [f"{name};{label}".replace("/", "\\") for name, label in zip(names, classes, strict=True)]
    (tmp_path / "labels.csv").write_bytes("\r\n".join(["Flowers;", ";", "File Name;Class", *rows]).encode("cp1252"))

    run = job("best.ckpt")

    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    features = model.forward_features(torch.stack([transform(Image.open(tmp_path / name)) for name in names]))
    targets = model.forward_head(features)[range(5), list(classes.values())]
    assert list(run["samples/id"].asstr()) == names
    assert list(run["samples/label"]) == list(classes.values())
    assert_close(run["layers/layer4/activation"][:], features)
    assert_close(run["layers/layer4/gradient"][:], *torch.autograd.grad(targets.sum(), features))


def test_the_residual_stream_of_gpt2_at_the_last_token(job, hf_model, tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = hf_model("gpt2", "distilbert/distilgpt2")
    (tmp_path / "prompts.txt").write_text("\n".join(PROMPTS))

    run = job("distilgpt2", f"model.name={name}")

    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(name),
        AutoTokenizer.from_pretrained(name, local_files_only=True),
    )
    blocks = len(model.transformer.h)
    for index, prompt in enumerate(PROMPTS):
        alone = model(**tokenizer(prompt, return_tensors="pt"), output_hidden_states=True)
        stored = [torch.tensor(run[f"layers/transformer.h.{block}/activation"][index]) for block in range(blocks)]
        stored[-1] = model.transformer.ln_f(stored[-1]).detach()  # the last hidden state comes normalised
        for found, state in zip(stored, alone.hidden_states[1:], strict=True):
            assert_close(found.numpy(), state[0, -1])
        assert run["samples/prediction"][index] == alone.logits[0, -1].argmax()
        assert run["samples/predicted_token"].asstr()[index] == tokenizer.decode([alone.logits[0, -1].argmax()])


def test_the_attention_of_bert_on_sentences_of_unequal_length(job, hf_model, tmp_path):
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    name = hf_model("bert", "distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    layer = (
        "bert.encoder.layer.{}.attention.self" if Path(name).is_dir() else "distilbert.transformer.layer.{}.attention"
    )
    (tmp_path / "prompts.txt").write_text("\n".join(PROMPTS))

    run = job("hook=attention", f"model.name={name}", f"layers={layer.format('*')}")

    # After the job, which fetches the tokenizer's files. Without them transformers makes one that knows no word.
    model = AutoModelForSequenceClassification.from_pretrained(name, attn_implementation="eager")
    tokenizer = AutoTokenizer.from_pretrained(name, local_files_only=True)
    for index, prompt in enumerate(PROMPTS):
        encoded = tokenizer(prompt, return_tensors="pt")
        alone, length = model(**encoded, output_attentions=True), len(encoded.tokens())
        assert list(run["samples/tokens"].asstr()[index][:length]) == encoded.tokens()
        assert run["samples/mask"][index].sum() == length
        for depth, gradient in enumerate(torch.autograd.grad(alone.logits.max(), alone.attentions)):
            stored = run[f"layers/{layer.format(depth)}"]
            assert_close(stored["attention"][index, :, :length, :length], alone.attentions[depth][0])
            assert_close(stored["attention_gradient"][index, :, :length, :length], gradient[0], 1e-3)
            assert not stored["attention"][index, :, :, length:].any()


def test_class_tokens_of_dinov2_for_class_subfolders(job, hf_model, tmp_path):
    from transformers import AutoImageProcessor, AutoModel

    name = hf_model("dinov2", "facebook/dinov2-small")
    names = ["cat/1.png", "cat/2.png", "dog/1.png"]
    save_pictures(tmp_path / "photos", *names)

    run = job("dinov2", f"model.name={name}")

    pictures = [Image.open(tmp_path / "photos" / name) for name in names]
    inputs = AutoImageProcessor.from_pretrained(name)(pictures, return_tensors="pt")
    states = AutoModel.from_pretrained(name)(**inputs, output_hidden_states=True).hidden_states
    assert (list(run["samples/label"]), list(run["samples/class_names"].asstr())) == ([0, 0, 1], ["cat", "dog"])
    for block, state in enumerate(states[1:]):
        assert_close(run[f"layers/encoder.layer.{block}/activation"][:], state[:, 0])


def test_a_model_of_two_inputs_with_its_own_dataset_and_target(job, tmp_path):
    (tmp_path / "study.py").write_text(re.search(r"```python\n(# study.py.*?)```", MANUAL, re.DOTALL)[1])

    run = job("study.py")

    study = runpy.run_path(tmp_path / "study.py")
    torch.manual_seed(0)
    model, batch = study["Fusion"](), next(iter(torch.utils.data.DataLoader(study["Patients"](), batch_size=6)))
    seen = {name: outputs_of(getattr(model, name)) for name in ("scan", "record")}
    targets = study["margin"](model(batch["scan"], batch["record"]), batch)
    assert list(run["samples/id"].asstr()) == batch["id"]
    assert_close(run["samples/target"][:], targets)
    for name, (output,) in seen.items():
        assert_close(run[f"layers/{name}/activation"][:], output)
        assert_close(run[f"layers/{name}/gradient"][:], *torch.autograd.grad(targets.sum(), output, retain_graph=True))


@pytest.fixture
def photos(tmp_path):
    (tmp_path / "photos").mkdir()
    pictures = [noise(64, 48, seed=1), noise(50, 90, seed=2)]
    for index, picture in enumerate(pictures):
        picture.save(tmp_path / "photos" / f"{index}.png")
    return pictures


def test_deeplab_on_pictures_of_different_sizes(job, photos):
    run = job("deeplabv3", "model.pretrained=false", "preprocess.resize=65")

    torch.manual_seed(0)
    model = torchvision.models.get_model("deeplabv3_mobilenet_v3_large", weights_backbone=None).eval()
    transform = torchvision.models.get_model_weights("deeplabv3_mobilenet_v3_large").DEFAULT.transforms(resize_size=65)
    seen, layer = outputs_of(model.classifier[3]), run["layers/classifier.3"]
    for index, picture in enumerate(photos):
        logits = model(transform(picture)[None])["out"][0]
        chosen = int(run["samples/prediction"][index])
        target = logits[chosen][logits.argmax(0) == chosen].sum()
        assert_close(unpadded(layer, "activation", index), seen[index][0])
        assert_close(unpadded(layer, "gradient", index), torch.autograd.grad(target, seen[index])[0][0])


def test_faster_rcnn_on_pictures_of_different_sizes(job, photos):
    name, small = "fasterrcnn_mobilenet_v3_large_320_fpn", {"min_size": 64, "rpn_post_nms_top_n_test": 4}
    run = job(name, "model.pretrained=false", *(f"model.kwargs.{key}={value}" for key, value in small.items()))

    torch.manual_seed(0)
    model = torchvision.models.get_model(name, weights_backbone=None, **small).eval()
    transform, seen = torchvision.models.get_model_weights(name).DEFAULT.transforms(), outputs_of(model.backbone.fpn)
    for index, picture in enumerate(photos):
        model([transform(picture)])
        for level in ("0", "1"):
            assert_close(unpadded(run["layers/backbone.fpn"], f"activation.{level}", index), seen[index][level][0])


def test_time_series_through_an_lstm(job, tmp_path):
    torch.manual_seed(1)
    model, x, y = LSTMClassifier(input_size=3), torch.randn(5, 20, 3, dtype=torch.float64), [3, 0, 1, 1, 2]
    torch.save(model.state_dict(), tmp_path / "lstm.pt")
    np.savez(tmp_path / "series.npz", x=x.numpy(), y=y)

    layer = job("series.npz")["layers/lstm"]

    output, (hidden, _) = model.lstm(x.float())
    assert_close(layer["activation"][:], output)
    assert_close(layer["activation.1.0"][:], hidden.transpose(0, 1))
    assert_close(layer["gradient"][:], *torch.autograd.grad(model.head(output[:, -1])[range(5), y].sum(), output))


def test_an_unreadable_picture_stops_the_run_or_is_left_out_with_the_rest_aligned(hookrun_cli, tmp_path):
    save_pictures(tmp_path / "photos", "a/1.png", "a/2.png", "b/3.png", "c/4.png")
    keys = ["model=test_resnet", "model.pretrained=false", "layers=layer2", "hook=forward", "dataset.path=photos"]
    assert hookrun_cli(*keys, "output=whole.h5").status == 0
    (tmp_path / "photos/a/2.png").write_bytes(b"")
    stopped = hookrun_cli(*keys, "output=part.h5")
    assert (stopped.status, "a/2.png" in stopped.err, (tmp_path / "part.h5").exists()) == (2, True, False)
    assert hookrun_cli(*keys, "output=part.h5", "dataset.on_error=skip").status == 0
    with h5py.File(tmp_path / "whole.h5") as whole, h5py.File(tmp_path / "part.h5") as part:
        for name in ("samples/id", "samples/label"):
            assert list(part["runs/0"][name]) == list(whole["runs/0"][name][[0, 2, 3]])
        name = "runs/0/layers/layer2/activation"
        assert_close(part[name][:], torch.tensor(whole[name][[0, 2, 3]]))


def test_a_label_outside_the_classes_and_a_wrong_shape_point_at_the_row(hookrun_cli, tmp_path):
    save_pictures(tmp_path, "a.png")
    (tmp_path / "labels.csv").write_text("path,label\na.png,3\n\na.png,1000\n")
    np.save(tmp_path / "flat.npy", np.zeros((3, 5), "float32"))
    for data, message in [("labels.csv", "labels.csv, line 4"), ("flat.npy", "flat.npy, row 0")]:
        outcome = hookrun_cli("model=test_resnet", "model.pretrained=false", f"dataset.path={data}", "target=label")
        assert (outcome.status, message in " ".join(outcome.err.split())) == (2, True), outcome.err
