import sys

import nibabel
import numpy as np
import pytest
import soundfile
import torch
import torchvision
from intake import build, causes, loaded, opened, save_pictures
from media import AFFINE, save_sound, save_video, save_volume, tone
from torch import nn

from hookrun.errors import BadInput, UnreadableSample

PLAIN = {"resize": [24, 32], "size": [24, 32], "mean": 0, "std": 1}


@pytest.mark.parametrize(
    ("name", "rate", "error"), [("a.wav", 44_100, 1e-3), ("a.FLAC", 8_000, 1e-3), ("a.mp3", 48_000, 0.03)]
)
def test_a_sound_is_mixed_and_resampled(tmp_path, name, rate, error):
    save_sound(tmp_path / name, tone(0.5, rate)[:, None] * [1.5, 0.5], rate)
    [sample] = loaded(opened(path=tmp_path, preprocess={"sample_rate": 16_000}))
    np.testing.assert_allclose(sample.args[0][500:-500], tone(0.5)[500:-500], atol=error)
    assert not sample.caveats


def test_without_a_rate_it_is_the_first_file_s(tmp_path):
    save_sound(tmp_path / "dog/a.wav", tone(0.5))
    save_sound(tmp_path / "owl/b.wav", tone(0.5, 8_000), 8_000)
    first, second = loaded(opened(path=tmp_path, preprocess={"seconds": 0.25}))
    assert np.array_equal(first.args[0], tone(0.25)) and second.args[0].shape == (4_000,)
    assert (first.label, causes(first), second.label, causes(second)) == (0, [], 1, ["preprocessing_assumed"])


@pytest.mark.parametrize(
    ("model", "want"),
    [
        (nn.Conv1d(1, 3, 5), lambda wave: wave.mean(1)[None]),
        (nn.Conv1d(2, 3, 5), lambda wave: wave.T),
        (nn.Sequential(nn.Unflatten(1, (1, -1)), nn.Conv1d(1, 3, 5)), lambda wave: wave.mean(1)),
    ],
)
def test_a_sound_has_the_axes_that_the_model_runs_on(tmp_path, model, want):
    wave = np.stack([tone(0.1), tone(0.1, pitch=100)], 1)
    save_sound(tmp_path / "a.wav", wave)
    save_pictures(tmp_path, "cover.png")
    samples = opened(model, path=tmp_path)
    assert np.array_equal(samples.load(0).args[0], want(wave)) and causes(samples) == ["input_assumed"]


def test_a_table_lists_sounds(tmp_path):
    save_sound(tmp_path / "clips/a.wav", tone(0.1))
    (tmp_path / "list.csv").write_text("audio,label\nclips/a.wav,3\n")
    [sample] = loaded(opened(path=tmp_path / "list.csv"))
    assert (sample.id, sample.label) == ("clips/a.wav", 3) and np.array_equal(sample.args[0], tone(0.1))


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz"])
def test_a_volume_has_its_real_values_and_its_affine(tmp_path, name):
    stored = np.arange(4 * 5 * 6 * 2, dtype=np.int16).reshape(4, 5, 6, 2)
    image = nibabel.Nifti1Image(stored, AFFINE)
    image.header.set_slope_inter(2, -1000)
    nibabel.save(image, tmp_path / name)
    [sample] = loaded(opened(nn.Conv3d(2, 1, 1), path=tmp_path / name, preprocess={"mean": [40, 0], "std": 400}))
    want = (np.moveaxis(stored, 3, 0) * 2.0 - 1000 - np.reshape([40, 0], (2, 1, 1, 1))) / 400
    np.testing.assert_allclose(sample.args[0], want, rtol=1e-6)
    assert np.array_equal(sample.facts["affine"], AFFINE)


def test_the_affine_follows_resizing_and_cropping(tmp_path):
    def places(affine, shape):
        return nibabel.affines.apply_affine(np.asarray(affine), np.moveaxis(np.indices(shape), 0, -1))

    save_volume(tmp_path / "a.nii", places(AFFINE, (8, 9, 12)))  # each voxel holds its own millimetres
    [sample] = loaded(opened(path=tmp_path, preprocess={"resize": [4, 18, 8], "size": [6, 11, 5]}))
    got = sample.args[0].permute(1, 2, 3, 0)
    np.testing.assert_allclose(got[1:5], places(sample.facts["affine"], (6, 11, 5))[1:5], atol=1e-4)
    assert not got[[0, 5]].any()


@pytest.mark.parametrize(
    ("name", "count", "keys", "numbers"),
    [
        ("a.mp4", 10, {"frames": 4}, [0, 3, 6, 9]),
        ("a.mkv", 11, {"frames": 3, "frame_step": 2}, [3, 5, 7]),
        ("a.mp4", 2, {"frames": 4}, [0, 0, 1, 1]),
    ],
)
def test_a_video_says_which_frames_were_taken(tmp_path, name, count, keys, numbers):
    frames = save_video(tmp_path / name, count)
    [sample] = loaded(opened(nn.Conv3d(3, 1, 1), path=tmp_path, preprocess=PLAIN | keys))
    np.testing.assert_allclose(sample.args[0], np.moveaxis(frames[numbers], 3, 0) / 255, rtol=1e-6)
    assert sample.facts["frames"].tolist() == numbers
    np.testing.assert_allclose(sample.facts["frame_times"], np.divide(numbers, 10))


def test_a_video_is_upright_and_has_time_first_if_the_model_needs_it(tmp_path):
    frames = save_video(tmp_path / "a.mp4", 4, 32, 24, rotation=90)
    model = nn.Sequential(nn.Flatten(0, 1), nn.Conv2d(3, 1, 1))
    [sample] = loaded(opened(model, path=tmp_path, preprocess=PLAIN | {"frames": 4}))
    np.testing.assert_allclose(sample.args[0], np.rot90(np.moveaxis(frames, 3, 1), 1, (2, 3)) / 255, rtol=1e-6)


def test_torchvision_s_video_models_get_their_preset(tmp_path):
    frames = torch.from_numpy(save_video(tmp_path / "a.mp4", 16)).permute(0, 3, 1, 2).contiguous()
    with torch.device("meta"):
        model = build("torchvision", "r3d_18", pretrained=False)
    preset = torchvision.models.video.R3D_18_Weights.DEFAULT.transforms()
    assert torch.equal(opened(model, path=tmp_path).load(0).args[0], preset(frames))


def test_one_array_a_file(tmp_path):
    arrays = [np.random.default_rng(n).normal(size=(n, 3)) for n in (4, 6, 5)]
    np.save(tmp_path / "a.npy", arrays[0])
    np.savez(tmp_path / "b.npz", x=arrays[1], label=2)
    torch.save(torch.from_numpy(arrays[2]), tmp_path / "c.pt")
    samples = loaded(opened(path=tmp_path))
    assert all(np.array_equal(sample.inputs[0], array) for sample, array in zip(samples, arrays, strict=True))
    assert [sample.label for sample in samples] == [None, 2, None]
    assert opened(path=tmp_path).identify(1) == ("b.npz", 2, samples[1].digest)  # or a resume would see a change


NOISE = np.random.default_rng(0).uniform(-1, 1, (20, 20, 20)).astype(np.float32)
WRITERS = {
    **dict.fromkeys((".wav", ".flac", ".au", ".aiff"), lambda path: save_sound(path, NOISE.ravel())),
    ".rf64.wav": lambda path: soundfile.write(path, NOISE.ravel(), 16_000, format="RF64"),
    **dict.fromkeys((".nii", ".nii.gz"), lambda path: save_volume(path, NOISE)),
    ".mp4": lambda path: save_video(path, 6),
    ".npy": lambda path: np.save(path, NOISE),
}


@pytest.mark.parametrize("suffix", WRITERS)
def test_a_damaged_file_is_named(tmp_path, suffix):
    WRITERS[suffix](whole := tmp_path / f"whole{suffix}")
    for name, content in {"cut": whole.read_bytes()[:-3000], "empty": b"", "page": b"<html>Not found</html>"}.items():
        (tmp_path / f"{name}{suffix}").write_bytes(content)
    samples = opened(path=tmp_path)
    for index, name in enumerate(["cut", "empty", "page"]):
        with pytest.raises(UnreadableSample, match=name):
            samples.load(index)
    assert samples.load(3).inputs


def test_a_file_over_the_limit_is_refused_unread(tmp_path):
    save_sound(tmp_path / "long.wav", np.zeros(601 * 100), 100)
    header = nibabel.Nifti1Header()
    header.set_data_shape((2000, 2000, 2000))
    (tmp_path / "large.nii").write_bytes(header.binaryblock + bytes(4))
    for name in ("long.wav", "large.nii"):
        with pytest.raises(UnreadableSample, match="over the limit"):
            opened(path=tmp_path / name).load(0)


def test_what_cannot_work_is_refused(tmp_path, monkeypatch):
    save_sound(tmp_path / "a.wav", tone(0.1))
    with pytest.raises(BadInput, match=r"data is sounds, and .* takes pictures"):
        opened(build("timm", "test_vit", pretrained=False), path=tmp_path)
    with pytest.raises(BadInput, match=r"preprocess\.frames has no effect"):
        opened(path=tmp_path, preprocess={"frames": 3})
    monkeypatch.setitem(sys.modules, "soundfile", None)
    with pytest.raises(BadInput, match=r"pip install '\.\[sound\]'"):
        opened(path=tmp_path)
