"""Qwen3-Next: gated delta nets with a gated attention every few layers, and a shared expert."""

from typing import Literal

from northbridge.backend import NorthbridgeError
from northbridge.modeling import (
    FULL,
    Attention,
    Block,
    Builder,
    DecoderLayer,
    DeltaHeads,
    Family,
    GatedDeltaNet,
    Layer,
)
from northbridge.models.mtp import QwenMtp
from northbridge.models.qwen2_moe import has_experts, moe_with_shared_expert
from northbridge.models.vision.qwen import decoder_rope

_GATES: dict[str, Literal["silu", "sigmoid"]] = {
    "swish": "silu",
    "silu": "silu",
    "sigmoid": "sigmoid",
}


class QwenHybrid(Family):
    """What Qwen3-Next and Qwen3.5 have in common."""

    defaults = {
        "max_position_embeddings": 32768,
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
        "attention_bias": False,
        "layer_types": None,
        "full_attention_interval": 4,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "output_gate_type": "swish",
    }
    # The state is always float32, attention always has its gate, and one MTP layer is used.
    ignored: tuple[str, ...] = (
        "attn_output_gate",
        "language_model_only",
        "mamba_ssm_dtype",
        "mlp_only_layers",
        "mtp_num_hidden_layers",
        "mtp_use_dedicated_embeddings",
    )
    norm_kind = "rms_plus_one"
    interleaved_projections = False

    def layer(self, b: Builder, index: int) -> Layer:
        if self._is_linear(index):
            attention = self._delta_net(b.at("linear_attn"))
        else:
            attention = self.attention(b.at("self_attn"), index)
        return DecoderLayer(
            attention_norm=self.residual_norm(b.at("input_layernorm")),
            attention=attention,
            mlp_norm=self.residual_norm(b.at("post_attention_layernorm")),
            mlp=self.mlp(b.at("mlp"), index),
        )

    def attention(self, b: Builder, index: int) -> Block:
        heads = self.config.heads()
        return Attention(
            b,
            self.hidden_size,
            heads,
            rope=decoder_rope(self.config, index, self.tower),
            q_norm=self.norm(b.at("q_norm"), heads.size),
            k_norm=self.norm(b.at("k_norm"), heads.size),
            gated=True,
            bias=self.config.flag("attention_bias"),
        )

    def mtp_head(self) -> Family:
        return QwenMtp(type(self)(self.config.changed(num_hidden_layers=1, layer_types=[FULL])))

    def _is_linear(self, index: int) -> bool:
        if not self.config["layer_types"]:
            return (index + 1) % self.config.size("full_attention_interval") != 0
        meanings = {"linear_attention": True, FULL: False}
        return self.config.layer_choice("layer_types", index, meanings)

    def _delta_net(self, b: Builder) -> Block:
        config = self.config
        heads = DeltaHeads(
            key=config.size("linear_num_key_heads"),
            value=config.size("linear_num_value_heads"),
            key_size=config.size("linear_key_head_dim"),
            value_size=config.size("linear_value_head_dim"),
        )
        if heads.value % heads.key:
            raise NorthbridgeError("linear_num_value_heads is no multiple of linear_num_key_heads")
        return GatedDeltaNet(
            b,
            self.hidden_size,
            heads,
            convolution_width=config.size("linear_conv_kernel_dim"),
            activation=config.activation(),
            eps=config.factor("rms_norm_eps", 0.0),
            gate=config.choice("output_gate_type", _GATES),
            interleaved=self.interleaved_projections,
        )


class Qwen3Next(QwenHybrid):
    name = "Qwen3-Next"
    model_types = ("qwen3_next",)
    architectures = ("Qwen3NextForCausalLM",)
    defaults = {
        **QwenHybrid.defaults,
        "num_key_value_heads": 2,
        "num_experts": 512,
        "num_experts_per_tok": 10,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
        "norm_topk_prob": True,
        "decoder_sparse_step": 1,
        "mlp_only_layers": (),
    }
    interleaved_projections = True

    def mlp(self, b: Builder, index: int) -> Block:
        if not has_experts(self.config, index):
            return super().mlp(b, index)
        return moe_with_shared_expert(
            b, self.config, renormalize=self.config.flag("norm_topk_prob")
        )
