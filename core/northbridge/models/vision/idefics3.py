"""Idefics3's tower. An image becomes a grid of tiles, and then one more that shows all of it."""

from typing import TYPE_CHECKING, Any

from northbridge.modeling import (
    Block,
    Builder,
    Config,
    ImageReader,
    ReadImage,
    Resizer,
    token_text,
)
from northbridge.models.vision import siglip

if TYPE_CHECKING:
    from PIL.Image import Image

_VISION_DEFAULTS = {
    **siglip.VISION_DEFAULTS,
    "hidden_size": 1152,
    "num_attention_heads": 16,
    "patch_size": 32,
}
_AROUND, _OVERVIEW = "<fake_token_around_image>", "<global-img>"


class Idefics3Tower(siglip.Siglip):
    prefixes = ("model.vision_model.", "vision_model.")

    def __init__(self, whole: Config, processor: Config, text_size: int) -> None:
        vision = whole.section("vision_config", _VISION_DEFAULTS)
        tile = {"longest_edge": vision.size("image_size")}
        processor = processor.with_defaults({**siglip.PROCESSOR_DEFAULTS, "max_image_size": tile})
        super().__init__(vision, processor, whole.size("scale_factor", 2))
        self.check_tiles(self.processor.section("max_image_size", {}).size("longest_edge"))
        self.feature_size = text_size
        self.token_id = whole.size("image_token_id", 128257)

    def head(self, b: Builder) -> Block:
        b, merged = b.outermost(), self.patches_per_token * self.hidden_size
        b = b.at(b.find("model.connector", "connector"))
        project = b.linear("modality_projection.proj", inputs=merged, outputs=self.feature_size)
        return lambda x, step: project(x.reshape(-1, merged), step)

    def reader(self, tokenizer: Any) -> ImageReader:
        return Idefics3Reader(self, tokenizer)


class Idefics3Reader(ImageReader):
    def __init__(self, tower: Idefics3Tower, tokenizer: Any) -> None:
        self.tower, self.token_id = tower, tower.token_id
        self.mark = token_text(tokenizer, self.token_id)
        settings = tower.processor.changed(do_pad=False, return_row_col_info=True)
        self.resize = Resizer("Idefics3ImageProcessorPil", settings)

    def read(self, image: "Image") -> ReadImage:
        resized = self.resize(image)
        rows, columns = resized["rows"][0][0], resized["cols"][0][0]
        tile, text = self.mark * self.tower.most_tokens, ""
        for row in range(1, rows + 1):
            for column in range(1, columns + 1):
                text += f"{_AROUND}<row_{row}_col_{column}>{tile}"
            text += "\n"
        if rows:
            text += "\n"
        text += f"{_AROUND}{_OVERVIEW}{tile}{_AROUND}"
        return ReadImage(text, [self.tower.picture(each) for each in resized["pixel_values"][0]])
