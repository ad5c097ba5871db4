import json
import subprocess
import sys
from importlib import resources

import pytest
import timm
import torch
import torchvision
import yaml
from intake import build

from hookrun.common.schema import Config, ModelConfig
from hookrun.errors import BadInput
from hookrun.models import build_model


def same_weights(one, other):
    return all(map(torch.equal, one.state_dict().values(), other.state_dict().values()))


@pytest.mark.parametrize(
    ("source", "keys", "construct"),
    [
        ("timm", {"name": "test_vit"}, lambda: timm.create_model("test_vit")),
        ("torchvision", {"name": "squeezenet1_1"}, torchvision.models.squeezenet1_1),
        (
            "custom",
            {"factory": "torch.nn:Linear", "kwargs": {"in_features": 3, "out_features": 2}},
            lambda: torch.nn.Linear(3, 2),
        ),
    ],
)
def test_random_weights_are_those_straight_after_the_seed(source, keys, construct):
    before = torch.get_rng_state()
    built = build(source, seed=5, pretrained=False, **keys)
    assert torch.equal(torch.get_rng_state(), before)
    torch.manual_seed(5)
    assert same_weights(built.module, construct())
    assert json.loads(json.dumps(built.provenance))["source"] == source


@pytest.mark.parametrize(
    ("preset", "has_class_token"),
    [
        ("deit_tiny", True),
        ("resnet18", False),
        ("resnet50", False),
        ("swin_tiny", False),
        ("vit_b_16", True),
        ("lstm", False),
        ("transformer_encoder", False),
    ],
)
def test_each_preset_builds(preset, has_class_token):
    keys = yaml.safe_load((resources.files("hookrun.configs") / "model" / f"{preset}.yaml").read_text())
    with torch.device("cpu" if "name" not in keys or preset == "swin_tiny" else "meta"):
        built = build_model(Config(model=ModelConfig(**keys, pretrained=False)))
    assert (built.weights, built.has_logits, built.has_class_token) == ("random", True, has_class_token)


@pytest.mark.parametrize("kwargs", [{"num_classes": 0}, {"features_only": True}])
def test_a_timm_model_without_a_head_has_no_logits(kwargs):
    assert build("timm", "test_resnet", pretrained=False, kwargs=kwargs).has_logits is False
    assert build_model(Config(), timm.create_model("test_resnet", **kwargs)).has_logits is False


def test_a_module_from_python_is_taken_as_its_owner_changed_it():
    module = timm.create_model("test_vit", num_classes=0, img_size=64)
    module.head = torch.nn.Linear(module.num_features, 3)
    built = build_model(Config(), module)
    assert (built.has_logits, built.provenance["preprocessing"]["size"]) == (None, (64, 64))  # the dry runs decide


@pytest.mark.parametrize(
    ("source", "keys", "message"),
    [
        ("timm", {"name": "deit_tny"}, "Did you mean deit_tiny"),
        ("timm", {"name": "LSTM"}, "Did you mean lstm"),
        ("timm", {"name": "convnext_tny"}, "convnext_tiny"),
        ("timm", {"name": "resnet18.a9_in1k"}, "Did you mean resnet18.a"),
        ("timm", {"name": "deeplabv3_resnet50"}, "model=torchvision model.name=deeplabv3_resnet50"),
        ("timm", {"name": "facebook/dinov2-small"}, "model=hf"),
        ("timm", {}, "needs model.name"),
        ("timm", {"name": "test_resnet", "factory": "a.py:b"}, "model.factory has no effect.*model=custom"),
        ("timm", {"name": "test_resnet", "kwargs": {"depht": 2}}, "unexpected keyword argument 'depht'"),
        ("torchvision", {"name": "resnet81"}, "resnet18"),
        ("torchvision", {"name": "resnet50.V9"}, "IMAGENET1K_V2"),
        ("lstm", {"name": "resnet18"}, "model.name has no effect"),
        ("lstm", {"preprocess": {"size": 32}}, "preprocess.size is for pictures"),
        ("custom", {}, "needs model.factory"),
        ("custom", {"factory": "collections:OrderedDict"}, "returned OrderedDict"),
    ],
)
def test_mistakes_name_their_fix(source, keys, message):
    with pytest.raises(BadInput, match=message):
        build(source, pretrained=False, **keys)


def test_a_factory_that_raises_is_blamed_by_its_line(tmp_path):
    (tmp_path / "broken_net.py").write_text("import torch\n\ndef build():\n    return torch.nn.Linear('wide', 2)\n")
    with pytest.raises(BadInput, match=r"TypeError.*broken_net\.py:4"):
        build("custom", factory=f"{tmp_path}/broken_net.py:build")


def test_a_factory_that_takes_pretrained_is_given_it(tmp_path):
    source = "import torch\n\ndef build(pretrained=True):\n    return torch.nn.Linear(1, 1 + pretrained)\n"
    (tmp_path / "asks.py").write_text(source)
    assert build("custom", factory=f"{tmp_path}/asks.py:build", pretrained=False).module.out_features == 1


def test_a_module_from_python_is_not_loaded_into():
    with pytest.raises(BadInput, match=r"model\.checkpoint has no effect"):
        build_model(Config(model=ModelConfig(checkpoint="weights.pt")), torch.nn.Identity())


def test_the_lstm_does_not_take_a_table_for_one_sequence():
    module = build("lstm").module
    with pytest.raises(BadInput, match="step, feature"):
        module(torch.zeros(5, 8))
    with pytest.raises(BadInput, match="input_size=3"):
        module(torch.zeros(5, 4, 3))


def test_a_custom_model_imports_no_model_library():
    script = """
import sys, torch
from hookrun.data import open_samples
from hookrun.models import build_model
from hookrun.config import runs_from_keys
config = runs_from_keys({"model": "custom", "model.factory": "torch.nn:Identity"}).config
built = build_model(config)
open_samples(config, built).load(0), open_samples(config, built, torch.zeros(2, 3)).load(0)
assert not {"timm", "torchvision", "transformers"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


@pytest.mark.parametrize(
    ("name", "kwargs", "has_logits"),
    [
        ("vit_base_patch32_clip_224.openai", {}, False),
        ("convnext_base.clip_laion2b", {}, False),
        ("vit_pe_core_tiny_patch16_384.fb", {}, False),
        ("vit_base_patch16_siglip_224.webli", {}, False),
        ("vit_base_patch32_clip_224.openai", {"num_classes": 7}, True),
        ("vit_base_patch32_clip_224.openai_ft_in1k", {}, True),
    ],
)
def test_a_tower_s_projection_is_not_logits(name, kwargs, has_logits):
    with torch.device("meta"):
        built = build("timm", name, pretrained=False, kwargs=kwargs)
    assert built.has_logits is build_model(Config(), built.module).has_logits is has_logits
    assert (built.class_count is not None) is has_logits
