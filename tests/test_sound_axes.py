"""Which of a sound model's axes are moments and units, and where those moments lie."""

import pytest
import torch
from hook_cases import Block
from media import save_sound, tone
from references import assert_close, plain_hook, row, seeded
from test_places import Attention
from torch import nn
from torch.nn import functional

import hookrun


@pytest.fixture
def clip(tmp_path):
    for number, seconds in enumerate((0.02, 0.03)):
        save_sound(tmp_path / f"clips/{number}.wav", wave := tone(seconds, pitch=300 + 200 * number))
    return tmp_path / "clips", torch.from_numpy(wave)[None, None]


def test_a_sounds_class_token_is_no_moment(record, clip):
    def flow(m, x):
        frames = m.embed(x).mT
        return m.head(m.mix(torch.cat([m.token.weight.expand(len(x), 1, -1), frames], 1))[:, 0])

    parts = lambda: {"embed": nn.Conv1d(1, 8, 40, 40), "token": nn.Embedding(1, 8), "head": nn.Linear(8, 2)}  # noqa: E731
    model, (folder, wave) = seeded(lambda: Block(flow, mix=Attention(), **parts())), clip
    whole, mean, first = record(model, folder, layers="mix", sweep={"reduce": ["none", "mean", "cls"]}).runs
    [true] = plain_hook(model, "mix", wave)[0]
    assert_close(mean["mix"].activation[1], true[1:].mean(0))
    assert_close(first["mix"].activation[1], true[0])
    assert whole["mix"].activation.times(1)[:2] == pytest.approx([float("nan"), 20 / 16_000], nan_ok=True)


def test_the_unit_of_a_convolved_spectrogram_is_its_channel(record, clip):
    def flow(m, x):
        return m.head(m.conv(m.bands(x)[:, None]).mean((2, 3)))

    model = seeded(lambda: Block(flow, bands=nn.Conv1d(1, 6, 40, 40), conv=nn.Conv2d(1, 3, 3), head=nn.Linear(3, 2)))
    results = record(model, clip[0], hook="none", target="unit(conv:1)")
    assert_close(results.samples["target"][1], model.conv(model.bands(clip[1])[:, None])[0, 1].mean())


def test_the_unit_of_a_convolved_spectrogram_with_padding_is_its_channel(record):
    class Listens(Block):
        def forward(self, x, lengths):
            real = torch.arange(x.shape[-1], device=x.device) < lengths[:, None]
            return self.head((self.conv(x[:, None]).sum(2) * real[:, None]).sum(2))

    model = seeded(lambda: Listens(None, conv=nn.Conv2d(1, 4, 3, padding=1), head=nn.Linear(4, 3)))
    lengths = torch.tensor([9, 14, 11])
    x = seeded(lambda: nn.Linear(14, 18)).weight.detach().view(3, 6, 14) * (torch.arange(14) < lengths[:, None, None])
    results = record(model, {"x": x, "lengths": lengths}, layers="conv", hook="forward")
    assert results["conv"].activation.axes[1] == "channel"


def listener(prepare, arrange=lambda frames: frames):
    def flow(m, x):
        return m.head(m.layer(arrange(m.frames(prepare(x)))).flatten(1)[:, :4])

    return seeded(lambda: Block(flow, frames=nn.Conv1d(1, 4, 10, 10), layer=nn.Tanh(), head=nn.Linear(4, 2)))


@pytest.mark.parametrize("prepare", [lambda x: x[..., 100:], lambda x: functional.pad(x, (0, -x.shape[-1] % 320))])
def test_frames_that_do_not_span_the_clip_have_no_times(record, clip, prepare):
    results = record(listener(prepare), clip[0], layers="layer", attribution="layercam")
    assert "displaced_map" in row(results, "layer", "layercam").cause
    for array in (results["layer"].activation, results["layer"].layercam):
        with pytest.raises(hookrun.BadInput, match="has no times"):
            array.times(1)


def test_padding_to_a_fixed_length_is_said_to_be_counted(record, clip):
    model = listener(lambda x: functional.pad(x, (0, 2000 - x.shape[-1])))
    results = record(model, clip[0], layers="layer", hook="forward", reduce="mean", axes=["channel", "time"])
    assert "padding_counted" in row(results, "layer", "activation").cause


def test_padding_to_a_window_ahead_of_a_stride_is_said_to_be_counted(record, clip):
    for window, is_counted in ((320, True), (10, False)):
        model = listener(lambda x, window=window: functional.pad(x, (0, -x.shape[-1] % window)))
        results = record(model, clip[0], layers="layer", hook="forward", reduce="mean")
        assert ("padding_counted" in row(results, "layer", "activation").cause) == is_counted


@pytest.mark.parametrize(("by_band", "name"), [(True, "row"), (False, "time")])
def test_a_spectrograms_patches_are_moments_only_in_the_order_of_time(record, clip, by_band, name):
    def flow(m, x):
        bands = torch.stft(x[:, 0], 14, 8, window=x.new_ones(14), return_complex=True).abs()
        patches = m.embed(bands[:, None])
        return m.head(m.layer((patches if by_band else patches.mT).flatten(2).mT).mean(1))

    model = seeded(lambda: Block(flow, embed=nn.Conv2d(1, 3, 4, 4), layer=nn.Tanh(), head=nn.Linear(3, 2)))
    assert record(model, clip[0], layers="layer")["layer"].activation.axes == ("sample", name, "feature")


def test_the_steps_of_a_chunk_are_not_taken_for_units(record, clip):
    model = listener(lambda x: x, lambda frames: frames.unfold(2, 6, 3))
    with pytest.raises(hookrun.BadInput, match="which of its axes holds the units"):
        record(model, clip[0], hook="none", edit={"kind": "zero", "layer": "layer", "unit": 1})
