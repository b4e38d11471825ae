"""Gemma 3: four norms a layer, and sliding and full layers that each have their own rotary."""

from collections.abc import Callable

from torch import Tensor

from northbridge.modeling import (
    SLIDING,
    Attention,
    Block,
    Builder,
    Config,
    DecoderLayer,
    Embedding,
    Family,
    Layer,
    LogitsHead,
    Step,
    VisionTower,
)
from northbridge.models.vision.gemma3 import Gemma3Tower


class Gemma(Family):
    """What Gemma 2, 3 and 4 have in common."""

    # Published multimodal configs leave out whatever equals transformers' defaults.
    defaults = {
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "hidden_act": "gelu_pytorch_tanh",
        "max_position_embeddings": 131072,
        "tie_word_embeddings": True,
        "attention_bias": False,
        "layer_types": None,
        "final_logit_softcapping": None,
    }
    ignored = ("attention_multiplier", "embedding_multiplier")
    prefixes = ("model.", "model.language_model.", "language_model.model.", "")

    def embedding(self, b: Builder) -> Callable[[Step], Tensor]:
        return Embedding(b, self.vocabulary, scale=self.hidden_size**0.5)

    def head(self, b: Builder) -> Block:
        soft_cap = self.config.factor("final_logit_softcapping")
        return LogitsHead(b, self.vocabulary, soft_cap=soft_cap)

    def layer(self, b: Builder, index: int) -> Layer:
        return self.decoder_layer(b, index)

    def decoder_layer(self, b: Builder, index: int) -> DecoderLayer:
        return DecoderLayer(
            attention_norm=self.residual_norm(b.at("input_layernorm")),
            attention=self.attention(b.at("self_attn"), index),
            after_attention_norm=self.norm(b.at("post_attention_layernorm"), self.hidden_size),
            mlp_norm=self.residual_norm(b.at("pre_feedforward_layernorm")),
            mlp=self.mlp(b.at("mlp"), index),
            after_mlp_norm=self.norm(b.at("post_feedforward_layernorm"), self.hidden_size),
        )


class Gemma3(Gemma):
    name = "Gemma 3"
    model_types = ("gemma3", "gemma3_text")
    architectures = ("Gemma3ForCausalLM", "Gemma3ForConditionalGeneration")
    aliases = {
        "hidden_activation": "hidden_act",
        "_sliding_window_pattern": "sliding_window_pattern",
    }
    defaults = {
        **Gemma.defaults,
        "vocab_size": 262208,
        "num_hidden_layers": 26,
        "sliding_window": 4096,
        "sliding_window_pattern": 6,
        "query_pre_attn_scalar": 256,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
    }
    unsupported = {
        "attn_logit_softcapping": "soft-capped attention scores",
        "use_bidirectional_attention": "bidirectional attention",
    }
    norm_kind = "rms_plus_one"
    overflows_float16 = True

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.config = config.changed(
            layer_types=config.layer_types(config["sliding_window_pattern"])
        )

    def vision_tower(self, whole: Config, processor: Config) -> VisionTower:
        return Gemma3Tower(whole, processor, self.hidden_size)

    def attention(self, b: Builder, index: int) -> Block:
        config, heads = self.config, self.config.heads()
        if config.layer_type(index) == SLIDING:
            # In older configs the top-level rotary fields are the full layers' alone.
            config = config.changed(rope_theta=config["rope_local_base_freq"], rope_scaling=None)
        return Attention(
            b,
            self.hidden_size,
            heads,
            rope=config.rope(index),
            window=config.window(index),
            both_ways=self.tower is not None,
            scale=config.factor("query_pre_attn_scalar", 1.0) ** -0.5,
            q_norm=self.norm(b.at("q_norm"), heads.size),
            k_norm=self.norm(b.at("k_norm"), heads.size),
            bias=config.flag("attention_bias"),
        )
