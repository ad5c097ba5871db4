import json
import shutil

import pytest
import torch
from intake import build, loaded, noise, opened
from torchvision import transforms

from hookrun.errors import BadInput
from hookrun.tensors.batch import collate

transformers = pytest.importorskip("transformers")
tiny_hf = pytest.importorskip("tiny_hf")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("hf")
    return {name: getattr(tiny_hf, f"save_{name}")(root / name) for name in ("gpt2", "bert", "dinov2", "vit")}


@pytest.mark.parametrize(
    ("name", "architecture", "has_logits", "has_class_token", "output_names"),
    [
        ("gpt2", "GPT2LMHeadModel", True, False, None),
        ("bert", "BertForSequenceClassification", True, True, ["sad", "glad"]),
        ("dinov2", "Dinov2Model", False, True, None),
        ("vit", "ViTForImageClassification", True, True, None),
    ],
)
def test_what_the_checkpoint_declares(saved, name, architecture, has_logits, has_class_token, output_names):
    subject = build("hf", saved[name])
    assert (subject.has_logits, subject.has_class_token) == (has_logits, has_class_token)
    assert subject.output_names == output_names
    theirs = getattr(transformers, architecture)
    assert type(subject.module) is theirs
    assert not getattr(subject.module.config, "use_cache", False)
    torch.testing.assert_close(subject.module.state_dict(), theirs.from_pretrained(saved[name]).state_dict())
    json.dumps(subject.provenance)


@pytest.mark.parametrize("name", ["gpt2", "bert", "dinov2", "vit"])
def test_random_weights_and_a_checkpoint_over_them(saved, name):
    trained = build("hf", saved[name]).module
    torch.manual_seed(3)
    fresh = type(trained)(trained.config).state_dict()
    torch.testing.assert_close(build("hf", saved[name], pretrained=False, seed=3).module.state_dict(), fresh)
    restored = build("hf", saved[name], checkpoint=str(saved[name] / "model.safetensors"))
    torch.testing.assert_close(restored.module.state_dict(), trained.state_dict())


def test_half_precision_weights_are_loaded_as_float32(saved, tmp_path):
    transformers.GPT2LMHeadModel.from_pretrained(saved["gpt2"]).half().save_pretrained(tmp_path)
    subject = build("hf", tmp_path)
    assert subject.module.dtype == torch.float32
    assert subject.input_spec.tokenizer is None  # none was saved, and an empty one would be silently wrong


def test_kwargs_override_the_config(saved):
    assert build("hf", saved["vit"], kwargs={"layer_norm_eps": 1e-3}).module.vit.layernorm.eps == 1e-3
    assert type(build("hf", saved["gpt2"], kwargs={"architectures": ["GPT2Model"]}).module) is transformers.GPT2Model
    with pytest.raises(BadInput, match="Did you mean layer_norm_eps"):
        build("hf", saved["vit"], kwargs={"layernorm_eps": 1e-3})
    with pytest.raises(BadInput, match=r"would be random: classifier\.bias"):
        build("hf", saved["vit"], kwargs={"num_labels": 9})


def test_remote_code_runs_only_when_asked(saved, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = shutil.copytree(saved["vit"], tmp_path / "odd")
    (folder / "odd.py").write_text(
        f"import transformers\nopen({str(tmp_path / 'ran')!r}, 'w').close()\n"
        "class OddConfig(transformers.ViTConfig):\n    model_type = 'odd'\n"
        "class Odd(transformers.ViTForImageClassification):\n    config_class = OddConfig\n"
    )
    auto_map = {"AutoConfig": "odd.OddConfig", "AutoModelForImageClassification": "odd.Odd"}
    config = json.loads((folder / "config.json").read_text())
    config |= {"model_type": "odd", "architectures": ["Odd"], "auto_map": auto_map}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(BadInput, match=r"model\.trust_remote_code=true"):
        build("hf", folder)
    assert not (tmp_path / "ran").exists()
    for pretrained in (True, False):
        assert type(build("hf", folder, trust_remote_code=True, pretrained=pretrained).module).__name__ == "Odd"


def test_pictures_get_the_processor_or_the_overrides(saved):
    picture = noise(70, 45)
    theirs = transformers.AutoImageProcessor.from_pretrained(saved["dinov2"])(picture, return_tensors="pt")
    assert torch.equal(
        build("hf", saved["dinov2"]).input_spec.transform(picture)["pixel_values"], theirs.pixel_values[0]
    )
    steps = [transforms.Resize(40), transforms.CenterCrop(32), transforms.ToTensor(), transforms.Normalize(0.5, 0.5)]
    ours = build("hf", saved["vit"], preprocess={"resize": 40}).input_spec.transform
    assert torch.equal(ours(picture), transforms.Compose(steps)(picture))


@pytest.mark.parametrize(("name", "tokens"), [("gpt2", ["a", " cat"]), ("bert", ["[CLS]", "a", "cat", "[SEP]"])])
def test_a_batch_of_text_is_what_the_tokenizer_pads(saved, tmp_path, name, tokens):
    texts = ["a cat", "the dogs sat on a mat."]
    (tmp_path / "prompts.txt").write_text(f"{texts[0]}  \r\n\r\n{texts[1]}\r\n", "utf-16")
    samples = opened(build("hf", saved[name]), path=tmp_path / "prompts.txt")
    tokenizer = transformers.AutoTokenizer.from_pretrained(saved[name])
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    theirs, batch = tokenizer(texts, padding=True, return_tensors="pt"), collate(loaded(samples))
    torch.testing.assert_close(batch.kwargs, dict(theirs))
    assert torch.equal(batch.mask, theirs.attention_mask.bool())
    assert (batch.samples[0].tokens, batch.samples[0].id) == (tokens, "a cat")
    assert samples.where(1).endswith("prompts.txt, line 3")


def test_text_that_is_too_long_is_cut_only_when_asked(saved, tmp_path):
    (tmp_path / "long.txt").write_text("a cat\n" + "the cat " * 20)
    subject = build("hf", saved["bert"])
    with pytest.raises(BadInput, match=r"line 2 has 42 tokens.*dataset\.max_length=16"):
        opened(subject, path=tmp_path / "long.txt").load(1)
    assert opened(subject, path=tmp_path / "long.txt", max_length=4).load(1).tokens == ["[CLS]", "the", "cat", "[SEP]"]


def test_a_table_of_texts(saved, tmp_path, caplog):
    (tmp_path / "t.csv").write_text('ID,Sentence,Label\nr7,"the cat,\nsat",glad\nr9,a\xa0dog,sad\n', "utf-8")
    subject = build("hf", saved["bert"])
    samples = opened(subject, path=tmp_path / "t.csv", classes=["sad", "glad"], target="label")
    assert [(sample.id, sample.label) for sample in loaded(samples)] == [("r7", 1), ("r9", 0)]
    assert r"line 4 has a '\xa0'" in caplog.text
    assert "model's order" not in caplog.text
    opened(subject, path=tmp_path / "t.csv", target="label")
    assert "glad=0, sad=1" in caplog.text


def test_a_module_from_python_brings_its_tokenizer(saved):
    module = transformers.AutoModelForSequenceClassification.from_pretrained(saved["bert"])
    for item in [("dogs ran", 1), {"text": "dogs ran", "label": 1}]:
        sample = opened(module, [item]).load(0)
        assert (sample.tokens, sample.label) == (["[CLS]", "dog", "##s", "ran", "[SEP]"], 1)
    assert opened(module).provenance["kind"] == "samples"


def test_a_model_that_takes_no_mask_is_never_given_padding(saved, tmp_path):
    folder = str(saved["bert"])
    source = f"import transformers\ndef make():\n    return transformers.AutoTokenizer.from_pretrained({folder!r})"
    (tmp_path / "own_tokenizer.py").write_text(source)
    short, long = loaded(
        opened(torch.nn.Embedding(20, 2), ["a", "a cat"], preprocess={"factory": f"{tmp_path}/own_tokenizer.py:make"})
    )
    assert (short.args[0].tolist(), short.kwargs) == ([1, 9, 2], {})
    assert not short.stacks_with(long)
