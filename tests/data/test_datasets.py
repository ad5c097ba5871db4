import itertools
import os
import random
import struct
import sys
import threading

import numpy as np
import pytest
import torch
from intake import loaded, noise, opened
from torch import nn
from torch.utils.data import DataLoader, Dataset, SubsetRandomSampler, TensorDataset

from hookrun.data import load_samples
from hookrun.errors import BadInput, UnreadableSample
from hookrun.models.preprocessing import Recipe

A, B = torch.ones(2), torch.zeros(3)
ROWS = TensorDataset(torch.arange(12.0).view(6, 2), torch.arange(6) % 3)


def taking(forward):
    return type("Net", (nn.Module,), {"forward": forward})()


@pytest.mark.parametrize(
    ("forward", "item", "args", "kwargs", "label"),
    [
        (lambda self, x: x, A, (A,), {}, None),
        (lambda self, x: x, (A.numpy(), np.int64(2)), (A,), {}, 2),
        (lambda self, x: x, (A, B), (A,), {}, None),
        (lambda self, x, y: x, (A, B), (A, B), {}, None),
        (lambda self, x, y: x, (A, B, 2), (A, B), {}, 2),
        (lambda self, x, t: x, (A, 7), (A, torch.tensor(7)), {}, None),
        (lambda self, x, lengths=None: x, (A, 7, 2), (A, torch.tensor(7)), {}, 2),
        (lambda self, x, attn_mask=None: x, (A, 2, 7), (A,), {}, 2),
        (lambda self, *inputs: inputs, (A, B, 2), (A, B), {}, 2),
        (lambda self, x: x, {"image": A, "label": 2, "index": 9, "path": "a"}, (A,), {}, 2),
        (lambda self, a, b: a, {"b": B, "a": A, "c": A, "target": 2}, (), {"a": A, "b": B}, 2),
        (lambda self, a, b: a, ({"b": B, "a": A}, 2), (), {"a": A, "b": B}, 2),
        (lambda self, x, mask=None: x, {"series": A, "mask": B}, (A,), {"mask": B}, None),
        (lambda self, a=None, labels=None, **more: a, {"a": A, "b": B, "labels": 2}, (), {"a": A, "b": B}, 2),
        (lambda self, batch: batch, {"a": A, "b": B}, ({"a": A, "b": B},), {}, None),
    ],
)
def test_the_signature_decides_what_is_input(forward, item, args, kwargs, label):
    sample = opened(taking(forward), [item]).load(0)
    torch.testing.assert_close((sample.args, sample.kwargs), (args, kwargs))
    assert sample.label == label


@pytest.mark.parametrize(
    ("supplied", "message"),
    [
        ([{"a": A, "c": B, "d": B}], r"have a, c, d, and Net\.forward takes \(a, b\)"),
        ([(A,)], "has 1 part"),
        ([(A, object())], "item 0: an input of type object"),
        ([], "no samples"),
        (3, "not a Dataset"),
        (itertools.repeat((A, B)), "dataset.limit"),
    ],
)
def test_what_cannot_be_fed_is_refused(supplied, message):
    with pytest.raises(BadInput, match=message):
        opened(taking(lambda self, a, b: a), supplied).load(0)


def test_an_item_keeps_its_id_and_extras_and_its_picture_is_preprocessed():
    sample = opened(supplied=[{"id": "scan 4", "image": noise(), "label": "b", "age": 61}], classes=["a", "b"]).load(0)
    assert (sample.id, sample.label, sample.extras["age"]) == ("scan 4", 1, 61)
    assert torch.equal(sample.args[0], Recipe()(noise()))


def test_a_stream_is_read_up_to_the_limit():
    samples = opened(supplied=(torch.full((2,), step) for step in itertools.count()), limit=3)
    assert [int(sample.args[0][0]) for sample in loaded(samples)] == [0, 1, 2]


@pytest.mark.parametrize(
    ("options", "positions", "warns"),
    [
        ({"batch_size": 4, "drop_last": True}, [0, 1, 2, 3], False),
        ({"shuffle": True}, [0, 1, 2, 3, 4, 5], True),
        ({"sampler": [4, 1]}, [4, 1], False),
        ({"sampler": SubsetRandomSampler([5, 2])}, [2, 5], True),
        ({"batch_sampler": [[3], [0, 2]]}, [3, 0, 2], False),
    ],
)
def test_a_loader_gives_its_samples_with_their_positions_as_ids(options, positions, warns, caplog):
    samples = loaded(opened(supplied=DataLoader(ROWS, **options)))
    assert [(s.id, int(s.args[0][0]), s.label) for s in samples] == [(str(p), 2 * p, p % 3) for p in positions]
    assert ("shuffles" in caplog.text) == warns


def test_a_loader_s_own_collate_fn_is_used():
    def collate(items):
        return {"input": -torch.stack([x for x, _ in items]), "label": [int(y) for _, y in items]}

    sample = opened(supplied=DataLoader(ROWS, batch_size=4, collate_fn=collate)).load(1)
    assert (sample.kwargs["input"].tolist(), sample.label) == ([-2, -3], 1)


class Augmented(Dataset):
    buffer = torch.zeros(3)

    def __len__(self):
        return 4

    def __getitem__(self, index):
        assert threading.current_thread() is threading.main_thread()
        return self.buffer.copy_(torch.tensor([torch.rand(()), np.random.rand(), random.random()]))


def test_a_random_dataset_is_seeded_by_sample_and_disturbs_nothing():
    before = torch.get_rng_state(), random.getstate()
    forwards = [sample.args[0] for sample in load_samples(opened(supplied=Augmented()), range(4), 0, 0)]
    backwards = [sample.args[0] for sample in load_samples(opened(supplied=Augmented()), [3, 2, 1, 0], 2, 4)]
    torch.testing.assert_close(forwards, backwards[::-1], rtol=0, atol=0)
    assert len(torch.stack(forwards).unique()) == 12
    assert torch.equal(torch.get_rng_state(), before[0])
    assert random.getstate() == before[1]


def test_a_factory_gets_its_kwargs_and_an_item_that_raises_is_blamed(tmp_path):
    (tmp_path / "own_rows.py").write_text(
        "import torch\nclass Rows:\n    def __init__(self, count):\n        self.count = count\n"
        "    def __len__(self):\n        return self.count\n"
        "    def __getitem__(self, index):\n        return torch.ones(2) * (1 / index)\n"
    )
    samples = opened(factory=f"{tmp_path}/own_rows.py:Rows", kwargs={"count": 3})
    assert samples.load(2).args[0].tolist() == [0.5, 0.5]
    with pytest.raises(UnreadableSample, match=r"ZeroDivisionError.*own_rows\.py:8"):
        samples.load(0)
    with pytest.raises(BadInput, match="missing 1 required positional argument: 'count'"):
        opened(factory=f"{tmp_path}/own_rows.py:Rows")


def test_a_torchvision_dataset_by_name_and_split(tmp_path):
    with pytest.raises(BadInput, match=r"dataset\.kwargs\.download=true"):
        opened(name="MNIST", root=tmp_path)
    raw = tmp_path / "MNIST" / "raw"
    raw.mkdir(parents=True)
    for split, labels in {"train": [1], "t10k": [7, 2]}.items():
        count = len(labels)
        (raw / f"{split}-images-idx3-ubyte").write_bytes(struct.pack(">4I", 2051, count, 28, 28) + bytes(784 * count))
        (raw / f"{split}-labels-idx1-ubyte").write_bytes(struct.pack(">2I", 2049, count) + bytes(labels))
    samples = opened(nn.Conv2d(1, 1, 3), name="mnist", root=tmp_path, split="test", preprocess={"size": 28})
    assert [(sample.label, sample.args[0].shape) for sample in loaded(samples)] == [(7, (1, 28, 28)), (2, (1, 28, 28))]
    assert samples.class_names[7] == "7 - seven"


def test_prefetching_stays_within_its_bound_and_ends_its_threads():
    drawn = []
    indices = (drawn.append(index) or index for index in range(100))
    stream = load_samples(opened(supplied=torch.zeros(100, 2)), indices, workers=3, ahead=4)
    assert [next(stream).index for _ in range(10)] == list(range(10))
    assert len(drawn) == 14
    stream.close()
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("hookrun-load")]


class Noted(torch.utils.data.Dataset):
    """Each item holds a random number, and whether another process made it. Those from `fussy` on fail in one."""

    def __init__(self, count, fussy=None):
        self.count, self.fussy, self.home = count, fussy or count, os.getpid()

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        is_away = os.getpid() != self.home
        assert not is_away or index < self.fussy
        return torch.tensor([index, torch.rand(()), is_away])


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks safely")
@pytest.mark.parametrize(("count", "workers", "away"), [(130, "auto", 130), (12, 2, 12), (12, 2, 5), (12, "auto", 0)])
def test_a_users_dataset_loads_in_processes_with_the_same_values(record, count, workers, away):
    model, keys = torch.nn.Sequential(torch.nn.Identity()), {"layers": ["0"], "hook": "forward"}
    ours, plain = (record(model, Noted(count, away), workers=n, **keys)["0"].activation[:] for n in (workers, 0))
    assert (ours[:, :2] == plain[:, :2]).all() and len({*ours[:, 1]}) == count
    assert ours[:, 2].tolist() == [1] * away + [0] * (count - away) and not plain[:, 2].any()
