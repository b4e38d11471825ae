"""Finds a config's family, and sorts its fields into honoured, refused and without effect."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from northbridge.checkpoint.pooling import Pooling
from northbridge.errors import Refusal
from northbridge.modeling.config import FULL, SLIDING, Config
from northbridge.modeling.family import Family
from northbridge.modeling.mechanisms import missing_mechanisms

BASIC_FIELDS: Mapping[str, Any] = {
    "vocab_size": None,
    "hidden_size": None,
    "intermediate_size": None,
    "num_hidden_layers": None,
    "num_attention_heads": None,
    "num_key_value_heads": None,
    "head_dim": None,
    "hidden_act": "silu",
    "max_position_embeddings": 2048,
    "original_max_position_embeddings": None,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "rope_theta": 1e4,
    "rope_scaling": None,
    "rope_parameters": None,
    "dtype": None,
    "torch_dtype": None,
}

# Null means the default, except in these fields, where it means "none" or "derive it".
_NULLABLE = (
    "sliding_window",
    "attention_chunk_size",
    "num_key_value_heads",
    "head_dim",
    "q_lora_rank",
    "attn_logit_softcapping",
    "final_logit_softcapping",
)

# Fields that change some architecture's output -> the values at which they change nothing.
_OFF = (False,)
FEATURES: Mapping[str, tuple[Any, ...]] = {
    **dict.fromkeys(("sliding_window", "use_sliding_window", "attention_chunk_size"), _OFF),
    **dict.fromkeys(("attention_bias", "output_bias", "mlp_bias", "lm_head_bias"), _OFF),
    **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping", "clip_qkv"), _OFF),
    **dict.fromkeys(("attention_multiplier", "query_pre_attn_scalar", "attention_k_eq_v"), _OFF),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), _OFF),
    **dict.fromkeys(("n_shared_experts", "shared_expert_intermediate_size"), _OFF),
    **dict.fromkeys(("shared_intermediate_size", "kv_lora_rank", "q_lora_rank"), _OFF),
    **dict.fromkeys(("num_kv_shared_layers", "hidden_size_per_layer_input"), _OFF),
    **dict.fromkeys(("alibi", "use_alibi", "rope_interleaved", "no_rope_layers"), _OFF),
    **dict.fromkeys(("use_mrope", "dual_chunk_attention_config", "llama_4_scaling"), _OFF),
    **dict.fromkeys(("qk_layernorm", "use_qk_norm", "use_parallel_residual"), _OFF),
    **dict.fromkeys(("add_cross_attention", "is_encoder_decoder"), _OFF),
    **dict.fromkeys(("embedding_multiplier", "residual_multiplier", "logits_scaling"), (1,)),
    **dict.fromkeys(("partial_rotary_factor", "rotary_pct", "logit_scale", "scale_emb"), (1,)),
    "per_layer_config": ({},),
    "pruned_heads": ({},),
    "is_causal": (True,),
    # Bidirectional among an image's tokens, which text never has.
    "use_bidirectional_attention": (False, "vision"),
    "position_embedding_type": ("rope",),
}
# transformers reads these outside any one family's code: in its caches, masks and rotaries.
_READ_FOR_EVERY_FAMILY = (
    *("sliding_window", "attention_chunk_size", "num_kv_shared_layers", "per_layer_config"),
    *("partial_rotary_factor", "pruned_heads", "is_causal", "use_bidirectional_attention"),
    *("is_encoder_decoder", "add_cross_attention"),
)

# Read elsewhere, or only in training, or only for images and sound.
_WITHOUT_EFFECT = re.compile(
    r"_.*|.*_(token_ids?|token_index|config|version|pdrop|dropout)|(output|summary|unsloth)_.*"
    r"|architectures|model_type|auto_map|use_cache|cache_implementation|initializer_range"
    r"|pretraining_tp|router_aux_loss_coef|router_jitter_noise|reorder_and_upcast_attn|n_ctx"
    r"|classifier_from_token|is_original_qwen3_reranker|is_matryoshka|matryoshka_dimensions"
    r"|num_labels|sentence_transformers|sbert_ce_default_activation_function"
    r"|task_specific_params|max_window_layers|mm_tokens_per_image|vision_soft_tokens_per_image"
    r"|id2label|label2id|return_dict|chunk_size_feed_forward|problem_type|gradient_checkpointing"
    # Older releases of transformers wrote all of their generation settings into config.json.
    r"|do_sample|temperature|top_[kp]|typical_p|early_stopping|(max|min)_length|num_beam(s|_groups)"
    r"|(diversity|length|repetition)_penalty|(encoder_)?no_repeat_ngram_size|num_return_sequences"
    r"|remove_invalid_values|return_dict_in_generate|is_decoder|tie_encoder_decoder|torchscript"
    r"|tf_legacy_loss|use_bfloat16"
)


def find_family(raw: Mapping[str, Any], families: Sequence[type[Family]]) -> type[Family]:
    model_type, listed = raw.get("model_type"), raw.get("architectures") or []
    if not isinstance(listed, list):
        listed = [listed]
    architectures = [str(name) for name in listed]
    wanted = {name.lower() for name in architectures}
    text = raw.get("text_config")
    if not isinstance(text, Mapping):
        text = {}
    text_type = text.get("model_type")

    possible = [family for family in families if _takes_text_model(family, text_type)]
    by_type = [family for family in possible if model_type in family.model_types]
    by_class = [f for f in possible if any(name.lower() in wanted for name in f.architectures)]
    by_both = [family for family in by_type if family in by_class]
    if by_both:
        return by_both[0]
    # Any family's layers can be saved bare, or with a head that scores.
    pools = any(name.endswith(("Model", "ForSequenceClassification")) for name in architectures)
    if by_type and (by_class or pools or not architectures):
        return by_type[0]
    if by_class and model_type is None:
        return by_class[0]
    types = f"model_type {model_type!r}"
    if text_type:
        types += f" and a text model of type {text_type!r}"
    problem = (
        f"The architecture {', '.join(architectures) or '(not given)'} with {types} "
        "is not supported"
    )
    if missing := missing_mechanisms({**raw, **text}):
        problem += f": it needs {'; '.join(missing)}, which Northbridge does not have."
    else:
        problem += f". These families are: {', '.join(family.name for family in families)}."
    raise Refusal([f'{problem} A plugin can add it: see "Adding a model" in the docs.'])


def make_family(
    kind: type[Family],
    raw: Mapping[str, Any],
    pooling: Pooling | None,
    image_processor: Mapping[str, Any] | None = None,
) -> Family:
    """With an image processor's settings it gets its vision tower, if the family has one."""
    family = kind(read_config(raw, kind))
    family.pooling = pooling
    if image_processor is not None:
        family.tower = family.vision_tower(Config(raw), Config(image_processor))
    return family


def read_config(raw: Mapping[str, Any], family: type[Family]) -> Config:
    fields = {**BASIC_FIELDS, **family.defaults}
    for name, value in _text_fields(raw, family.aliases).items():
        if name in fields and (value is not None or name in _NULLABLE):
            fields[name] = value
    return Config(fields)


def review(raw: Mapping[str, Any], family: Family) -> tuple[list[str], list[str]]:
    """Gives the problems with features that would be ignored, and the fields that go unread."""
    given = _text_fields(raw, family.aliases)
    problems, unknown = [], []
    for name, meaning in family.unsupported.items():
        if value := given.get(name, family.defaults.get(name)):
            problems.append(
                f"{family.name} models with {meaning} are not supported ({name} is {_show(value)})."
            )
    known = {*BASIC_FIELDS, *family.defaults, *family.unsupported, *family.ignored}
    # A checkpoint's own code may read what transformers does not.
    others_go_unread = family.lists_every_field and not raw.get("auto_map")
    for name, value in given.items():
        if name in known or value is None:
            continue
        if name == "layer_types":
            # Some tools write out the default, which is that all layers are alike.
            windowed = "sliding_window" in known and given.get("sliding_window")
            harmless = set(value) == {SLIDING if windowed else FULL}
        elif name in FEATURES:
            harmless = value in FEATURES[name]
            if not harmless and others_go_unread and name not in _READ_FOR_EVERY_FAMILY:
                harmless = True
                unknown.append(name)
        else:
            harmless = True
            if not _WITHOUT_EFFECT.fullmatch(name):
                unknown.append(name)
        if not harmless:
            problems.append(
                f"config.json has {name} = {_show(value)}, which {family.name} models do not "
                f"support. If it is there by mistake, pass --hf-overrides '{{\"{name}\": null}}'."
            )
    return problems, unknown


def _takes_text_model(family: type[Family], text_type: Any) -> bool:
    if not (text_type and family.text_model_types):
        return True
    return text_type in family.text_model_types


def _text_fields(raw: Mapping[str, Any], aliases: Mapping[str, str]) -> dict[str, Any]:
    """The language model's fields as the config gives them, in their usual spelling."""
    given = {**raw, **(raw.get("text_config") or {})}
    if raw.get("tie_word_embeddings") is not None:
        given["tie_word_embeddings"] = raw["tie_word_embeddings"]
    for spelling, name in aliases.items():
        value = given.pop(spelling, None)
        if value is not None:
            given[name] = value
    return given


def _show(value: Any) -> str:
    text = json.dumps(value)
    return text if len(text) <= 40 else f"{text[:37]}..."
