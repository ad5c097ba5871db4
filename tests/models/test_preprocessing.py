import pytest
import timm
import torch
import torchvision
from intake import build, noise
from torchvision import transforms

from hookrun.common.schema import Config, PreprocessConfig
from hookrun.config import runs_from_keys
from hookrun.errors import BadInput
from hookrun.models import build_model
from hookrun.models.preprocessing import Recipe

PICTURES = [noise(*size) for size in [(301, 200), (97, 333), (256, 256), (224, 229), (500, 375), (1, 1)]]


def same_pixels(ours, theirs):
    return all(torch.equal(ours(picture), theirs(picture)) for picture in PICTURES)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"crop_pct": 0.9, "interpolation": "bilinear"},
        {"crop_pct": 1.0, "crop_mode": "squash"},
        {"crop_mode": "border"},
        {"input_size": (3, 96, 160)},
    ],
)
def test_a_timm_model_gets_the_pixels_of_timm(changes):
    module = timm.create_model("test_resnet", pretrained_cfg_overlay=changes)
    theirs = timm.data.create_transform(**timm.data.resolve_model_data_config(module))
    assert same_pixels(build_model(Config(), module).input_spec.transform, theirs)


@pytest.mark.parametrize("name", ["squeezenet1_1", "lraspp_mobilenet_v3_large", "ssdlite320_mobilenet_v3_large"])
def test_a_torchvision_model_gets_its_published_pixels_and_downloads_nothing(name, monkeypatch):
    monkeypatch.setattr(torchvision.models.WeightsEnum, "get_state_dict", lambda *_, **__: pytest.fail("a download"))
    built = build("torchvision", name, pretrained=False)
    assert same_pixels(built.input_spec.transform, torchvision.models.get_model_weights(name).DEFAULT.transforms())
    assert built.has_logits == ("ssd" not in name)


@pytest.mark.parametrize(
    ("keys", "resize", "size", "mean"),
    [
        ({}, 256, 224, (0.485, 0.456, 0.406)),
        ({"size": 56}, 64, 56, (0.485, 0.456, 0.406)),
        ({"size": [20, 31], "resize": [33, 40], "mean": 0.5}, (33, 40), (20, 31), (0.5,) * 3),
        ({"size": [20, 61], "resize": 32, "mean": [0, 0.5, 1]}, 32, (20, 61), (0, 0.5, 1)),
    ],
)
def test_overrides_mean_what_they_mean_in_torchvision(keys, resize, size, mean):
    steps = [transforms.Resize(resize), transforms.CenterCrop(size), transforms.ToTensor()]
    theirs = transforms.Compose([*steps, transforms.Normalize(mean, (0.229, 0.224, 0.225))])
    assert same_pixels(Recipe().overridden(PreprocessConfig(**keys)), theirs)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"size": 0}, "preprocess.size must be"),
        ({"resize": 100}, "Lower preprocess.size too"),
        ({"std": [1, 2]}, "each of the 3"),
        ({"std": 0}, "above zero"),
        ({"interpolation": "bicubik"}, "Did you mean bicubic"),
        ({"size": 32, "factory": "torchvision.transforms:ToTensor"}, "preprocess.size has no effect"),
    ],
)
def test_bad_overrides_are_refused(keys, message):
    with pytest.raises(BadInput, match=message):
        build_model(runs_from_keys({"preprocess": keys}).config, torch.nn.Identity())


def test_a_model_of_one_channel_gets_grey_pictures():
    config = Config(preprocess=PreprocessConfig(size=28, resize=28, mean=0.13, std=0.3))
    steps = [transforms.Grayscale(), transforms.Resize(28), transforms.CenterCrop(28), transforms.ToTensor()]
    theirs = transforms.Compose([*steps, transforms.Normalize(0.13, 0.3)])
    assert same_pixels(build_model(config, torch.nn.Conv2d(1, 2, 3)).input_spec.transform, theirs)


def test_the_crop_follows_a_size_given_to_the_constructor():
    built = build("timm", "test_vit", pretrained=False, kwargs={"img_size": 64, "in_chans": 1})
    pixels = built.input_spec.transform(PICTURES[0])
    assert pixels.shape == (1, 64, 64)
    assert built.module(pixels[None]).shape == (1, 1000)


@pytest.mark.parametrize("spec", ["torchvision.transforms:ToTensor", "torchvision.transforms.functional:to_tensor"])
def test_a_factory_makes_the_transform_or_is_it(spec):
    built = build_model(Config(preprocess=PreprocessConfig(factory=spec)), torch.nn.Identity())
    assert same_pixels(built.input_spec.transform, transforms.ToTensor())


def test_the_picture_is_the_input_without_its_normalisation():
    recipe, picture = Recipe(resize=None, size=None), noise()
    torch.testing.assert_close(recipe.to_picture(recipe(picture)), transforms.ToTensor()(picture))


def test_a_sliver_is_refused_before_it_is_scaled_to_gigabytes():
    with pytest.raises(ValueError, match="too narrow"):
        Recipe()(noise(1, 60_000))


def test_a_mean_for_bytes_gets_a_warning_with_the_right_one(caplog):
    Recipe().overridden(PreprocessConfig(mean=[127.5, 51, 255]))
    assert "[0.5,0.2,1]" in caplog.text


def test_a_key_keeps_timm_s_own_way_to_crop():
    module = timm.create_model("test_resnet", pretrained_cfg_overlay={"crop_mode": "border"})
    theirs = timm.data.create_transform(**timm.data.resolve_model_data_config(module) | {"std": (1.0,) * 3})
    assert same_pixels(build_model(Config(preprocess=PreprocessConfig(std=1)), module).input_spec.transform, theirs)


@pytest.mark.parametrize("bands_last", [False, True])
@pytest.mark.parametrize("bands", [1, 2, 4, 13])
def test_any_bands_have_a_preview(bands, bands_last):
    ramp = torch.linspace(0, 1, 256).view(16, 16)
    pixels = (40 * ramp - 7).expand(bands, -1, -1)
    picture = build_model(Config(), torch.nn.Identity()).picture(pixels.movedim(0, -1) if bands_last else pixels)
    torch.testing.assert_close(picture, ramp.expand(3, -1, -1))
