"""Gemma 3 and Gemma 4, whose sliding and full layers differ in rotary and, in Gemma 4, in size."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from northbridge.backend import ExpertNames, ModelFamily, TensorNames

_SLIDING, _FULL = "sliding_attention", "full_attention"


def _layer_types(config: Mapping[str, Any], period: int) -> list[str]:
    layers = range(config["num_hidden_layers"])
    return list(config["layer_types"] or (_SLIDING if (i + 1) % period else _FULL for i in layers))


def _gemma3_layer(config: Mapping[str, Any], layer: int) -> dict[str, Any]:
    types = _layer_types(config, config["sliding_window_pattern"])
    # In older configs the top-level rotary fields are the full layers' alone.
    local = {"rope_theta": config["rope_local_base_freq"], "rope_scaling": None}
    return {
        "layer_types": types,
        "attention_multiplier": config["query_pre_attn_scalar"] ** -0.5,
        "embedding_multiplier": config["hidden_size"] ** 0.5,
        **(local if types[layer] == _SLIDING else {}),
    }


def _gemma4_layer(config: Mapping[str, Any], layer: int) -> dict[str, Any]:
    types = [*_layer_types(config, 6)[:-1], _FULL]
    full = types[layer] == _FULL
    shared = full and config["attention_k_eq_v"]
    sizes = {}
    if config["per_layer_config"] is not None:
        sizes = {int(i): own for i, own in config["per_layer_config"].items()}.get(layer, {})
    elif full:
        sizes["head_dim"] = config["global_head_dim"]
        if shared and config["num_global_key_value_heads"]:
            sizes["num_key_value_heads"] = config["num_global_key_value_heads"]
    return {
        "layer_types": types,
        "attention_k_eq_v": shared,
        "attention_multiplier": 1.0,
        "embedding_multiplier": config["hidden_size"] ** 0.5,
        "num_experts": config["num_experts"] if config["enable_moe_block"] else 0,
        **sizes,
    }


_NAMES = TensorNames(
    prefixes=("model.", "model.language_model.", "language_model.model.", ""),
    q_norm="self_attn.q_norm",
    k_norm="self_attn.k_norm",
    after_attention_norm="post_attention_layernorm",
    mlp_norm="pre_feedforward_layernorm",
    after_mlp_norm="post_feedforward_layernorm",
)
# Published multimodal configs leave out whatever equals transformers' defaults.
_FIELDS = {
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

GEMMA3 = ModelFamily(
    name="Gemma 3",
    model_types=("gemma3", "gemma3_text"),
    architectures=("Gemma3ForCausalLM", "Gemma3ForConditionalGeneration"),
    names=_NAMES,
    aliases={
        "hidden_activation": "hidden_act",
        "_sliding_window_pattern": "sliding_window_pattern",
    },
    defaults={
        **_FIELDS,
        "vocab_size": 262208,
        "num_hidden_layers": 26,
        "sliding_window": 4096,
        "sliding_window_pattern": 6,
        "query_pre_attn_scalar": 256,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
    },
    adjust=_gemma3_layer,
    unsupported={"use_bidirectional_attention": "bidirectional attention"},
    norm="rms_plus_one",
    overflows_float16=True,
)

GEMMA4 = ModelFamily(
    name="Gemma 4",
    model_types=("gemma4", "gemma4_text"),
    architectures=("Gemma4ForCausalLM", "Gemma4ForConditionalGeneration"),
    names=replace(
        _NAMES,
        layer_scale="layer_scalar",
        experts=ExpertNames(
            router="router.proj",
            gate="experts.{}.gate_proj",
            up="experts.{}.up_proj",
            down="experts.{}.down_proj",
            stacked_gate_up="experts.gate_up_proj",
            stacked_down="experts.down_proj",
            usually_stacked=True,
            norm="pre_feedforward_layernorm_2",
            after_norm="post_feedforward_layernorm_2",
            after_mlp_norm="post_feedforward_layernorm_1",
            router_scale="router.scale",
            expert_scale="router.per_expert_scale",
        ),
    ),
    aliases={"hidden_activation": "hidden_act", "top_k_experts": "num_experts_per_tok"},
    defaults={
        **_FIELDS,
        "vocab_size": 262144,
        "num_hidden_layers": 30,
        "sliding_window": 512,
        "rope_parameters": {
            _SLIDING: {"rope_theta": 1e4},
            _FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
        },
        "per_layer_config": None,
        "global_head_dim": 512,
        "num_global_key_value_heads": None,
        "attention_k_eq_v": False,
        "enable_moe_block": False,
        "num_experts": None,
        "num_experts_per_tok": None,
        "moe_intermediate_size": None,
        "hidden_size_per_layer_input": 256,
        # These matter only with per-layer embeddings or shared KV.
        "vocab_size_per_layer_input": None,
        "use_double_wide_mlp": False,
    },
    adjust=_gemma4_layer,
    unsupported={
        "num_kv_shared_layers": "shared KV layers",
        "hidden_size_per_layer_input": "per-layer embeddings",
    },
    value_norm=True,
)

GEMMA4_UNIFIED = replace(
    GEMMA4,
    name="Gemma 4 Unified",
    model_types=("gemma4_unified", "gemma4_unified_text"),
    architectures=("Gemma4UnifiedForCausalLM", "Gemma4UnifiedForConditionalGeneration"),
    defaults={
        **GEMMA4.defaults,
        "max_position_embeddings": 262144,
        "sliding_window": 1024,
        "hidden_size_per_layer_input": 0,
    },
)

FAMILIES = (GEMMA3, GEMMA4, GEMMA4_UNIFIED)
