"""GLM-4.5 to 4.7: sigmoid routing in groups, a shared expert, and a rotary on half of each head."""

from northbridge.modeling import Attention, Block, Builder, Family
from northbridge.models.deepseek_v3 import sigmoid_moe
from northbridge.models.mtp import TrailingMtp


class Glm4Moe(Family):
    name = "GLM-4-MoE"
    model_types = ("glm4_moe",)
    architectures = ("Glm4MoeForCausalLM",)
    aliases = {"n_routed_experts": "num_experts", "num_local_experts": "num_experts"}
    defaults = {
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "partial_rotary_factor": 0.5,
        "attention_bias": False,
        "use_qk_norm": False,
        "first_k_dense_replace": 1,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 1408,
        "n_shared_experts": 1,
        "n_group": 1,
        "topk_group": 1,
        "norm_topk_prob": True,
        "routed_scaling_factor": 1.0,
    }
    # Only the first MTP layer is ever used.
    ignored = ("num_nextn_predict_layers", "num_mtp_layers")

    def attention(self, b: Builder, index: int) -> Block:
        config, heads = self.config, self.config.heads()
        q_norm = k_norm = None
        if config.flag("use_qk_norm"):
            q_norm = self.norm(b.at("q_norm"), heads.size)
            k_norm = self.norm(b.at("k_norm"), heads.size)
        return Attention(
            b,
            self.hidden_size,
            heads,
            rope=config.rope(index),
            q_norm=q_norm,
            k_norm=k_norm,
            bias=config.flag("attention_bias"),
            output_bias=False,
        )

    def mtp_head(self) -> Family:
        return TrailingMtp(self)

    def mlp(self, b: Builder, index: int) -> Block:
        if index < self.config["first_k_dense_replace"]:
            return super().mlp(b, index)
        return sigmoid_moe(b, self.config)
