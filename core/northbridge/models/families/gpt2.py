"""GPT-2: learned positions, LayerNorm, an MLP with no gate, and transposed matrices."""

from collections.abc import Mapping
from typing import Any

from northbridge.backend import ModelFamily, TensorNames


def _layer(config: Mapping[str, Any], layer: int) -> dict[str, Any]:
    head_size = config["hidden_size"] // config["num_attention_heads"]
    scale = head_size**-0.5 if config["scale_attn_weights"] else 1.0
    if config["scale_attn_by_inverse_layer_idx"]:
        scale /= layer + 1
    return {
        "intermediate_size": config["n_inner"] or 4 * config["hidden_size"],
        "attention_multiplier": scale,
        "attention_bias": True,
        "mlp_bias": True,
    }


GPT2 = ModelFamily(
    name="GPT-2",
    model_types=("gpt2",),
    architectures=("GPT2LMHeadModel",),
    names=TensorNames(
        prefixes=("", "transformer."),
        embedding="wte",
        positions="wpe",
        final_norm="ln_f",
        layer="h.{}.",
        attention_norm="ln_1",
        qkv=("attn.c_attn",),
        output="attn.c_proj",
        mlp_norm="ln_2",
        gate_up=("mlp.c_fc",),
        down="mlp.c_proj",
    ),
    aliases={
        "n_embd": "hidden_size",
        "n_layer": "num_hidden_layers",
        "n_head": "num_attention_heads",
        "n_positions": "max_position_embeddings",
        "activation_function": "hidden_act",
        "layer_norm_epsilon": "rms_norm_eps",
    },
    defaults={
        "hidden_act": "gelu_new",
        "max_position_embeddings": 1024,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": True,
        "n_inner": None,
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
    },
    adjust=_layer,
    norm="layer",
    gated=False,
    transposed=True,
)
