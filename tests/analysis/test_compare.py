"""CKA and RSA equal their textbook formulas, however the file is cut into blocks, and samples are joined by id."""

import json
import subprocess
import sys

import numpy as np
import pytest
from scipy.spatial.distance import pdist, squareform
from scipy.stats import spearmanr

import hookrun
from hookrun.analysis import comparing, features, similarity
from hookrun.common.records import Column

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(40, 6))
Y = np.tanh(X @ RANDOM.normal(size=(6, 24))).reshape(40, 2, 3, 4) + RANDOM.normal(size=(40, 2, 3, 4)) / 2
IDS = np.array([f"id-{row}" for row in range(40)])


def hsic(x, y):
    """Song et al. 2012, equation 5."""
    k, m = (flat @ flat.T * (1 - np.eye(len(flat))) for flat in (x.reshape(len(x), -1), y.reshape(len(y), -1)))
    n = len(k)
    return (np.trace(k @ m) + k.sum() * m.sum() / (n - 1) / (n - 2) - 2 * (k @ m).sum() / (n - 2)) / n / (n - 3)


def cka(x, y):
    return hsic(x, y) / np.sqrt(hsic(x, x) * hsic(y, y))


def rsa(x, y):
    return spearmanr(*(pdist(each.reshape(len(each), -1), "correlation") for each in (x, y))).statistic


@pytest.mark.parametrize("in_blocks", [False, True])
@pytest.mark.parametrize("truth", [cka, rsa])
def test_scores_equal_the_formulas_with_samples_joined_by_id(stored, monkeypatch, truth, in_blocks):
    if in_blocks:
        monkeypatch.setattr(comparing, "KEPT_BYTES", 0)
        monkeypatch.setattr(features, "BLOCK_BYTES", 1000)
        monkeypatch.setattr(similarity, "STRIPE_BYTES", 12_000)
    order = RANDOM.permutation(40)[:33]
    second = stored("b.h5", {"y": Y[order], "cubed": X[order] ** 3, "x": X[order]}, id=IDS[order])
    found = hookrun.compare(stored("a.h5", {"x": X, "y": Y}), second, truth.__name__)
    assert (found["rows"], found["columns"], found["samples"]) == (["x", "y"], ["y", "cubed", "x"], 33)
    expected = [[truth(one[order], other[order]) for other in (Y, X**3, X)] for one in (X, Y)]
    np.testing.assert_allclose(found["values"], expected, atol=1e-9)


@pytest.mark.parametrize("truth", [cka, rsa])
def test_the_error_is_the_jackknifes(stored, truth):
    without = [truth(np.delete(X, row, 0), np.delete(Y, row, 0)) for row in range(40)]
    errors = hookrun.compare(stored("a.h5", {"x": X, "y": Y}), method=truth.__name__)["errors"]
    assert errors[0, 1] == pytest.approx(np.sqrt(39 * np.var(without)), rel=0.15) and errors[0, 0] < 1e-6


def test_an_offset_changes_nothing_and_unrelated_wide_layers_score_zero(stored):
    wide = RANDOM.normal(size=(2, 40, 3000))
    found = hookrun.compare(stored("a.h5", {"x": X + 1e7, "y": Y, "a": wide[0], "b": wide[1]}))
    assert found["values"][0, 1] == pytest.approx(cka(X, Y), abs=1e-7)
    assert abs(found["values"][2, 3]) < 0.1


def test_batches_are_summed_and_divided_once(stored, monkeypatch):
    monkeypatch.setitem(comparing.BATCH, "cka", 10)
    batches = np.random.default_rng(0).permutation(40).reshape(4, 10)
    xy, xx, yy = (sum(hsic(a[rows], b[rows]) for rows in batches) for a, b in ((X, Y), (X, X), (Y, Y)))
    assert hookrun.compare(stored("a.h5", {"x": X, "y": Y}))["values"][0, 1] == pytest.approx(xy / np.sqrt(xx * yy))


def test_texts_of_several_lengths_are_averaged_over_their_real_tokens(stored):
    mask = np.arange(6) < RANDOM.integers(1, 7, (40, 1))
    tokens = Y.reshape(40, 6, 4) * mask[..., None]
    path = stored("a.h5", {"x": X, "y": Column(tokens, ("token", "feature"))}, mask=Column(mask, ("token",)))
    assert hookrun.compare(path)["values"][0, 1] == pytest.approx(cka(X, tokens.sum(1) / mask.sum(1)[:, None]))


@pytest.mark.parametrize("method", ["cka", "rsa"])
def test_a_layer_without_a_score_is_named_and_null(stored, hookrun_cli, method):
    stored("a.h5", {"x": X, "dead": np.full((40, 3), 0.1), "broken": np.where(X > 2, np.nan, X)})
    outcome = hookrun_cli("compare", "a.h5", "--json", "--method", method)
    assert json.loads(outcome.out)["values"] == [[pytest.approx(1), None, None], [None] * 3, [None] * 3]
    assert "dead has no score" in outcome.err and "broken has no score" in outcome.err


def test_samples_that_do_not_match_are_refused_or_named(stored, hookrun_cli):
    stored("a.h5", {"x": X})
    stored("other.h5", {"x": X}, id=[f"{name}.jpg" for name in IDS])
    stored("edited.h5", {"x": X}, digest=IDS)
    stored("few.h5", {"x": X[:3]})
    assert "cannot be joined: 0 ids" in hookrun_cli("compare", "a.h5", "other.h5").err
    assert "40 of 40 samples have the same id and other content" in hookrun_cli("compare", "a.h5", "edited.h5").err
    assert hookrun_cli("compare", "few.h5")[::2] == (
        2,
        "error: A comparison needs 4 samples or more, and there are 3.\n",
    )


DISTANCES = squareform(pdist(Y.reshape(40, -1), "correlation"))
CELLS = DISTANCES.astype(str)
TABLES = {
    "square": [["", *IDS], *([name, *row] for name, row in zip(IDS[::-1], CELLS[::-1], strict=True))],
    "header": [IDS[::-1], *CELLS[::-1, ::-1]],
    "triangle": [["Judgements"], [], ["id", *IDS], *([IDS[row], *CELLS[row, :row]] for row in range(40))],
    "zeros": [IDS, *np.triu(DISTANCES).astype(str)],
    "pairs": [["a", "b", "distance"], *([IDS[a], IDS[b], CELLS[a, b]] for a in range(40) for b in range(a))],
}


@pytest.mark.parametrize("table", TABLES)
def test_a_table_of_dissimilarities(stored, tmp_path, table):
    text, path = "\n".join(map(",".join, TABLES[table])), stored("a.h5", {"x": X})
    for spelling in (text, text.replace(",", ";").replace(".", ",")):
        (tmp_path / "people.csv").write_text(spelling)
        assert hookrun.compare(path, tmp_path / "people.csv")["values"][0, 0] == pytest.approx(rsa(X, Y))


@pytest.mark.parametrize(
    ("rows", "said"),
    [
        (CELLS, "does not name the samples"),
        ([IDS, *(1 - DISTANCES).astype(str)], "holds similarities"),
        ([IDS, *(DISTANCES + np.tri(40)).astype(str)], "two different numbers"),
        (TABLES["pairs"][:-1], "has no number for"),
        (TABLES["square"][:-3], "is not square"),
    ],
    ids=range(5),
)
def test_a_bad_table_is_refused(stored, tmp_path, rows, said):
    (tmp_path / "people.csv").write_text("\n".join(map(",".join, rows)))
    with pytest.raises(hookrun.BadInput, match=said):
        hookrun.compare(stored("a.h5", {"x": X}), tmp_path / "people.csv")


def test_the_commands_print_and_write_their_results(stored, hookrun_cli, tmp_path):
    stored("a.h5", {"x": X, "$y_$": Y}, label=np.arange(40) % 2)
    assert f"{cka(X, Y):.3f} ±" in hookrun_cli("compare", "a.h5", "-o", "a.png").out
    assert hookrun_cli("probe", "a.h5", "-o", "b.pdf").status == 0
    assert (tmp_path / "a.png").read_bytes()[1:4] == b"PNG" and (tmp_path / "b.pdf").read_bytes()[:4] == b"%PDF"
    script = "import sys, hookrun.cli; assert not hookrun.cli.main(); assert not {'torch', 'hydra'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script, "compare", "a.h5", "-o", "a.csv"], check=True)
    assert float((tmp_path / "a.csv").read_text().splitlines()[2].split(",")[2]) == pytest.approx(cka(X, Y))
