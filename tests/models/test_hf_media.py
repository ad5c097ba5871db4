import numpy as np
import pytest
import torch
import transformers
from intake import build, causes, opened
from media import save_sound, save_video, tone
from safetensors.torch import load_file, save_file
from tiny_hf import save_wav2vec2, save_whisper

from hookrun.errors import BadInput, UnreadableSample


def without(folder, name):
    weights = load_file(folder / "model.safetensors")
    del weights[name]
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def test_a_weight_that_only_training_reads_may_be_missing(tmp_path):
    model, _ = save_wav2vec2(tmp_path)
    built, wave = build("hf", without(tmp_path, "wav2vec2.masked_spec_embed")), torch.randn(1, 900)
    assert built.provenance["unused_weights"] == ["wav2vec2.masked_spec_embed"]
    torch.testing.assert_close(built.module(wave).logits, model(wave).logits)
    with pytest.raises(BadInput, match=r"would be random: lm_head\.bias"):
        build("hf", without(tmp_path, "lm_head.bias"))


def test_whisper_gets_its_features_its_real_frames_and_its_start_tokens(tmp_path):
    _, extractor = save_whisper(tmp_path / "model")
    save_sound(tmp_path / "clips/a.wav", tone(0.5))
    save_sound(tmp_path / "clips/b.wav", tone(2.0))
    save_sound(tmp_path / "clips/c.wav", tone(2.2))
    keys = {"language": "fr"}
    samples = opened(build("hf", tmp_path / "model", preprocess=keys), path=tmp_path / "clips", preprocess=keys)
    given = samples.load(0).kwargs
    assert np.array_equal(given["input_features"], extractor(tone(0.5), sampling_rate=16_000).input_features[0])
    assert given["attention_mask"].tolist() == [1] * 50 + [0] * 150
    assert given["decoder_input_ids"].tolist() == [1, 5, 6, 7] and not samples.caveats
    assert samples.load(1).kwargs["attention_mask"].all()
    with pytest.raises(UnreadableSample, match=r"2\.2 s.*preprocess\.seconds=2"):
        samples.load(2)
    assert causes(opened(build("hf", tmp_path / "model"), path=tmp_path / "clips")) == ["preprocessing_assumed"]


def test_a_video_model_gets_its_own_processor(tmp_path):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    config = transformers.VideoMAEConfig(image_size=16, patch_size=8, num_frames=4, **sizes)
    transformers.VideoMAEForVideoClassification(config).save_pretrained(tmp_path / "model")
    (processor := transformers.VideoMAEImageProcessor(size=16, crop_size=16)).save_pretrained(tmp_path / "model")
    frames = save_video(tmp_path / "a.mp4", 10)
    [got] = opened(build("hf", tmp_path / "model"), path=tmp_path / "a.mp4").load(0).inputs
    torch.testing.assert_close(got, processor(list(frames[::3]), return_tensors="pt").pixel_values[0])
