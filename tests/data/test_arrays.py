import h5py
import numpy as np
import pytest
import torch
from intake import build, loaded, opened
from safetensors.numpy import save_file
from torch import nn

from hookrun.data.arrays import read_arrays
from hookrun.errors import BadInput
from hookrun.tensors.inputs import collate

X = np.arange(24, dtype="float32").reshape(3, 4, 2)
Y = np.array([2, 0, 1])


class TwoInputs(nn.Module):
    def forward(self, x, y, attention_mask=None):
        return x


def save_hdf5(path):
    with h5py.File(path, "w") as file:
        file["x"], file["labels"] = X.astype(">f4"), Y[:, None]


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("a.npz", lambda path: np.savez(path, X=X, y=Y.astype(float), rate=50)),
        ("a.npz", lambda path: np.savez(path, label=Y, series=np.asfortranarray(X))),
        ("a.npz", lambda path: np.savez_compressed(path, x=X, y=np.array(["c", "a", "b"]), time=np.arange(4))),
        ("a.pt", lambda path: torch.save({"data": torch.tensor(X), "targets": Y.tolist()}, path)),
        ("a.pt", lambda path: torch.save((torch.tensor(X), torch.tensor(Y)), path)),
        ("a.pt", lambda path: torch.save([torch.tensor(X), torch.tensor(Y)], path)),
        ("a.safetensors", lambda path: save_file({"x": X, "y": Y}, path)),
        ("a.h5", save_hdf5),
    ],
)
def test_each_format_gives_the_same_batch(tmp_path, name, save):
    save(tmp_path / name)
    samples = opened(path=tmp_path / name)
    batch = collate(loaded(samples))
    assert torch.equal(*batch.inputs, torch.tensor(X))
    assert batch.labels.tolist() == samples.labels == [2, 0, 1]
    assert samples.identify(2) == ("2", 1, batch.samples[2].digest)


def test_large_files_are_mapped_and_not_read(tmp_path):
    np.save(tmp_path / "a.npy", X)
    np.savez(tmp_path / "a.npz", y=Y, x=X)
    assert isinstance(read_arrays(tmp_path / "a.npy"), np.memmap)
    assert isinstance(read_arrays(tmp_path / "a.npz")["x"], np.memmap)
    assert opened(path=tmp_path / "a.npy", limit=2).load(1).args[0].tolist() == X[1].tolist()


def test_a_dict_goes_as_the_keywords_that_forward_takes(caplog):
    mask = np.tril(np.ones((3, 4), int))
    arrays = {"x": X, "y": -X, "attention_mask": mask, "label": Y, "id": np.array(["p", "q", "p"]), "age": Y * 10}
    batch = collate(loaded(opened(TwoInputs(), arrays)))
    assert list(batch.kwargs) == ["x", "y", "attention_mask"]
    assert torch.equal(batch.kwargs["y"], torch.tensor(-X))
    assert batch.mask.tolist() == mask.astype(bool).tolist()
    assert [(s.id, s.label, int(s.extras["age"])) for s in batch.samples] == [("p", 2, 20), ("q", 0, 0), ("p#2", 1, 10)]
    assert "does not take 'age'" in caplog.text


def test_one_array_can_be_chosen_among_several():
    arrays = {"x_train": X[:2], "x_test": X, "y_test": Y, "classes": np.array(["a", "b", "c"])}
    with pytest.raises(BadInput, match=r"x_train, x_test.*dataset\.input_column"):
        opened(supplied=arrays)
    samples = opened(supplied=arrays, input_column="x_test", label_column="y_test")
    assert (samples.labels, samples.class_names) == ([2, 0, 1], ["a", "b", "c"])


@pytest.mark.parametrize("y", [Y + 0.5, np.eye(3)])
def test_values_that_are_no_classes_are_kept_for_a_target_function(y, caplog):
    sample = opened(supplied={"x": X, "y": y}).load(1)
    assert (sample.label, sample.extras["y"].tolist()) == (None, y[1].tolist())
    assert "no labels" in caplog.text


def test_only_a_factory_preprocesses_arrays():
    supplied = torch.tensor(X)
    samples = opened(supplied=supplied, preprocess={"factory": "torch:neg_"})
    assert torch.equal(samples.load(1).args[0], -supplied[1])
    assert supplied.tolist() == X.tolist()
    with pytest.raises(BadInput, match=r"preprocess\.mean has no effect"):
        opened(supplied=X, preprocess={"mean": 0.5})


def test_one_changed_value_changes_the_fingerprint():
    changed = X.copy()
    changed[1, 2, 0] += 1
    assert opened(supplied=X).fingerprint() == opened(supplied=torch.tensor(X)).fingerprint()
    assert opened(supplied=X).fingerprint() != opened(supplied=changed).fingerprint()


@pytest.mark.parametrize(
    ("name", "save", "message"),
    [
        ("a.npz", lambda path: np.savez(path, x=X, y=Y[:2]), "x has 3, y has 2"),
        ("a.npz", lambda path: np.savez(path, x=np.array([X, None], dtype=object)), "Python objects"),
        ("a.npy", lambda path: np.save(path, np.array([X, None], dtype=object)), "Python objects"),
        ("a.npy", lambda path: np.save(path, X[:0]), "no array with samples"),
        ("a.npy", lambda path: np.save(path, 3.0), "no array with samples"),
        ("a.npz", lambda path: path.write_text("x,y"), "damaged"),
        ("a.h5", lambda path: path.write_text("x,y"), "damaged"),
    ],
)
def test_bad_files_are_refused(tmp_path, name, save, message):
    save(tmp_path / name)
    with pytest.raises(BadInput, match=message):
        opened(path=tmp_path / name)


def test_synthetic_samples_depend_on_seed_and_index_alone():
    few, many, other = opened(shape=[2, 3], limit=4), opened(shape=[2, 3], limit=40), opened(shape=[2, 3], seed=1)
    assert (len(few), len(many), len(other)) == (4, 40, 16)
    assert torch.equal(few.load(3).args[0], many.load(3).args[0])
    assert len({few.load(3).digest, few.load(2).digest, other.load(3).digest, other.load(2).digest}) == 4


def test_the_encoder_gives_a_padded_sequence_the_logits_that_it_gets_alone():
    subject = build("transformer_encoder")
    module, samples = subject.module.eval(), loaded(opened(subject))
    batch = collate(samples)
    assert len(set(batch.mask.sum(1).tolist())) > 1
    alone = torch.cat([module(sample.kwargs["x"][None]) for sample in samples])
    torch.testing.assert_close(module(**batch.kwargs), alone)
