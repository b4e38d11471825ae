"""From an image as people send it to upright RGB pixels, or to an error that says why not."""

import base64
import io
import random
import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from northbridge.chat.media import decoding
from northbridge.chat.media.parts import ImagePart
from northbridge.errors import RequestError
from tests.support.histories import data_url, image_bytes

WHITE, RED = (255, 255, 255), (255, 0, 0)
NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (24, 32, 3), np.uint8))


def decode(source):
    return decoding.decode(ImagePart(source, "here"))


def both_ways(data):
    """As the server gets a file, and as a program opens it for `LLM`."""
    return decode(data_url(data)), decode(Image.open(io.BytesIO(data)))


def palette(index):
    image = Image.new("P", (4, 4), index)
    image.putpalette([0, 0, 0, *RED])
    return image


@pytest.mark.parametrize(
    ("image", "kind", "options", "colour"),
    [
        (Image.new("RGB", (4, 4), RED), "WEBP", {"lossless": True}, RED),
        (Image.new("RGBA", (4, 4), (0, 0, 0, 0)), "PNG", {}, WHITE),
        (Image.new("RGBA", (4, 4), (255, 0, 0, 128)), "PNG", {}, (255, 127, 127)),
        (Image.new("RGB", (4, 4), RED), "PNG", {"transparency": RED}, WHITE),
        (Image.new("LA", (4, 4), (0, 0)), "PNG", {}, WHITE),
        (Image.new("L", (4, 4), 90), "JPEG", {}, (90, 90, 90)),
        (Image.new("1", (4, 4), 1), "PNG", {}, WHITE),
        (Image.new("I;16", (4, 4), 90 * 257), "PNG", {}, (90, 90, 90)),
        (Image.new("I;16", (4, 4), 300), "PNG", {"transparency": 300}, WHITE),
        (palette(1), "GIF", {}, RED),
        (palette(0), "GIF", {"transparency": 0}, WHITE),
        (palette(0), "PNG", {"transparency": 0}, WHITE),
        (Image.new("CMYK", (4, 4), (0, 255, 255, 0)), "JPEG", {"quality": 100}, RED),
    ],
)
def test_every_mode_keeps_its_colour(image, kind, options, colour):
    for decoded in both_ways(image_bytes(image, kind, **options)):
        assert decoded.mode == "RGB"
        assert decoded.getpixel((1, 1)) == pytest.approx(colour, abs=1)


@pytest.mark.parametrize("grey", [90, 90 * 257])
def test_integers_of_unknown_depth(grey):
    assert decode(Image.new("I", (4, 4), grey)).getpixel((0, 0)) == (90, 90, 90)


def test_a_photo_is_turned_upright():
    stored = Image.new("RGB", (32, 16), "white")
    stored.paste(RED, (0, 0, 16, 16))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # Its left edge is the top.
    for decoded in both_ways(image_bytes(stored, "JPEG", exif=exif)):
        assert decoded.size == (16, 32)
        assert decoded.getpixel((8, 4)) == pytest.approx(RED, abs=8)


@pytest.mark.parametrize("orientation", range(10))
def test_every_orientation_is_read_as_pillow_reads_it(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    data = image_bytes(NOISE, "PNG", exif=exif)
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    for decoded in both_ways(data):
        assert np.array_equal(decoded, expected)


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP"])
def test_flawed_tags_do_not_cost_a_photo(kind):
    orientation = struct.pack("<HHII", ExifTags.Base.Orientation, 3, 1, 6)
    number_as_text = struct.pack("<HHI4s", ExifTags.Base.XResolution, 2, 3, b"72")
    tags = b"II*\0" + struct.pack("<IH", 8, 2) + orientation + number_as_text + bytes(4)
    for exif, size in ((tags, (24, 32)), (b"not tags at all", (32, 24))):
        for decoded in both_ways(image_bytes(NOISE, kind, exif=b"Exif\0\0" + exif)):
            assert decoded.size == size


def test_base64_may_be_wrapped_or_lack_its_padding():
    data = image_bytes(NOISE)
    data += bytes((1 - len(data)) % 3)
    for encoded in (base64.encodebytes(data), base64.b64encode(data).rstrip(b"=")):
        assert decode(f"data:image/png;base64,{encoded.decode()}").tobytes() == NOISE.tobytes()


def claiming(width, height):
    """A small PNG whose header claims more pixels than its data has."""
    data = image_bytes(NOISE)
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data_url(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (claiming(8193, 8193), "over 67108864 pixels"),
        (claiming(100_000, 100_000), "over 67108864 pixels"),
        (claiming(2001, 10), "too thin"),
        (claiming(10, 2001), "too thin"),
        (data_url(image_bytes(NOISE, "TIFF")), "not PNG, JPEG, WebP or GIF"),
        (data_url(image_bytes(NOISE, "JPEG")[:-200]), "damaged or cut short"),
        (data_url(image_bytes(NOISE)[:-200]), "damaged or cut short"),
        (data_url(b""), "damaged"),
        ("data:image/png;base64,é@", "not valid base64"),
        ("data:image/svg+xml,<svg/>", "must be in base64"),
        (None, "must be a data URL"),
        (np.zeros((4, 4, 3), np.uint8), "a PIL image"),
        (Image.new("F", (4, 4)), "holds floats"),
        (Image.new("RGB", (0, 4)), "no pixels"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_what_cannot_be_read_is_refused(source, words):
    with pytest.raises(RequestError, match=f"The image at here .*{words}") as refusal:
        decode(source)
    assert refusal.value.field == "here" and len(refusal.value.cause) < 160


def test_the_limit_on_bytes_is_exact():
    data = image_bytes(NOISE).ljust(decoding.IMAGE_BYTES, b"\0")
    assert decode(data_url(data)).size == NOISE.size
    with pytest.raises(RequestError, match=f"over {decoding.IMAGE_BYTES} bytes"):
        decode(data_url(data + b"\0"))


def test_the_limit_on_shape_is_exact():
    assert decode(Image.new("RGB", (2000, 10))).size == (2000, 10)


def test_a_local_file_is_never_read(tmp_path):
    NOISE.save(path := tmp_path / "a.png")
    for source in (path, str(path), path.as_uri()):
        with pytest.raises(RequestError, match="Paths and file ids are not read"):
            decode(source)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "GIF"])
def test_damage_anywhere_gives_pixels_or_a_refusal(kind):
    rng, outcomes = random.Random(0), set()
    for _ in range(100):
        data = bytearray(image_bytes(NOISE, kind))
        data[rng.randrange(rng.choice([40, len(data)]))] ^= 1 << rng.randrange(8)
        try:
            outcomes.add(decode(data_url(data)).mode)
        except RequestError:
            outcomes.add("refused")
    assert outcomes - {"RGB"} == {"refused"}
