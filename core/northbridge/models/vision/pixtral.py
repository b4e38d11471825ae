"""Mistral 3's tower, Pixtral. Images keep their shape, and a token ends each line of one."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import Tensor

from northbridge.backend import ceil_div
from northbridge.modeling import (
    Block,
    Builder,
    Config,
    DecoderLayer,
    EncoderAttention,
    GatedMlp,
    Heads,
    ImageReader,
    Layer,
    Mlp,
    Norm,
    PatchConvolution,
    Patching,
    PatchRope,
    PatchTower,
    ReadImage,
    Resizer,
    Step,
    token_text,
)

if TYPE_CHECKING:
    from PIL.Image import Image

_EPS = 1e-5
_VISION_DEFAULTS = {
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "patch_size": 16,
    "hidden_act": "gelu",
    "rope_theta": 1e4,
}
_PROCESSOR_DEFAULTS = {
    "do_normalize": True,
    "image_mean": (0.48145466, 0.4578275, 0.40821073),
    "image_std": (0.26862954, 0.26130258, 0.27577711),
    "size": {"longest_edge": 1024},
    "image_break_token": "[IMG_BREAK]",
    "image_end_token": "[IMG_END]",
}


class PixtralTower(PatchTower):
    prefixes = ("model.vision_tower.", "vision_tower.")
    layer_prefix = "transformer.layers.{}."

    def __init__(self, whole: Config, processor: Config, text: Config) -> None:
        vision = whole.section("vision_config", _VISION_DEFAULTS)
        patching = Patching(vision.size("patch_size"), whole.size("spatial_merge_size", 2))
        super().__init__(patching, processor.with_defaults(_PROCESSOR_DEFAULTS))
        vision.require("model_type", "pixtral")
        vision.require("num_channels", 3)
        whole.require("vision_feature_layer", -1)
        self.whole = whole.with_defaults({"projector_hidden_act": "gelu"})
        self.vision, self.text = vision, text
        self.layer_count = vision.size("num_hidden_layers")
        self.hidden_size, self.feature_size = vision.size("hidden_size"), text.size("hidden_size")
        heads = vision.size("num_attention_heads")
        self.heads = Heads(heads, heads, self.hidden_size // heads)
        self.rope = PatchRope.read(vision, patching, self.heads.size, "alternating")

        size = self.processor.section("size", {})
        sides = ("longest_edge",) * 2 if size.flag("longest_edge") else ("height", "width")
        down, across = (ceil_div(size.size(side), patching.token_size) for side in sides)
        self.most_tokens = down * across

    def embedding(self, b: Builder) -> Callable[[Step], Tensor]:
        hidden = self.hidden_size
        convolve = PatchConvolution(
            b.at("patch_conv"), self.patching, self.colours, hidden, bias=False
        )
        norm = Norm(b.at("ln_pre"), hidden, _EPS)
        return lambda step: norm(convolve(step))

    def encoder_layer(self, b: Builder, index: int) -> Layer:
        hidden, width = self.hidden_size, self.vision.size("intermediate_size")
        return DecoderLayer(
            attention_norm=Norm(b.at("attention_norm"), hidden, _EPS),
            attention=EncoderAttention(
                b.at("attention"),
                hidden,
                self.heads,
                segments=self.patching.whole,
                rope=self.rope,
                may_idle=True,
            ),
            mlp_norm=Norm(b.at("ffn_norm"), hidden, _EPS),
            mlp=GatedMlp(b.at("feed_forward"), hidden, width, self.vision.activation()),
        )

    def final_norm(self, b: Builder) -> Norm:
        eps = self.text.factor("rms_norm_eps", 0.0)
        return Norm(_projector(b).at("norm"), self.hidden_size, eps)

    def head(self, b: Builder) -> Block:
        b, hidden, patches = _projector(b), self.hidden_size, self.patches_per_token
        merge = b.linear("patch_merger.merging_layer", inputs=patches * hidden, outputs=hidden)
        mlp = Mlp(
            b,
            hidden,
            self.feature_size,
            self.whole.mlp_activation("projector_hidden_act"),
            up="linear_1",
            down="linear_2",
            bias=self.whole.flag("multimodal_projector_bias"),
            outputs=self.feature_size,
        )

        def project(x: Tensor, step: Step) -> Tensor:
            by_channel = x.view(-1, patches, hidden).transpose(1, 2).flatten(1)
            return mlp(merge(by_channel, step), step)

        return project

    def reader(self, tokenizer: Any) -> ImageReader:
        return PixtralReader(self, tokenizer)


def _projector(b: Builder) -> Builder:
    b = b.outermost()
    return b.at(b.find("model.multi_modal_projector", "multi_modal_projector"))


class PixtralReader(ImageReader):
    def __init__(self, tower: PixtralTower, tokenizer: Any) -> None:
        self.tower, settings = tower, tower.processor
        self.token_id = tower.whole.size("image_token_index", 10)
        self.mark = token_text(tokenizer, self.token_id)
        self.line_end, self.end = settings["image_break_token"], settings["image_end_token"]
        settings = settings.changed(patch_size=tower.patching.token_size, do_pad=False)
        self.resize = Resizer("PixtralImageProcessorPil", settings)

    def read(self, image: "Image") -> ReadImage:
        (pixels,) = self.resize(image)["pixel_values"]
        down, across = (side // self.tower.patching.token_size for side in pixels.shape[1:])
        text = self.line_end.join([self.mark * across] * down) + self.end
        return ReadImage(text, [self.tower.picture(pixels)])
