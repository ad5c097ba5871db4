"""Texts, chats and token ids on their way to a model, against its tokenizer used by hand."""

import json
from functools import cache

import pytest
import torch
from intake import build, loaded, opened

from hookrun.data.spelling import Spelling
from hookrun.errors import BadInput, UnreadableSample
from hookrun.tensors.inputs import collate

pyarrow = pytest.importorskip("pyarrow")
parquet = pytest.importorskip("pyarrow.parquet")
built = cache(lambda folder: build("hf", folder))

CHAT = [{"role": "user", "content": "a cat"}, {"role": "assistant", "content": " cat sat "}]


@pytest.fixture
def rows(text_models, tmp_path):
    """`rows("gpt2", {"text": "a"})` gives the samples, and the model's tokenizer."""

    def open_rows(model, *records, **keys):
        (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, records)))
        model = built(text_models[model])
        return opened(model, path=tmp_path / "rows.jsonl", **keys), model.input_spec.tokenizer

    return open_rows


def ids(sample):
    return sample.kwargs["input_ids"].tolist()


def test_tokens_are_whole_characters_with_their_offsets(rows):
    text = "é cat 日本🙂"
    sample = rows("gpt2", {"text": text})[0].load(0)
    assert sample.tokens == ["é", "", " cat", " ", "日", "", "", "本", "", "", "🙂", "", "", ""]
    assert [text[start:end] for start, end in sample.offsets[:6]] == ["é", "é", " cat", " ", "日", "日"]


def test_bytes_that_a_vocabulary_falls_back_on_are_whole_characters_too():
    class Tokenizer:
        def convert_ids_to_tokens(self, ids):
            return [["▁a", "<0xE6>", "<0x97>", "<0xA5>"][each] for each in ids]

        def convert_tokens_to_string(self, tokens):
            return "\ufffd"

    assert Spelling(Tokenizer()).tokens([0, 1, 2, 3, 1, 2, 3]) == [" a", "日", "", "", "日", "", ""]


def test_a_chat_goes_through_the_template(rows):
    samples, tokenizer = rows("chat", {"messages": CHAT}, {"messages": CHAT[:1]})
    answered, asked = loaded(samples)
    assert ids(answered) == tokenizer.apply_chat_template(CHAT, return_dict=True)["input_ids"]
    assert (
        ids(asked) == tokenizer.apply_chat_template(CHAT[:1], add_generation_prompt=True, return_dict=True)["input_ids"]
    )
    assert ("".join(answered.tokens[answered.response_start :]), asked.response_start) == ("cat sat<|endoftext|>", None)
    assert samples.lengths["tokens"].tolist() == [len(ids(answered)), len(ids(asked))]
    assert ids(rows("chat", {"text": "a cat"}, chat=True)[0].load(0)) == ids(asked)
    assert rows("gpt2", {"messages": CHAT}, chat=False)[0].load(0).text == "a cat\n cat sat "


@pytest.mark.parametrize(("model", "chat", "notices"), [("chat", "auto", 1), ("chat", False, 0), ("gpt2", "auto", 0)])
def test_a_chat_model_that_is_given_plain_text_says_so(rows, caplog, model, chat, notices):
    assert rows(model, {"text": "a cat"}, chat=chat)[0].load(0).tokens == ["a", " cat"]
    assert caplog.text.count("dataset.chat=true") == notices


def test_token_ids_lose_the_padding_that_they_were_saved_with(rows):
    record = {"input_ids": [3, 1, 6, 11, 12, 2], "attention_mask": [0, 1, 1, 1, 1, 1], "labels": [1, 2, 3, 4, 5, 6]}
    sample = rows("bert", record)[0].load(0)
    assert (ids(sample), sample.label) == ([1, 6, 11, 12, 2], None)
    assert [sample.text[start:end] for start, end in sample.offsets] == ["[CLS]", "cat", "dog", "s", "[SEP]"]


def test_a_pair_and_a_partner(rows):
    samples, tokenizer = rows("bert", {"text": "a cat", "next": "dogs ran", "other": "a mat"}, pair_column="next")
    sample = samples.load(0)
    assert {name: value.tolist() for name, value in sample.kwargs.items()} == dict(tokenizer("a cat", "dogs ran"))
    assert [sample.text[start:end] for start, end in sample.offsets] == ["", "a", "cat", "", "dog", "s", "ran", ""]
    assert ids(samples.partner(sample, "other")) == tokenizer("a mat", "dogs ran")["input_ids"]


def test_the_decoder_gets_its_text_as_transformers_shifts_labels(rows, text_models):
    records = [{"text": "a cat sat", "target": "dogs"}, {"text": "a", "target": "the dogs ran on"}]
    samples, tokenizer = rows("t5", *records, decoder_column="target")
    model = built(text_models["t5"]).module
    together = model(**collate(loaded(samples)).kwargs).logits
    for row, record in enumerate(records):
        alone = model(**tokenizer(record["text"], text_target=record["target"], return_tensors="pt")).logits[0]
        torch.testing.assert_close(together[row, : len(alone)], alone)
    assert (samples.labels, samples.lengths["decoder_tokens"].tolist()) == (None, [4, 7])


@pytest.mark.parametrize(("stride", "starts"), [(None, [0, 4, 8]), (3, [0, 3, 6])])
def test_windows_cover_a_text_and_keep_its_columns(rows, stride, starts):
    text = "the cat sat on a mat . dog ran"
    records = [{"id": "long", "text": text, "label": 1, "year": 7}, {"id": "short", "text": "a", "label": 0, "year": 8}]
    samples, _ = rows("bert", *records, window=6, stride=stride)
    *windows, short = loaded(samples)
    assert [each.tokens for each in windows] == [["[CLS]", *text.split()[at : at + 4], "[SEP]"] for at in starts]
    assert [text[slice(*each.offsets[1])] for each in windows] == [text.split()[at] for at in starts]
    assert (windows[1].id, short.id, samples.labels) == (f"long[{starts[1]}:{starts[1] + 4}]", "short", [1, 1, 1, 0])
    assert [(each.extras["year"], each.extras["document"]) for each in (windows[2], short)] == [(7, 0), (8, 1)]
    assert samples.lengths["tokens"].tolist() == [len(each.tokens) for each in (*windows, short)]


@pytest.mark.parametrize(
    ("model", "record", "keys", "message"),
    [
        ("bert", {"text": " "}, {}, r"line 2 has nothing under 'text'.*on_error=skip"),
        ("bert", {"text": " "}, {"window": 8}, r"line 2 has nothing under 'text'"),
        ("bert", {"text": 7}, {}, "line 2 has a int, not a string"),
        ("bert", {"text": "a " * 30}, {}, r"line 2 has 32 tokens.*max_length=16.*window=16"),
        ("bert", {"text": "a"}, {"pair_column": "txet"}, "has no 'txet'. Did you mean text"),
        ("bert", {"text": "a"}, {"decoder_column": "text"}, "encoder and a decoder"),
        ("bert", {"text": "a"}, {"window": 17}, "at most 16 tokens"),
        ("bert", {"text": "a"}, {"window": 4, "stride": 5}, "would leave tokens out"),
        ("bert", {"text": "a"}, {"stride": 5}, "Set dataset.window"),
        ("bert", {"text": [1, 99]}, {}, "line 2 has the token id 99"),
        ("gpt2", {"text": CHAT}, {}, "no chat template"),
        ("chat", {"text": [{"from": "human", "value": "Hi"}]}, {}, "line 2 has .* among its messages"),
    ],
)
def test_what_cannot_work_is_refused_before_any_sample_is_run(rows, model, record, keys, message):
    with pytest.raises(BadInput, match=message):
        _ = rows(model, {"text": "a cat"}, record, **keys)[0].lengths


def test_empty_and_long_texts_can_be_left_out(rows):
    records = [{"text": text} for text in ("", "a cat", "a " * 30)]
    samples, _ = rows("bert", *records, on_error="skip")
    assert samples.lengths["tokens"].tolist() == [0, 4, 0]
    for index in (0, 2):
        with pytest.raises(UnreadableSample, match=f"line {index + 1}"):
            samples.load(index)
    assert rows("bert", *records[:2], where="text!=''")[0].lengths["tokens"].tolist() == [4]


def write_arrow(path, table, new):
    with new(str(path), table.schema) as writer:
        writer.write_table(table, max_chunksize=400)


@pytest.mark.parametrize("form", ["parquet", "arrow", "shards", "saved"])
def test_parquet_and_arrow_are_read_in_any_order(text_models, tmp_path, form):
    count, features = 3000, {"info": {"features": {"label": {"_type": "ClassLabel", "names": ["glad", "sad"]}}}}
    columns = {"text": [f"cat {row}" for row in range(count)], "label": [0, 1] * 1500, "row": range(count)}
    table = pyarrow.table(columns | {"raw": [b"x"] * count}, metadata={"huggingface": json.dumps(features)})
    path, keys = tmp_path / f"t.{form}", {}
    if form == "parquet":
        parquet.write_table(table, path, row_group_size=2800)
    elif form == "arrow":
        write_arrow(path, table, pyarrow.ipc.new_file)
    elif form == "shards":
        path, keys = tmp_path, {"split": "test"}
        for name, part in {"test-0": table[:700], "test-1": table[700:], "train-0": table[:5]}.items():
            parquet.write_table(part, path / f"{name}.parquet")
    else:
        path, keys, folder = tmp_path, {"split": "test"}, tmp_path / "test"
        folder.mkdir()
        (path / "dataset_dict.json").write_text('{"splits": ["train", "test"]}')
        (folder / "dataset_info.json").write_text("{}")
        (folder / "state.json").write_text('{"_data_files": [{"filename": "data.arrow"}]}')
        write_arrow(folder / "data.arrow", table, pyarrow.ipc.new_stream)
    model = built(text_models["bert"])
    samples = opened(model, path=path, **keys)
    assert (len(samples), samples.columns) == (count, ["row"])
    for row in (2999, 0, 2799, 1, 2800, 700, 699):
        sample = samples.load(row)
        assert (sample.text, sample.extras["row"], sample.label) == (f"cat {row}", row, 1 - row % 2)
    if keys:
        with pytest.raises(BadInput, match=r"has the splits .*Choose one with dataset\.split"):
            opened(model, path=path)


def test_a_damaged_parquet_file_is_named(text_models, tmp_path):
    (tmp_path / "t.parquet").write_text("text\na cat\n")
    with pytest.raises(BadInput, match=r"t\.parquet cannot be read as Parquet"):
        opened(built(text_models["bert"]), path=tmp_path / "t.parquet")
