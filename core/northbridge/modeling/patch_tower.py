"""The usual vision tower and its reader: transformers resizes an image, and the tower cuts it."""

import copy
import math
from abc import abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from northbridge.errors import NorthbridgeError, RequestError
from northbridge.modeling.blocks.patch_embedding import Colours
from northbridge.modeling.builder import Builder
from northbridge.modeling.config import Config
from northbridge.modeling.patches import PIXELS, Patching
from northbridge.modeling.pictures import Picture
from northbridge.modeling.stack import Block, Layer
from northbridge.modeling.tower import VisionTower

if TYPE_CHECKING:
    from PIL.Image import Image

MOST_ASPECT_RATIO = 200
"""Resizing goes one side at a time, so a thinner image could be enormous halfway."""


class PatchTower(VisionTower):
    """Its pictures are RGB bytes, at a size that is a whole number of tokens each way."""

    tile_size: int | None = None
    """The side of every picture, if it takes only squares of one size."""

    def __init__(self, patching: Patching, processor: Config) -> None:
        """`processor` has the image processor's settings, with its class's defaults."""
        self.patching = patching
        self.patches_per_token = patching.merge**2
        self.processor = Config(processor, "the image processor's ")
        self.colours = Colours.read(self.processor)
        # Otherwise nothing would bound a picture's size.
        self.processor.require("do_resize", True)
        self.processor.require("do_center_crop", False)

    @abstractmethod
    def encoder_layer(self, b: Builder, index: int) -> Layer: ...

    # A tower is a small part of a model, and rounding its weights changes its features a lot.

    def layer(self, b: Builder, index: int) -> Layer:
        return self.encoder_layer(b.as_stored(), index)

    def ending(self, b: Builder) -> Block:
        return self.head(b.as_stored())

    def picture(self, pixels: NDArray[Any]) -> Picture:
        """Takes [3, height, width], with whole numbers from 0 to 255."""
        down, across = (side // self.patching.token_size for side in pixels.shape[1:])
        offsets = None
        if self.multi_axis:
            offsets = np.indices((1, down, across), dtype=np.int64).reshape(3, -1)
        return Picture({PIXELS: np.ascontiguousarray(pixels, np.uint8)}, down * across, offsets)

    def example(self, tokens: int) -> Picture:
        if self.tile_size:
            height = width = self.tile_size
        else:
            down = max(side for side in range(1, math.isqrt(tokens) + 1) if tokens % side == 0)
            height, width = (side * self.patching.token_size for side in (down, tokens // down))
        return self.picture(np.random.default_rng(0).integers(0, 256, (3, height, width), np.uint8))


class Resizer:
    """One of transformers' PIL image processors, told to leave the colours to the tower."""

    def __init__(self, class_name: str, settings: Mapping[str, Any]) -> None:
        import transformers

        as_bytes = {"do_rescale": False, "do_normalize": False, "input_data_format": None}
        try:
            kind = getattr(transformers, class_name)
            self._processor = kind(**copy.deepcopy({**settings, **as_bytes}))
        except (TypeError, ValueError) as error:
            raise NorthbridgeError(f"{class_name} refuses its settings: {error}.") from None

    def __call__(self, image: "Image") -> Mapping[str, Any]:
        """The processor's result for a batch of this one image. Any thread may call it."""
        what = f"An image of {image.width} by {image.height} pixels"
        if max(image.size) > MOST_ASPECT_RATIO * min(image.size):
            raise RequestError(
                f"{what} is too thin. One side may be at most {MOST_ASPECT_RATIO} times the other."
            )
        try:
            return dict(self._processor([image], return_tensors=None))
        except ValueError as error:
            raise RequestError(f"{what} cannot be resized for this model: {error}") from None


def token_text(tokenizer: Any, token_id: int) -> str:
    """The text that the tokenizer encodes as just this token."""
    text = tokenizer.convert_ids_to_tokens(token_id) if token_id < len(tokenizer) else None
    if not text or tokenizer.encode(text, add_special_tokens=False) != [token_id]:
        raise NorthbridgeError(f"The tokenizer cannot write token {token_id}, which images need.")
    return str(text)
