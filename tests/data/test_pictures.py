import io
import os
import shutil
import struct
import zlib

import numpy as np
import pytest
import torch
from intake import build, causes, loaded, noise, opened, save_pictures
from PIL import Image
from torchvision.datasets import ImageFolder
from torchvision.transforms.functional import resize

from hookrun.data import load_samples
from hookrun.data.pictures import decode, to_rgb
from hookrun.errors import BadInput, UnreadableSample

COLOUR = noise().quantize(16).convert("RGB")
GREY = COLOUR.convert("L")


def encoded(image, format, **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    file.seek(0)
    return file


@pytest.mark.parametrize(
    ("stored", "format", "options", "clean"),
    [
        (GREY, "PNG", {}, GREY),
        (GREY.convert("LA"), "PNG", {}, GREY),
        (noise().quantize(16), "PNG", {"transparency": bytes(range(16))}, COLOUR),
        (COLOUR.convert("RGBA"), "PNG", {}, COLOUR),
        (COLOUR.convert("CMYK"), "TIFF", {}, COLOUR),
        (COLOUR, "BMP", {}, COLOUR),
        (COLOUR, "WEBP", {"lossless": True}, COLOUR),
        (Image.fromarray(np.asarray(GREY).astype("uint16") * 257), "PNG", {}, GREY),
        (Image.fromarray((np.asarray(GREY).astype("uint16") * 257).astype(">u2")), "TIFF", {}, GREY),
        (Image.fromarray(np.asarray(GREY).astype("float32") / 255), "TIFF", {}, GREY),
    ],
)
def test_every_mode_reads_like_the_clean_picture(stored, format, options, clean):
    assert np.array_equal(to_rgb(decode(encoded(stored, format, **options))), clean.convert("RGB"))


@pytest.mark.parametrize("format", ["PNG", "TIFF"])
def test_exif_turns_a_picture_upright(format):
    exif = Image.Exif()
    exif[0x0112] = 6  # to be turned clockwise
    stored = Image.fromarray(np.rot90(np.asarray(COLOUR)))
    assert np.array_equal(decode(encoded(stored, format, exif=exif)), COLOUR)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [13_300, 60_000])
def test_too_many_pixels_are_refused_from_the_header(side):
    data = encoded(GREY, "PNG").read()
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    with pytest.raises(ValueError, match="limit of 175,000,000 pixels"):
        decode(io.BytesIO(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]))


def test_a_folder_is_sorted_and_its_clutter_passed_over(tmp_path):
    names = ["B.JPG", "a b, c=[1].png", "l'été.jpg", "z.tiff"]
    root = save_pictures(tmp_path / "in", *names, "._B.JPG", ".ipynb_checkpoints/a.png", "__MACOSX/a.png")
    (root / "README.md").write_text("pictures")
    (root / ".DS_Store").write_bytes(b"\0")
    (root / "link.png").symlink_to(root / "B.JPG")
    (root / "loop").symlink_to(root)
    samples = opened(path=root)
    assert [sample.id for sample in loaded(samples)] == sorted([*names, "link.png"])
    assert samples.labels is None
    assert opened(path=root / "z.tiff").load(0).digest == samples.identify(4)[2] != ""


def test_subfolders_are_the_classes_of_image_folder(tmp_path):
    root = save_pictures(tmp_path / "in", "dog/1.png", "cat/deep/2.png", "Zebra/3.png")
    (root / "emu").symlink_to(save_pictures(tmp_path / "elsewhere", "4.png"))
    samples, theirs = opened(path=root), ImageFolder(root)
    assert (samples.class_names, samples.labels) == (theirs.classes, theirs.targets)
    limited = opened(path=root, limit=2, classes=["emu", "dog", "cat", "Zebra"])
    assert (len(limited), limited.labels) == (2, [3, 2])
    with pytest.raises(BadInput, match=r"'Zebra' is not in dataset\.classes"):
        opened(path=root, classes=["emu", "dog", "cat"])


def test_a_name_that_is_not_utf8_gets_an_id_that_can_be_stored(tmp_path):
    try:
        save_pictures(tmp_path, os.fsdecode(b"caf\xe9.png"))
    except OSError:
        pytest.skip("this file system takes only UTF-8 names")
    assert opened(path=tmp_path).load(0).id.encode() == b"caf\\udce9.png"


@pytest.mark.parametrize("workers", [0, 2])
def test_unreadable_pictures_are_named_in_their_place(tmp_path, workers):
    save_pictures(tmp_path, "a.png", "b.png", "e.png")
    (tmp_path / "b.png").write_bytes((tmp_path / "b.png").read_bytes()[:900])
    (tmp_path / "c.jpg").symlink_to(tmp_path / "gone.jpg")
    (tmp_path / "d.heic").write_text("not a picture")
    results = list(load_samples(opened(path=tmp_path), range(5), workers, 2))
    failed = {result.sample_id: result.reason for result in results if isinstance(result, UnreadableSample)}
    assert list(failed) == ["b.png", "c.jpg", "d.heic"]
    assert "truncated" in failed["b.png"]
    assert (results[4].index, results[4].id) == (4, "e.png")


def test_the_fingerprint_follows_content_and_not_place(tmp_path):
    root = save_pictures(tmp_path / "in", "a.png", "b.png")
    copy = shutil.copytree(root, tmp_path / "copy", copy_function=shutil.copy)
    assert opened(path=copy).fingerprint() == opened(path=root).fingerprint()
    (copy / "b.png").write_bytes((root / "b.png").read_bytes()[:-1] + b"!")
    assert opened(path=copy).fingerprint() != opened(path=root).fingerprint()


def test_a_custom_model_is_told_of_its_preprocessing_only_for_pictures(caplog):
    opened(supplied=torch.zeros(2, 3))
    assert not caplog.text
    assert (len(opened()), causes(opened())) == (8, ["preprocessing_assumed"])
    assert "resize=256, size=224" in caplog.text


def test_mistakes_name_their_fix(tmp_path):
    root = save_pictures(tmp_path / "photos", "a.png")
    (tmp_path / "empty").mkdir()
    (tmp_path / "a.dcm").touch()
    for keys, message in [
        ({"path": tmp_path / "empty"}, "no pictures"),
        ({"path": tmp_path / "fotos" / "cats"}, "Did you mean photos"),
        ({"path": tmp_path / "a.dcm"}, "cannot tell what kind"),
        ({"path": root, "split": "test"}, "dataset.split has no effect on a folder"),
        ({"path": root, "max_length": 5}, "dataset.max_length"),
        ({"path": root, "_target_": "hookrun.data.examples.open_examples"}, "dataset.path has no effect"),
        ({"_target_": "hookrun.data.folder.open_folder"}, "needs dataset.path"),
        ({"path": root, "model": build("lstm")}, "lstm takes arrays"),
    ]:
        with pytest.raises(BadInput, match=message):
            opened(**keys)


PLAIN = {"resize": 16, "size": 16, "mean": 0, "std": 1}
LEVELS = np.random.default_rng(0).integers(0, 4096, (16, 16)).astype("uint16")


def test_16_bit_levels_reach_the_model(tmp_path):
    Image.fromarray(LEVELS).save(tmp_path / "scan.png")
    samples = opened(path=tmp_path, preprocess=PLAIN)
    want = torch.tensor(LEVELS / 65535, dtype=torch.float32).expand(3, -1, -1)
    torch.testing.assert_close(samples.load(0).args[0], want, rtol=1e-6, atol=0)
    assert causes(samples) == causes(samples.load(0)) == []
    smaller = opened(path=tmp_path, preprocess=PLAIN | {"resize": 8, "size": 8}).load(0)
    torch.testing.assert_close(smaller.args[0], resize(want, 8), rtol=1e-5, atol=0)
    assert causes(opened(path=tmp_path).load(0)) == ["preprocessing_assumed"]  # nearly black on ImageNet's scale
    assert causes(opened(path=tmp_path, preprocess={"factory": "torchvision.transforms:ToTensor"}).load(0)) == [
        "lossy_picture"
    ]


@pytest.mark.parametrize(("dtype", "white"), [("uint8", 255), ("uint16", 65535), ("float32", 1)])
def test_a_tiff_in_which_zero_is_white(tmp_path, dtype, white):
    stored = (LEVELS / 4095 * white).astype(dtype)
    tag = struct.pack("<HHI", 262, 3, 1)
    (tmp_path / "a.tif").write_bytes(encoded(Image.fromarray(stored), "TIFF").read().replace(tag + b"\1", tag + b"\0"))
    for data in ({"path": tmp_path}, {"supplied": [Image.open(io.BytesIO((tmp_path / "a.tif").read_bytes()))]}):
        got = opened(preprocess=PLAIN, **data).load(0).args[0]
        np.testing.assert_allclose(got[0], 1 - stored / white, atol=1e-6)


@pytest.mark.parametrize("mode", ["RGBA", "LA"])
@pytest.mark.parametrize("ink", [0, 255])
def test_ink_on_a_transparent_ground_stays_visible(tmp_path, mode, ink):
    alpha = (LEVELS // 16).astype("uint8")
    picture = Image.new(mode, (16, 16), (ink,) * len(mode))
    picture.putalpha(Image.fromarray(alpha))
    picture.save(tmp_path / "ink.png")
    sample = opened(path=tmp_path, preprocess=PLAIN).load(0)
    np.testing.assert_allclose(sample.args[0][0], alpha / 255 if ink else 1 - alpha / 255, atol=1e-6)
    assert causes(sample) == ["lossy_picture"]


@pytest.mark.parametrize("workers", [0, 2])
def test_only_the_pictures_that_lose_something_get_a_caveat(tmp_path, workers):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    COLOUR.convert("RGBA").save(tmp_path / "a_opaque.png")
    Image.merge("RGBA", (*COLOUR.split(), GREY)).save(tmp_path / "b_alpha.png")
    COLOUR.save(tmp_path / "c_stack.tif", save_all=True, append_images=[noise()])
    deep = chunk(b"IHDR", struct.pack(">IIBBBBB", 1, 1, 16, 2, 0, 0, 0)) + chunk(b"IDAT", zlib.compress(bytes(7)))
    (tmp_path / "d_deep.png").write_bytes(b"\x89PNG\r\n\x1a\n" + deep + chunk(b"IEND", b""))
    COLOUR.save(tmp_path / "e_plain.jpg")
    samples = load_samples(opened(path=tmp_path, preprocess=PLAIN), range(5), workers, 4)
    assert [causes(sample) for sample in samples] == [[], *[["lossy_picture"]] * 3, []]
