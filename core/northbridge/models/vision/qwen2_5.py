"""Qwen2.5-VL's tower, most of whose layers attend only within windows."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from northbridge.backend import NorthbridgeError
from northbridge.modeling import (
    Block,
    Builder,
    Config,
    DecoderLayer,
    GatedMlp,
    Layer,
    Mlp,
    Norm,
    Step,
)
from northbridge.models.vision import qwen

_VISION_DEFAULTS = {
    **qwen.VISION_DEFAULTS,
    "depth": 32,
    "hidden_size": 3584,
    "intermediate_size": 3420,
    "hidden_act": "silu",
    "patch_size": 14,
    "window_size": 112,
    "fullatt_block_indexes": (7, 15, 23, 31),
}


class Qwen25Tower(qwen.QwenTower):
    def __init__(self, whole: Config, processor: Config, text_size: int) -> None:
        vision = whole.section("vision_config", _VISION_DEFAULTS)
        token_size = vision.size("patch_size") * vision.size("spatial_merge_size")
        window = vision.size("window_size") // token_size
        if not window:
            raise NorthbridgeError(f"vision_config.window_size is below a token's {token_size}")
        super().__init__(whole, vision, processor, text_size, window)
        self.full_layers = self.layer_indices("fullatt_block_indexes")

    def axes(self, config: Config, pairs: int) -> Sequence[int]:
        time, height, width = config.axis_sections((16, 24, 24))
        if time + height + width != pairs:
            raise NorthbridgeError(f"mrope_section does not add up to the rotary's {pairs} pairs")
        return [0] * time + [1] * height + [2] * width

    def embedding(self, b: Builder) -> Callable[[Step], Tensor]:
        return self.convolution(b, bias=False)

    def encoder_layer(self, b: Builder, index: int) -> Layer:
        hidden, width = self.hidden_size, self.vision.size("intermediate_size")
        return DecoderLayer(
            attention_norm=Norm(b.at("norm1"), hidden, qwen.EPS),
            attention=self.attention(b.at("attn"), windowed=index not in self.full_layers),
            mlp_norm=Norm(b.at("norm2"), hidden, qwen.EPS),
            mlp=GatedMlp(b.at("mlp"), hidden, width, self.vision.activation(), bias=True),
        )

    def final_norm(self, b: Builder) -> Norm:
        return Norm(b.at("merger.ln_q"), self.hidden_size, qwen.EPS)

    def head(self, b: Builder) -> Block:
        merged, outputs = self.patches_per_token * self.hidden_size, self.text_size
        mlp = Mlp(
            b.at("merger.mlp"), merged, merged, "gelu", up="0", down="2", bias=True, outputs=outputs
        )

        def merge(x: Tensor, step: Step) -> Tensor:
            features = mlp(x.reshape(-1, merged), step)
            order = self.patching.grid(step).token_order
            return torch.empty_like(features).index_copy_(0, order, features)

        return merge
