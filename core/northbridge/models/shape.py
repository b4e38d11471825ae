"""A whole model's sizes and features, read from config.json with its family's description."""

import functools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from northbridge.backend import Activation, ModelFamily
from northbridge.errors import NorthbridgeError, Refusal
from northbridge.models.fields import BASIC_FIELDS, find_family, review, text_fields
from northbridge.models.rope import Rope, read_rope

Fields = Mapping[str, Any]

_ACTIVATIONS: Mapping[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
_LAYER_TYPES = ("full_attention", "sliding_attention")
_MOST_LAYERS = 4096
_LARGEST_SIZE = 2**31 - 1


@dataclass(frozen=True, kw_only=True)
class ExpertsShape:
    count: int
    top_k: int
    width: int
    renormalize: bool
    """The chosen experts' weights sum to one."""


@dataclass(frozen=True, kw_only=True)
class LayerShape:
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    window: int | None
    soft_cap: float | None
    rope: Rope | None
    values_from_keys: bool
    qkv_bias: bool
    output_bias: bool
    mlp_width: int
    """Zero where experts take the MLP's place."""
    mlp_bias: bool
    activation: Activation
    experts: ExpertsShape | None
    norm_eps: float


@dataclass(frozen=True, kw_only=True)
class ModelShape:
    family: ModelFamily
    vocab_size: int
    hidden_size: int
    layers: tuple[LayerShape, ...]
    max_positions: int
    tied: bool
    embedding_scale: float
    residual_scale: float
    logit_scale: float
    logit_cap: float | None
    stored_dtype: str | None
    multimodal: bool
    unknown_fields: tuple[str, ...]


def read_shape(raw: Fields, families: Sequence[ModelFamily]) -> ModelShape:
    """Raises a Refusal that names everything in the config that cannot be honoured."""
    family = find_family(raw, families)
    problems: list[str] = []
    try:
        shape = _read(raw, family, problems)
    except NorthbridgeError as error:
        problems.append(f"In config.json, {error.cause}.")
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        # A family's own code may trip over a field that the checks here do not cover.
        problems.append(f"config.json is not a valid {family.name} config: {error!r}.")
    if problems:
        raise Refusal(problems)
    return shape


def _read(raw: Fields, family: ModelFamily, problems: list[str]) -> ModelShape:
    given = text_fields(raw, family)
    config = {**BASIC_FIELDS, **family.defaults}
    # Null means the default, except in the fields where it means "none" or "derive it".
    nullable = ("sliding_window", "num_key_value_heads", "head_dim")
    config |= {
        name: value
        for name, value in given.items()
        if name in config and (value is not None or name in nullable)
    }
    count = _size(config, "num_hidden_layers")
    hidden_size = _size(config, "hidden_size")
    _size(config, "num_attention_heads")
    if config.get("layer_types") and len(config["layer_types"]) != count:
        raise NorthbridgeError(f"layer_types does not have one entry for each of {count} layers")
    changes = [family.adjust(config, i) if family.adjust else {} for i in range(count)]
    refused, unknown = review(given, family, {name for change in changes for name in change})
    problems += refused
    layers = tuple(_layer(config | dict(c), i, family) for i, c in enumerate(changes))
    config |= changes[0]
    return ModelShape(
        family=family,
        vocab_size=_size(config, "vocab_size"),
        hidden_size=hidden_size,
        layers=layers,
        max_positions=max(
            _size(config, "max_position_embeddings"),
            min(_LARGEST_SIZE, *(layer.rope.reach if layer.rope else 0 for layer in layers)),
        ),
        tied=bool(config["tie_word_embeddings"]),
        embedding_scale=_factor(config, "embedding_multiplier") or 1.0,
        residual_scale=_factor(config, "residual_multiplier") or 1.0,
        logit_scale=1 / (_factor(config, "logits_scaling") or 1.0),
        logit_cap=_factor(config, "final_logit_softcapping"),
        stored_dtype=config["dtype"] or config["torch_dtype"] or raw.get("dtype"),
        multimodal="text_config" in raw,
        unknown_fields=tuple(unknown),
    )


def _layer(config: Fields, index: int, family: ModelFamily) -> LayerShape:
    heads = _size(config, "num_attention_heads")
    kv_heads = _size(config, "num_key_value_heads", heads)
    if heads % kv_heads:
        raise NorthbridgeError(
            f"num_attention_heads ({heads}) is not a multiple of num_key_value_heads ({kv_heads})"
        )
    head_size = _size(config, "head_dim", config["hidden_size"] // heads)
    layer_type = config["layer_types"][index] if config.get("layer_types") else None
    if layer_type not in (None, *_LAYER_TYPES):
        raise NorthbridgeError(f"layer_types has {layer_type!r}, which is not supported")
    slides = layer_type == "sliding_attention" if layer_type else config.get("sliding_window")
    if config["hidden_act"] not in _ACTIVATIONS:
        raise NorthbridgeError(
            f"the activation {config['hidden_act']!r} is not supported; "
            f"these are: {', '.join(_ACTIVATIONS)}"
        )
    experts = _experts(config) if config.get("num_experts") else None
    has_mlp = experts is None or family.names.experts.norm is not None
    qkv_bias = bool(config.get("attention_bias"))
    return LayerShape(
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        scale=_factor(config, "attention_multiplier") or head_size**-0.5,
        window=_size(config, "sliding_window") if slides else None,
        soft_cap=_factor(config, "attn_logit_softcapping"),
        rope=None if family.names.positions else _rope(config, layer_type, head_size, family),
        values_from_keys=bool(config.get("attention_k_eq_v")),
        qkv_bias=qkv_bias,
        output_bias=bool(config.get("output_bias", qkv_bias)),
        mlp_width=_size(config, "intermediate_size") if has_mlp else 0,
        mlp_bias=bool(config.get("mlp_bias")),
        activation=_ACTIVATIONS[config["hidden_act"]],
        experts=experts,
        norm_eps=_factor(config, "rms_norm_eps") or 0.0,
    )


def _experts(config: Fields) -> ExpertsShape:
    count, top_k = _size(config, "num_experts"), _size(config, "num_experts_per_tok")
    if top_k > count:
        raise NorthbridgeError(f"num_experts_per_tok ({top_k}) exceeds the {count} experts")
    return ExpertsShape(
        count=count,
        top_k=top_k,
        width=_size(config, "moe_intermediate_size", config["intermediate_size"]),
        renormalize=bool(config.get("norm_topk_prob", True)),
    )


def _rope(config: Fields, layer_type: str | None, head_size: int, family: ModelFamily) -> Rope:
    """Gathers the rotary's fields from all the places where configs have kept them."""
    stated = config["rope_parameters"] or {}
    if stated.keys() & set(_LAYER_TYPES):
        stated = stated.get(layer_type or "full_attention") or {}
    if config["rope_scaling"]:
        kept = ("rope_theta", "partial_rotary_factor")
        stated = {name: stated.get(name) for name in kept} | config["rope_scaling"]
    parameters = {name: config.get(name) for name in ("rope_theta", "partial_rotary_factor")}
    parameters |= {name: value for name, value in stated.items() if value is not None}
    if original := config["original_max_position_embeddings"]:
        parameters["original_max_position_embeddings"] = original
    older_spelling = parameters.pop("type", "default")
    kind = parameters.setdefault("rope_type", older_spelling)
    if kind in ("su", "yarn") and "long_factor" in parameters:
        parameters["rope_type"] = "longrope"
    partial = parameters["partial_rotary_factor"] not in (None, 1) and kind != "proportional"
    if partial and "partial_rotary_factor" not in config:
        raise NorthbridgeError(f"partial_rotary_factor is not supported for {family.name} models")
    _factor(parameters, "rope_theta")
    as_text = json.dumps({name: value for name, value in parameters.items() if value is not None})
    return _shared_rope(as_text, head_size, _size(config, "max_position_embeddings"))


@functools.lru_cache(maxsize=16)
def _shared_rope(parameters: str, head_size: int, max_positions: int) -> Rope:
    return read_rope(json.loads(parameters), head_size, max_positions)


def _size(config: Fields, name: str, default: int | None = None) -> int:
    value = default if config.get(name) is None else config[name]
    if value is None:
        raise NorthbridgeError(f"{name} is missing")
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if type(value) is not int or value < 1:
        raise NorthbridgeError(f"{name} must be a positive whole number, not {value!r}")
    if value > (_MOST_LAYERS if name == "num_hidden_layers" else _LARGEST_SIZE):
        raise NorthbridgeError(f"{name} is too large at {value}")
    return value


def _factor(config: Fields, name: str) -> float | None:
    value = config.get(name)
    if value is not None and (type(value) not in (int, float) or not 0 < value < float("inf")):
        raise NorthbridgeError(f"{name} must be a positive number, not {value!r}")
    return None if value is None else float(value)
