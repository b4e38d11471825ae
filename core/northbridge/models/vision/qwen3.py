"""The tower of Qwen3-VL and Qwen3.5. The former also gives features from some inner layers."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from northbridge.backend import NorthbridgeError
from northbridge.modeling import Block, Builder, Config, DecoderLayer, Layer, Mlp, Norm, Step
from northbridge.models.vision import qwen

_VISION_DEFAULTS = {
    **qwen.VISION_DEFAULTS,
    "depth": 27,
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "hidden_act": "gelu_pytorch_tanh",
    "patch_size": 16,
    "num_position_embeddings": 2304,
    "deepstack_visual_indexes": (8, 16, 24),
}


class Qwen3Tower(qwen.QwenTower):
    """Its features are the last layer's and then each tapped layer's, side by side."""

    default_sections = (24, 20, 20)

    def __init__(self, whole: Config, processor: Config, text_size: int) -> None:
        vision = whole.section("vision_config", _VISION_DEFAULTS)
        super().__init__(whole, vision, processor, text_size)
        self.taps = self.tapped_layers()
        self.carried_size = len(self.taps) * self.hidden_size
        self.feature_size = (1 + len(self.taps)) * text_size

    def tapped_layers(self) -> list[int]:
        taps = self.layer_indices("deepstack_visual_indexes")
        if taps != [index for index in range(self.layer_count) if index in taps]:
            raise NorthbridgeError("deepstack_visual_indexes must list the tower's layers in order")
        return taps

    def axes(self, config: Config, pairs: int) -> Sequence[int]:
        """The axes take turns. Time has the turns of any that has run out."""
        sections = config.axis_sections(self.default_sections)
        return [pair % 3 if pair // 3 < sections[pair % 3] else 0 for pair in range(pairs)]

    def embedding(self, b: Builder) -> Callable[[Step], Tensor]:
        hidden, count = self.hidden_size, self.vision.size("num_position_embeddings")
        convolve, side = self.convolution(b, bias=True), math.isqrt(count)
        table = b.tensor("pos_embed.weight", count, hidden)

        def embed(step: Step) -> Tensor:
            grid, x = self.patching.grid(step), convolve(step)
            for row, row_share in _neighbours(grid.rows, grid.height, side):
                for column, column_share in _neighbours(grid.columns, grid.width, side):
                    x = x + table[row * side + column] * (row_share * column_share)[:, None]
            return functional.pad(x.to(table.dtype), (0, self.carried_size))

        return embed

    def encoder_layer(self, b: Builder, index: int) -> Layer:
        hidden, width = self.hidden_size, self.vision.size("intermediate_size")
        layer = DecoderLayer(
            attention_norm=self._norm(b.at("norm1"), hidden),
            attention=self.attention(self._carrying(b.at("attn"))),
            mlp_norm=self._norm(b.at("norm2"), hidden),
            mlp=Mlp(
                self._carrying(b.at("mlp")),
                hidden,
                width,
                self.vision.mlp_activation(),
                up="linear_fc1",
                down="linear_fc2",
                bias=True,
            ),
        )
        return Tapped(layer, self.taps.index(index)) if index in self.taps else layer

    def final_norm(self, b: Builder) -> None:
        return None

    def head(self, b: Builder) -> Block:
        hidden, merged = self.hidden_size, self.patches_per_token * self.hidden_size
        mergers = [self._merger(b.at("merger"), hidden)]
        for index in range(len(self.taps)):
            mergers.append(self._merger(b.at(f"deepstack_merger_list.{index}"), merged))

        def merge(x: Tensor, step: Step) -> Tensor:
            pairs = zip(mergers, x.split(hidden, 1), strict=True)
            return torch.cat([merger(states, step) for merger, states in pairs], 1)

        return merge

    def _merger(self, b: Builder, normed_width: int) -> Block:
        """The main one norms each patch, and the others a token's patches together."""
        merged = self.patches_per_token * self.hidden_size
        norm = self._norm(b.at("norm"), normed_width)
        mlp = Mlp(
            self._carrying(b),
            merged,
            merged,
            "gelu",
            up="linear_fc1",
            down="linear_fc2",
            bias=True,
            outputs=self.text_size,
        )
        b.temporaries(2 * self.feature_size // self.patches_per_token)
        return lambda x, step: mlp(norm(x.reshape(-1, normed_width)).view(-1, merged), step)

    def _carrying(self, b: Builder) -> Builder:
        """What is carried is held beside any block's own values, in one piece with the input."""
        if self.carried_size:
            b.temporaries(self.hidden_size + self.carried_size)
        return b

    def _norm(self, b: Builder, width: int) -> Norm:
        return Norm(b, width, qwen.EPS, kind="layer")


class Qwen35Tower(Qwen3Tower):
    default_sections = (11, 11, 10)

    def tapped_layers(self) -> list[int]:
        return []


def _neighbours(places: Tensor, length: int, side: int) -> list[tuple[Tensor, Tensor]]:
    """Stretches a table's side over `length` patches: the two nearest entries, and their shares."""
    exact = places.float() * (side - 1) / max(length - 1, 1)
    before = exact.floor()
    index = before.long()
    return [(index, 1 - (exact - before)), ((index + 1).clamp(max=side - 1), exact - before)]


@dataclass(frozen=True)
class Tapped:
    """Leaves a layer's hidden states for the head, among what the tower carries."""

    layer: DecoderLayer
    number: int

    def __call__(
        self, x: Tensor, residual: Tensor | None, step: Step
    ) -> tuple[Tensor, Tensor | None]:
        x, residual = self.layer(x, residual, step)
        assert step.carried is not None and residual is not None
        step.carried.split(x.shape[1], 1)[self.number].copy_(residual + x)
        return x, residual
