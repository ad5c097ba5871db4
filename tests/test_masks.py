"""Each input has its own mask and size, and an axis follows one only by evidence."""

import pytest
import torch
import transformers
from hook_cases import Block
from references import assert_close, plain_hook, seeded
from torch import nn
from torch.nn import functional as F

import hookrun

LENGTHS = [8, 3, 5, 4]
RIGHT = (torch.arange(8) < torch.tensor(LENGTHS)[:, None]).long()
SMALL = {"hidden_size": 12, "intermediate_size": 20, "num_hidden_layers": 1, "num_attention_heads": 2}


def ids(width=8, seed=0):
    return torch.randint(3, 50, (4, width), generator=torch.Generator().manual_seed(seed))


def floats(*shape):
    return torch.randn(4, *shape, generator=torch.Generator().manual_seed(0))


def seen(model, layer, **inputs):
    """The layer's first output for one sample."""
    kept = []
    with model.get_submodule(layer).register_forward_hook(lambda _, __, out: kept.append(out)):
        model(**{name: tensor[None] for name, tensor in inputs.items()})
    return (kept[0][0] if isinstance(kept[0], tuple) else kept[0])[0].detach()


def gpt2():
    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=50, bos_token_id=0, eos_token_id=0)
    return seeded(lambda: transformers.GPT2LMHeadModel(config))


def test_the_encoders_mask_is_not_put_on_a_decoder_of_the_same_width(record):
    config = transformers.T5Config(vocab_size=50, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2, use_cache=False)
    model, source, target = seeded(lambda: transformers.T5ForConditionalGeneration(config)), ids(), ids(seed=1)
    data = {"input_ids": source, "attention_mask": RIGHT, "decoder_input_ids": target}
    layer, cross = "decoder.final_layer_norm", "decoder.block.0.layer.1"
    whole = record(model, data, layers=[layer, cross], hook=["forward", "attention"])
    own_mask = record(model, data | {"decoder_attention_mask": RIGHT.flip(0)}, layers=layer, hook="forward")
    for index, length in enumerate(LENGTHS):
        true = seen(model, layer, input_ids=source[index, :length], decoder_input_ids=target[index])
        assert_close(whole[layer].activation.row(index), true)
        assert whole[cross].attention.row(index).shape == (2, 8, length)
        assert_close(own_mask[layer].activation.row(index), true[: LENGTHS[3 - index]])


def test_a_picture_beside_a_text_keeps_its_class_token(record):
    text = dict(SMALL, vocab_size=50, max_position_embeddings=17, eos_token_id=2, bos_token_id=0, pad_token_id=1)
    config = transformers.CLIPConfig(text_config=text, vision_config=dict(SMALL, image_size=32, patch_size=8))
    model, layer = seeded(lambda: transformers.CLIPModel(config)), "vision_model.encoder.layers.0"
    data = {"input_ids": ids(17), "attention_mask": F.pad(RIGHT, (0, 9)), "pixel_values": floats(3, 32, 32)}
    true = torch.stack([seen(model, layer, **{name: data[name][index] for name in data}) for index in range(4)])
    assert_close(record(model, data, layers=layer, hook="forward", reduce="cls")[layer].activation, true[:, 0])
    assert_close(record(model, data, layers=layer, hook="forward")[layer].activation.row(1), true[1])


def test_arrays_padded_on_the_left_get_their_values_alone_at_their_own_positions(record):
    model, x, mask, layer = gpt2(), ids(), RIGHT.flip(1), "transformer.h.0"
    data, at = {"input_ids": x, "attention_mask": mask}, lambda out, batch: out.logits[:, -1, 5] * batch["mask"][:, -1]
    results = record(model, data, layers=layer, target=at)
    assert results.rows[0].cause == "padding_dependent"
    assert results.samples["mask"][...].tolist() == mask.bool().tolist()
    for index, length in enumerate(LENGTHS):
        assert_close(results[layer].activation[index, -length:], seen(model, layer, input_ids=x[index, -length:]))
        assert_close(results.samples["target"][index], model(x[index, None, -length:]).logits[0, -1, 5])


def test_padding_on_the_left_that_only_a_late_sample_has(record):
    model, x, mask = gpt2(), ids().repeat(100, 1), torch.ones(400, 8, dtype=torch.long)
    mask[301, :3] = 0
    results = record(model, {"input_ids": x, "attention_mask": mask}, layers="transformer.h.0", hook="forward")
    assert_close(results["transformer.h.0"].activation.row(301), seen(model, "transformer.h.0", input_ids=x[301, 3:]))


class Sequence(nn.Module):
    """Embeds, changes the length by `change`, and mixes the real positions."""

    def __init__(self, change):
        super().__init__()
        self.change, self.embed, self.layer, self.head = change, nn.Embedding(50, 8), nn.Linear(8, 8), nn.Linear(8, 5)
        self.conv, self.prompt = nn.Conv1d(8, 8, 2, 2), nn.Parameter(torch.randn(3, 8))

    def forward(self, input_ids, attention_mask):
        h, real = self.change(self, self.embed(input_ids), attention_mask)
        return self.head((self.layer(h) * real[..., None]).sum(1))


def prompted(m, h, real):
    return torch.cat([m.prompt.expand(len(h), -1, -1), h], 1), F.pad(real, (3, 0), value=1)


def strided(m, h, real):
    return m.conv(h.mT).mT, real[:, 1::2]


def windowed(m, h, real):
    missing = -h.shape[1] % 4
    return F.pad(h, (0, 0, 0, missing)), F.pad(real, (0, missing))


@pytest.mark.parametrize("how", ["mean", "last"])
@pytest.mark.parametrize("change", [prompted, strided, windowed])
def test_a_reduce_counts_only_the_real_positions_of_a_sequence_of_another_length(record, change, how):
    model, x = seeded(lambda: Sequence(change)), ids()
    results = record(model, {"input_ids": x, "attention_mask": RIGHT}, layers="layer", reduce=how)
    for index, length in enumerate(LENGTHS):
        true = seen(model, "layer", input_ids=x[index, :length], attention_mask=torch.ones(length))
        true = true[:length] if change is windowed else true
        assert_close(results["layer"].activation[index], true.mean(0) if how == "mean" else true[-1])


def test_a_model_that_takes_one_width_has_its_frames_found_by_their_content(record):
    sizes = {"encoder_ffn_dim": 8, "decoder_ffn_dim": 8, "encoder_attention_heads": 2, "decoder_attention_heads": 2}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1, "vocab_size": 50}
    config = transformers.WhisperConfig(
        num_mel_bins=6, d_model=16, encoder_layers=1, decoder_layers=1, max_source_positions=16, **sizes, **tokens
    )
    model, layer = seeded(lambda: transformers.WhisperForConditionalGeneration(config)), "model.encoder.layers.0"
    data = {"input_features": floats(6, 32), "decoder_input_ids": ids(2)}
    masked = data | {"attention_mask": RIGHT.repeat_interleave(4, 1)}
    results = record(model, masked, layers=layer, hook="forward", reduce="mean")
    assert results.rows[0].cause == ""
    for index, length in enumerate(LENGTHS):
        true = seen(model, layer, **{name: data[name][index] for name in data})
        assert_close(results[layer].activation[index], true[: 2 * length].mean(0))


def test_as_many_classes_as_positions_are_not_masked(record):
    class Flat(nn.Sequential):
        def forward(self, x, attention_mask):
            return super().forward(x * attention_mask[..., None])

    model, x = seeded(lambda: Flat(nn.Flatten(), nn.Linear(24, 8))), floats(8, 3)
    results = record(model, {"x": x, "attention_mask": RIGHT}, layers="1", hook="forward")
    assert_close(results["1"].activation, model(x, RIGHT))


def test_a_bare_mask_of_the_other_sense_is_read(record):
    class Pooled(nn.Sequential):
        def forward(self, x, mask):
            return super().forward(x).masked_fill(mask[..., None], 0).sum(1)

    model, x = seeded(lambda: Pooled(nn.Linear(3, 2))), floats(8, 3)
    results = record(model, {"x": x, "mask": RIGHT == 0}, layers="0", hook="forward", reduce="max")
    assert_close(results["0"].activation, torch.stack([model[0](x[i, :n]).amax(0) for i, n in enumerate(LENGTHS)]))


def queries():
    def flow(m, x):
        return m.head(m.decoder(m.queries.weight.expand(len(x), -1, -1), m.conv(x).flatten(2).mT))

    parts = {"conv": nn.Conv2d(3, 16, 8, 8), "queries": nn.Embedding(10, 16), "head": nn.Linear(16, 5)}
    return seeded(lambda: Block(flow, decoder=nn.TransformerDecoderLayer(16, 2, 8, 0.0, batch_first=True), **parts))


def test_as_many_features_as_patches_are_no_map_and_no_positions(record):
    model, x = queries(), floats(3, 32, 32)
    results = record(model, x, attribution=["gradcam"])
    assert list(results.layers()) == ["conv"]
    assert_close(results["conv"].gradient, plain_hook(model, "conv", x, target=lambda out: out.amax((1, 2)))[1])
    with pytest.raises(hookrun.BadInput, match="no positions to reduce over"):
        record(model, x, layers="decoder", reduce="mean")


def test_a_spectrogram_is_reduced_over_both_of_its_axes(record):
    model, x = (
        seeded(lambda: Block(lambda m, x: m.conv(x[:, None]).mean((2, 3)), conv=nn.Conv2d(1, 3, 3))),
        floats(9, 12),
    )
    assert_close(record(model, x, layers="conv", hook="forward", reduce="mean")["conv"].activation, model(x))


def test_a_class_token_is_known_without_a_tokenizer(record):
    bert = seeded(lambda: transformers.BertModel(transformers.BertConfig(vocab_size=50, **SMALL)))
    tokens = ids().index_fill(1, torch.tensor([0]), 1)
    data, keys = {"input_ids": tokens, "attention_mask": RIGHT}, {"hook": "forward", "reduce": "cls"}
    layer = "encoder.layer.0.output"
    stored = record(bert, data, layers=layer, **keys)[layer].activation
    assert_close(stored[1], seen(bert, layer, input_ids=tokens[1, :3])[0])
    with pytest.raises(hookrun.BadInput, match="no class token"):  # its first token sees nothing after it
        record(gpt2(), data, layers="transformer.ln_f", **keys)


class TwoTexts(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.late = nn.Embedding(50, 3), nn.Embedding(50, 3), nn.Linear(3, 3)

    def forward(self, input_ids, attention_mask, decoder_input_ids, decoder_attention_mask):
        first = self.first(input_ids)
        first = self.late(first) if (input_ids == 1).any() else first
        second = self.second(decoder_input_ids)
        return (first * attention_mask[..., None]).sum(1) + (second * decoder_attention_mask[..., None]).sum(1)


TWO_TEXTS = {
    "input_ids": ids().index_put((torch.tensor(3), torch.tensor(0)), torch.tensor(1)),
    "attention_mask": RIGHT,
    "decoder_input_ids": ids(seed=1),
    "decoder_attention_mask": RIGHT.flip(1),
}


def test_a_row_leaves_out_the_left_padding_of_a_second_sequence(record):
    model = seeded(TwoTexts)
    results = record(model, TWO_TEXTS, layers="second", hook="forward")
    assert (results.samples["mask_2"][:] == RIGHT.flip(1).numpy()).all()
    assert_close(results["second"].activation.row(1), model.second(ids(seed=1)[1, -3:]).detach())


def test_a_layer_that_fires_late_is_reduced_or_says_that_it_is_not(record):
    model, keys = seeded(TwoTexts), {"layers": "late", "hook": "forward", "reduce": "mean"}
    assert "no_positions" in record(model, TWO_TEXTS, **keys).report[0]["cause"]
    stored = record(model, TWO_TEXTS, axes=["token", "feature"], **keys)["late"].activation
    assert_close(stored[3], model.late(model.first(TWO_TEXTS["input_ids"][3, :4])).mean(0).detach())


def test_a_window_as_long_as_the_first_samples_is_not_their_sequence(record):
    class Windows(Block):
        def forward(self, x, lengths):
            windows = self.inner(F.pad(x, (0, 0, 0, x.shape[1] % 2)).reshape(-1, 2, 3)).view(len(x), -1, 3)
            return (windows * (torch.arange(windows.shape[1]) < lengths[:, None])[..., None]).sum(1)

    model, x = seeded(lambda: Windows(None, inner=nn.Linear(3, 3))), floats(8, 3)
    results = record(model, {"x": x, "lengths": torch.tensor([2, 2, 2, 8])}, layers="inner", hook="forward")
    assert_close(results["inner"].activation.row(0).squeeze(), model.inner(x[0, :2]).detach())
