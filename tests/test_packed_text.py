"""`layout=packed`, `reduce=word` and a decoder's own tokens, against transformers run one text at a time."""

import json
import re

import h5py
import numpy as np
import pytest
import torch

import hookrun

transformers = pytest.importorskip("transformers")
TEXTS = ["the dogs ran.", "a", "a cat sat on the mat . the dogs ran", "dogs dogs"]


def alone(folder, kind, *texts, **options):
    model = getattr(transformers, kind).from_pretrained(folder, attn_implementation="eager")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    encoded = tokenizer(*texts, return_tensors="pt", **options)
    with torch.no_grad():
        return model(**encoded, output_hidden_states=True, output_attentions=True), encoded


def write_rows(path, **columns):
    path.write_text(
        "\n".join(json.dumps(dict(zip(columns, row, strict=True))) for row in zip(*columns.values(), strict=True))
    )
    return path


def test_packed_tokens_are_those_of_each_text_alone(hookrun_cli, text_models, tmp_path):
    name, layer = "bert", "bert.encoder.layer.0"
    data = write_rows(tmp_path / "t.jsonl", text=[TEXTS[0], "", *TEXTS[1:]])
    keys = ["model=hf", f"model.name={text_models[name]}", f"dataset.path={data}", f"layers={layer}", "layout=packed"]
    keys += ["dataset.on_error=skip", "hook=[tensor,attention]", "attribution=[gradcam]", "output=r.h5", "shards=2"]
    assert [hookrun_cli(*keys, f"shard={shard}").status for shard in (1, 0)] == [0, 0]
    with hookrun.open("r.h5") as results:
        tensors, index = results[layer], {name: array[:] for name, array in results.tokens.items()}
        assert [tensors[kind].axes[0] for kind in ("activation", "gradient", "gradcam")] == ["token"] * 3
        for row, text in enumerate(TEXTS):
            (true, encoded), own = alone(text_models[name], "AutoModel", text), index["sample"] == row
            np.testing.assert_allclose(tensors.activation[:][own], true.hidden_states[1][0], atol=1e-5)
            np.testing.assert_allclose(tensors.attention.row(row), true.attentions[0][0], atol=1e-5)
            assert index["id"][own].tolist() == encoded.input_ids[0].tolist()
            assert index["position"][own].tolist() == list(range(own.sum()))
            assert list(zip(index["start"][own], index["end"][own], strict=True)) == encoded[0].offsets
    assert [hookrun_cli(*command).status for command in (("verify", "r.h5"), ("report", "r.h5"))] == [0, 0]


@pytest.mark.parametrize("compression", ["none", "gzip"])
def test_shards_give_the_packed_file_of_one_process(hookrun_cli, text_models, tmp_path, compression):
    def datasets(path):
        found = {}
        with h5py.File(path) as file:
            file.visititems(lambda name, item: found.update({name: item[()]} if hasattr(item, "dtype") else {}))
        return {name: values for name, values in found.items() if not name.endswith(("/config", "/provenance"))}

    data = write_rows(tmp_path / "t.jsonl", text=[*TEXTS, "", *TEXTS[::-1]], number=range(9))
    keys = ["model=hf", f"model.name={text_models['gpt2']}", f"dataset.path={data}", "layers=transformer.h.0"]
    keys += ["layout=packed", "dataset.on_error=skip", "stats=[mean,top]", f"compression={compression}"]
    keys += ["batch_size=1"]  # so that the rounding is the same too
    assert hookrun_cli(*keys, "output=one.h5").status == 0
    assert [hookrun_cli(*keys, "output=two.h5", "shards=2", f"shard={shard}").status for shard in (1, 0)] == [0, 0]
    one, two = datasets("one.h5"), datasets("two.h5")
    assert one.keys() == two.keys() >= {"runs/0/tokens/sample", "runs/0/layers/transformer.h.0/gradient"}
    for name, values in one.items():
        if not name.endswith("stats/mean"):
            np.testing.assert_array_equal(two[name], values, name)
        elif "checksums" not in name:
            np.testing.assert_allclose(two[name], values, atol=1e-12)


def test_the_plan_knows_the_size_and_names_the_packed_layout(record, text_models, tmp_path, caplog):
    data = write_rows(tmp_path / "t.jsonl", text=[f"a cat {row}" for row in range(400)] + ["x" * 60])
    keys = {"model.name": text_models["gpt2"], "layers": "transformer.h.*.mlp.c_fc", "hook": "forward", "audit": "none"}
    for layout in ("padded", "packed"):
        with caplog.at_level("INFO", "hookrun"):
            caplog.clear()
            size = record("hf", data, layout=layout, **keys).path.stat().st_size
        assert float(re.search(r"pass, about ([\d.]+) MB", caplog.text)[1]) * 1e6 == pytest.approx(size, rel=0.15)
        assert ("With layout=packed" in caplog.text) == (layout == "padded")
    with pytest.raises(hookrun.BadInput, match="no texts and have no mask"):
        record(torch.nn.Linear(2, 2), torch.zeros(3, 2), layout="packed")


@pytest.mark.parametrize("layout", ["padded", "packed"])
def test_a_decoder_has_its_own_tokens_and_cross_attention_both_lengths(record, text_models, tmp_path, layout):
    data = write_rows(tmp_path / "t.jsonl", text=TEXTS, german=TEXTS[::-1])
    layers = ["encoder.block.0", "decoder.block.0", "decoder.block.0.layer.1.EncDecAttention"]
    keys = {"model.name": text_models["t5"], "dataset.decoder_column": "german", "hook": ["forward", "attention"]}
    results = record("hf", data, layers=layers, layout=layout, **keys)
    for row, (text, german) in enumerate(zip(TEXTS, TEXTS[::-1], strict=True)):
        true, encoded = alone(text_models["t5"], "AutoModelForSeq2SeqLM", text, text_target=german)
        np.testing.assert_allclose(results[layers[0]].activation.row(row), true.encoder_hidden_states[1][0], atol=1e-4)
        np.testing.assert_allclose(results[layers[1]].activation.row(row), true.decoder_hidden_states[1][0], atol=1e-4)
        np.testing.assert_allclose(results[layers[2]].attention.row(row), true.cross_attentions[0][0], atol=1e-5)
        assert len(results.samples.decoder_tokens.row(row)) == encoded.labels.shape[1]
    assert results.samples.decoder_tokens.row(2).tolist() == ["[PAD]", "[CLS]", "a"]
    assert results[layers[1]].activation.axes[0] == ("decoder_token" if layout == "packed" else "sample")


@pytest.mark.parametrize(
    ("name", "layer", "layout"), [("gpt2", "transformer.h.0", "packed"), ("bert", "bert.encoder.layer.0", "padded")]
)
def test_a_word_is_the_mean_of_its_tokens(record, text_models, name, layer, layout):
    keys = {"model.name": text_models[name], "layers": layer, "hook": "forward", "reduce": "word", "layout": layout}
    results = record("hf", TEXTS, **keys)
    assert results.samples.words.row(0).tolist() == ["the", "dogs", "ran", "."]
    for row, text in enumerate(TEXTS):
        true, encoded = alone(text_models[name], "AutoModel", text)
        states = true.hidden_states[1][0]
        means = [
            states[slice(*encoded.word_to_tokens(word))].mean(0) for word in sorted({*encoded.word_ids()} - {None})
        ]
        np.testing.assert_allclose(results[layer].activation.row(row), torch.stack(means), atol=1e-5)


def test_a_decoders_loss_is_that_of_transformers(record, text_models, tmp_path):
    data = write_rows(tmp_path / "t.jsonl", text=TEXTS, german=TEXTS[::-1])
    keys = {"model.name": text_models["t5"], "dataset.decoder_column": "german", "hook": "none"}
    results = record("hf", data, target="loss", attribution="input_x_gradient", **keys)
    pairs = zip(TEXTS, TEXTS[::-1], strict=True)
    true = [alone(text_models["t5"], "AutoModelForSeq2SeqLM", a, text_target=b)[0].loss.item() for a, b in pairs]
    np.testing.assert_allclose(results.samples["target"][:], true, rtol=1e-4)
    assert "input_assumed" not in results.rows[0].cause
