"""Targets, positions and edits on padded texts equal transformers on each text alone."""

import json
from contextlib import ExitStack

import numpy as np
import pytest
import torch
from references import assert_close, pictures, resnet, row

from hookrun.capturing import replay
from hookrun.errors import BadInput
from hookrun.runner import variants

transformers = pytest.importorskip("transformers")

COLUMNS = ("text", "other", "answer", "wrong", "word", "long", "odd")
ROWS = [
    dict(zip(COLUMNS, values, strict=True))
    for values in [
        ("a cat ran", "a cat sun", " cat", "x", "cat", "no", "a"),
        ("the dog", "one dig", "y", " cat", "dog", " cat.", "b"),
        ("on mats or cats", "in hats of cats", "z", "q", "or", "k", "c"),
    ]
]
DIFFERENCE = "logit(answer)-logit(wrong)"


class Language:
    """A tiny language model, run by hookrun and by hand."""

    def __init__(self, folder, record, path):
        self.model = transformers.AutoModelForCausalLM.from_pretrained(folder).eval()
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        path.write_text("".join(json.dumps(each) + "\n" for each in ROWS))
        usual = {"hook": "none", "model.name": folder}
        self.record = lambda **keys: record("hf", {"path": str(path), "chat": False}, **usual | keys)

    def ids(self, text):
        return self.tokenizer(text)["input_ids"]

    def logits(self, ids, before=(), after=()):
        with ExitStack() as stack:
            for name, fn in dict(before).items():
                module = self.model.get_submodule(name)
                stack.enter_context(module.register_forward_pre_hook(lambda _, given, fn=fn: fn(given[0])))
            for name, fn in dict(after).items():
                module = self.model.get_submodule(name)
                stack.enter_context(module.register_forward_hook(lambda _, given, output, fn=fn: fn(output)))
            return self.model(torch.tensor([ids])).logits[0]

    def difference(self, each, column="text", **hooks):
        last = self.logits(self.ids(each[column]), **hooks)[-1]
        return (last[self.ids(each["answer"])] - last[self.ids(each["wrong"])]).item()

    def seen(self, text, layer, side="after"):
        kept = []
        self.logits(self.ids(text), **{side: {layer: kept.append}})
        return kept[0].detach()


@pytest.fixture
def llama(text_models, record, tmp_path):
    return Language(text_models["chat"], record, tmp_path / "rows.jsonl")


def replaced(place, values):
    def change(tensor):
        tensor = tensor.clone()
        tensor[place] = values
        return tensor

    return change


def test_patching_each_head_of_grouped_queries(llama):
    sweep = {"edit.layer": "glob(model.layers.*.self_attn)", "edit.head": range(2)}
    results = llama.record(target=DIFFERENCE, edit={"kind": "patch", "source": "other"}, sweep=sweep)
    assert results.runs[0].provenance["head"] == "lm_head"
    for number, run in enumerate(results.runs):
        layer, place = f"model.layers.{number // 2}.self_attn.o_proj", np.s_[..., number % 2 * 8 : number % 2 * 8 + 8]
        patches = [replaced(place, llama.seen(each["other"], layer, "before")[place]) for each in ROWS]
        truth = [llama.difference(each, before={layer: patch}) for each, patch in zip(ROWS, patches, strict=True)]
        assert_close(run.samples.target[:], truth)
    assert_close(run.samples.target_unedited[:], [llama.difference(each) for each in ROWS])
    assert_close(run.samples.target_source[:], [llama.difference(each, "other") for each in ROWS])


def test_partners_of_unequal_length_need_positions_that_agree(llama):
    edit, layer = {"kind": "patch", "source": "odd", "layer": "model.layers.0"}, "model.layers.0"
    with pytest.raises(BadInput, match=r"line 1.*edit\.at=last"):
        llama.record(target=DIFFERENCE, edit=edit)
    results = llama.record(target=DIFFERENCE, edit=edit | {"at": "last"})
    patches = [replaced(np.s_[:, -1], llama.seen(each["odd"], layer)[:, -1]) for each in ROWS]
    truth = [llama.difference(each, after={layer: patch}) for each, patch in zip(ROWS, patches, strict=True)]
    assert_close(results.samples.target[:], truth)


def test_a_column_chooses_the_positions_that_are_edited_and_recorded(llama):
    layer, places = "model.layers.0.mlp", [[1], [4, 5, 6], [7, 8]]
    edit = {"kind": "zero", "layer": layer, "at": "word"}
    results = llama.record(target=DIFFERENCE, edit=edit)
    truth = [llama.difference(r, after={layer: replaced(np.s_[:, at], 0)}) for r, at in zip(ROWS, places, strict=True)]
    assert_close(results.samples.target[:], truth)
    for layout in ("padded", "packed"):
        keys = {"hook": "forward", "layers": [layer], "positions": "word", "layout": layout}
        whole, mean = llama.record(**keys, sweep={"reduce": ["none", "mean"]})
        for index, (each, at) in enumerate(zip(ROWS, places, strict=True)):
            truth = llama.seen(each["text"], layer)[0, at]
            assert_close(whole[layer].activation.row(index), truth)
            assert_close(mean[layer].activation[index], truth.mean(0))


def test_the_mean_leaves_out_the_padding(llama):
    layer = "model.layers.0"
    mean = torch.cat([llama.seen(each["text"], layer)[0] for each in ROWS]).mean(0)
    results = llama.record(target=DIFFERENCE, edit={"kind": "mean", "layer": layer, "at": "last"})
    truth = [llama.difference(each, after={layer: replaced(np.s_[:, -1], mean)}) for each in ROWS]
    assert_close(results.samples.target[:], truth)


def test_an_answer_of_several_tokens_is_teacher_forced(llama):
    layer = "model.layers.0"
    results = llama.record(target="logprob(long)", hook="tensor", layers=[layer])
    for index, each in enumerate(ROWS):
        prompt, answer, kept = llama.ids(each["text"]), llama.ids(each["long"]), []
        steps = llama.logits(prompt + answer, after={layer: kept.append})[len(prompt) - 1 : -1].log_softmax(1)
        truth = steps[range(len(answer)), answer].sum()
        assert results.samples.target[index] == pytest.approx(truth.item(), abs=1e-4)
        assert_close(results[layer].gradient.row(index), torch.autograd.grad(truth, kept)[0][0, : len(prompt)])


@pytest.mark.parametrize("as_table", [True, False])
def test_a_prompt_and_its_answer_must_fit_the_model_together(text_models, record, tmp_path, as_table):
    def run(answer):
        rows = [{"text": "x" * length, "answer": answer} for length in (*range(2, 22), 62)]
        (path := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        keys = {"model.name": text_models["gpt2"], "hook": "none", "target": "logprob(answer)"}
        return record("hf", path if as_table else rows, **keys)

    assert np.isfinite(run("abc").samples.target[:]).all()  # the last token is predicted, and takes no position
    with pytest.raises(BadInput, match=r"(line 21|item 20) .*need 65 positions.* takes 64.*dataset\.max_length=61"):
        run("abcd")


@pytest.mark.parametrize("model", ["gpt2", "chat"])
def test_a_first_text_that_just_fits_its_answer_passes_the_dry_runs(text_models, record, model):
    keys = {"model.name": text_models[model], "dataset.chat": False, "target": 'logprob("xyz")'}
    assert np.isfinite(record("hf", ["x" * 62, "y" * 62, "z" * 62], **keys).samples.target[:]).all()


@pytest.mark.parametrize("classes", [None, ["cat", "dog"]])
def test_an_unknown_target_lists_the_forms(record, classes):
    with pytest.raises(BadInput, match=r"target=true: .*predicted, label.*file\.py:function"):
        record(torch.nn.Linear(3, 2), torch.randn(4, 3), target="true", **{"dataset.classes": classes})


def test_a_quoted_token_and_the_next_token_loss(llama):
    token, loss = llama.record(sweep={"target": ['logit(" cat")', "loss"]})
    for index, each in enumerate(ROWS):
        ids = torch.tensor([llama.ids(each["text"])])
        output = llama.model(ids, labels=ids)
        assert token.samples.target[index] == pytest.approx(output.logits[0, -1, llama.ids(" cat")].item(), abs=1e-4)
        assert loss.samples.target[index] == pytest.approx(output.loss.item(), abs=1e-4)


def test_the_last_blocks_lens_is_the_output(llama):
    results = llama.record(target=DIFFERENCE, lens=True, layers=["model.layers.0", "model.layers.1"])
    assert_close(results["model.layers.1"].lens[:], [llama.difference(each) for each in ROWS])
    early = [llama.seen(each["text"], "model.layers.0") for each in ROWS]
    truth = [llama.difference(r, after={"model.layers.1": lambda _, t=t: t}) for r, t in zip(ROWS, early, strict=True)]
    assert_close(results["model.layers.0"].lens[:], truth)


def test_an_edit_of_earlier_positions_in_the_last_block_cannot_reach_the_target(llama):
    results = llama.record(target=DIFFERENCE, edit={"kind": "zero", "layer": "model.layers.1", "at": 0})
    assert row(results, "model.layers.1", "edit").cause == "edit_unreached"


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"target": "logit(long)"}, "line 1.*several tokens.*logprob"),
        ({"target": "logit(anser)"}, "no column 'anser'.*answer"),
        ({"target": "logprob(long)", "lens": True, "layers": ["model.layers.0"]}, "several tokens"),
        (
            {"target": "logprob(long)", "edit": {"kind": "zero", "layer": "lm_head", "freeze": ["model.norm"]}},
            "several",
        ),
        ({"edit": {"kind": "patch", "layer": "model.norm", "source": "other", "at": "word"}}, "In the partner.*'dog'"),
        ({"target": "logit(9999)"}, "9999"),
        ({"target": "true"}, r'logit\(" true"\).*file\.py:function'),
        ({"positions": "wrong", "hook": "forward", "layers": ["model.norm"]}, "'x' is not in the text"),
        ({"edit": {"kind": "zero", "layer": "model.norm", "at": 7}}, "6 positions, and no 7"),
        ({"edit": {"kind": "patch", "layer": "model.norm", "source": "othr"}}, "Did you mean.*other"),
    ],
)
def test_what_cannot_work_for_some_sample_is_refused(llama, keys, message):
    with pytest.raises(BadInput, match=message):
        llama.record(**keys)


def test_a_class_by_name_a_difference_and_a_unit(record, tmp_path):
    model, x, kept = resnet((32, 32)), pictures(3), []
    (tmp_path / "classes.txt").write_text("\n".join([*"abcdefgh", "dog", "cat"]))
    np.save(tmp_path / "x.npy", x.numpy())
    dataset = {"path": str(tmp_path / "x.npy"), "classes": str(tmp_path / "classes.txt")}
    sweep = {"target": ["dog", "logprob(cat)-logit(2)", "unit(layer3:37)"]}
    runs = record(model, dataset, layers=["layer2"], sweep=sweep).runs
    for layer in (model.layer2, model.layer3):
        layer.register_forward_hook(lambda _, given, output: kept.append(output))
    logits = model(x)
    truths = [logits[:, 8], logits.log_softmax(1)[:, 9] - logits[:, 2], kept[1][:, 37].mean((1, 2))]
    for run, truth in zip(runs, truths, strict=True):
        assert_close(run.samples.target[:], truth)
        assert_close(run["layer2"].gradient[:], torch.autograd.grad(truth.sum(), kept[0], retain_graph=True)[0], 1e-3)
    assert_close(runs[0].samples.confidence[:], logits.softmax(1).amax(1))


def test_packed_positions_beside_tensors_over_all_tokens(llama):
    layer, keys = "model.layers.0.self_attn", {"hook": ["forward", "attention"], "attribution": ["input_x_gradient"]}
    keys["model.kwargs"] = {"attn_implementation": "eager"}  # which returns the map as well
    packed, padded = (llama.record(layers=[layer], positions="1::2", layout=n, **keys) for n in ("packed", "padded"))
    llama.model.set_attn_implementation("eager")
    for index, each in enumerate(ROWS):
        truth = llama.model(torch.tensor([llama.ids(each["text"])]), output_attentions=True).attentions[0][0]
        assert_close(packed[layer].attention.row(index), truth[:, 1::2])
        assert_close(*(results.attributions["input_x_gradient"].row(index) for results in (packed, padded)))
        assert_close(packed[layer]["activation.1"].row(index), truth[:, 1::2])
        assert_close(*(results[layer]["activation.0"].row(index) for results in (packed, padded)))


def test_packed_positions_of_a_decoder(record, text_models, tmp_path):
    (path := tmp_path / "rows.jsonl").write_text('{"text": "a cat", "b": "the dog ran"}\n{"text": "a", "b": "mat ."}')
    layers = ["encoder.final_layer_norm", "decoder.final_layer_norm"]
    keys = {"model.name": text_models["t5"], "dataset.decoder_column": "b", "hook": "forward", "layers": layers}
    whole, chosen = record("hf", str(path), **keys), record("hf", str(path), positions="1:", layout="packed", **keys)
    for layer in layers:
        for index in range(2):
            assert_close(chosen[layer].activation.row(index), whole[layer].activation.row(index)[1:])


@pytest.mark.parametrize(("header", "token"), [("text,answer", " cat"), ("text, answer", "cat")])
def test_a_csv_keeps_the_space_that_begins_a_token(llama, record, text_models, tmp_path, header, token):
    (path := tmp_path / "rows.csv").write_text(f'{header}\n"a, b", cat\n')
    keys = {"model.name": text_models["chat"], "hook": "none", "target": "logprob(answer)"}
    results, answer = record("hf", {"path": str(path), "chat": False}, **keys), llama.ids(token)
    steps = llama.logits(llama.ids("a, b") + answer)[3:-1].log_softmax(1)
    assert results.samples.target[0] == pytest.approx(steps[range(len(answer)), answer].sum().item(), abs=1e-4)


def test_a_long_sweep_leaves_out_the_rows_that_reach_no_result(llama, monkeypatch):
    found, find = [], variants.idle_rows
    monkeypatch.setattr(replay, "_WORTH_COMPARING", 1)
    monkeypatch.setattr(variants, "idle_rows", lambda *given: found.append(find(*given)) or found[-1])
    sweep = {"edit.layer": ["model.layers.0", "model.layers.1.self_attn"], "edit.unit": range(16)}
    results = llama.record(target=DIFFERENCE, edit={"kind": "zero"}, sweep=sweep, batch_size=3, device="cpu")
    lengths = [len(llama.ids(each["text"])) for each in ROWS]
    rows = 3 * max(lengths)
    padding = rows - sum(lengths)
    # A first token has one key, so its query is idle too. Its gradient is exactly zero only on some processors.
    assert {int(flags.sum()) for flags in found[0].values()} - {padding + 3} == {0, padding, rows - 3}
    for number, run in enumerate(results.runs):
        hook = {("model.layers.0", "model.layers.1.self_attn.o_proj")[number // 16]: replaced((..., number % 16), 0)}
        assert_close(run.samples.target[:], [llama.difference(each, after=hook) for each in ROWS])
        assert "recomputed" not in run.rows[0].cause
