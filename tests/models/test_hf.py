import json
import shutil

import pytest
import torch
from intake import build, causes, loaded, noise, opened
from torchvision import transforms

from hookrun.common.schema import Config
from hookrun.errors import BadInput
from hookrun.models import build_model
from hookrun.tensors.inputs import collate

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
    built = build("hf", saved[name])
    assert (built.has_logits, built.has_class_token) == (has_logits, has_class_token)
    assert built.output_names == output_names
    theirs = getattr(transformers, architecture)
    assert type(built.module) is theirs
    assert not getattr(built.module.config, "use_cache", False)
    torch.testing.assert_close(built.module.state_dict(), theirs.from_pretrained(saved[name]).state_dict())
    json.dumps(built.provenance)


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
    built = build("hf", tmp_path)
    assert built.module.dtype == torch.float32
    assert built.input_spec.tokenizer is None  # none was saved, and an empty one would be silently wrong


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
    torch.testing.assert_close(ours(picture)["pixel_values"], transforms.Compose(steps)(picture))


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
    built = build("hf", saved["bert"])
    with pytest.raises(BadInput, match=r"line 2 has 42 tokens.*dataset\.max_length=16"):
        opened(built, path=tmp_path / "long.txt").load(1)
    assert opened(built, path=tmp_path / "long.txt", max_length=4).load(1).tokens == ["[CLS]", "the", "cat", "[SEP]"]


@pytest.mark.parametrize(("family", "padding", "limit"), [("Roberta", 0, 15), ("Roberta", 3, 12), ("Bert", 3, 16)])
def test_positions_that_a_model_keeps_for_itself_hold_no_token(saved, tmp_path, record, family, padding, limit):
    kind, folder = getattr(transformers, f"{family}Model"), shutil.copytree(saved["bert"], tmp_path / "model")
    sizes = {"vocab_size": 15, "intermediate_size": 8, "max_position_embeddings": 16, **tiny_hf.SIZES}
    (model := kind(kind.config_class(pad_token_id=padding, **sizes))).save_pretrained(folder)
    with pytest.raises((IndexError, RuntimeError)):
        model(torch.full((1, limit + 1), 5))
    (path := tmp_path / "long.txt").write_text("cat " * (limit - 2) + "\n" + "cat " * (limit - 1))
    keys = {"model.name": folder, "layers": "encoder.layer.0", "hook": "forward"}
    with pytest.raises(BadInput, match=rf"line 2 has {limit + 1} tokens, .* takes {limit}\. .*max_length={limit}"):
        record("hf", path, **keys)
    assert record("hf", {"path": path, "max_length": limit}, **keys)["encoder.layer.0"].activation.shape[1] == limit


def test_a_table_of_texts(saved, tmp_path, caplog):
    (tmp_path / "t.csv").write_text('ID,Sentence,Label\nr7,"the cat,\nsat",glad\nr9,a\xa0dog,sad\n', "utf-8")
    built = build("hf", saved["bert"])
    samples = opened(built, path=tmp_path / "t.csv", classes=["sad", "glad"], target="label")
    assert [(sample.id, sample.label) for sample in loaded(samples)] == [("r7", 1), ("r9", 0)]
    assert r"line 4: The text has a '\xa0'" in caplog.text
    assert [causes(sample) for sample in loaded(samples)] == [[], ["input_assumed"]]
    for model in (built, built.module):
        by_name = opened(model, path=tmp_path / "t.csv", target="label")
        assert (by_name.labels, causes(by_name)) == ([1, 0], [])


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


def test_words_are_not_token_ids(saved, tmp_path):
    model = build("hf", saved["gpt2"])
    files = {
        "words.csv": "text,label\na,cat",
        "sums.csv": "text,label\n2+2=,4",
        "ids.jsonl": '{"text": "a", "label": 4}',
    }
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    for data in ({"path": tmp_path / "words.csv"}, {"supplied": [("a", " cat")]}):
        assert causes(opened(model, **data)) == []
        with pytest.raises(BadInput, match="labels are words, and target=loss needs token ids"):
            opened(model, target="loss", **data)
    assert causes(opened(model, path=tmp_path / "sums.csv", target="label")) == ["labels_assumed"]
    assert causes(opened(model, path=tmp_path / "ids.jsonl", target="label")) == []


def test_untied_weights_stay_untied(saved, tmp_path):
    trained = transformers.GPT2LMHeadModel.from_pretrained(saved["gpt2"])
    trained.lm_head.weight = torch.nn.Parameter(torch.randn_like(trained.lm_head.weight))
    trained.config.save_pretrained(tmp_path)
    torch.save(trained.state_dict(), tmp_path / "pytorch_model.bin")
    for model in (build("hf", tmp_path), build("hf", saved["gpt2"], checkpoint=str(tmp_path / "pytorch_model.bin"))):
        torch.testing.assert_close(model.module.state_dict(), trained.state_dict(), rtol=0, atol=0)


def test_options_that_choose_the_weights_are_honoured(saved, tmp_path):
    folder = shutil.copytree(saved["gpt2"], tmp_path / "run")
    later = transformers.GPT2LMHeadModel(transformers.AutoConfig.from_pretrained(folder))
    later.save_pretrained(folder / "step-5")
    later.save_pretrained(folder, variant="ema")
    for kwargs, caveats in [({"subfolder": "step-5"}, ["preprocessing_assumed"]), ({"variant": "ema"}, [])]:
        model = build("hf", folder, kwargs=kwargs | {"dtype": "float32", "attn_implementation": "eager"})
        torch.testing.assert_close(model.module.state_dict(), later.state_dict())
        assert model.module.config._attn_implementation == "eager"
        assert causes(opened(model)) == caveats  # the subfolder has no tokenizer of its own


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"dtype": "bfloat16"}, "precision=bfloat16"),
        ({"torch_dtype": "float16"}, "precision=float16"),
        ({"cache_dir": "cache"}, "HF_HOME"),
        ({"low_cpu_mem_usage": True}, "not in the config"),
        ({"subfolder": "step-9"}, "model.kwargs.subfolder"),
    ],
)
def test_other_options_are_refused(saved, kwargs, message):
    with pytest.raises(BadInput, match=message):
        build("hf", saved["gpt2"], kwargs=kwargs)


@pytest.mark.parametrize(
    ("processor", "settings", "keys", "changed"),
    [
        ("MobileViT", {"size": 40, "crop_size": 32}, {"size": 16}, {"size": 20, "crop_size": 16}),
        ("MobileViT", {"size": 40, "crop_size": 32}, {"interpolation": "nearest"}, {"resample": 0}),
        ("ViT", {"do_rescale": False}, {"mean": 0.25}, {"image_mean": 0.25}),
        ("ViT", {"rescale_factor": 1 / 127.5}, {"size": 16}, {"size": 16}),
        ("EfficientNet", {"rescale_offset": True}, {"size": 16}, {"size": 16}),
        ("Levit", {}, {"size": 28}, {"size": 28, "crop_size": 28}),
        ("ConvNext", {"size": 224}, {"size": 28}, {"size": 28}),
        ("Detr", {"size": {"shortest_edge": 30, "longest_edge": 35}}, {"std": 1}, {"image_std": 1}),
    ],
)
def test_a_preprocess_key_changes_its_own_step_alone(saved, tmp_path, processor, settings, keys, changed):
    kind, picture = getattr(transformers, f"{processor}ImageProcessor"), noise(70, 45)
    folder = shutil.copytree(saved["vit"], tmp_path / "model")
    kind(**settings).save_pretrained(folder)
    theirs = kind(**settings | changed)(picture, return_tensors="pt").pixel_values[0]
    ours = build("hf", folder, preprocess=keys).input_spec.transform(picture)["pixel_values"]
    assert ours.shape == theirs.shape
    assert (ours - theirs).abs().max() < 0.08 * theirs.std()  # Pillow and torchvision round differently


def test_a_key_that_the_processor_would_ignore_is_refused(saved, tmp_path):
    folder = shutil.copytree(saved["vit"], tmp_path / "model")
    transformers.MobileViTImageProcessor().save_pretrained(folder)
    with pytest.raises(BadInput, match=r"no step that preprocess\.mean"):
        build("hf", folder, preprocess={"mean": 0.3})


@pytest.mark.parametrize(
    ("architecture", "has_logits", "class_count"),
    [
        ("YolosForObjectDetection", True, 3),
        ("BertForMultipleChoice", True, None),
        ("BertForQuestionAnswering", None, None),
        ("ViTMAEForPreTraining", False, None),
        ("BertModel", False, None),
    ],
)
def test_what_a_head_declares_about_its_logits(architecture, has_logits, class_count):
    kind = getattr(transformers, architecture)
    with torch.device("meta"):
        model = build_model(Config(), kind(kind.config_class(num_labels=3, num_hidden_layers=1)))
    assert (model.has_logits, model.class_count) == (has_logits, class_count)
