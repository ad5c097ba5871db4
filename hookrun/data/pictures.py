"""Decoding: any picture that Pillow reads, as upright 8-bit RGB."""

from typing import BinaryIO

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from hookrun.models.loaded import MAX_PIXELS

# HEIC and JPEG XL are listed although Pillow needs a plugin for them: they are to be named, not passed over.
SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".ppm", ".pgm", ".pbm"),
    *(".pnm", ".jp2", ".avif", ".tga", ".heic", ".heif", ".jxl"),
)


def decode(file: BinaryIO) -> Image.Image:
    """The picture in `file`, whatever its name says. Of several frames, the first."""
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
    image.load()
    ImageOps.exif_transpose(image, in_place=True)
    return to_rgb(image)


def to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = _to_eight_bits(image)
    elif image.mode == "P" and "transparency" in image.info:
        image = image.convert("RGBA")
    return image if image.mode == "RGB" else image.convert("RGB")


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Scale the full range, where Pillow's own conversion would clip everything above 255 to white."""
    values, white = np.asarray(image), 1 if image.mode == "F" else 65535
    if not 0 <= values.min() <= values.max() <= white:
        raise ValueError(f"its values run from {values.min()} to {values.max()}, outside 0 to {white}")
    return Image.fromarray(np.rint(values.astype(np.float32) * np.float32(255 / white)).astype(np.uint8))
