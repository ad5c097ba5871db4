"""The numbers behind the page, and the file that it is written to."""

import base64
import shutil

import h5py
import numpy as np
import pytest
import scipy.stats
import torch

from hookrun.report import viewer
from hookrun.report.maps import NOT_FINITE, _quantise, drawings
from hookrun.report.page import render_page
from hookrun.report.scores import map_scores
from hookrun.report.sizes import sizes_by_depth
from hookrun.store import open_results


def levels(frame):
    return np.frombuffer(base64.b64decode(frame["bytes"]), np.uint8).reshape(frame["shape"])


def drawn(run, layer, method):
    [drawing] = [found for found in drawings(run) if (found.layer, found.method) == (layer, method)]
    return drawing.render()


def scaled(values):
    return 254 * (values - values.min()) / np.ptp(values)


def test_maps_are_the_stored_values_on_the_patch_grid(picture_sweep):
    with open_results(picture_sweep) as results:
        run = results.run(1)
        cam = drawn(run, "blocks.0.norm1", "gradcam")["samples"]
        stored = run["blocks.0.norm1"].gradcam[:]
        sample = int(np.ptp(stored, (1, 2)).argmax())
        np.testing.assert_allclose(levels(cam[sample][0]), scaled(stored[sample]), atol=0.51)

        heads = drawn(run, "blocks.1.attn", "attention: class token")["samples"][2]
        row = run["blocks.1.attn"].attention[2, :, 0, 1:].reshape(3, 2, 3)
        for frame, expected in zip(heads, [row.mean(0), *row], strict=True):
            np.testing.assert_allclose(levels(frame), scaled(expected), atol=0.6)


def test_signs_and_bad_values_survive():
    frame = _quantise(np.array([-2, 0, 1, np.nan], np.float32), signed=True)
    assert levels(frame).tolist() == [0, 127, 190, NOT_FINITE]
    assert frame["range"] == "colours -2 to 2; values -2 to 1; magenta is not finite"
    assert _quantise(np.zeros((300, 7), np.float32), signed=False)["flat"]


def test_sizes_leave_out_padding_and_mark_what_is_wrong(token_run, tmp_path):
    path = shutil.copy(token_run, tmp_path)
    with h5py.File(path, "r+") as file:
        first, second = (file[f"runs/0/layers/encoder.layers.{number}/activation"] for number in (0, 1))
        first[:, :, :4] = 0
        second[1, 0, 0] = np.inf
        real = first[:][file["runs/0/samples/mask"][:].astype(bool)]
        assert real.size < first.size
    with open_results(path) as results:
        [series], _ = sizes_by_depth(results.runs)
    first, second = (series.layers[f"encoder.layers.{number}"]["activation"] for number in (0, 1))
    assert first.rms == pytest.approx(np.sqrt(np.mean(real**2)))
    assert (first.dead, first.not_finite, second.dead, second.not_finite) == (4 / real.shape[1], False, 0, True)


def test_a_gain_is_the_mean_lead_over_a_random_order(picture_sweep):
    with open_results(picture_sweep) as results:
        [row] = [row for row in map_scores(results.runs) if row.name == "gradcam at blocks.0.norm1 (run 1)"]
        ours, random = (row.run.metrics[f"blocks.0.norm1/gradcam.deletion{end}"][:] for end in ("", "_random"))
        assert row.resolution == "2×3"
    assert row.gain("deletion")[:2] == pytest.approx(((random - ours).mean(), scipy.stats.sem(random - ours)), rel=1e-3)


def test_shifted_windows_are_put_back_where_swin_cut_them(record):
    from timm.models.swin_transformer import SwinTransformer, window_reverse

    model = SwinTransformer((32, 48), embed_dim=8, depths=(2,), num_heads=(2,), window_size=4, num_classes=3)
    keys = {"hook": "attention", "preprocess": {"size": [32, 48]}, "dataset": {"limit": 2}}
    run = record(model, layers="layers.0.blocks.*.attn", **keys).run()
    for drawing, block in zip(drawings(run), model.layers[0].blocks, strict=True):
        received = torch.from_numpy(drawing.array[1, :, 1].mean(1)).reshape(-1, 4, 4, 1)
        expected = window_reverse(received, (4, 4), 8, 12).roll(block.shift_size, (1, 2))[0, :, :, 0].numpy()
        assert drawing.on_picture
        np.testing.assert_allclose(levels(drawing.render()["samples"][1][2]), scaled(expected), atol=0.6)
    [unshifted] = drawings(record(model, layers="layers.0.blocks.0.attn", **keys).run())
    assert not unshifted.on_picture  # nothing in that file tells these windows from dilated ones


def test_maps_that_do_not_fit_are_counted_and_attributions_stay(picture_sweep, monkeypatch):
    monkeypatch.setattr(viewer, "_MOST_MAPS", 4)
    with open_results(picture_sweep) as results:
        kept = viewer.viewer_data(results.runs, {0: "", 1: ""})["maps"]
        assert len(kept) == 4
        assert {found["method"] for found in kept} <= {"gradcam", "input_x_gradient"}
        monkeypatch.setattr(viewer, "_PAGE_BYTES", 10)
        assert "did not fit on this page" in render_page(results)


def test_only_an_earlier_page_is_replaced_unasked(hookrun_cli, token_run, tmp_path):
    shutil.copy(token_run, "r.h5")
    assert hookrun_cli("report", "r.h5") == hookrun_cli("report", "r.h5") == (0, "r.html\n", "")
    (tmp_path / "mine.html").write_text("mine")
    for flags in (["mine.html"], ["r.h5", "--overwrite"], ["no/page.html"], ["."]):
        assert hookrun_cli("report", "r.h5", "-o", *flags).status == 2
    assert (tmp_path / "mine.html").read_text() == "mine"
    assert hookrun_cli("report", "r.h5", "-o", "mine.html", "--overwrite").status == 0
    assert sorted(path.name for path in tmp_path.iterdir()) == ["mine.html", "r.h5", "r.html"]


def test_a_map_names_its_target_where_it_has_one(hookrun_cli):
    words = ["model=transformer_encoder", "layers=encoder.layers.0", "hook=[tensor,attention]", "attribution=saliency"]
    assert hookrun_cli("-m", *words, "target=2,label", "output=a.h5").status == 0
    with open_results("a.h5") as results:
        maps = viewer.viewer_data(results.runs, {0: "", 1: ""})["maps"]
    targets = {(entry["run"], entry["method"]): entry["target"] for entry in maps}
    assert (targets[0, "saliency"], targets[1, "gradient size"]) == ("class 2", "the label")
    assert targets[0, "activation size"] == targets[0, "attention: all queries"] == ""
