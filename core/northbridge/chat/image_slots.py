"""Images travel through a history's repairs as words in its texts, so no repair can lose one."""

import re
import uuid
from collections.abc import Collection, Iterable
from typing import Any

from northbridge.chat.media.parts import ImagePart

_NONCE = uuid.uuid4().hex[:12]
_SLOT = re.compile(rf"zq{_NONCE}i(\d+)x")
_SEAM = f"zq{_NONCE}sx"
"""Between two texts of a message that has images, which a template gets as two parts."""


class ImageSlots:
    """The images of one conversation."""

    def __init__(self) -> None:
        self.images: list[ImagePart] = []

    def join(self, parts: Iterable[str | ImagePart]) -> str:
        """A text with a slot for each image."""
        pieces = []
        follows_text = False
        for part in parts:
            if isinstance(part, ImagePart):
                pieces.append(f"zq{_NONCE}i{len(self.images)}x")
                self.images.append(part)
            else:
                pieces.append(_SEAM + part if follows_text else part)
            follows_text = isinstance(part, str)
        return "".join(pieces)

    def in_order(self, prompt: str) -> list[ImagePart]:
        """As their slots stand in the prompt. Raises RequestError if one is not there."""
        ordered = [self.images[int(index)] for index in _SLOT.findall(prompt)]
        for image in self.images:
            if image not in ordered:
                raise image.error("is left out by the chat template. Put it in a user's message.")
        return ordered


def fill_slots(prompt: str, image_text: str) -> str:
    return _SLOT.sub(lambda slot: image_text, prompt).replace(_SEAM, "\n")


def with_image_parts(
    messages: list[dict[str, Any]], roles: Collection[str]
) -> list[dict[str, Any]]:
    """A message with images and one of these roles gets a list of parts, as in transformers."""
    shown = []
    for message in messages:
        if message["role"] in roles and _SLOT.search(message["content"] or ""):
            shown.append(message | {"content": _parts(message["content"])})
        else:
            shown.append(message)
    return shown


def _parts(content: str) -> list[dict[str, str]]:
    first, *after_images = _SLOT.split(content)[::2]
    parts = _text_parts(first)
    for text in after_images:
        parts += [{"type": "image"}, *_text_parts(text)]
    return parts


def _text_parts(text: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": piece} for piece in text.split(_SEAM) if piece]
