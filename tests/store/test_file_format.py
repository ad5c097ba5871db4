"""What the merge makes of chunks, read back with plain h5py and xarray."""

import hashlib
import json
import zlib

import h5py
import numpy as np
import pytest
from store_helpers import ACTIVATION, GRADIENT, chunk, pass_record, run_record, sample_key, write_file

from hookrun.common.causes import Finding
from hookrun.common.records import Chunk, Column, Key, RunRecord


def report(file):
    columns = {name: data.asstr()[:] if data.dtype == object else data[:] for name, data in file["report"].items()}
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


@pytest.mark.parametrize("seed", range(40))
def test_any_chunks_in_any_order_give_the_rows_that_went_in(tmp_path, seed):
    rng = np.random.default_rng(seed)
    count = int(rng.integers(1, 30))
    dtypes = [["f4"], ["f2", "f4"], ["i8"], ["?"], ["f8"]][seed % 5]
    is_ragged, is_partial, has_unreadable = rng.random(3) < 0.4
    rows, chunks, left_out = {}, [], []
    for indices in np.split(np.arange(count), np.unique(rng.integers(1, count + 1, 8))[:-1]):
        indices = indices.tolist()
        unreadable = {i: (f"id-{i}", "broken") for i in indices if has_unreadable and i and rng.random() < 0.3}
        left_out += unreadable
        kept = [index for index in indices if index not in unreadable]
        shape = rng.integers(0, 4, rng.integers(1, 3)).tolist() if is_ragged else [2, 3]
        values = (rng.normal(size=(len(kept), *shape)) * 9).astype(rng.choice(dtypes))
        is_absent = is_partial and 0 not in indices and rng.random() < 0.5
        rows |= {index: None if is_absent else row for index, row in zip(kept, values, strict=True)}
        chunks.append(chunk(kept, {} if is_absent else {ACTIVATION: values}, unreadable=unreadable))
    shuffled = [chunks[i] for i in rng.permutation(len(chunks))]
    record = pass_record(count, [run_record(compression="gzip" if seed % 2 else "none")])
    path = write_file(tmp_path / "r.h5", record, shuffled[::2], shuffled[1::2])

    with h5py.File(path) as file:
        run = file["runs/0"]
        group, stored = run["layers/conv"], run["layers/conv/activation"][:]
        assert run["samples/id"].asstr()[:].tolist() == [f"id-{index}" for index in rows]
        assert (run["unreadable/index"][:].tolist() if "unreadable" in run else []) == left_out
        fired = [row is not None for row in rows.values()]
        assert ("fired" in group) == (not all(fired))
        assert all(fired) or group["fired"][:].tolist() == fired
        for number, row in enumerate(rows.values()):
            assert zlib.crc32(stored[number].tobytes()) == run["checksums/layers/conv/activation"][number]
            if row is None:
                assert np.isnan(stored[number]).all()
                continue
            row = row.reshape((1,) * (stored.ndim - 1 - row.ndim) + row.shape)
            size = group["activation_shape"][number] if "activation_shape" in group else stored.shape[1:]
            assert tuple(size) == row.shape
            padding = [(0, full - real) for full, real in zip(stored.shape[1:], row.shape, strict=True)]
            np.testing.assert_array_equal(stored[number], np.pad(row, padding))
        assert report(file)[0]["samples_fired"] == sum(fired)
        assert report(file)[0]["samples"] == len(rows)


@pytest.fixture
def varied(tmp_path):
    """Two runs that share a layer, with one array of every sort."""
    rng = np.random.default_rng(0)
    runs = [
        run_record(0, layers={"a/b": "conv", "alias": "conv"}, kinds=("activation", "input", "gradcam", "saliency")),
        run_record(1, overrides=("hook=tensor", "seed=1"), layers={"conv": "conv", "relu": "relu"}),
    ]

    def columns(indices, length):
        count = len(indices)
        found = {
            ACTIVATION: Column(rng.normal(size=(count, length, 4)).astype("f2"), ("token", "channel")),
            GRADIENT: Column(rng.normal(size=(count, length, 4)).astype("f4"), ("token", "channel")),
            Key("conv", 0, "input"): Column(np.ones((count, 5, 5), "f4"), ("channel", "channel")),
            Key("conv", 0, "gradcam"): Column(np.ones((count, 2, 2), "f4"), attrs={"input_size": (8, 8)}),
            Key("conv", 0, "gradcam.deletion", "metrics"): np.ones(count),
            Key("", 0, "saliency", "attributions"): np.ones((count, 3, 3)),
            Key("relu", 0, "activation.0"): np.zeros((count, length)),
            sample_key("mask"): Column(np.ones((count, length), bool), ("token",)),
            sample_key("tokens"): Column(np.full((count, length), "é", object), ("token",)),
            sample_key("label"): np.array(indices) % 2,
        }
        if 0 in indices:
            found[Key("relu", 1, "activation")] = np.zeros((count, 2))
            found[Key("", 0, "image", "previews")] = np.full((count, 4, 4, 3), 7, "u1")
        return chunk(indices, found)

    return write_file(tmp_path / "r.h5", pass_record(5, runs), [columns([0, 1], 2), columns([2, 3, 4], 3)])


def test_each_run_has_what_it_asked_for_and_shares_it(varied):
    with h5py.File(varied) as file:
        assert dict(file.attrs) == {"format": "hookrun", "format_version": 1}
        first, second = file["runs/0"], file["runs/1"]
        assert list(first["layers"]) == ["a%2Fb", "alias"]
        assert list(second["layers"]) == ["conv", "relu@0", "relu@1"]
        assert first["layers/alias/activation"] == second["layers/conv/activation"]
        assert "gradient" not in first["layers/alias"]
        assert "attributions" not in second
        assert first["metrics/alias/gradcam.deletion"].shape == (5,)
        assert first["layers/alias/gradcam"].attrs["input_size"].tolist() == [8, 8]
        assert first["previews/image"].shape == (2, 4, 4, 3)
        assert second.attrs["overrides"].tolist() == ["hook=tensor", "seed=1"]
        digests = "".join(f"digest-{index}\n" for index in range(5))
        assert json.loads(first["provenance"][()])["samples_digest"] == hashlib.sha256(digests.encode()).hexdigest()


def test_sequences_rely_on_the_mask_and_other_tensors_get_their_sizes(varied):
    with h5py.File(varied) as file:
        run = file["runs/1"]
        assert run["samples/mask"][:].sum(axis=1).tolist() == [2, 2, 3, 3, 3]
        assert run["samples/tokens"].asstr()[0].tolist() == ["é", "é", ""]
        assert "activation_shape" not in run["layers/conv"]
        assert run["layers/relu@0/activation_shape"][:, 0].tolist() == [2, 2, 3, 3, 3]


def test_xarray_opens_every_group_with_named_axes(varied):
    xarray = pytest.importorskip("xarray")
    with xarray.open_datatree(varied, engine="h5netcdf") as tree:
        tree.load()
        layer = tree["runs/0/layers/alias"]
        assert layer["activation"].dims == ("sample", "token", "channel")
        assert layer["input"].dims == ("sample", "channel_2", "channel_3")
        assert tree["runs/1/samples/mask"].values.sum() == 13
        assert tree["runs/1/layers/relu@1/fired"].values.tolist() == [True, True, False, False, False]
    with xarray.open_dataset(varied, engine="h5netcdf", group="runs/1/layers/conv") as layer, h5py.File(varied) as file:
        np.testing.assert_array_equal(layer["gradient"], file["runs/1/layers/conv/gradient"])


@pytest.mark.parametrize("skipped", [None, "gradient.0", "activation.0"])
def test_bare_names_lead_to_the_same_first_path_or_nowhere(tmp_path, skipped):
    names = [name for name in ("activation.0", "activation.1", "gradient.0", "gradient.1") if name != skipped]
    columns = {Key("conv", 0, name): np.ones((1, 2)) for name in names}
    findings = {Key("conv", 0, skipped): [Finding("unused_output", "", skips=True)]} if skipped else {}
    with h5py.File(write_file(tmp_path / "r.h5", pass_record(1, findings=findings), [chunk([0], columns)])) as file:
        group = file["runs/0/layers/conv"]
        for kind in ("activation", "gradient"):
            assert group.get(kind) == group.get(f"{kind}.0")


def test_the_report_holds_what_was_foreseen_and_what_was_seen(tmp_path):
    foreseen = {Key("fc", 0, "activation"): [Finding("never_called", "Never.", "layers=x", skips=True)]}
    seen = {ACTIVATION: [Finding("float16_range", "Kept as float32.")]}
    values = np.array([[1.0], [np.inf]])
    chunks = [chunk([0, 1], {ACTIVATION: values, GRADIENT: np.zeros((2, 1))}, findings=seen)]
    record = pass_record(2, [run_record(layers={"conv": "conv", "fc": "fc"})], foreseen)
    with h5py.File(write_file(tmp_path / "r.h5", record, chunks)) as file:
        assert [(row["layer"], row["status"], row["cause"]) for row in report(file)] == [
            ("conv", "fired", "float16_range,not_finite"),
            ("conv", "fired", "zero_gradient"),
            ("fc", "skipped", "never_called"),
        ]
        assert "fc" not in file["runs/0/layers"]


def test_runs_keep_their_own_form_of_a_tensor(tmp_path):
    runs = [run_record(0, variant="full"), run_record(1, variant="mean", compression="gzip")]
    values = np.arange(6.0).reshape(2, 3)
    columns = {ACTIVATION._replace(variant="full"): values, ACTIVATION._replace(variant="mean"): values.mean(1)}
    with h5py.File(write_file(tmp_path / "r.h5", pass_record(2, runs), [chunk([0, 1], columns)])) as file:
        full, mean = (file[f"runs/{index}/layers/conv/activation"] for index in (0, 1))
        assert (full.shape, full.compression) == ((2, 3), None)
        assert (mean[:].tolist(), mean.compression) == ([1, 4], "gzip")


def test_an_attribute_that_differs_by_sample_is_left_out(tmp_path):
    maps = [Column(np.ones((1, 2)), attrs={"input_size": (size, 8), "prefix_tokens": 1}) for size in (8, 9)]
    chunks = [chunk([index], {ACTIVATION: column}) for index, column in enumerate(maps)]
    with h5py.File(write_file(tmp_path / "r.h5", pass_record(2), chunks)) as file:
        attrs = file["runs/0/layers/conv/activation"].attrs
        assert ("input_size" in attrs, attrs["prefix_tokens"]) == (False, 1)


def test_text_that_hdf5_cannot_hold_is_escaped(tmp_path):
    ids = Column(np.array(["caf\udce9.jpg", "a\0b"], object))
    columns = {sample_key("id"): ids, sample_key("digest"): ids}
    with h5py.File(write_file(tmp_path / "r.h5", pass_record(2), [Chunk([0, 1], columns)])) as file:
        assert file["runs/0/samples/id"].asstr()[:].tolist() == ["caf\\udce9.jpg", "a\\x00b"]


def test_the_same_rows_give_the_same_bytes(tmp_path):
    chunks = [chunk([0, 1], {ACTIVATION: np.arange(4.0).reshape(2, 2)})]
    first, second = (write_file(tmp_path / name, pass_record(2), chunks) for name in "ab")
    assert first.read_bytes() == second.read_bytes()


def test_a_file_with_more_metadata_than_hdf5_caches_opens_whole(tmp_path):
    count = 40_000
    values = np.arange(count * 2, dtype=np.float32).reshape(count, 2)
    chunks = [
        chunk(
            range(start, start + 2000),
            {ACTIVATION: values[start : start + 2000], GRADIENT: -values[start : start + 2000]},
        )
        for start in range(0, count, 2000)
    ]
    for each in chunks:
        each.columns[sample_key("digest")].values += "0" * 60
    with h5py.File(write_file(tmp_path / "large.h5", pass_record(count), chunks)) as file:
        file.visititems(lambda _, item: None if isinstance(item, h5py.Group) else item[()] is None or None)
        assert set(file) == {"report", "runs"}
        assert np.array_equal(file["runs/0/layers/conv/gradient"], -values)


def test_the_overhead_of_a_layer_does_not_grow_with_their_number(tmp_path):
    sizes = []
    for count in (40, 320):
        layers = {f"l{number}": f"l{number}" for number in range(count)}
        columns = {Key(layer, 0, "activation"): np.ones(2, np.float32) for layer in layers}
        path = write_file(
            tmp_path / f"{count}.h5", pass_record(2, [run_record(layers=layers)]), [chunk([0, 1], columns)]
        )
        sizes.append(path.stat().st_size / count)
    assert sizes[1] < sizes[0]
    with h5py.File(path) as file:
        assert h5py.h5ds.is_attached(file["runs/0/layers/l319/activation"].id, file["runs/0/sample"].id, 0)


def test_no_run_is_asked_about_the_columns_of_another(tmp_path, monkeypatch):
    asked, wants = [], RunRecord.wants
    monkeypatch.setattr(RunRecord, "wants", lambda run, key: asked.append(key) or wants(run, key))
    runs = [run_record(index, variant=f"form v{index}") for index in range(50)]
    columns = {Key("", 0, "target", "samples", run.variant): np.full(2, run.index) for run in runs}
    with h5py.File(write_file(tmp_path / "a.h5", pass_record(2, runs), [chunk([0, 1], columns)])) as file:
        assert [file[f"runs/{index}/samples/target"][0] for index in range(50)] == list(range(50))
    assert len(asked) < 5 * len(runs)
