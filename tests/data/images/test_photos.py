"""Photos as people have them."""

import struct
import zlib

import numpy as np
import PIL.Image
import pytest

from headrace.data.read.images import ImageError, decode
from tests.data.images.seeing import picture, qwen_like, saved

UPRIGHT = picture(0, (24, 16))
ORIENTATION = 0x0112


@pytest.mark.parametrize("kind", ["PNG", "WEBP", "TIFF", "JPEG"])
def test_a_photo_is_turned_as_its_exif_says(kind):
    smooth = UPRIGHT.resize((3, 2)).resize((24, 16))
    exif = PIL.Image.Exif()
    exif[ORIENTATION] = 6
    content = saved(
        smooth.rotate(90, expand=True), kind, exif=exif, lossless=True, **{"quality": 98} if kind == "JPEG" else {}
    )
    assert np.abs(np.asarray(decode(content), int) - np.asarray(smooth)).max() <= 8 * (kind == "JPEG")
    reader = qwen_like()[1]
    ids = np.array([reader.vision.image_token], np.int32)
    assert reader.example(ids, ids, [content]).images[0].image.grid == (2, 3)


@pytest.mark.parametrize(
    ("mode", "colour", "kind", "settings", "expected"),
    [
        ("RGBA", (0, 0, 0, 0), "PNG", {}, (255, 255, 255)),
        ("RGBA", (255, 0, 0, 51), "WEBP", {"lossless": True}, (255, 204, 204)),
        ("LA", (0, 51), "PNG", {}, (204, 204, 204)),
        ("P", (10, 20, 30), "GIF", {}, (10, 20, 30)),
        ("P", (10, 20, 30), "PNG", {"transparency": 0}, (255, 255, 255)),
        ("L", 77, "JPEG", {}, (77, 77, 77)),
        ("1", 1, "BMP", {}, (255, 255, 255)),
        ("I;16", 77 * 257, "PNG", {}, (77, 77, 77)),
        ("CMYK", (0, 255, 255, 0), "JPEG", {}, (255, 0, 0)),
    ],
)
def test_every_mode_becomes_the_colours_that_a_viewer_shows(mode, colour, kind, settings, expected):
    image = decode(saved(PIL.Image.new(mode, (8, 8), colour), kind, **settings))
    assert image.mode == "RGB" and image.getpixel((3, 3)) == expected


@pytest.mark.parametrize("side", [10_000, 60_000])
def test_an_image_that_claims_too_many_pixels_is_not_decoded(side):
    content = saved(UPRIGHT)
    header = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
    claimed = content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]
    with pytest.raises(ImageError, match="too large to decode safely"):
        qwen_like()[1].example(np.zeros(1, np.int32), np.zeros(1, np.int32), [claimed])


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "GIF", "BMP"])
def test_half_a_file_is_refused(kind):
    content = saved(picture(0, (64, 64)), kind)
    with pytest.raises(ImageError, match="is damaged"):
        decode(content[: len(content) // 2])


def test_postscript_and_floats_are_refused():
    with pytest.raises(ImageError, match="none of the formats"):
        decode(saved(UPRIGHT, "EPS"))
    with pytest.raises(ImageError, match="32-bit"):
        decode(saved(PIL.Image.new("F", (4, 4), 0.5), "TIFF"))
