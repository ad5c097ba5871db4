"""Generation, against transformers' own `generate` on one text at a time."""

import numpy as np
import pytest
import torch

import hookrun
from hookrun.common.records import storable
from hookrun.runner import generation

transformers = pytest.importorskip("transformers")
AutoModelForCausalLM, AutoTokenizer = transformers.AutoModelForCausalLM, transformers.AutoTokenizer
TEXTS = ["a cat", "the dogs ran on a mat", "dog", "the cat sat"]
LAYER = "model.layers.0"


def generated(folder, kind, text, **options):
    model, tokenizer = (getattr(transformers, k).from_pretrained(folder) for k in (kind, "AutoTokenizer"))
    options |= {"return_dict_in_generate": True, "output_hidden_states": True, "do_sample": False}
    return model.generate(**tokenizer(text, return_tensors="pt"), max_new_tokens=6, **options), tokenizer


@pytest.fixture
def respond(record, text_models):
    def run(model="chat", texts=TEXTS, **keys):
        usual = {"model.name": text_models[model], "generate.max_new_tokens": 6, "layers": LAYER, "hook": "forward"}
        return record("hf", texts, **usual | keys)

    return run


def test_recorded_values_are_those_of_the_steps(respond, text_models, monkeypatch):
    ways, steps = [], generation.Generation._steps
    monkeypatch.setattr(generation.Generation, "_steps", lambda *a: ways.append((len(a[1]), a[2])) or steps(*a))
    results = respond(layout="packed")
    assert ways == [(1, True), (4, True)]  # the rehearsal, and then one batch with a cache
    for row, text in enumerate(TEXTS):
        true, tokenizer = generated(text_models["chat"], "AutoModelForCausalLM", text)
        ids, start = true.sequences[0], len(tokenizer(text).input_ids)
        assert results.tokens.id.row(row).tolist() == ids.tolist()
        assert results.samples.response[row] == tokenizer.decode(ids[start:], skip_special_tokens=True)
        states = torch.cat([step[1][0] for step in true.hidden_states])
        np.testing.assert_allclose(results[LAYER].activation.row(row)[:-1], states, atol=1e-4)


@pytest.mark.parametrize("edit", ["all", "last", "response", "patch"])
def test_an_edit_is_on_in_each_step(respond, text_models, tmp_path, edit):
    model, tokenizer = (kind.from_pretrained(text_models["chat"]) for kind in (AutoModelForCausalLM, AutoTokenizer))
    vector, pairs = torch.linspace(-9, 9, 16), [("a cat", "a dog ran"), ("the dogs ran", "cat.")]
    np.save(tmp_path / "v.npy", vector)
    (tmp_path / "t.csv").write_text("text,other\n" + "\n".join(map(",".join, pairs)))
    keys = {"edit": "add", "edit.vector": tmp_path / "v.npy", "edit.at": edit}
    keys = {"edit": "patch", "edit.source": "other", "edit.at": "last"} if edit == "patch" else keys
    results = respond(texts=tmp_path / "t.csv", **keys, **{"edit.layer": LAYER})
    for row, (text, other) in enumerate(pairs):
        source = model(**tokenizer(other, return_tensors="pt"), output_hidden_states=True).hidden_states[1][:, -1]
        steps = []

        def change(_, __, output, source=source, steps=steps):
            if edit == "patch":
                output[:, -1] = output[:, -1] if steps else source
            elif steps or edit != "response":
                output[:, 0 if edit == "all" else -1 :] += vector
            steps.append(output[0].clone())

        with model.model.layers[0].register_forward_hook(change):
            ids = model.generate(**tokenizer(text, return_tensors="pt"), max_new_tokens=6)[0]
        assert "".join(results.samples.tokens.row(row)).startswith(text)
        said = tokenizer.decode(ids[len(steps[0]) :], skip_special_tokens=True)
        assert results.samples.response[row] == storable(said)
        np.testing.assert_allclose(results[LAYER].activation.row(row)[:-1], torch.cat(steps), atol=1e-4)


def test_a_decoder_generates_with_cross_attention(respond, text_models):
    layer = "decoder.block.1.layer.1.EncDecAttention"
    results = respond("t5", layers=layer, hook="attention", **{"model.kwargs.attn_implementation": "eager"})
    for row, text in enumerate(TEXTS):
        model = transformers.AutoModelForSeq2SeqLM.from_pretrained(text_models["t5"], attn_implementation="eager")
        inputs = transformers.AutoTokenizer.from_pretrained(text_models["t5"])(text, return_tensors="pt")
        true = model.generate(**inputs, max_new_tokens=6, return_dict_in_generate=True, output_attentions=True)
        maps = torch.cat([step[1][0] for step in true.cross_attentions], 1)
        np.testing.assert_allclose(results[layer].attention.row(row)[:, :-1], maps, atol=1e-5)


def test_draws_follow_the_seed_and_the_sample_alone(respond, text_models, tmp_path):
    (tmp_path / "t.txt").write_text("\n".join(TEXTS))
    settings = ({}, {"batch_size": 1, "dataset.where": "id!='a cat'"}, {"seed": 1})
    together, alone, other = (
        list(respond(texts=tmp_path / "t.txt", **{"generate.temperature": 1.5}, **keys).samples.response)
        for keys in settings
    )
    assert together[1:] == alone and all(ours != theirs for ours, theirs in zip(together, other, strict=True))


def test_a_draw_is_one_from_the_softmax_and_an_end_token_ends_it():
    chooser, logits = object.__new__(generation.Generation), torch.tensor([0.0, 1.0, 2.0])
    chooser._settings, chooser._first, chooser._ends = type("", (), {"temperature": 2.0}), None, {0}
    drafts = [generation._Draft(None, torch.Generator().manual_seed(seed)) for seed in range(3000)]
    for _ in range(2):
        chooser._choose(drafts, logits.expand(len(drafts), 3))
    np.testing.assert_allclose(np.bincount([d.tokens[0] for d in drafts]) / 3000, (logits / 2).softmax(0), atol=0.025)
    assert all(len(draft.tokens) == (1 if draft.tokens[0] == 0 else 2) for draft in drafts)


def test_a_cache_that_changes_the_values_is_done_without(record, text_models):
    model = transformers.AutoModelForCausalLM.from_pretrained(text_models["chat"])
    model.model.norm.register_forward_hook(lambda _, __, out: -out if out.shape[1] == 1 else out)
    results = record(model, TEXTS[:2], layers=LAYER, hook="forward", **{"generate.max_new_tokens": 6})
    true, tokenizer = generated(text_models["chat"], "AutoModelForCausalLM", TEXTS[1])
    assert results.samples.response[1] == tokenizer.decode(true.sequences[0, -6:], skip_special_tokens=True)


def test_what_cannot_generate_is_refused(respond, record, text_models):
    with pytest.raises(hookrun.BadInput, match="needs a language model"):
        respond("bert", layers="bert.pooler")
    with pytest.raises(hookrun.BadInput, match=r"has 60 tokens, and .* takes 58 beside the 6 to be generated"):
        respond(texts=["x" * 60])
    config = transformers.AutoConfig.from_pretrained(text_models["bert"])
    with pytest.raises(hookrun.BadInput, match="no token changes those before it"):
        record(transformers.BertForMaskedLM(config), TEXTS, hook="none", **{"generate.max_new_tokens": 3})


def test_a_text_that_is_left_out_needs_no_response(respond, tmp_path):
    (tmp_path / "t.txt").write_text("x" * 60 + "\na cat")
    results = respond(texts=tmp_path / "t.txt", positions="response", **{"dataset.on_error": "skip"})
    assert (list(results.samples.id), len(results[LAYER].activation.row(0))) == (["a cat"], 6)


def test_a_soft_prompt_generates_what_peft_does(record, text_models):
    peft = pytest.importorskip("peft")
    tokenizer = AutoTokenizer.from_pretrained(text_models["gpt2"])
    torch.manual_seed(0)
    tuning = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(text_models["gpt2"]), tuning).eval()
    keys = {"hook": "none", "target": 1, "generate.max_new_tokens": 3}
    results = record(model, TEXTS, **keys)
    for row, text in enumerate(TEXTS):
        given = tokenizer(text, return_tensors="pt")
        said = model.generate(**given, max_new_tokens=3, do_sample=False)[0, given.input_ids.shape[1] :]
        assert results.samples.response[row] == storable(tokenizer.decode(said, skip_special_tokens=True))
    with pytest.raises(hookrun.BadInput, match=r"only edit\.at=all fits"):
        record(model, TEXTS, **keys, edit={"kind": "zero", "layer": "base_model.transformer.h.0", "at": "last"})
