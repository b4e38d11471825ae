"""Makes an upright RGB image of whatever a request gave."""

import base64
import io

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from northbridge.chat.media.parts import ImagePart
from northbridge.errors import RequestError
from northbridge.modeling import MOST_ASPECT_RATIO

IMAGE_BYTES = 20 * 2**20
IMAGE_PIXELS = 2**26
"""docs/images.md states both."""

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_TOO_MANY_PIXELS = f"has over {IMAGE_PIXELS} pixels. Scale it down."
_TURN_FOR_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def decode(part: ImagePart, fetched: bytes | None = None) -> Image.Image:
    """`fetched` is what its address gave, if it has one. Raises RequestError."""
    try:
        image = _open(part, fetched)
        _check_header(part, image)
        image.load()
        return _as_rgb(_upright(image))
    except RequestError:
        raise
    except UnidentifiedImageError:
        raise part.error("is damaged, or is not PNG, JPEG, WebP or GIF. Convert it.") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise part.error(_TOO_MANY_PIXELS) from None
    except Exception:  # Pillow's readers raise many types, and may quote the file's bytes.
        raise part.error("is damaged or cut short. Send the whole file.") from None


def too_many_bytes(part: ImagePart) -> RequestError:
    return part.error(f"has over {IMAGE_BYTES} bytes. Scale it down, or compress it more.")


def _open(part: ImagePart, fetched: bytes | None) -> Image.Image:
    """Reads only the header."""
    if isinstance(part.source, Image.Image):
        return part.source
    data = _inline_bytes(part) if fetched is None else fetched
    return Image.open(io.BytesIO(data), formats=_FORMATS)


def _check_header(part: ImagePart, image: Image.Image) -> None:
    pixels = image.width * image.height
    if pixels > IMAGE_PIXELS:
        raise part.error(_TOO_MANY_PIXELS)
    if pixels == 0:
        raise part.error("has no pixels.")
    if max(image.size) > MOST_ASPECT_RATIO * min(image.size):
        limit = f"One side may be at most {MOST_ASPECT_RATIO} times the other."
        raise part.error(f"is too thin. {limit}")
    if image.mode == "F":
        raise part.error("holds floats, whose range is unknown. Convert it to RGB.")


def _inline_bytes(part: ImagePart) -> bytes:
    url = part.source
    if not isinstance(url, str) or url[:5].lower() != "data:":
        raise part.error(
            "must be a data URL, an http or https URL, or in Python a PIL image. "
            "Paths and file ids are not read."
        )
    header, _, encoded = url.partition(",")
    if not header.lower().endswith(";base64"):
        raise part.error("must be in base64, as in data:image/png;base64,...")
    # Some encoders wrap their lines, and some leave the padding out.
    encoded = encoded.replace("\n", "").replace("\r", "").rstrip("=")
    if len(encoded) * 3 // 4 > IMAGE_BYTES:
        raise too_many_bytes(part)
    try:
        return base64.b64decode(encoded + "=" * (-len(encoded) % 4), validate=True)
    except ValueError:
        raise part.error("is not valid base64.") from None


def _upright(image: Image.Image) -> Image.Image:
    """Pillow's `exif_transpose` writes every tag back, and fails on one of an unusual type."""
    try:
        turn = _TURN_FOR_ORIENTATION[image.getexif()[ExifTags.Base.Orientation]]
    except Exception:  # It has no orientation, or its tags cannot be read. Viewers still show it.
        return image
    return image.transpose(turn)


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):
        image = _as_eight_bits(image)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _as_eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion would turn every grey above 255 white."""
    greys = np.asarray(image)
    # Mode I does not say how deep its values are.
    is_deep = image.mode != "I" or greys.max() > 255
    narrow = (greys >> 8 if is_deep else greys).clip(0, 255).astype(np.uint8)
    if "transparency" in image.info:
        narrow[greys == image.info["transparency"]] = 255
    return Image.fromarray(narrow)
