"""An image as a request gives it, before anything is fetched or decoded."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from northbridge.errors import RequestError

IMAGE_TYPES = ("image", "image_url", "image_pil", "input_image")

_WEB = ("http://", "https://")


@dataclasses.dataclass(frozen=True, eq=False)
class ImagePart:
    source: object = dataclasses.field(repr=False)
    """A URL, which may be a data URL, or a PIL image. Anything else is refused when it is read."""
    field: str

    @property
    def address(self) -> str | None:
        """The URL, if the image has to be fetched."""
        if isinstance(self.source, str) and self.source[:8].lower().startswith(_WEB):
            return self.source
        return None

    def error(self, fault: str) -> RequestError:
        return RequestError(f"The image at {self.field} {fault}", self.field)


def image_part(part: Mapping[str, Any], field: str) -> ImagePart:
    """Reads the shapes of OpenAI's two APIs, and Anthropic's, vLLM's and transformers'."""
    source = None
    for key in ("image_url", "source", "image_pil", "image", "url"):
        if source is None:
            source = part.get(key)
    if isinstance(source, Mapping) and isinstance(source.get("data"), str):
        return ImagePart(f"data:;base64,{source['data']}", field)
    if isinstance(source, Mapping):
        return ImagePart(source.get("url"), field)
    return ImagePart(source, field)
