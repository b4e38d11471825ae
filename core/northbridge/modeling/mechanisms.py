"""Mechanisms that no block has, and how a config shows them."""

from collections.abc import Mapping
from typing import Any

# Each is in use if any of its fields is set.
_SHOWN_BY = {
    "several residual streams (hyper-connections)": ("hc_mult", "hc_count", "altup_num_inputs"),
    "attention over earlier layers' residuals": ("attn_res_block_size",),
    "compressed attention caches": ("compress_ratios",),
    "an indexer over blocks of tokens": (
        "indexer_compress_ratio",
        "index_kpool",
        "sparse_attention_config",
    ),
    "a delta net that decays by channel (KDA)": ("linear_attn_config",),
    "the first Mamba's state space": ("time_step_rank", "mamba_dt_rank"),
    "routing by token id": ("num_hash_layers",),
    "n-gram embeddings": ("ngram_size", "engram_layer_ids"),
    "ALiBi": ("alibi", "use_alibi"),
    "cross-attention": ("is_encoder_decoder", "add_cross_attention", "cross_attention_layers"),
}


def missing_mechanisms(fields: Mapping[str, Any]) -> list[str]:
    missing = []
    for mechanism, names in _SHOWN_BY.items():
        if any(fields.get(name) for name in names):
            missing.append(mechanism)
    return missing
