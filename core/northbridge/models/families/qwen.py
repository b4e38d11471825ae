"""Qwen2, Qwen3 and Qwen3-MoE."""

from collections.abc import Mapping
from typing import Any

from northbridge.backend import ModelFamily, TensorNames


def _later_layers_slide(config: Mapping[str, Any], layer: int) -> dict[str, Any]:
    slides = config["layer_types"] or layer >= config["max_window_layers"]
    return {} if config["use_sliding_window"] and slides else {"sliding_window": None}


def _some_layers_are_sparse(config: Mapping[str, Any], layer: int) -> dict[str, Any]:
    dense = layer in (config["mlp_only_layers"] or ())
    dense = dense or (layer + 1) % config["decoder_sparse_step"] != 0
    return {
        "num_experts": 0 if dense else config["num_experts"],
        "sliding_window": config["sliding_window"] if config["use_sliding_window"] else None,
    }


_FIELDS = {"max_position_embeddings": 32768, "use_sliding_window": False, "sliding_window": 4096}
_DENSE_FIELDS = {**_FIELDS, "max_window_layers": 28, "layer_types": None}
_NORMED_HEADS = TensorNames(q_norm="self_attn.q_norm", k_norm="self_attn.k_norm")

QWEN2 = ModelFamily(
    name="Qwen2",
    model_types=("qwen2",),
    architectures=("Qwen2ForCausalLM",),
    defaults=_DENSE_FIELDS,
    adjust=lambda config, layer: {
        **_later_layers_slide(config, layer),
        "attention_bias": True,
        "output_bias": False,
    },
)

QWEN3 = ModelFamily(
    name="Qwen3",
    model_types=("qwen3",),
    architectures=("Qwen3ForCausalLM",),
    names=_NORMED_HEADS,
    defaults={**_DENSE_FIELDS, "head_dim": 128, "attention_bias": False},
    adjust=_later_layers_slide,
)

QWEN3_MOE = ModelFamily(
    name="Qwen3-MoE",
    model_types=("qwen3_moe",),
    architectures=("Qwen3MoeForCausalLM",),
    names=_NORMED_HEADS,
    aliases={"num_local_experts": "num_experts"},
    defaults={
        **_FIELDS,
        "num_key_value_heads": 4,
        "attention_bias": False,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": False,
        "decoder_sparse_step": 1,
        "mlp_only_layers": None,
    },
    adjust=_some_layers_are_sparse,
)

FAMILIES = (QWEN2, QWEN3, QWEN3_MOE)
