"""Files that were written earlier stay readable, and the manual's ways of reading them work."""

import re
from pathlib import Path

import numpy as np
import pytest
from store_helpers import chunk, pass_record, run_record, write_file

from hookrun.common.records import Column, Key
from hookrun.store import NotStored, open_results

TESTS = Path(__file__).parents[1]


def test_a_version_1_file_still_reads():
    """Never make this file again: it stands for those that users have. It came from

    hookrun -m model=transformer_encoder dataset.limit=3 'layers=[encoder.layers.0.self_attn,encoder.layers]'
        'hook=[tensor,attention]' compression=none,gzip device=cpu output=version-1.h5
    """
    with open_results(TESTS / "fixtures" / "version-1.h5") as results:
        assert list(results.damaged_rows()) == []
        plain, packed = results.run(compression="none"), results.run(compression="gzip")
        attention = plain["encoder.layers.0.self_attn"].attention
        assert attention.axes == ("sample", "head", "query", "key")
        np.testing.assert_array_equal(attention, packed["encoder.layers.0.self_attn"].attention)
        np.testing.assert_allclose(attention[:, 0].sum(-1)[plain.samples.mask[:]], 1, atol=1e-5)
        with pytest.raises(NotStored, match="container"):
            plain["encoder.layers"]["activation"]


def test_a_version_2_file_still_reads():
    """Never make this file again either. It came from

    hookrun model=transformer_encoder dataset.limit=3 layers=encoder.layers.0.self_attn 'hook=[tensor,attention]'
        layout=packed device=cpu output=version-2.h5
    """
    with open_results(TESTS / "fixtures" / "version-2.h5") as results:
        assert list(results.damaged_rows()) == []
        layer, owners = results["encoder.layers.0.self_attn"], results.tokens.sample[:]
        assert layer.activation.axes == ("token", "feature") and len(set(results.samples.token_count)) > 1
        for row in range(3):
            np.testing.assert_array_equal(layer.activation.row(row), layer.activation[:][owners == row])
            assert layer.attention.row(row).shape[1:] == ((owners == row).sum(),) * 2


def test_the_format_pages_snippets_need_no_hookrun(tmp_path, monkeypatch):
    pytest.importorskip("xarray")
    layer, values = "blocks.11.attn", Column(np.ones((2, 3, 4), "f4"), ("token", "feature"))
    columns = {Key(layer, 0, kind): values for kind in ("activation", "gradient")}
    write_file(tmp_path / "results.h5", pass_record(2, [run_record(layers={layer: layer})]), [chunk([0, 1], columns)])
    monkeypatch.chdir(tmp_path)
    snippets = re.findall(r"```python\n(.*?)```", (TESTS.parent / "docs" / "format.md").read_text(), re.DOTALL)
    assert snippets
    for snippet in snippets:
        assert "hookrun" not in snippet
        exec(snippet, {})
