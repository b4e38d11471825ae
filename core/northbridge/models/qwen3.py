"""Qwen3: a Qwen2 that norms each head's queries and keys, and usually has no biases."""

from typing import ClassVar

from northbridge.modeling import Attention, Block, Builder
from northbridge.models.qwen2 import Qwen2


class Qwen3(Qwen2):
    name = "Qwen3"
    model_types: ClassVar[tuple[str, ...]] = ("qwen3",)
    architectures = ("Qwen3ForCausalLM",)
    defaults = {**Qwen2.defaults, "head_dim": 128, "attention_bias": False}
    # Some of its configs spell out the norms that it always has.
    ignored: tuple[str, ...] = ("use_qk_norm",)

    def attention(self, b: Builder, index: int) -> Block:
        heads = self.config.heads()
        return Attention(
            b,
            self.hidden_size,
            heads,
            rope=self.rope(index),
            window=self.window(index),
            q_norm=self.norm(b.at("q_norm"), heads.size),
            k_norm=self.norm(b.at("k_norm"), heads.size),
            bias=self.config.flag("attention_bias"),
        )
