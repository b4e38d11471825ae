"""Gemma 3's tower. An image is squeezed into one square, and may have crops of it follow."""

import math
from typing import TYPE_CHECKING, Any

from torch import Tensor

from northbridge.backend import NorthbridgeError
from northbridge.modeling import (
    Block,
    Builder,
    Config,
    ImageReader,
    Norm,
    ReadImage,
    Resizer,
    Step,
    token_text,
)
from northbridge.models.vision import siglip

if TYPE_CHECKING:
    from PIL.Image import Image

_PROCESSOR_DEFAULTS = {
    **siglip.PROCESSOR_DEFAULTS,
    "pan_and_scan_min_crop_size": 256,
    "pan_and_scan_max_num_crops": 4,
    "pan_and_scan_min_ratio_to_activate": 1.2,
}
# The model was trained on these words.
_WITH_CROPS = "Here is the original image {} and here are some crops to help you see better {}"


class Gemma3Tower(siglip.Siglip):
    prefixes = (
        "model.vision_tower.vision_model.",
        "vision_tower.vision_model.",
        "model.vision_tower.",
        "vision_tower.",
    )
    both_ways = True

    def __init__(self, whole: Config, processor: Config, text_size: int) -> None:
        vision = whole.section("vision_config", siglip.VISION_DEFAULTS)
        vision.require("model_type", "siglip_vision_model")
        side, tokens = vision.size("image_size"), whole.size("mm_tokens_per_image", 256)
        merge = side // vision.size("patch_size") // math.isqrt(tokens)
        square = {"height": side, "width": side}
        processor = processor.with_defaults({**_PROCESSOR_DEFAULTS, "size": square})
        super().__init__(vision, processor, max(merge, 1))
        if self.most_tokens != tokens:
            raise NorthbridgeError(f"an image's patches cannot be pooled into {tokens} tokens")
        for name in square:
            self.check_tiles(self.processor.section("size", {}).size(name))
        self.feature_size, self.whole = text_size, whole

    def head(self, b: Builder) -> Block:
        b, hidden = b.outermost(), self.hidden_size
        b = b.at(b.find("model.multi_modal_projector", "multi_modal_projector"))
        norm = Norm(b.at("mm_soft_emb_norm"), hidden, self.eps, kind="rms_plus_one")
        # A bare parameter, which no quantizer takes for a linear layer.
        weight = b.tensor("mm_input_projection_weight", hidden, self.feature_size)
        b.temporaries(self.feature_size // self.patches_per_token + 1)

        def project(x: Tensor, step: Step) -> Tensor:
            return norm(x.view(-1, self.patches_per_token, hidden).mean(1)) @ weight

        return project

    def reader(self, tokenizer: Any) -> ImageReader:
        return Gemma3Reader(self, tokenizer)


class Gemma3Reader(ImageReader):
    def __init__(self, tower: Gemma3Tower, tokenizer: Any) -> None:
        self.tower, whole = tower, tower.whole
        self.token_id = whole.size("image_token_index", 262144)
        self.mark = token_text(tokenizer, whole.size("boi_token_index", 255999))
        end = token_text(tokenizer, whole.size("eoi_token_index", 256000))
        tokens = token_text(tokenizer, self.token_id) * tower.most_tokens
        self.text = f"\n\n{self.mark}{tokens}{end}\n\n"
        self.resize = Resizer("Gemma3ImageProcessorPil", tower.processor)

    def read(self, image: "Image") -> ReadImage:
        pictures = [self.tower.picture(each) for each in self.resize(image)["pixel_values"]]
        if len(pictures) == 1:
            return ReadImage(self.text, pictures)
        crops = " ".join([self.text] * (len(pictures) - 1))
        return ReadImage(_WITH_CROPS.format(self.text, crops), pictures)
