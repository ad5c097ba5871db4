"""Labels meet the model's outputs by name."""

import numpy as np
import pytest
import timm
import torch
import torchvision
from intake import build, causes, loaded, opened, save_pictures
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, Subset
from torchvision.datasets import ImageFolder

from hookrun.errors import BadInput
from hookrun.models.classes import find_classes

NAMES = ["owl", "Sea Lion", "dog", "cat"]
PLAIN = {"resize": 8, "size": 8, "mean": 0, "std": 1}


def named(**attributes):
    module = nn.Identity()
    vars(module).update(attributes or {"classes": NAMES})
    return module


def labelled(model, supplied=None, **keys):
    return opened(model, supplied, target="label", **keys)


@pytest.fixture
def pets(tmp_path):
    return save_pictures(tmp_path / "pets", "cat/0.png", "owl/0.png", "sea_lion/0.png")


def test_every_kind_of_dataset_gets_the_model_s_numbers(pets, tmp_path):
    (pets / "list.csv").write_text("path,label\ncat/0.png,cat\nowl/0.png,owl\nsea_lion/0.png,sea_lion\n")
    x, words, folder = torch.zeros(3, 2), np.array(["cat", "owl", "sea_lion"]), ImageFolder(pets)
    kinds = [
        {"path": pets, "preprocess": PLAIN},
        {"path": pets / "list.csv", "preprocess": PLAIN},
        {"supplied": {"x": x, "label": words}},
        {"supplied": {"x": x, "label": torch.arange(3), "classes": words}},
        {"supplied": list(zip(x, words.tolist(), strict=True))},
        {"supplied": folder, "preprocess": PLAIN},
        {"supplied": DataLoader(ConcatDataset([Subset(folder, [0]), Subset(folder, [1, 2])])), "preprocess": PLAIN},
    ]
    for keys in kinds:
        samples = labelled(named(), **keys)
        assert [sample.label for sample in loaded(samples)] == [3, 0, 1], keys
        assert [samples.identify(index)[1] for index in range(3)] == [3, 0, 1]
        assert (samples.class_names[3], causes(samples)) == ("cat", [])
    assert labelled(named(), folder).load(0).extras["label"] == 3


@pytest.mark.parametrize(
    "attributes",
    [
        {"class_to_idx": {"cat": 3, "dog": 2, "owl": 0, "Sea Lion": 1}},
        {"id2label": {str(index): name for index, name in enumerate(NAMES)}},
        {"class_names": np.array(NAMES)},
    ],
)
def test_the_ways_in_which_a_module_names_its_classes(pets, attributes):
    assert labelled(named(**attributes), path=pets).labels == [3, 0, 1]


@pytest.mark.parametrize("beside", [{"classes": NAMES}, {"hyper_parameters": {"id2label": dict(enumerate(NAMES))}}])
def test_a_checkpoint_names_the_classes(pets, tmp_path, beside):
    torch.save(
        {"state_dict": timm.create_model("test_resnet", num_classes=4).state_dict(), **beside}, tmp_path / "a.pt"
    )
    model = build("timm", "test_resnet", kwargs={"num_classes": 4}, checkpoint=str(tmp_path / "a.pt"))
    samples = labelled(model, path=pets)
    assert (model.output_names, samples.labels, causes(model), causes(samples)) == (NAMES, [3, 0, 1], [], [])


def test_imagenet_s_names_synonyms_and_wordnet_ids(tmp_path):
    want = {"n01443537": 1, "n02085620-Chihuahua": 151, "tabby_cat": 281, "golden_retriever": 207, "Cardigan": 264}
    samples = labelled(timm.create_model("test_resnet"), path=save_pictures(tmp_path, *(f"{n}/0.png" for n in want)))
    assert (samples.labels, causes(samples)) == ([want[name] for name in sorted(want)], [])
    assert find_classes(want, torchvision.models.ResNet18_Weights.DEFAULT.meta["categories"]) == want
    assert find_classes(["crane"], timm.data.ImageNetInfo().label_descriptions()) == {}  # a bird, and a machine
    assert find_classes(want, [f"plant {index}" for index in range(1000)]) == {}


def test_names_that_do_not_match_are_refused_or_warned_of(pets):
    with pytest.raises(BadInput, match=r"'sea_lion' names no single one.*dataset\.classes"):
        labelled(named(classes=["owl", "seal", "cat"]), path=pets)
    assert opened(named(classes=["owl", "seal", "cat"]), path=pets).labels == [0, 1, 2]  # no target needs them
    for model in (nn.Identity(), named(classes=["Katze", "Eule", "Robbe"])):
        assert causes(labelled(model, path=pets, preprocess=PLAIN)) == ["labels_assumed"]
        assert causes(labelled(model, path=pets, preprocess=PLAIN, classes=["owl", "cat", "sea_lion"])) == []
    assert causes(labelled(nn.Identity(), ImageFolder(pets), preprocess=PLAIN)) == []


def test_dataset_classes_overrules_the_model_with_a_caveat(pets):
    samples = labelled(named(), path=pets, preprocess=PLAIN, classes=["sea_lion", "cat", "owl"])
    assert (samples.labels, causes(samples)) == ([1, 2, 0], ["labels_assumed"])


def test_numbers_that_may_be_names_get_a_caveat():
    data = torch.zeros(2, 3), torch.tensor([1, 2])
    assert causes(labelled(named(classes=["1", "10", "2"]), data)) == ["labels_assumed"]
    assert causes(labelled(named(classes=["0", "1", "2"]), data)) == []
