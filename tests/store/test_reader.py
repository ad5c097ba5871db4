import pickle
import subprocess
import sys

import h5py
import numpy as np
import pytest
from store_helpers import ACTIVATION, GRADIENT, chunk, pass_record, run_record, sample_key, write_file

from hookrun.common.causes import Finding
from hookrun.common.records import Column, Key
from hookrun.errors import BadInput
from hookrun.report.sizes import sizes_by_depth
from hookrun.store import NotStored, open_results

VALUES = np.random.default_rng(0).normal(size=(6, 3, 4, 5)).astype("f4")
MAPS = VALUES[:, 0]


def write(path, runs):
    columns = {
        ACTIVATION: Column(VALUES, ("channel", "height", "width")),
        Key("conv", 0, "gradcam"): Column(MAPS, ("height", "width"), attrs={"input_size": (9, 20)}),
        Key("blocks.0", 0, "activation"): Column(
            VALUES[:, 0, 0], ("token",), attrs={"grid": (2, 2), "prefix_tokens": 1}
        ),
        Key("blocks.1", 0, "activation"): VALUES[:, 0],
        Key("blocks.1", 1, "activation"): VALUES[:, 1],
        sample_key("label"): np.arange(6) % 2,
    }
    findings = {GRADIENT: [Finding("detached", "It is detached.", "modes.force_grad=true", skips=True)]}
    return write_file(path, pass_record(6, runs, findings), [chunk(range(6), columns)])


@pytest.fixture
def single(tmp_path):
    layers = {name: name for name in ("conv", "blocks.0", "blocks.1")}
    return write(tmp_path / "r.h5", [run_record(layers=layers, kinds=("activation", "gradient", "gradcam"))])


@pytest.fixture
def sweep(tmp_path):
    runs = [
        run_record(0, overrides=("layers=[conv]", "modes.eval=true", "+seed=0")),
        run_record(1, overrides=("layers=[conv]", "modes.eval=false", "+seed=0")),
        run_record(2, overrides=("layers='blocks.0'", "modes.eval=true", "+seed=0"), layers={"blocks.0": "blocks.0"}),
    ]
    return write(tmp_path / "r.h5", runs)


INDICES = np.s_[
    ...,
    2,
    -1,
    1:4,
    ::-2,
    (),
    [4, 0, 4],
    [],
    np.arange(6) % 2 == 0,
    VALUES > 0,
    (1, ..., 2),
    (..., [3, 1]),
    (None, 0),
    (slice(1, 5), [2, 0]),
    ([0, 1], slice(None), [3, 2]),
    (1, slice(None), [3, 2]),
    np.array([[0, 1], [5, 0]]),
]


def test_slices_are_numpys(single):
    with open_results(single) as results:
        array = results["conv"].activation
        for index in INDICES:
            np.testing.assert_array_equal(array[index], VALUES[index], strict=True, err_msg=str(index))
        np.testing.assert_array_equal(np.asarray(array), VALUES)
        assert array.axes == ("sample", "channel", "height", "width")
        assert results.samples.id[[1, 0]].tolist() == ["id-1", "id-0"]
        with pytest.raises(IndexError):
            array[6]


def test_layers_are_found_by_pattern(single):
    results = open_results(single)
    assert list(results.layers("blocks.*")) == ["blocks.0", "blocks.1@0", "blocks.1@1"]
    assert list(results.layers("blocks.1@1")) == ["blocks.1@1"]
    assert list(results["conv"]) == ["activation", "gradcam"]


def test_runs_are_chosen_by_index_or_overrides(sweep):
    results = open_results(sweep)
    assert results.run(1).index == results.run("modes.eval=false").index == 1
    assert results.run(layers="blocks.0", seed=0).index == results.run(-1).index == 2
    assert [run.index for run in results.select(**{"modes.eval": True})] == [0, 2]
    assert results["blocks.0"].activation.shape == (6, 5)
    with pytest.raises(NotStored, match=r"2 runs .*0: layers=\[conv\] modes.eval=true"):
        results["conv"]


def test_patterns_that_can_be_read_once_reach_every_run(sweep):
    with open_results(sweep) as results:
        assert list(results.layers(iter(["blocks.*"]))) == ["blocks.0"]


def test_what_is_absent_raises_with_the_cause_or_the_nearest_name(single):
    results = open_results(single)
    with pytest.raises(NotStored, match=r"skipped \(detached\). It is detached. Fix: modes.force_grad=true"):
        results["conv"].gradient[0]
    with pytest.raises(KeyError, match="Did you mean activation"):
        results["conv"]["activations"]
    with pytest.raises(NotStored, match="Did you mean conv"):
        results["cnov"]
    with pytest.raises(NotStored, match=r"blocks\.1@0"):
        results["blocks.1"]
    assert "gradient" not in results["conv"]


def test_pandas_and_xarray_take_the_results(single):
    pandas, _ = pytest.importorskip("pandas"), pytest.importorskip("xarray")
    results = open_results(single)
    assert pandas.DataFrame(results.report).query("status == 'skipped'").tensor.tolist() == ["gradient"]
    layer = results["conv"].to_xarray()
    np.testing.assert_allclose(layer.activation.sel(sample="id-3").mean("channel"), VALUES[3].mean(0), rtol=1e-5)


def test_a_map_is_resized_as_torch_would(single):
    import torch

    def resized(values, size):
        return torch.nn.functional.interpolate(torch.tensor(values)[None, None], size, mode="bilinear")[0, 0]

    results = open_results(single)
    np.testing.assert_allclose(results["conv"].gradcam.at_input_size(2), resized(MAPS[2], (9, 20)), atol=1e-5)
    tokens = results["blocks.0"].activation.at_input_size(2, size=(4, 6))
    np.testing.assert_allclose(tokens, resized(VALUES[2, 0, 0, 1:].reshape(2, 2), (4, 6)), atol=1e-5)


def test_the_torch_dataset_works_with_workers(single):
    import torch

    dataset = open_results(single)["conv"].activation.to_torch(labels=True)
    assert dataset[1][1] == pickle.loads(pickle.dumps(dataset))[1][1] == 1
    batches = list(torch.utils.data.DataLoader(dataset, batch_size=2, num_workers=2))
    np.testing.assert_array_equal(torch.cat([values for values, _ in batches]), VALUES)


def test_reading_imports_no_torch(single):
    code = "import sys, hookrun.store as s; s.open_results(sys.argv[1])['conv'].gradcam.at_input_size(0)\n"
    subprocess.run([sys.executable, "-c", code + "assert 'torch' not in sys.modules", single], check=True)


def test_checksums_name_the_changed_row(sweep):
    with open_results(sweep) as results:
        assert list(results.damaged_rows()) == []
    with h5py.File(sweep, "r+") as file:
        file["runs/1/layers/conv/activation"][4, 0, 0, 0] += 1
        del file["runs/2/layers/blocks.0/activation"]
    gone = [("runs/2/layers/blocks.0/activation", row) for row in range(6)]
    assert list(open_results(sweep).damaged_rows()) == [("runs/0/layers/conv/activation", 4), *gone]


def test_files_that_are_not_results_get_a_clear_message(single, tmp_path):
    (tmp_path / "notes.txt").write_text("hello")
    (tmp_path / "cut.h5").write_bytes(single.read_bytes()[:5000])
    (tmp_path / "soon.h5.partial").mkdir()
    h5py.File(tmp_path / "other.h5", "w").close()
    with h5py.File(tmp_path / "hollow.h5", "w") as file:
        file.attrs.update(format="hookrun", format_version=1)
    with h5py.File(single, "r+") as file:
        file.attrs["format_version"] = 3
    messages = {
        "absent.h5": "no file",
        "": "is a folder",
        "notes.txt": "not HDF5",
        "cut.h5": "cut short",
        "soon.h5": "not finished",
        "other.h5": "did not write it",
        "hollow.h5": "is damaged",
        "r.h5": "Upgrade hookrun",
    }
    for name, message in messages.items():
        with pytest.raises(BadInput, match=message):
            open_results(tmp_path / name)


@pytest.mark.parametrize("kind", ["link", "storage", "virtual"])
def test_nothing_outside_the_file_is_read(single, tmp_path, kind):
    other, name = tmp_path / "other.h5", "runs/0/layers/conv/activation"
    with h5py.File(other, "w") as file:
        file["numbers"] = np.arange(6)
    with h5py.File(single, "r+") as file:
        del file[name]
        if kind == "link":
            file[name] = h5py.ExternalLink(other, "numbers")
        elif kind == "storage":
            file.create_dataset(name, (6,), "u1", external=[(str(other), 0, 6)])
        else:
            layout = h5py.VirtualLayout((6,), "i8")
            layout[:] = h5py.VirtualSource(other, "numbers", (6,))
            file.create_virtual_dataset(name, layout)
    with pytest.raises(BadInput, match="does not follow"):
        open_results(single)["conv"].activation[:]


@pytest.fixture
def early_blocks(hookrun_cli):
    """A sweep over the first two of three blocks, the later one first."""
    words = ["model=transformer_encoder", "model.kwargs.num_layers=3", "dataset.limit=2", "reduce=none,mean"]
    assert hookrun_cli("-m", *words, "layers=[encoder.layers.1.norm1,encoder.layers.0.*]", "output=a.h5").status == 0
    with open_results("a.h5") as results:
        yield results


def test_a_pattern_means_what_it_meant_in_the_model(early_blocks):
    run = early_blocks.runs[0]
    assert list(run.layers("encoder.layers.-1.norm1")) == []
    assert list(run.layers("encoder.layers.-2.norm1")) == ["encoder.layers.1.norm1"]
    assert list(run.layers(["type:MultiheadAttention", "**.linear2"])) == [
        "encoder.layers.0.self_attn",
        "encoder.layers.0.linear2",
    ]


def test_a_file_that_does_not_describe_its_model_says_so(single, caplog):
    with open_results(single) as results:
        assert list(results.layers("blocks.-2")) == ["blocks.0"]
    assert "stored names alone" in caplog.text


def test_runs_are_chosen_by_their_defaults_too(early_blocks, caplog):
    assert len(early_blocks.select("modes.fast_path=auto", seed=0, hook="tensor")) == 2
    assert early_blocks.run("dataset.limit=2 reduce=mean").index == 1
    assert (early_blocks.select(seed=1), caplog.text) == ([], "")
    assert early_blocks.select(redcue="mean") == []
    assert "Did you mean reduce?" in caplog.text


def test_the_page_orders_layers_as_they_run(early_blocks):
    names = list(sizes_by_depth(early_blocks.runs)[0][0].layers)
    assert (names[0], names[-1]) == ("encoder.layers.0.self_attn", "encoder.layers.1.norm1")
