"""Summaries are merged across segments, and previews may be of any samples."""

import h5py
import numpy as np
import pytest
from store_helpers import chunk, finish, pass_record, run_record, write_file, write_segments

import hookrun
from hookrun.common.records import PREVIEW, Chunk, Column, Key

STATS = Key("conv", 0, "stats")
VALUES = 1e6 + np.random.default_rng(0).integers(0, 9, (8, 3, 5))  # (sample, unit, position), with ties


def summarised(indices):
    values = VALUES[indices]
    fields = [np.full(values.shape[:2], 5), values.mean(2), 5 * values.var(2), (values > 0).sum(2)]
    rows = np.stack([*fields, values.max(2), values.argmax(2)], 1)
    return chunk(indices, {STATS: Column(rows, attrs={"stats": ["mean", "std", "max", "top"], "stats_top": 8})})


@pytest.mark.parametrize("compression", ["none", "gzip"])
def test_a_summary_is_of_the_segments_that_are_kept(tmp_path, compression):
    record = pass_record(8, [run_record(kinds=("stats",), compression=compression)])
    unreadable = Chunk([], {}, unreadable={2: ("id-2", "it is empty")})
    sittings = [summarised([7, 5]), summarised([6])], [summarised([0, 1])], [summarised([3, 1, 0, 4]), unreadable]
    work = write_segments(tmp_path / "a.h5", record, *sittings)
    work.folder("0").drop_damaged(alone=True)
    list(work.folder("0").segments())[1].delete()
    kept = np.delete(VALUES, 2, 0)
    with hookrun.open(finish(work)) as results:
        stats = {name.removeprefix("stats/"): array[:] for name, array in results["conv"].items()}
        assert [(row.tensor, row.status, row.samples_fired) for row in results.rows] == [("stats", "fired", 7)]
        assert results["conv"]["stats/top_sample"].axes == ("unit", "top") and not list(results.damaged_rows())
    assert stats.keys() == {"mean", "std", "max", "top_value", "top_sample", "top_position"}
    for name in ("mean", "std", "max"):
        np.testing.assert_allclose(stats[name], getattr(kept, name)((0, 2)), rtol=1e-9)
    order = np.argsort(-kept.max(2).T, kind="stable")
    assert stats["top_sample"].tolist() == [[*rows, -1] for rows in order.tolist()]
    found = kept[order, np.arange(3)[:, None], stats["top_position"][:, :7]]
    np.testing.assert_array_equal(stats["top_value"], np.c_[found, [np.nan] * 3])
    with h5py.File(work.output, "r+") as file:
        file["runs/0/layers/conv/stats/mean"][1] = 0
    with hookrun.open(work.output) as results:
        assert list(results.damaged_rows()) == [("runs/0/layers/conv/stats/mean", 1)]


def test_previews_say_which_rows_they_are_of(tmp_path):
    def previewed(indices, places):
        pixels = np.array([np.full((3, 2, 2), indices[place], np.uint8) for place in places])
        return chunk(indices, {PREVIEW: Column(pixels, places=places)})

    unreadable = Chunk([], {}, unreadable={1: ("id-1", "it is empty")})
    sittings = [previewed([6, 4, 5], [0, 2])], [previewed([0, 2], [0]), unreadable, chunk([3], {})]
    with hookrun.open(write_file(tmp_path / "a.h5", pass_record(7), *sittings)) as results:
        previews = results.run().previews
        assert previews.image[:, 0, 0, 0].tolist() == [0, 5, 6] and previews.row[:].tolist() == [0, 4, 5]
