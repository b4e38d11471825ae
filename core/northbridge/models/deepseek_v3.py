"""DeepSeek-V3, R1 and Kimi K2: latent attention, sigmoid routing in groups and a shared expert."""

from typing import ClassVar

from northbridge.modeling import (
    Block,
    Builder,
    Config,
    Family,
    GatedMlp,
    Indexer,
    LatentAttention,
    LatentHeads,
    Moe,
    Router,
    SharedIndexer,
    WithSharedExpert,
)
from northbridge.models.mtp import TrailingMtp

# transformers gives the latents' norms this, whatever rms_norm_eps is.
_LATENT_NORM_EPS = 1e-6


class DeepseekV3(Family):
    name = "DeepSeek-V3"
    model_types: ClassVar[tuple[str, ...]] = ("deepseek_v3", "kimi_k2", "kimi_k25")
    architectures: ClassVar[tuple[str, ...]] = (
        "DeepseekV3ForCausalLM",
        "KimiK25ForConditionalGeneration",
        "Kimi_K25ForConditionalGeneration",
    )
    text_model_types = ("deepseek_v3", "kimi_k2")
    aliases = {"n_routed_experts": "num_experts", "num_local_experts": "num_experts"}
    defaults = {
        "max_position_embeddings": 4096,
        "attention_bias": False,
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "rope_interleave": True,
        "first_k_dense_replace": 3,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 2048,
        "n_shared_experts": 1,
        "n_group": 8,
        "topk_group": 4,
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
    }
    # Its drafting layer is not read, and the others describe training or repeat a sum.
    ignored: tuple[str, ...] = (
        "num_nextn_predict_layers",
        "num_mtp_layers",
        "aux_loss_alpha",
        "ep_size",
        "moe_layer_freq",
        "qk_head_dim",
        "seq_aux",
        # These belong to Kimi K2.5's vision tower.
        "ignore_index",
        "projection_hidden_size",
        "projection_layer_norm_eps",
        "use_unified_vision_chunk",
        "video_placeholder",
    )
    prefixes = ("model.", "language_model.model.", "model.language_model.", "")

    def __init__(self, config: Config) -> None:
        config.choice("scoring_func", {"sigmoid": None})
        config.choice("topk_method", {"noaux_tc": None})
        # All that a head's size decides here is the rotary's.
        rotary_size = config.size("qk_rope_head_dim")
        super().__init__(config.changed(head_dim=rotary_size, num_key_value_heads=None))

    def attention(self, b: Builder, index: int) -> Block:
        config = self.config
        heads = LatentHeads(
            query=config.size("num_attention_heads"),
            query_latent=config.size("q_lora_rank") if config["q_lora_rank"] else None,
            latent=config.size("kv_lora_rank"),
            key_size=config.size("qk_nope_head_dim"),
            rotary_size=config.size("qk_rope_head_dim"),
            value_size=config.size("v_head_dim"),
        )
        return LatentAttention(
            b,
            self.hidden_size,
            heads,
            rope=config.rope(index),
            interleaved=config.flag("rope_interleave"),
            eps=_LATENT_NORM_EPS,
            bias=config.flag("attention_bias"),
            indexer=self.indexer(b.at("indexer"), index),
        )

    def indexer(self, b: Builder, index: int) -> Indexer | SharedIndexer | None:
        return None

    def mtp_head(self) -> Family:
        return TrailingMtp(self)

    def mlp(self, b: Builder, index: int) -> Block:
        if self.is_dense(index):
            return super().mlp(b, index)
        return sigmoid_moe(b, self.config)

    def is_dense(self, index: int) -> bool:
        return index < self.config["first_k_dense_replace"]


def sigmoid_router(b: Builder, config: Config) -> Router:
    return Router(
        b,
        "gate",
        config.size("hidden_size"),
        *config.experts(),
        renormalize=config.flag("norm_topk_prob"),
        choice_bias="gate.e_score_correction_bias",
        groups=config.size("n_group"),
        top_groups=config.size("topk_group"),
        scale=config.factor("routed_scaling_factor", 1.0),
    )


def sigmoid_moe(b: Builder, config: Config) -> Block:
    hidden, activation = config.size("hidden_size"), config.activation()
    width = config.size("moe_intermediate_size")
    shared_width = width * config.size("n_shared_experts")
    router, terms = sigmoid_router(b, config), b.without_sums()
    return WithSharedExpert(
        b,
        routed=Moe(terms, hidden, width, activation, router),
        shared=GatedMlp(terms.at("shared_experts"), hidden, shared_width, activation),
    )
