"""Qwen2 and Qwen2.5: biases on queries, keys and values, and windows on the later layers."""

from typing import ClassVar

from northbridge.modeling import Attention, Block, Builder, Family, Rope


class Qwen2(Family):
    name = "Qwen2"
    model_types: ClassVar[tuple[str, ...]] = ("qwen2",)
    architectures = ("Qwen2ForCausalLM",)
    defaults = {
        "max_position_embeddings": 32768,
        "use_sliding_window": False,
        "sliding_window": 4096,
        "max_window_layers": 28,
        "layer_types": None,
    }
    ignored: tuple[str, ...] = ("attention_bias", "output_bias")

    def attention(self, b: Builder, index: int) -> Block:
        return Attention(
            b,
            self.hidden_size,
            self.config.heads(),
            rope=self.rope(index),
            window=self.window(index),
            bias=True,
            output_bias=False,
        )

    def rope(self, index: int) -> Rope:
        return self.config.rope(index)

    def window(self, index: int) -> int | None:
        config = self.config
        may_slide = config["layer_types"] or index >= config["max_window_layers"]
        if config["use_sliding_window"] and may_slide:
            return config.window(index)
        # This still refuses a layer that layer_types calls sliding.
        return config.changed(sliding_window=None).window(index)
