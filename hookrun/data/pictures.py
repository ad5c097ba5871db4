"""Decode any picture that Pillow reads, and convert it for a transform, with a warning for whatever that loses."""

import re
from typing import BinaryIO

import numpy as np
from PIL import Image, ImageFile, ImageOps, UnidentifiedImageError

from hookrun.models.caveats import warn
from hookrun.models.loaded import MAX_PIXELS
from hookrun.models.preprocessing import RECIPE_KEYS

# HEIC and JPEG XL are listed although Pillow needs a plugin for them: they are to be named, not passed over.
SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".ppm", ".pgm", ".pbm"),
    *(".pnm", ".jp2", ".avif", ".tga", ".heic", ".heif", ".jxl"),
)
KEYS = (*RECIPE_KEYS, "factory")  # of `preprocess`
_BITS_PER_SAMPLE, _PHOTOMETRIC, _WHITE_IS_ZERO = 258, 262, 0  # two TIFF tags, and a value of the second
_READ_IT_YOURSELF = "To keep it all, read the files in a dataset.factory that yields tensors."


def decode(file: BinaryIO) -> Image.Image:
    """The upright picture in `file`, whatever its name says. Of several frames, the first."""
    try:
        image = Image.open(file)
    except Image.DecompressionBombError:
        raise ValueError(f"it has more than the limit of {MAX_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        raise ValueError("it is not a picture in a format that Pillow reads") from None
    if image.format == "EPS":  # Pillow would hand it to Ghostscript to run
        raise ValueError("it is PostScript, not a picture")
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(f"at {image.width} x {image.height} it has more than the limit of {MAX_PIXELS:,} pixels")
    if getattr(image, "is_animated", False) and image.format != "MPO":  # a camera's second frame is a preview
        warn("lossy_picture", "Of the picture's several frames, only the first is used.", _READ_IT_YOURSELF)
    if not is_deep_grey(image) and _stores_over_eight_bits(image):
        warn("lossy_picture", "Pillow reads only the top 8 bits of this 16-bit colour picture.", _READ_IT_YOURSELF)
    image.load()
    ImageOps.exif_transpose(image, in_place=True)
    return image


def is_deep_grey(image: Image.Image) -> bool:
    """Whether the picture is grey with more than 8 bits: integers, or floats."""
    return image.mode.startswith(("I", "F"))


def to_levels(image: Image.Image) -> Image.Image:
    """A deep grey picture as floats from 0 (black) to 1 (white). Pillow's own conversion would clip it at 255."""
    values, tags = np.asarray(image), getattr(image, "tag_v2", {})
    white = 1 if image.mode == "F" else 4095 if tags.get(_BITS_PER_SAMPLE) == (12,) else 65535
    if not 0 <= values.min() <= values.max() <= white:
        raise ValueError(f"its values run from {values.min()} to {values.max()}, outside 0 to {white}")
    levels = values.astype(np.float32) / np.float32(white)
    # Pillow inverts such a TIFF only if it has 8 bits or fewer.
    return Image.fromarray(1 - levels if tags.get(_PHOTOMETRIC) == _WHITE_IS_ZERO else levels)


def warn_if_dark(image: Image.Image) -> None:
    """X-rays and microscopes often write 12 bits into a 16-bit file, which does not record that they did."""
    if image.mode != "F" and 0 < np.asarray(to_levels(image)).max() < 1 / 16:
        warn(
            "preprocessing_assumed",
            "The picture uses at most 12 of its 16 bits. 65535 is taken for white, so it is nearly black.",
            "Set preprocess.mean and preprocess.std for that scale, on which 4095 is 0.0625.",
        )


def to_rgb(image: Image.Image) -> Image.Image:
    """The picture as 8-bit RGB."""
    if is_deep_grey(image):
        levels = np.asarray(to_levels(image)) * 255
        if np.abs(levels - np.rint(levels)).max() > 1e-3:
            warn("lossy_picture", "The transform takes 8 bits, so the picture's levels are rounded.", _READ_IT_YOURSELF)
        image = Image.fromarray(np.rint(levels).astype(np.uint8))
    elif image.has_transparency_data:
        image = _without_alpha(image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _without_alpha(image: Image.Image) -> Image.Image:
    """Drop alpha, as training pipelines do, unless the whole picture is in it: ink of one colour on a clear ground."""
    colours, alpha = image.convert("RGB"), np.asarray(image.getchannel("A"))
    if alpha.min() == 255:
        return colours
    fix = "Save the pictures on the ground that the model was trained with."
    if colours.getcolors(1) is None or alpha.min() == alpha.max():
        warn("lossy_picture", "The picture's transparency is dropped, which shows the colours under it.", fix)
        return colours
    ground = "white" if np.asarray(colours.convert("L")).max() < 128 else "black"
    warn("lossy_picture", f"The picture is ink on a transparent ground, and is put on {ground}.", fix)
    return Image.alpha_composite(Image.new("RGBA", image.size, ground), image)


def _stores_over_eight_bits(image: ImageFile.ImageFile) -> bool:
    """Read off the decoder's arguments, such as `RGB;16B`, which are gone once the picture is loaded."""
    return any(re.search(r";16[BLN]|, 65535\)", str(tile.args)) for tile in image.tile)
