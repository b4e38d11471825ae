"""Gemma 4's towers. An image keeps its shape, at the largest size that a budget of tokens holds."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import Tensor

from northbridge.backend import NorthbridgeError
from northbridge.modeling import (
    Block,
    Builder,
    ClippingBuilder,
    Config,
    DecoderLayer,
    EncoderAttention,
    GatedMlp,
    ImageReader,
    Layer,
    Norm,
    Patching,
    PatchPixels,
    PatchRope,
    PatchTower,
    ReadImage,
    Resizer,
    Step,
    token_text,
)

if TYPE_CHECKING:
    from PIL.Image import Image

_PATCH_DEFAULTS = {"patch_size": 16, "pooling_kernel_size": 3, "rms_norm_eps": 1e-6}
_VISION_DEFAULTS = {
    **_PATCH_DEFAULTS,
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 16,
    "num_attention_heads": 12,
    "num_key_value_heads": 12,
    "head_dim": 64,
    "hidden_activation": "gelu_pytorch_tanh",
    "position_embedding_size": 10240,
    "rope_theta": 100.0,
}
_UNIFIED_DEFAULTS = {
    **_PATCH_DEFAULTS,
    "mm_embed_dim": 3840,
    "output_proj_dims": 3840,
    "mm_posemb_size": 1120,
}
_PROCESSOR_DEFAULTS = {"do_normalize": False, "image_mean": 0, "image_std": 1}
_TOKEN_BUDGETS = (70, 140, 280, 560, 1120)
_LAYER_NORM_EPS = 1e-5


class _Gemma4Base(PatchTower):
    usual_attention: str | None = None
    """What `use_bidirectional_attention` is, in a config that leaves it out."""

    def __init__(
        self, whole: Config, vision: Config, processor: Config, text_size: int, patching: Patching
    ) -> None:
        super().__init__(patching, processor.with_defaults(_PROCESSOR_DEFAULTS))
        self.whole, self.vision = whole, vision
        self.feature_size, self.eps = text_size, vision.factor("rms_norm_eps", 0.0)
        text = whole.section("text_config", {"use_bidirectional_attention": self.usual_attention})
        self.both_ways = text["use_bidirectional_attention"] == "vision"
        for name in ("patch_size", "pooling_kernel_size"):
            self.processor.require(name, vision[name])
        self.most_tokens = self.processor.size("max_soft_tokens", 280)
        if self.most_tokens not in _TOKEN_BUDGETS:
            raise NorthbridgeError(
                f"the image processor's max_soft_tokens must be one of {_TOKEN_BUDGETS}"
            )

    def table_size(self, name: str) -> int:
        """How many positions a side has, which must cover an image that is one token high."""
        size, longest = self.vision.size(name), self.most_tokens * self.patching.merge
        if size < longest:
            raise NorthbridgeError(f"vision_config.{name} is below an image's {longest} positions")
        return size

    def projection(self, b: Builder) -> Block:
        b, hidden = b.outermost(), self.hidden_size
        b = b.at(b.find("model.embed_vision", "embed_vision"))
        name = b.find("embedding_projection", "multimodal_embedder.embedding_projection")
        norm = Norm(b, hidden, self.eps, weight=None)
        project = b.linear(name, inputs=hidden, outputs=self.feature_size)
        return lambda x, step: project(norm(x), step)

    def reader(self, tokenizer: Any) -> ImageReader:
        return Gemma4Reader(self, tokenizer)


class Gemma4Tower(_Gemma4Base):
    prefixes = ("model.vision_tower.", "vision_tower.")
    layer_prefix = "encoder.layers.{}."

    def __init__(self, whole: Config, processor: Config, text_size: int) -> None:
        vision = whole.section("vision_config", _VISION_DEFAULTS)
        patching = Patching(vision.size("patch_size"), vision.size("pooling_kernel_size"))
        super().__init__(whole, vision, processor, text_size, patching)
        self.layer_count = vision.size("num_hidden_layers")
        self.hidden_size = vision.size("hidden_size")
        self.rope = PatchRope.read(vision, patching, vision.heads().size, "halves")

    def embedding(self, b: Builder) -> Callable[[Step], Tensor]:
        b, hidden, patching = b.as_stored().at("patch_embedder"), self.hidden_size, self.patching
        pixels = PatchPixels(b, patching, self.colours.stretched(2, -1))
        project = b.linear("input_proj", inputs=3 * patching.size**2, outputs=hidden)
        size = self.table_size("position_embedding_size")
        table = b.tensor("position_embedding_table", 2, size, hidden)

        def embed(step: Step) -> Tensor:
            grid = patching.grid(step)
            x = project(_channels_last(pixels(step)), step)
            return x + (table[0, grid.columns] + table[1, grid.rows])

        return embed

    def encoder_layer(self, b: Builder, index: int) -> Layer:
        vision, hidden, eps = self.vision, self.hidden_size, self.eps
        if vision.flag("use_clipped_linears"):
            b = ClippingBuilder(b)
        return DecoderLayer(
            attention_norm=Norm(b.at("input_layernorm"), hidden, eps),
            attention=self._attention(b.at("self_attn")),
            after_attention_norm=Norm(b.at("post_attention_layernorm"), hidden, eps),
            mlp_norm=Norm(b.at("pre_feedforward_layernorm"), hidden, eps),
            mlp=GatedMlp(
                b.at("mlp"),
                hidden,
                vision.size("intermediate_size"),
                vision.activation("hidden_activation"),
                gate_up=["gate_proj.linear", "up_proj.linear"],
                down="down_proj.linear",
            ),
            after_mlp_norm=Norm(b.at("post_feedforward_layernorm"), hidden, eps),
        )

    def _attention(self, b: Builder) -> Block:
        heads = self.vision.heads()
        norms = (
            Norm(b.at("q_norm"), heads.size, self.eps),
            Norm(b.at("k_norm"), heads.size, self.eps),
            Norm(b, heads.size, self.eps, weight=None),
        )
        return EncoderAttention(
            b,
            self.hidden_size,
            heads,
            segments=self.patching.whole,
            scale=1.0,
            rope=self.rope,
            norms=norms,
            qkv=["q_proj.linear", "k_proj.linear", "v_proj.linear"],
            output="o_proj.linear",
            may_idle=True,
        )

    def final_norm(self, b: Builder) -> None:
        return None

    def head(self, b: Builder) -> Block:
        hidden, project = self.hidden_size, self.projection(b)
        standardizes = self.vision.flag("standardize")
        if standardizes:
            bias = b.tensor("std_bias", hidden, dtype="float32")
            scale = b.tensor("std_scale", hidden, dtype="float32")

        def pool(x: Tensor, step: Step) -> Tensor:
            pooled = x.view(-1, self.patches_per_token, hidden).float().mean(1) * hidden**0.5
            if standardizes:
                pooled = (pooled - bias) * scale
            return project(pooled.to(x.dtype), step)

        return pool


class Gemma4UnifiedTower(_Gemma4Base):
    """It has no layers. Each token is a projection of its own pixels."""

    prefixes = (
        "model.vision_embedder.",
        "vision_embedder.",
        "model.embed_vision.",
        "embed_vision.",
    )
    layer_count = 0
    usual_attention = "vision"

    def __init__(self, whole: Config, processor: Config, text_size: int) -> None:
        vision = whole.section("vision_config", _UNIFIED_DEFAULTS)
        patching = Patching(vision.size("patch_size") * vision.size("pooling_kernel_size"), 1)
        super().__init__(whole, vision, processor, text_size, patching)
        self.hidden_size = vision.size("mm_embed_dim")
        vision.require("output_proj_dims", self.hidden_size)

    def embedding(self, b: Builder) -> Callable[[Step], Tensor]:
        b, hidden, values = b.as_stored(), self.hidden_size, 3 * self.patching.size**2
        pixels = PatchPixels(b, self.patching, self.colours)
        norm_before = Norm(b.at("patch_ln1"), values, _LAYER_NORM_EPS, kind="layer")
        project = b.linear("patch_dense", inputs=values, outputs=hidden, bias=True)
        norm_after = Norm(b.at("patch_ln2"), hidden, _LAYER_NORM_EPS, kind="layer")
        table = b.tensor("pos_embedding", self.table_size("mm_posemb_size"), 2, hidden)
        b.temporaries(2 * values, "float32")  # For the first norm.

        def embed(step: Step) -> Tensor:
            grid = self.patching.grid(step)
            x = norm_after(project(norm_before(_channels_last(pixels(step))), step))
            return x + (table[grid.columns, 0] + table[grid.rows, 1])

        return embed

    def encoder_layer(self, b: Builder, index: int) -> Layer:
        raise IndexError("this tower has no layers")

    def final_norm(self, b: Builder) -> Norm:
        return Norm(b.at("pos_norm"), self.hidden_size, _LAYER_NORM_EPS, kind="layer")

    def head(self, b: Builder) -> Block:
        return self.projection(b)


def _channels_last(patches: Tensor) -> Tensor:
    return patches.permute(0, 2, 3, 1).flatten(1).contiguous()


class Gemma4Reader(ImageReader):
    def __init__(self, tower: _Gemma4Base, tokenizer: Any) -> None:
        self.tower, whole = tower, tower.whole
        self.token_id = whole.size("image_token_id", 258880)
        self.mark = token_text(tokenizer, self.token_id)
        self.start = token_text(tokenizer, whole.size("boi_token_id", 255999))
        self.end = token_text(tokenizer, whole.size("eoi_token_id", 258882))
        # The size comes out the same with a token for a patch, which is simpler to undo.
        settings = tower.processor.changed(
            patch_size=tower.patching.token_size, pooling_kernel_size=1
        )
        self.resize = Resizer("Gemma4ImageProcessorPil", settings)

    def read(self, image: "Image") -> ReadImage:
        resized, size = self.resize(image), self.tower.patching.token_size
        across, down = resized["image_position_ids"][0].max(0) + 1
        tokens = resized["pixel_values"][0, : down * across].reshape(down, across, size, size, 3)
        pixels = tokens.transpose(4, 0, 2, 1, 3).reshape(3, down * size, across * size)
        picture = self.tower.picture(pixels)
        return ReadImage(self.start + self.mark * picture.tokens + self.end, [picture])
