"""Llama, and the families that differ from it in a few fields or names."""

from northbridge.backend import ExpertNames, ModelFamily, TensorNames

LLAMA = ModelFamily(
    name="Llama",
    model_types=("llama",),
    architectures=("LlamaForCausalLM",),
    defaults={"attention_bias": False, "mlp_bias": False},
)

MISTRAL = ModelFamily(
    name="Mistral",
    model_types=("mistral",),
    architectures=("MistralForCausalLM",),
    defaults={"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096},
)

MIXTRAL = ModelFamily(
    name="Mixtral",
    model_types=("mixtral",),
    architectures=("MixtralForCausalLM",),
    names=TensorNames(
        experts=ExpertNames(
            router="block_sparse_moe.gate",
            gate="block_sparse_moe.experts.{}.w1",
            up="block_sparse_moe.experts.{}.w3",
            down="block_sparse_moe.experts.{}.w2",
        )
    ),
    aliases={"num_local_experts": "num_experts"},
    defaults={
        **MISTRAL.defaults,
        "sliding_window": None,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "num_experts": 8,
        "num_experts_per_tok": 2,
    },
)

PHI3 = ModelFamily(
    name="Phi-3",
    model_types=("phi3",),
    architectures=("Phi3ForCausalLM",),
    names=TensorNames(qkv=("self_attn.qkv_proj",), gate_up=("mlp.gate_up_proj",)),
    defaults={
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "sliding_window": None,
        "partial_rotary_factor": 1.0,
    },
)

GLM4 = ModelFamily(
    name="GLM-4",
    model_types=("glm4",),
    architectures=("Glm4ForCausalLM",),
    names=TensorNames(
        after_attention_norm="post_self_attn_layernorm",
        gate_up=("mlp.gate_up_proj",),
        after_mlp_norm="post_mlp_layernorm",
    ),
    defaults={
        "num_key_value_heads": 2,
        "head_dim": 128,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1.5625e-7,
        "attention_bias": True,
        "output_bias": False,
        "partial_rotary_factor": 0.5,
    },
    interleaved_rotary=True,
    overflows_float16=True,
)

_GRANITE_FIELDS = {
    "attention_bias": False,
    "attention_multiplier": 1.0,
    "embedding_multiplier": 1.0,
    "residual_multiplier": 1.0,
    "logits_scaling": 1.0,
}

GRANITE = ModelFamily(
    name="Granite",
    model_types=("granite",),
    architectures=("GraniteForCausalLM",),
    defaults={**_GRANITE_FIELDS, "mlp_bias": False},
)

GRANITE_MOE = ModelFamily(
    name="Granite MoE",
    model_types=("granitemoe",),
    architectures=("GraniteMoeForCausalLM",),
    names=TensorNames(
        experts=ExpertNames(
            router="block_sparse_moe.router.layer",
            gate="block_sparse_moe.experts.{}.gate_proj",
            up="block_sparse_moe.experts.{}.up_proj",
            down="block_sparse_moe.experts.{}.down_proj",
            stacked_gate_up="block_sparse_moe.input_linear",
            stacked_down="block_sparse_moe.output_linear",
            usually_stacked=True,
        )
    ),
    aliases={"num_local_experts": "num_experts"},
    defaults={**_GRANITE_FIELDS, "num_experts": 8, "num_experts_per_tok": 2},
)

FAMILIES = (LLAMA, MISTRAL, MIXTRAL, PHI3, GLM4, GRANITE, GRANITE_MOE)
