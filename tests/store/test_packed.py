"""Arrays with a row for each token, and serving rows to torch."""

import h5py
import numpy as np
import pytest
import torch
from store_helpers import ACTIVATION, GRADIENT, chunk, pass_record, run_record, sample_key, write_file
from torch.utils.data import DataLoader

from hookrun.common.records import Chunk, Column, Key, Packing
from hookrun.store import open_results

LENGTHS = [3, 1, 5, 2, 4, 2]
ROWS = [np.random.default_rng(index).normal(size=(length, 2)).astype("f4") for index, length in enumerate(LENGTHS)]
KEPT = [0, 1, 2, 4, 5]


def batch(indices, packed=True, gradient=True):
    counts = np.array([LENGTHS[index] for index in indices])
    real = np.arange(counts.max()) < counts[:, None]
    values = np.zeros((*real.shape, 2), "f4")
    values[real] = np.concatenate([ROWS[index] for index in indices])
    first, second = (Packing("token", axis, real) if packed else None for axis in (0, 1))
    columns = {
        sample_key("mask"): Column(real, ("token",)),
        sample_key("label"): np.array(indices) * 10,
        sample_key("tokens"): Column(values[..., 0].astype(str).astype(object), ("token",), packing=first),
        ACTIVATION: Column(values, ("token", "feature"), packing=first),
    }
    if packed:
        columns[sample_key("token_count")] = counts
        columns[Key("", 0, "sample", "tokens")] = Column(np.zeros(real.shape, "i4"), ("token",), packing=first)
    if gradient:
        columns[GRADIENT] = Column(values.swapaxes(1, 2), ("feature", "token"), packing=second)
    return chunk(indices, columns)


def write(path, packed=True, compression="none"):
    """Out of order, with a sample left out, and a tensor that one batch lacks."""
    first = [batch([5, 1], packed, gradient=False), Chunk([], {}, unreadable={3: ("x", "it is broken")})]
    record = pass_record(6, [run_record(compression=compression)])
    return write_file(path / "results.h5", record, first, [batch([4, 0], packed), batch([2], packed)])


@pytest.mark.parametrize("compression", ["none", "gzip"])
def test_tokens_lie_in_the_samples_order_without_padding(tmp_path, compression):
    with open_results(write(tmp_path, compression=compression)) as results:
        layer, flat = results["conv"], np.concatenate([ROWS[index] for index in KEPT])
        assert (layer.activation.axes, layer.activation.samples) == (("token", "feature"), 5)
        np.testing.assert_array_equal(layer.activation, flat)
        np.testing.assert_array_equal(results.samples.tokens, flat[:, 0].astype(str))
        np.testing.assert_array_equal(results.tokens.sample, np.repeat(range(5), [LENGTHS[i] for i in KEPT]))
        for row, index in enumerate(KEPT):
            np.testing.assert_array_equal(layer.activation.row(row), ROWS[index])
            np.testing.assert_array_equal(layer.gradient.row(row), ROWS[index].T * (1 if index % 2 == 0 else np.nan))
        assert layer.fired[:].tolist() == [True, False, True, True, False]
        assert "mask" not in results.samples and list(results.damaged_rows()) == []
        assert list(map(len, results.samples.to_pandas().tokens)) == [3, 1, 5, 4, 2]


def test_a_changed_token_fails_its_samples_checksum(tmp_path):
    with h5py.File(path := write(tmp_path), "r+") as file:
        assert file.attrs["format_version"] == 2
        file["runs/0/layers/conv/activation"][4, 1] += 1
    with open_results(path) as results:
        assert list(results.damaged_rows()) == [("runs/0/layers/conv/activation", 2)]


def test_xarray_reads_packed_arrays(tmp_path):
    xarray = pytest.importorskip("xarray")
    with xarray.open_dataset(path := write(tmp_path), engine="h5netcdf", group="runs/0/layers/conv") as layer:
        assert layer.activation.sizes == {"token": 15, "feature": 2}
    with open_results(path) as results:
        some = results["conv"].activation.to_xarray([3, 1])
        np.testing.assert_array_equal(some, np.concatenate([ROWS[4], ROWS[1]]))
        assert some.token_sample.values.tolist() == ["id-4"] * 4 + ["id-1"]


def test_padded_rows_come_with_their_mask(tmp_path):
    with open_results(write(tmp_path, packed=False)) as results:
        dataset = results["conv"].activation.to_torch(labels=True, mask=True)
        values, mask, labels = next(iter(DataLoader(dataset, batch_size=5)))
    np.testing.assert_array_equal(values[mask], np.concatenate([ROWS[index] for index in KEPT]))
    assert labels.tolist() == [0, 10, 20, 40, 50]


@pytest.mark.parametrize("buffer_bytes", [1, 48, 1 << 20])
def test_shuffling_serves_each_token_once_with_its_label(tmp_path, buffer_bytes):
    true = {(*token, 10 * index) for index in KEPT for token in ROWS[index].tolist()}
    with open_results(write(tmp_path)) as results:
        dataset = results["conv"].activation.to_torch(labels=True)
        orders = [list(dataset.shuffled(4, seed=seed, buffer_bytes=buffer_bytes)) for seed in (0, 0, 1)]
        for batches in (*orders, list(DataLoader(dataset, batch_size=4, shuffle=True))):
            assert [len(values) for values, _ in batches] == [4, 4, 4, 3]
            assert {(*v.tolist(), int(label)) for each in batches for v, label in zip(*each, strict=True)} == true
    assert [torch.equal(orders[0][0][0], other[0][0]) for other in orders[1:]] == [True, False]
