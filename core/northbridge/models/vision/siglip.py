"""SigLIP, the encoder of Idefics3 and Gemma 3: square tiles, with a learned table of positions."""

from collections.abc import Callable

from torch import Tensor

from northbridge.backend import NorthbridgeError
from northbridge.modeling import (
    Builder,
    Config,
    DecoderLayer,
    EncoderAttention,
    Layer,
    Mlp,
    Norm,
    PatchConvolution,
    Patching,
    PatchTower,
    Step,
)

VISION_DEFAULTS = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "image_size": 224,
    "patch_size": 16,
    "hidden_act": "gelu_pytorch_tanh",
    "layer_norm_eps": 1e-6,
}
PROCESSOR_DEFAULTS = {"do_normalize": True, "image_mean": 0.5, "image_std": 0.5}


class Siglip(PatchTower):
    layer_prefix = "encoder.layers.{}."

    def __init__(self, vision: Config, processor: Config, merge: int) -> None:
        super().__init__(Patching(vision.size("patch_size"), merge), processor)
        vision.require("num_channels", 3)
        self.vision = vision
        self.layer_count = vision.size("num_hidden_layers")
        self.hidden_size = vision.size("hidden_size")
        self.eps = vision.factor("layer_norm_eps", 0.0)
        self.tile_size = vision.size("image_size")
        self.patches_a_side = self.tile_size // self.patching.size
        if not self.patches_a_side or self.patches_a_side % merge:
            raise NorthbridgeError(
                f"an image's {self.patches_a_side} patches a side cannot merge in runs of {merge}"
            )
        self.most_tokens = (self.patches_a_side // merge) ** 2

    def check_tiles(self, side: int) -> None:
        """Takes the side in pixels that the image processor gives them."""
        if side // self.patching.size != self.patches_a_side:
            raise NorthbridgeError(
                f"vision_config.image_size is {self.tile_size}, and the image processor's is {side}"
            )

    def embedding(self, b: Builder) -> Callable[[Step], Tensor]:
        b, hidden, patching = b.at("embeddings"), self.hidden_size, self.patching
        convolve = PatchConvolution(
            b.at("patch_embedding"), patching, self.colours, hidden, bias=True
        )
        positions = b.tensor("position_embedding.weight", self.patches_a_side**2, hidden)

        def embed(step: Step) -> Tensor:
            grid = patching.grid(step)
            return convolve(step).add_(positions[grid.rows * grid.width + grid.columns])

        return embed

    def encoder_layer(self, b: Builder, index: int) -> Layer:
        vision, hidden = self.vision, self.hidden_size
        width, activation = vision.size("intermediate_size"), vision.mlp_activation()
        return DecoderLayer(
            attention_norm=self._norm(b.at("layer_norm1")),
            attention=EncoderAttention(
                b.at("self_attn"),
                hidden,
                vision.heads(),
                segments=self.patching.whole,
                output="out_proj",
                may_idle=True,
                bias=True,
            ),
            mlp_norm=self._norm(b.at("layer_norm2")),
            mlp=Mlp(b.at("mlp"), hidden, width, activation, up="fc1", down="fc2", bias=True),
        )

    def final_norm(self, b: Builder) -> Norm:
        return self._norm(b.at("post_layernorm"))

    def _norm(self, b: Builder) -> Norm:
        return Norm(b, self.hidden_size, self.eps, kind="layer")
