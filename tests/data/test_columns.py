"""A table's other columns, and the choice of samples by them."""

import json

import numpy as np
import pytest
import torch
from intake import loaded, opened, save_pictures
from torch import nn

from hookrun.errors import BadInput

TABLE = """path,label,split,age,weight,zip,seen,answer,prediction,other,a/b
a.png,cat,train,30,1.5,007,true," Paris",x,b.png,1
b.png,dog,test,41,,120,false,Rome,y,a.png,2
c.png,cat,test,52,2.5,310,True,Oslo,z,a.png,3
d.png,cat,test,63,NA,410,false,Bern,w,gone.png,4
"""
SMALL = {"preprocess": {"size": 8, "resize": 8}}


@pytest.fixture
def table(tmp_path):
    save_pictures(tmp_path, "a.png", "b.png", "c.png", "d.png")
    (tmp_path / "t.csv").write_text(TABLE)
    return tmp_path / "t.csv"


def test_columns_are_stored_with_their_types_and_reach_a_target(table, record):
    model = nn.Sequential(nn.Flatten(), nn.Linear(192, 2))
    keys = {"dataset.path": table, "preprocess.size": 8, "layers": "1", "batch_size": 3}
    results = record(model, target=lambda output, batch: output[:, 0] * batch["age"], **keys)
    samples = results.samples
    assert results["1"].gradient[:, 0].tolist() == samples.age[:].tolist() == [30, 41, 52, 63]
    np.testing.assert_equal(samples.weight[:], [1.5, np.nan, 2.5, np.nan])
    assert (samples.age.dtype, samples.seen[:].tolist()) == (np.int64, [True, False, True, False])
    assert (samples.zip[0], samples.answer[0], samples.split[1], samples.a_b[3]) == ("007", " Paris", "test", 4)
    assert (list(samples.column_prediction), samples.prediction.dtype) == (["x", "y", "z", "w"], np.int64)


@pytest.mark.parametrize(
    ("keys", "ids"),
    [
        ({"where": "split=='test'"}, "bcd"),
        ({"where": "split==test and age>50", "limit": 1}, "c"),
        ({"where": "label!='cat'"}, "b"),
        ({"where": "path=='d.png'"}, "d"),
        ({"pick": "per_class", "limit": 3}, "abc"),
        ({"pick": "per_class", "limit": 2, "where": "age>50"}, "cd"),
    ],
)
def test_chosen_samples_keep_their_labels_and_columns(table, keys, ids):
    everything = {sample.id: sample for sample in loaded(opened(path=table, **SMALL))}
    samples = opened(path=table, **keys, **SMALL)
    assert [(sample.index, sample.id[0]) for sample in loaded(samples)] == list(enumerate(ids))
    for sample in loaded(samples):
        same = everything[sample.id]
        assert sample.label == same.label == samples.labels[sample.index]
        assert sample.extras["age"] == same.extras["age"] == samples.stored_columns([sample.index])["age"]
        assert torch.equal(sample.args[0], same.args[0])


def test_a_random_pick_follows_the_seed_and_keeps_the_order():
    def picked(seed):
        return [int(s.id) for s in loaded(opened(None, torch.zeros(100, 2), pick="random", limit=10, seed=seed))]

    assert picked(0) == picked(0) == sorted(set(picked(0))) != picked(1)
    assert len(picked(0)) == 10 and max(picked(0)) > 50


def test_arrays_and_items_are_chosen_by_their_fields():
    arrays = {"x": np.zeros((4, 2)), "y": np.array([0, 0, 0, 1]), "site": np.array(["p", "q", "p", "q"])}
    items = [{name: array[row] for name, array in arrays.items()} for row in range(4)]
    for data in (arrays, items):
        assert [s.id for s in loaded(opened(None, data, where="site=='q'"))] == ["1", "3"]
        assert [s.id for s in loaded(opened(None, data, pick="per_class", limit=2))] == ["0", "3"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"where": "spilt=='test'"}, "no column spilt. Did you mean split"),
        ({"where": "age>100"}, "none of the 4 samples"),
        ({"where": "__import__('os').getcwd()"}, "is no comparison"),
        ({"pick": "random"}, "Set dataset.limit"),
        ({"pick": "per_class", "limit": 2, "label_column": "none"}, "needs labels"),
        ({"window": 8}, "dataset.window has no effect"),
    ],
)
def test_a_choice_that_cannot_work_is_refused(table, keys, message):
    with pytest.raises(BadInput, match=message):
        opened(path=table, **keys)


def test_a_partner_is_the_row_with_another_input(table):
    whole, samples = opened(path=table, **SMALL), opened(path=table, where="age>40", **SMALL)
    partner = samples.partner(samples.load(1), "other")
    assert (partner.index, partner.id, partner.extras["age"]) == (1, "c.png", 52)
    assert torch.equal(partner.args[0], whole.load(0).args[0])
    with pytest.raises(BadInput, match=r"gone\.png.*line 5"):
        samples.partner(samples.load(2), "other")
    with pytest.raises(BadInput, match=r"no column 'othr'\. Did you mean other"):
        samples.partner(samples.load(0), "othr")


def test_a_random_transform_gives_a_partner_the_same_values_each_time(table, tmp_path):
    (tmp_path / "noisy.py").write_text("import torch\ndef transform(image):\n    return torch.rand(3)\n")
    samples = opened(path=table, preprocess={"factory": f"{tmp_path}/noisy.py:transform"})
    first, again = (samples.partner(samples.load(1), "other").args[0] for _ in range(2))
    assert torch.equal(first, again)


def test_a_target_reads_a_column_of_the_chosen_samples(tmp_path, record):
    x, model = torch.randn(4, 3), nn.Linear(3, 4)
    np.savez(tmp_path / "t.npz", x=x, answer=[3, 2, 0, 1])
    results = record(model, {"path": str(tmp_path / "t.npz"), "where": "answer<3"}, target="logit(answer)", hook="none")
    np.testing.assert_allclose(results.samples.target[:], model(x).detach()[[1, 2, 3], [2, 0, 1]], atol=1e-6)


def test_a_changed_column_is_other_data(tmp_path):
    save_pictures(tmp_path, "a.png")
    prints = set()
    for answer in ("x", "y", "x"):
        (tmp_path / "t.jsonl").write_text(json.dumps({"path": "a.png", "answer": answer}))
        prints.add(opened(path=tmp_path / "t.jsonl").fingerprint())
    assert len(prints) == 2


def test_a_number_that_could_be_read_two_ways_stays_text(tmp_path):
    save_pictures(tmp_path, "a.png")
    (tmp_path / "t.csv").write_text("path;count;share\na.png;1.200;1.25\n")
    assert opened(path=tmp_path / "t.csv").stored_columns([0]) == {"count": ["1.200"], "share": [1.25]}
