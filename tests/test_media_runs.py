"""Sounds, volumes and videos from their files to their maps, against autograd and transformers on each alone."""

import h5py
import nibabel
import numpy as np
import pytest
import torch
import transformers
from media import AFFINE, save_sound, save_video, save_volume, tone
from tiny_hf import save_wav2vec2, save_whisper
from torch import nn
from torch.nn import functional

import hookrun
from hookrun.report.maps import drawings


def assert_close(stored, true):
    true = true.detach().float()
    torch.testing.assert_close(torch.as_tensor(stored).float(), true, rtol=1e-3, atol=1e-4 * float(true.abs().max()))


def net3d(channels=1):
    torch.manual_seed(3)
    layers = nn.Conv3d(channels, 4, 3, 2, 1), nn.Tanh(), nn.Conv3d(4, 6, 3, 2, 1), nn.Tanh()
    return nn.Sequential(*layers, nn.AdaptiveAvgPool3d(1), nn.Flatten(), nn.Linear(6, 2)).eval()


def true_maps(model, x):
    """Grad-CAM at layer 2, and the input's gradient."""
    a = model[:3](x := x[None].clone().requires_grad_())
    g, saliency = torch.autograd.grad(model[3:](a).max(), (a, x))
    return (a * g.mean((2, 3, 4), keepdim=True)).sum(1).relu()[0], saliency[0].abs()


def resized(cam, size):
    return functional.interpolate(cam[None, None], tuple(size), mode="trilinear")[0, 0]


def test_volumes_of_unequal_size(tmp_path, record):
    model, volumes = net3d(), [torch.randn(size) for size in [(8, 12, 16), (8, 12, 16), (12, 8, 10)]]
    for number, volume in enumerate(volumes):
        save_volume(tmp_path / f"scans/{number}.nii.gz", volume.numpy())
    results = record(model, tmp_path / "scans", layers="2", attribution=["gradcam", "saliency"], reduce="mean")
    assert results["2"].gradcam.axes == ("sample", "depth", "height", "width")
    assert np.array_equal(results.samples["affine"][:], [AFFINE] * 3)
    for row, volume in enumerate(volumes):
        cam, saliency = true_maps(model, volume[None])
        assert_close(results["2"].gradcam.row(row), cam)
        assert_close(results["2"].gradcam.at_input_size(row), resized(cam, volume.shape))
        assert_close(results.attributions["saliency"].row(row), saliency)
        assert_close(results["2"].activation[row], model[:3](volume[None, None]).mean((0, 2, 3, 4)))


def test_deletion_in_a_volume(record):
    model, x = net3d(), torch.randn(2, 1, 4, 5, 6)
    results = record(model, x, attribution="saliency", metrics="deletion", hook="none")
    for row, volume in enumerate(x):
        order = true_maps(model, volume)[1].flatten().argsort(descending=True)
        steps = torch.stack([volume.flatten().index_fill(0, order[: 6 * step], 0) for step in range(21)])
        chances = model(steps.view(21, *volume.shape)).softmax(1)[:, model(volume[None]).argmax()]
        assert_close(results.metrics["saliency.deletion"][row], torch.trapezoid(chances, dx=1 / 20))


class Turned(nn.Module):
    """Every size is 4, so only the runs can tell the axes apart."""

    def __init__(self):
        super().__init__()
        self.conv, self.turned = nn.Conv3d(4, 4, 1), nn.Identity()

    def forward(self, x):
        return self.turned(self.conv(x).permute(0, 4, 2, 1, 3)).mean((1, 2, 4))


class Frames(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.mix = nn.Conv2d(3, 4, 3), nn.Linear(4, 4)

    def forward(self, x):
        return self.mix(self.conv(x.flatten(0, 1)).mean((2, 3)).unflatten(0, x.shape[:2])).mean(1)


class Tubes(nn.Module):
    """It takes one size only."""

    def __init__(self):
        super().__init__()
        self.patches, self.places = nn.Conv3d(1, 5, 2, 2), nn.Parameter(torch.randn(1, 25, 5))
        self.mix = nn.Linear(5, 5)

    def forward(self, x):
        tokens = self.patches(x).flatten(2).transpose(1, 2)
        return self.mix(torch.cat([tokens[:, :1] * 0, tokens], 1) + self.places).tanh().mean(1)


def test_axes_are_found_by_evidence(record):
    turned = record(Turned(), torch.randn(3, 4, 4, 4, 4), layers="turned")["turned"]
    assert turned.activation.axes[1:] == ("width", "depth", "channel", "height")
    frames = record(Frames(), torch.randn(3, 5, 3, 6, 6), layers="mix")["mix"]
    assert frames.activation.axes[1:] == ("time", "feature")
    model, x = Tubes(), torch.randn(3, 1, 4, 6, 8)
    tubes = record(model, x, layers="mix", attribution="hirescam", target=1)["mix"]
    true = (torch.from_numpy(tubes.activation[:] * tubes.gradient[:])).sum(2).relu()[:, 1:].view(3, 2, 3, 4)
    assert_close(tubes.hirescam[:], true)
    assert tubes.hirescam.axes[1:] == ("depth", "height", "width")


def test_a_spectrogram_that_the_model_transposes(record):
    class Sideways(nn.Module):
        def __init__(self):
            super().__init__()
            self.patches, self.tokens = nn.Conv2d(1, 1, 4, 4, bias=False), nn.Identity()

        def forward(self, x):
            return self.tokens(self.patches(x.mT[:, None]).flatten(2).mT).square().sum(1)

    x = torch.zeros(3, 24, 12)
    x[:, 20:, :4] = torch.rand(3, 4, 4)
    methods = ["hirescam", "grad_x_activation"]
    results = record(Sideways(), x, layers=["patches", "tokens"], attribution=methods, target="sum")
    for stored in (results["patches"].hirescam, results["tokens"].hirescam):
        assert stored.axes[1:] == ("width", "height")
        true = functional.interpolate(torch.from_numpy(stored[0]).T[None, None], x.shape[1:], mode="bilinear")
        assert_close(stored.at_input_size(0), true[0, 0])
        assert stored.at_input_size(0)[-1, 0] > 0 == stored.at_input_size(0)[0, -1]


def test_videos_and_their_page(tmp_path, record):
    model, frames = net3d(3), [save_video(tmp_path / f"clips/{seed}.mp4", 15, seed=seed) for seed in range(2)]
    keys = {"resize": [24, 32], "size": [24, 32], "mean": 0, "std": 1, "frames": 8}
    results = record(model, tmp_path / "clips", layers="2", attribution="gradcam", preprocess=keys)
    maps = results["2"].gradcam
    assert maps.axes == ("sample", "time", "height", "width")
    assert results.samples["frames"][1].tolist() == list(range(0, 15, 2))
    np.testing.assert_allclose(maps.times(1), [0.3, 1.1])
    cam, _ = true_maps(model, torch.from_numpy(frames[1][::2]).permute(3, 0, 1, 2) / 255)
    assert_close(maps[1], cam)
    # The lower left tile is the third of the four frames shown, the sixth of the eight taken.
    assert np.array_equal(results.run().previews["image"][1][:, 24:, :32], np.moveaxis(frames[1][10], 2, 0))
    [drawn] = next(each for each in drawings(results.run()) if each.method == "gradcam").maps(1)
    assert_close(drawn[56:, :56], resized(cam, (8, 56, 56))[5])


def test_pictures_of_unequal_size_have_maps_at_their_own(record):
    model = nn.Sequential(nn.Conv2d(3, 4, 3, 2), nn.Tanh(), nn.Conv2d(4, 2, 1))
    pictures = [torch.randn(3, *size) for size in [(9, 13), (15, 11), (9, 13)]]
    maps = record(model, pictures, layers="0", attribution="hirescam")["0"].hirescam
    for row, picture in enumerate(pictures):
        true = functional.interpolate(torch.from_numpy(maps.row(row))[None, None], picture.shape[1:], mode="bilinear")
        assert_close(maps.at_input_size(row), true[0, 0])


@pytest.mark.parametrize(
    ("save", "layer"), [(save_wav2vec2, "wav2vec2.encoder.layers.0"), (save_whisper, "model.encoder.layers.0")]
)
def test_clips_of_unequal_length_equal_each_alone(tmp_path, record, save, layer):
    model, extractor = save(tmp_path / "model")
    lengths, seen = [0.12, 0.3, 0.2] if save is save_wav2vec2 else [0.5, 1.24, 0.8], []
    model.get_submodule(layer).register_forward_hook(
        lambda _, __, out: seen.append(out[0] if type(out) is tuple else out)
    )
    for number, seconds in enumerate(lengths):
        save_sound(tmp_path / f"clips/{number}.wav", wave := tone(seconds, pitch=200 * (number + 1)))
        start = {"decoder_input_ids": torch.tensor([[1, 4, 6, 7]])} if save is save_whisper else {}
        model(**extractor(wave, sampling_rate=16_000, return_tensors="pt"), **start)
    keys = {
        "model.name": str(tmp_path / "model"),
        "layers": [layer, "*head" if save is save_wav2vec2 else "proj_out"],
        "hook": "forward",
    }
    whole, mean = record("hf", tmp_path / "clips", sweep={"reduce": ["none", "mean"]}, **keys).runs
    assert whole[layer].activation.axes == ("sample", "time", "feature")
    assert save is save_wav2vec2 or whole["proj_out"].activation.axes[1] == "token"
    assert not any("padding_counted" in row["cause"] for row in mean.report)
    for row, seconds in enumerate(lengths):
        true = seen[row][0, : round(seconds * 50)] if save is save_whisper else seen[row][0]
        assert_close(whole[layer].activation.row(row), true)
        assert_close(mean[layer].activation[row], true.mean(0))
        step = 0.02 if save is save_whisper else 20 / 16_000
        np.testing.assert_allclose(
            whole[layer].activation.times(row), (np.arange(len(true)) + 0.5) * step, atol=1.5 * step
        )


def test_a_map_over_a_waveform(tmp_path, record, hookrun_cli):
    model = nn.Sequential(nn.Conv1d(1, 4, 8, 4), nn.Tanh(), nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(4, 2))
    waves = [np.concatenate([0 * tone(0.02), tone(seconds)]) for seconds in (0.02, 0.03)]
    for number, wave in enumerate(waves):
        save_sound(tmp_path / f"clips/{number}.wav", wave)
    results = record(model, tmp_path / "clips", layers="0", attribution="gradcam", metrics="deletion")
    a = model[0](torch.from_numpy(waves[1])[None, None])
    cam = (a * torch.autograd.grad(model[1:](a).max(), a)[0].mean(2, keepdim=True)).sum(1, keepdim=True).relu()
    assert results["0"].gradcam.axes == ("sample", "time") and "0/gradcam.deletion" in results.metrics
    assert_close(results["0"].gradcam.at_input_size(1), functional.interpolate(cam, len(waves[1]), mode="linear")[0, 0])
    inked = (results.run().previews["image"][0][0] < 128).sum(0)
    assert inked[:110].max() <= 2 < inked[114:].mean()
    outcome = hookrun_cli("export", results.path, "-o", "maps.png")
    assert outcome.status == 0 and "read again" not in outcome.err and "alone" not in outcome.err


def counting_padding(run):
    return {(row.layer, row.tensor) for row in run.rows if "padding_counted" in row.cause}


@pytest.mark.parametrize(("last", "is_padded"), [(0.12, True), (1.005, True), (1.015, False)])
def test_the_padding_of_a_spectrogram_is_not_counted_in_silence(tmp_path, record, last, is_padded):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    window = {"max_length": 100, "num_mel_bins": 36}  # which 1.015 s fill
    transformers.ASTForAudioClassification(transformers.ASTConfig(**sizes, **window)).save_pretrained(tmp_path / "ast")
    transformers.ASTFeatureExtractor(**window).save_pretrained(tmp_path / "ast")
    for number, seconds in enumerate([1.015] * 4 + [last]):
        save_sound(
            tmp_path / f"clips/{number}.wav",
            np.concatenate([tone(seconds - 0.05, pitch=300 + 200 * number), 0 * tone(0.05)]),
        )
    keys = {"model.name": str(tmp_path / "ast"), "layers": ["type:Conv2d", "type:ASTLayer"]}
    keys |= {"hook": "forward", "stats": ["mean"], "sweep": {"reduce": ["none", "mean"]}}
    whole, mean = record("hf", tmp_path / "clips", **keys).runs
    layers = [name for name in whole if is_padded and whole[name].activation.ndim > 2]
    assert len(layers) == 2 * is_padded
    assert counting_padding(whole) == {(name, "stats") for name in layers}
    assert counting_padding(mean) == {(name, tensor) for name in layers for tensor in ("activation", "stats")}


@pytest.mark.parametrize(("made", "is_padded"), [("pad(wave, (0, 800 - wave.shape[1]))", True), ("wave * 2", False)])
def test_nor_is_that_of_the_users_transform(tmp_path, record, made, is_padded):
    model = nn.Sequential(nn.Conv1d(1, 4, 8, 4), nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(4, 2))
    (tmp_path / "own.py").write_text(f"from torch.nn.functional import pad\ndef build(): return lambda wave: {made}")
    save_sound(tmp_path / "clips/0.wav", np.concatenate([tone(0.02), 0 * tone(0.01)]))
    keys = {"preprocess.factory": f"{tmp_path}/own.py:build", "layers": ["0", "3"], "hook": "forward"}
    results = record(model, tmp_path / "clips", reduce="mean", **keys)
    assert counting_padding(results) == ({("0", "activation")} if is_padded else set())
    maps = record(model, tmp_path / "clips", attribution=["gradcam", "hirescam"], **keys | {"layers": "0"})
    assert counting_padding(maps) == ({("0", "gradcam")} if is_padded else set())


def test_an_extractor_that_makes_no_attention_mask(tmp_path, record):
    sizes = {"hidden_size": 4, "num_filters": 2, "codebook_size": 4, "upsampling_ratios": [8, 5], "num_lstm_layers": 1}
    model = transformers.EncodecModel(transformers.EncodecConfig(**sizes, target_bandwidths=[1.5])).eval()
    model.save_pretrained(tmp_path / "codec")
    transformers.EncodecFeatureExtractor().save_pretrained(tmp_path / "codec")
    save_sound(tmp_path / "clips/0.wav", wave := tone(0.05, 24_000), 24_000)
    results = record(
        "hf", tmp_path / "clips", layers="encoder", hook="forward", **{"model.name": str(tmp_path / "codec")}
    )
    assert_close(results["encoder"].activation[...], model.encoder(torch.from_numpy(wave)[None, None]))


def test_exported_maps_keep_their_scans_space_and_unit(tmp_path, record, hookrun_cli):
    (tmp_path / "scans").mkdir()
    moved = AFFINE + np.eye(4, k=3)
    cases = [(4, 0, AFFINE, "mm"), (0, 1, AFFINE, "micron"), (3, 1, AFFINE, "mm"), (4, 1, moved, "unknown")]
    for number, (sform, qform, matrix, unit) in enumerate(cases):
        scan = nibabel.Nifti1Image(torch.randn(8, 12, 16).numpy(), AFFINE)
        scan.set_qform(matrix, qform)
        scan.set_sform(AFFINE, sform)
        scan.header.set_xyzt_units(unit, "sec")
        nibabel.save(scan, tmp_path / f"scans/{number}.nii")
    results = record(net3d(), tmp_path / "scans", layers="2", attribution="gradcam")
    assert hookrun_cli("export", results.path, "-o", "cam.nii.gz").status == 0
    for number, (sform, qform, matrix, unit) in enumerate(cases):
        cam = nibabel.load(f"cam-{number}.nii.gz")
        assert (cam.header["sform_code"], cam.header["qform_code"]) == (sform, 0 if matrix is moved else qform)
        assert cam.header.get_xyzt_units() == (unit, "unknown")
        np.testing.assert_allclose(cam.affine, AFFINE, atol=1e-5)


def test_a_clip_too_short_for_the_model_is_named_and_the_run_goes_on_without_it(tmp_path):
    model = nn.Sequential(nn.Conv1d(1, 4, 64, 4), nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(4, 2))
    for number, seconds in enumerate([0.03, 0.02, 0.04, 0.00125, 0.05]):
        save_sound(tmp_path / f"clips/{number}.wav", tone(seconds))
    keys = {"layers": "0", "hook": "forward", "output": tmp_path / "a.h5", "dataset.on_error": "skip"}
    with pytest.raises(hookrun.RunFailed, match=r"'3\.wav'.* 0\.00125 s it is shorter.*\(0\.02 s.*remove it.*\n.*kept"):
        hookrun.run(model, tmp_path / "clips", **keys)
    short = (tmp_path / "clips/3.wav").rename(tmp_path / "short.wav")
    with hookrun.run(model, tmp_path / "clips", **keys) as results:
        assert results.samples.id[:].tolist() == ["0.wav", "1.wav", "2.wav", "4.wav"]
        assert_close(results["0"].activation.row(3), model[0](torch.from_numpy(tone(0.05))[None]))
    short.rename(tmp_path / "clips/!.wav")
    with pytest.raises(hookrun.RunFailed, match=r"!\.wav.* 0\.00125 s the clip may be too short"):
        hookrun.run(model, tmp_path / "clips", overwrite=True, **keys)


def test_a_linked_name_has_its_own_sizes(record):
    class Two(nn.Conv2d):
        def forward(self, x):
            return super().forward(x), x.mean((2, 3))

    pictures = [torch.randn(3, *size) for size in [(9, 13), (15, 11), (9, 13)]]
    results = record(nn.Sequential(Two(3, 4, 1)), pictures, layers="0", hook="forward")
    with h5py.File(results.path) as file:
        group = file["runs/0/layers/0"]
        assert group["activation"] == group["activation.0"] and group["activation_shape"] == group["activation.0_shape"]
        assert group["activation_shape"][1].tolist() == [4, 15, 11]
