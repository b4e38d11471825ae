"""Turns a prompt's text and its images into what the engine takes."""

from collections.abc import Mapping, Sequence

from northbridge.chat.media.decoding import decode
from northbridge.chat.media.parts import ImagePart
from northbridge.engine.images import Images
from northbridge.engine.prompt import Prompt


def read_prompt(
    images: Images,
    text: str,
    parts: Sequence[ImagePart],
    fetched: Mapping[str, bytes],
    *,
    add_special_tokens: bool,
    field: str,
) -> Prompt:
    """It is slow. Only one image is held at its full size at a time."""
    decoded = (decode(part, fetched.get(part.address or "")) for part in parts)
    return images.prompt(
        text, decoded, len(parts), add_special_tokens=add_special_tokens, field=field
    )
