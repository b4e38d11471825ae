"""What Qwen's towers share: images keep their shape, and a token's position has three axes."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from northbridge.backend import NorthbridgeError
from northbridge.modeling import (
    MOST_ASPECT_RATIO,
    Block,
    Builder,
    Config,
    EncoderAttention,
    Heads,
    ImageReader,
    PatchConvolution,
    Patching,
    PatchRope,
    PatchTower,
    ReadImage,
    Resizer,
    Rope,
    VisionTower,
    token_text,
)

if TYPE_CHECKING:
    from PIL.Image import Image

EPS = 1e-6
VISION_DEFAULTS = {
    "num_heads": 16,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
    "out_hidden_size": 3584,
    "rope_theta": 1e4,
}
_PROCESSOR_DEFAULTS = {
    "do_normalize": True,
    "image_mean": (0.48145466, 0.4578275, 0.40821073),
    "image_std": (0.26862954, 0.26130258, 0.27577711),
}
_AREA_DEFAULTS = {"shortest_edge": 56 * 56, "longest_edge": 1280 * 28 * 28}


class QwenTower(PatchTower):
    prefixes = ("model.visual.", "visual.")
    layer_prefix = "blocks.{}."
    multi_axis = True

    def __init__(
        self,
        whole: Config,
        vision: Config,
        processor: Config,
        text_size: int,
        window: int | None = None,
    ) -> None:
        patching = Patching(vision.size("patch_size"), vision.size("spatial_merge_size"), window)
        super().__init__(patching, processor.with_defaults(_PROCESSOR_DEFAULTS))
        vision.require("in_channels", 3)
        vision.require("out_hidden_size", text_size)
        self.processor.require("patch_size", patching.size)
        self.processor.require("merge_size", patching.merge)
        self.vision, self.text_size, self.feature_size = vision, text_size, text_size
        self.layer_count, self.hidden_size = vision.size("depth"), vision.size("hidden_size")
        self.token_id = whole.size("image_token_id", 151655)
        heads = vision.size("num_heads")
        self.heads = Heads(heads, heads, self.hidden_size // heads)
        self.rope = PatchRope.read(vision, patching, self.heads.size, "alike")

        # Despite their names, the two edges are areas.
        area = self.processor.section("size", _AREA_DEFAULTS)
        self.least_pixels = self.processor.size("min_pixels", area.size("shortest_edge"))
        self.most_pixels = self.processor.size("max_pixels", area.size("longest_edge"))
        token_area = patching.token_size**2
        self.most_tokens = _most_tokens(
            self.least_pixels / token_area, self.most_pixels / token_area
        )

    @abstractmethod
    def axes(self, config: Config, pairs: int) -> Sequence[int]:
        """For each pair of the decoder's rotary, the axis that turns it."""

    def convolution(self, b: Builder, *, bias: bool) -> PatchConvolution:
        frames = self.vision.size("temporal_patch_size")
        b = b.at("patch_embed.proj")
        return PatchConvolution(
            b, self.patching, self.colours, self.hidden_size, bias=bias, frames=frames
        )

    def attention(self, b: Builder, *, windowed: bool = False) -> Block:
        return EncoderAttention(
            b,
            self.hidden_size,
            self.heads,
            segments=self.patching.windows if windowed else self.patching.whole,
            rope=self.rope,
            qkv=["qkv"],
            output="proj",
            may_idle=True,
            bias=True,
        )

    def layer_indices(self, name: str) -> list[int]:
        indices = self.vision[name]
        if not isinstance(indices, list | tuple) or any(type(i) is not int for i in indices):
            raise NorthbridgeError(f"vision_config.{name} must list layers, not be {indices!r}")
        return list(indices)

    def reader(self, tokenizer: Any) -> ImageReader:
        return QwenReader(self, tokenizer)


def _most_tokens(least: float, most: float) -> int:
    """Takes the processor's bounds on an image's area in tokens, which its rounding can pass."""
    # A thin image is never shrunk to less than one token's height.
    shrunk = max(most, math.sqrt(most * MOST_ASPECT_RATIO), 1)
    # A small one is enlarged, and then both its sides are rounded up.
    long_side = math.sqrt(least * MOST_ASPECT_RATIO)
    enlarged = (long_side + 1) * (least / long_side + 1)
    return int(max(shrunk, enlarged))


def decoder_rope(config: Config, index: int, tower: VisionTower | None) -> Rope:
    rope = config.rope(index, multi_axis=True)
    if not isinstance(tower, QwenTower):
        return rope
    return replace(rope, axes=tuple(tower.axes(config, len(rope.frequencies))))


class QwenReader(ImageReader):
    def __init__(self, tower: QwenTower, tokenizer: Any) -> None:
        self.tower, self.token_id = tower, tower.token_id
        self.mark = token_text(tokenizer, self.token_id)
        # The size comes out the same with a token for a patch, which is simpler to undo.
        settings = tower.processor.changed(
            size={"shortest_edge": tower.least_pixels, "longest_edge": tower.most_pixels},
            patch_size=tower.patching.token_size,
            merge_size=1,
            temporal_patch_size=1,
        )
        self.resize = Resizer("Qwen2VLImageProcessorPil", settings)

    def read(self, image: "Image") -> ReadImage:
        resized, size = self.resize(image), self.tower.patching.token_size
        _, down, across = resized["image_grid_thw"][0]
        tokens = resized["pixel_values"].astype("uint8").reshape(down, across, 3, size, size)
        pixels = tokens.transpose(2, 0, 3, 1, 4).reshape(3, down * size, across * size)
        picture = self.tower.picture(pixels)
        return ReadImage(self.mark * picture.tokens, [picture])
