"""`hookrun export` writes the chosen samples: as a table, as a figure, and as volumes."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from PIL import Image
from store_helpers import chunk, pass_record, run_record, sample_key, write_file

from hookrun.common.records import Column, Key

NOTES = ["=1+1", "@cmd", "-2.5", " +x", 'a,"b"\nc']
MODEL = """
import torch
from torch import nn

def build():
    model = nn.Sequential(nn.Conv2d(3, 2, 4, 4), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    model[0].weight.data = torch.eye(2, 3)[..., None, None].repeat(1, 1, 4, 4)
    return model
"""


@pytest.fixture
def figures(monkeypatch):
    """Those that are saved, at a low resolution."""
    saved, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda figure, path, **_: saved.append(figure) or save(figure, path, dpi=30))
    return saved


@pytest.fixture
def judged(stored):
    columns = {"label": [0, 1, 1, 0, -1], "prediction": [0, 0, 1, 1, 1], "confidence": [0.9, 0.6, 0.7, 0.8, 0.5]}
    return stored("a.h5", {"x": np.ones((5, 2))}, note=NOTES, **columns)


def read(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_a_table_names_classes_and_holds_no_formula(judged, hookrun_cli):
    assert hookrun_cli("export", judged, "-o", "a.csv").status == 0
    rows = read("a.csv")
    assert [row["note"] for row in rows] == ["'=1+1", "'@cmd", "-2.5", "' +x", NOTES[4]]
    assert [row["label_name"] for row in rows] == ["cat", "dog", "dog", "cat", ""]
    assert [row["correct"] for row in rows] == ["True", "False", "True", "False", ""]
    assert "--overwrite" in hookrun_cli("export", judged, "-o", "a.csv").err


@pytest.mark.parametrize(
    ("flags", "rows"),
    [
        ("--where label=='dog'", [1, 2]),
        ("--where label!=prediction --top 2", [3, 1]),
        ("--top 2 --lowest", [4, 1]),
        ("--top 1 --by label", [1]),
        ("--where confidence>1", []),
    ],
)
def test_samples_are_chosen_and_ranked(judged, hookrun_cli, flags, rows):
    assert hookrun_cli("export", judged, "-o", "a.csv", *flags.split()).status == 0
    assert [row["id"] for row in read("a.csv")] == [f"id-{row}" for row in rows]


def test_parquet_keeps_text_as_it_is(judged, hookrun_cli):
    parquet = pytest.importorskip("pyarrow.parquet")
    assert hookrun_cli("export", judged, "-o", "a.parquet").status == 0
    assert parquet.read_table("a.parquet").to_pydict()["note"] == NOTES


@pytest.mark.parametrize(
    ("command", "said"),
    [
        ("report a.h5 -o fig.png", "hookrun export a.h5 -o fig.png"),
        ("export a.h5 -o fig.png", "The file has no maps"),
        ("export a.h5 -o fig.png --where confidence>1", "None of the 5 samples"),
        ("export a.h5 -o fig.nii.gz", "no such map over a depth"),
        ("export a.h5 -o fig.csv --top 0", "--top must be 1 or more"),
        ("export a.h5 -o fig.csv --by note", "needs numbers"),
    ],
)
def test_what_cannot_be_exported_is_refused(judged, hookrun_cli, command, said):
    outcome = hookrun_cli(*command.split())
    assert outcome.status == 2 and said in outcome.err and not list(Path().glob("*fig*"))


def test_a_figure_shows_the_chosen_samples_with_their_pictures_or_says_why_not(hookrun_cli, figures):
    Path("net.py").write_text(MODEL)
    for number in range(20):
        folder, is_red = Path("photos", "ab"[number // 10]), number < 10 or number == 17
        folder.mkdir(parents=True, exist_ok=True)
        pixels = np.zeros((16, 16, 3), np.uint8)
        pixels[:8, 8:, 0 if is_red else 1] = 200 + number
        Image.fromarray(pixels).save(folder / f"{number:02}.png")
    keys = "model=custom model.factory=net.py:build dataset.path=photos layers=0 attribution=gradcam output=a.h5"
    assert hookrun_cli(*keys.split(), "preprocess.size=16", "preprocess.resize=16").status == 0
    export = ["export", "a.h5", "-o", "a.pdf", "--overwrite", "--where", "label != prediction"]
    outcome = hookrun_cli(*export, "--trust")
    assert outcome.status == 0 and "read again" not in outcome.err
    picture, overlay = figures[0].axes[:2]
    assert picture.get_title().startswith("b/17.png\nb\n✗ a") and overlay.get_ylabel() == "gradcam\n0"
    np.testing.assert_allclose(
        picture.images[0].get_array(), np.asarray(Image.open("photos/b/17.png")) / 255, atol=0.01
    )
    assert (overlay.images[1].get_array() > 0.9).tolist() == [[False, False, True, True]] * 2 + [[False] * 4] * 2
    assert "pass --trust" in hookrun_cli(*export).err
    shutil.copy("photos/b/16.png", "photos/b/17.png")
    outcome = hookrun_cli(*export, "--trust")
    assert outcome.status == 0 and "for 1 the maps are drawn alone" in outcome.err and len(figures[-1].axes) == 2


def test_chosen_positions_are_drawn_as_their_own_tokens(text_models, hookrun_cli, figures, tmp_path):
    (tmp_path / "texts.txt").write_text("vwxyz\npqr\n")
    keys = [f"model.name={text_models['gpt2']}", "dataset.path=texts.txt", "layers=transformer.h.0", "positions=1::2"]
    assert hookrun_cli("model=hf", *keys, "hook=forward", "output=a.h5").status == 0
    outcome = hookrun_cli("export", "a.h5", "-o", "a.png", "--tensor", "activation")
    assert outcome.status == 0, outcome.err
    drawn = [text.get_text() for text in figures[-1].axes[0].texts if text.get_family() == ["monospace"]]
    assert drawn == [*"wyq"]


def test_a_text_is_drawn_as_its_real_tokens(stored, hookrun_cli, figures):
    tokens = Column(np.array([["$a$", "b", ""]], object), ("token",))
    values = Column(np.array([[[1.0], [4.0], [0.0]]]), ("token", "feature"))
    stored("a.h5", {"x": values}, tokens=tokens, mask=Column(np.array([[True, True, False]]), ("token",)))
    assert hookrun_cli("export", "a.h5", "-o", "a.png").status == 0
    axes = figures[0].axes[0]
    assert [text.get_text() for text in axes.texts][2:] == ["$a$", "b"]
    dim, bright = (sum(patch.get_facecolor()) for patch in axes.patches)
    assert dim < bright


def test_a_volumes_map_is_resized_and_keeps_its_affine(hookrun_cli, tmp_path):
    nibabel = pytest.importorskip("nibabel")
    maps, affines = torch.rand(2, 2, 3, 4), np.stack([np.diag([2.0, 3, 4, 1]), np.diag([-1.0, 1, 5, 1])])
    columns = {
        Key("conv", 0, "gradcam"): Column(maps.numpy(), ("depth", "height", "width"), attrs={"input_size": [5, 6, 8]}),
        sample_key("affine"): affines,
    }
    write_file(tmp_path / "a.h5", pass_record(2, [run_record(kinds=("gradcam",))]), [chunk(range(2), columns)])
    assert hookrun_cli("export", "a.h5", "-o", "cam.nii.gz").out.split() == ["cam-id-0.nii.gz", "cam-id-1.nii.gz"]
    volume = nibabel.load("cam-id-1.nii.gz")
    expected = torch.nn.functional.interpolate(maps[None], (5, 6, 8), mode="trilinear")[0, 1]
    np.testing.assert_allclose(volume.get_fdata(), expected, atol=1e-6)
    np.testing.assert_array_equal(volume.affine, affines[1])
