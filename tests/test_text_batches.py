"""Texts run in batches of like length and without what nothing reads, and give what they give alone."""

import random

import numpy as np
import pytest
import torch
from torch import nn

from hookrun.capturing import replay
from hookrun.capturing.tail import LastRows
from hookrun.runner import engine, fast, pacing
from hookrun.runner.grouping import Grouping
from hookrun.tensors.batch import Sample

transformers = pytest.importorskip("transformers")
TEXTS = [" ".join(["a", "cat", "sat"][word % 3] for word in range(row, 2 * row + 1)) for row in (3, 12, 0, 7, 1, 11, 5)]


def test_batches_hold_like_lengths_within_the_budget():
    lengths = [round(random.Random(index).lognormvariate(3, 0.8)) + 1 for index in range(2000)] + [700]
    ones = torch.ones(700)
    samples = [Sample(at, "", (), {"x": ones[:n]}, mask=ones[:n], padding={"x": 0}) for at, n in enumerate(lengths)]
    batches = [[s.index for s in b] for b in Grouping(8, True, 512).groups(range(len(samples)), samples, False)]
    assert sorted(index for batch in batches for index in batch) == list(range(len(samples)))
    padded = [len(batch) * max(lengths[index] for index in batch) for batch in batches]
    assert sorted(padded)[-2] <= 512 and sum(padded) < 1.06 * sum(lengths) and np.median(padded) > 400


def test_a_language_model_stops_early_keeps_no_cache_and_gives_each_text_its_own(record, text_models, monkeypatch):
    model = transformers.AutoModelForCausalLM.from_pretrained(text_models["gpt2"])
    tokenizer, seen = transformers.AutoTokenizer.from_pretrained(text_models["gpt2"]), []
    monkeypatch.setattr(pacing, "_CPU_TOKENS", 64)
    monkeypatch.setattr(fast, "WORTH_REWRITING", 0)
    monkeypatch.setattr(fast, "_mkl_is_slow", lambda: True)
    model.lm_head.register_forward_hook(lambda *_: seen.append(model.config.use_cache))
    keys = {"layers": "transformer.h.0", "hook": "forward", "audit": "none", "device": "cpu"}
    record(model, TEXTS, **keys)
    few, seen[:] = len(seen), []
    results = record(model, TEXTS * 12, **keys)
    assert len(seen) <= few + 2 and not any(seen) and model.config.use_cache
    assert "prediction" not in results.samples and results.provenance["rewrites"]["gelus_fused"]
    for row, text in enumerate(TEXTS):
        true = model(**tokenizer(text, return_tensors="pt"), output_hidden_states=True).hidden_states[1][0].detach()
        np.testing.assert_allclose(results["transformer.h.0"].activation.row(row + 7), true, atol=1e-6)


def test_the_last_block_computes_only_the_last_token(record, text_models, monkeypatch):
    monkeypatch.setattr(fast, "WORTH_REWRITING", 0)
    monkeypatch.setattr(replay, "_WORTH_COMPARING", 0)
    keys = {"model.name": text_models["gpt2"], "layers": "transformer.h.*", "hook": "forward", "reduce": "last"}
    last_rows = []
    monkeypatch.setattr(engine, "LastRows", type("Counted", (LastRows,), {"finished": lambda *_: last_rows.append(1)}))
    quick, plain = record("hf", TEXTS, **keys), record("hf", TEXTS, **keys, **{"modes.fast_path": True})
    assert quick.provenance["last_position_only"] == 4 and "last_position_only" not in plain.provenance
    batches = 1 if torch.cuda.is_available() else 2  # a GPU takes these texts at once
    assert quick.provenance["head"] == "lm_head" and len(last_rows) > batches  # both shortcuts, in the real batches too
    assert quick.provenance["audit"]["samples"] == len(TEXTS) and {row.cause for row in quick.rows} == {""}
    for layer in plain.layers():
        np.testing.assert_allclose(quick[layer].activation, plain[layer].activation, atol=1e-6)


def test_gradients_are_the_same_through_the_rewrites(record, text_models, monkeypatch):
    monkeypatch.setattr(fast, "WORTH_REWRITING", 0)
    monkeypatch.setattr(fast, "_mkl_is_slow", lambda: True)
    keys = {"model.name": text_models["gpt2"], "layers": "transformer.drop", "audit": "none", "device": "cpu"}
    quick, plain = record("hf", TEXTS, **keys), record("hf", TEXTS, **keys, **{"modes.fast_path": True})
    assert (quick.provenance["rewrites"]["gelus_fused"], plain.provenance["rewrites"]) == (2, {})
    np.testing.assert_allclose(*(each["transformer.drop"].gradient for each in (quick, plain)), atol=1e-4)


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_test_that_may_call_a_layer_again_is_waited_for(record, when):
    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.head = nn.Linear(2, 2), nn.Linear(2, 2)

        def forward(self, x):
            again = when == "before" and bool(x.max() > 9)
            y = self.layer(x)
            return self.head(self.layer(y) if again or (when == "after" and x.max() > 9) else y)

    x = torch.rand(12, 2)
    x[10, 0] = 10
    results = record(Twice(), x, layers="layer", hook="forward", batch_size=1, audit="none")
    assert np.flatnonzero(results["layer@1"].fired).tolist() == [10]
    assert ("prediction" in results.samples) == (when == "after")
