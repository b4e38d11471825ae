"""Gemma 4: head sizes and counts that differ by layer, and perhaps experts beside the MLP.

Its small sizes have per-layer embeddings, and their last layers read earlier layers' caches.
"""

import copy
from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from northbridge.backend import NorthbridgeError
from northbridge.modeling import (
    FULL,
    SLIDING,
    Attention,
    Block,
    Branches,
    Builder,
    Config,
    ExpertModules,
    GatedMlp,
    Layer,
    Moe,
    PerLayerEmbedding,
    Router,
    ScaledLayer,
    Step,
    VisionTower,
    WithPerLayerInput,
)
from northbridge.models.gemma3 import Gemma
from northbridge.models.vision.gemma4 import Gemma4Tower, Gemma4UnifiedTower

_FULL_LAYER_PERIOD = 6


class Gemma4(Gemma):
    name = "Gemma 4"
    model_types = ("gemma4", "gemma4_text")
    architectures = ("Gemma4ForCausalLM", "Gemma4ForConditionalGeneration")
    aliases = {"hidden_activation": "hidden_act", "top_k_experts": "num_experts_per_tok"}
    defaults = {
        **Gemma.defaults,
        "vocab_size": 262144,
        "num_hidden_layers": 30,
        "sliding_window": 512,
        "rope_parameters": {
            SLIDING: {"rope_theta": 1e4},
            FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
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
        "vocab_size_per_layer_input": 262144,
        "num_kv_shared_layers": 0,
        "use_double_wide_mlp": False,
        "pad_token_id": 0,
    }
    both_ways_layers: tuple[str, ...] = (SLIDING,)
    """The types of layer in which a picture's tokens see one another, if they do in any."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        # The last layer is full whatever the config says.
        layer_types = [*config.layer_types(_FULL_LAYER_PERIOD)[:-1], FULL]
        self.config = config.changed(layer_types=layer_types)
        self.first_borrower = self.layer_count - config["num_kv_shared_layers"]
        # By layer type, the last layer that has a cache of its own.
        self.lenders = {layer_types[index]: index for index in range(self.first_borrower)}
        if self.lenders.keys() != set(layer_types):
            raise NorthbridgeError("num_kv_shared_layers leaves a type of layer no cache to share")
        self.input_size = 0
        if config.get("hidden_size_per_layer_input"):
            self.input_size = config.size("hidden_size_per_layer_input")
        self.carried_size = self.layer_count * self.input_size

    def vision_tower(self, whole: Config, processor: Config) -> VisionTower:
        return Gemma4Tower(whole, processor, self.hidden_size)

    def embedding(self, b: Builder) -> Callable[[Step], Tensor]:
        if not self.input_size:
            return super().embedding(b)
        if self.config.size("vocab_size_per_layer_input") != self.vocabulary.size:
            raise NorthbridgeError("vocab_size_per_layer_input differs from vocab_size")
        return PerLayerEmbedding(
            b,
            super().embedding(b),
            self.vocabulary,
            layers=self.layer_count,
            size=self.input_size,
            eps=self.config.factor("rms_norm_eps", 0.0),
            image_stand_in=self.config["pad_token_id"],
        )

    def layer(self, b: Builder, index: int) -> Layer:
        # Every block of a layer reads that layer's own config.
        family = copy.copy(self)
        family.config = self._config_of(index)
        return family._own_layer(b, index)

    def _own_layer(self, b: Builder, index: int) -> Layer:
        layer, config = self.decoder_layer(b, index), self.config
        if config["enable_moe_block"] and config["num_experts"]:
            branches = Branches(
                after_mlp_norm=self.norm(b.at("post_feedforward_layernorm_1"), self.hidden_size),
                other=self._moe(b),
                after_other_norm=self.norm(b.at("post_feedforward_layernorm_2"), self.hidden_size),
            )
            layer = replace(layer, branches=branches)
        if not self.input_size:
            return ScaledLayer(b, "layer_scalar", layer)
        with_input = WithPerLayerInput(
            b,
            layer,
            index,
            hidden=self.hidden_size,
            size=self.input_size,
            activation=config.activation(),
            norm=self.norm(b.at("post_per_layer_input_norm"), self.hidden_size),
        )
        return ScaledLayer(b, "layer_scalar", with_input)

    def attention(self, b: Builder, index: int) -> Block:
        config, heads = self.config, self.config.heads()
        layer_type = config["layer_types"][index]
        lender, borrows = self.lenders[layer_type], index >= self.first_borrower
        both_ways = self.tower is not None and self.tower.both_ways
        return Attention(
            b,
            self.hidden_size,
            heads,
            rope=config.rope(index),
            window=config.window(index),
            both_ways=both_ways and layer_type in self.both_ways_layers,
            scale=1.0,
            soft_cap=config.factor("attn_logit_softcapping"),
            q_norm=self.norm(b.at("q_norm"), heads.size),
            k_norm=None if borrows else self.norm(b.at("k_norm"), heads.size),
            v_norm=None if borrows else self.norm(b, heads.size, weight=None),
            values_are_keys=layer_type == FULL and config.flag("attention_k_eq_v"),
            lends=index == lender and layer_type in config["layer_types"][self.first_borrower :],
            borrows_from=lender if borrows else None,
            bias=config.flag("attention_bias"),
        )

    def mlp(self, b: Builder, index: int) -> Block:
        width = self.config.size("intermediate_size")
        if self.config["use_double_wide_mlp"] and index >= self.first_borrower:
            width *= 2
        return GatedMlp(b, self.hidden_size, width, self.config.activation())

    def _moe(self, b: Builder) -> Block:
        config, hidden = self.config, self.hidden_size
        router_norm = self.norm(b.at("router"), hidden, weight="scale")
        if not b.planning:
            router_norm.scale(hidden**-0.5)
        router = Router(
            b.at("router"),
            "proj",
            hidden,
            *config.experts(),
            norm=router_norm,
            expert_scales="per_expert_scale",
        )
        return Moe(
            b,
            hidden,
            config.size("moe_intermediate_size", config["intermediate_size"]),
            config.activation(),
            router,
            modules=ExpertModules(usually_stacked=True),
            norm=self.norm(b.at("pre_feedforward_layernorm_2"), hidden),
        )

    def _config_of(self, index: int) -> Config:
        """Configs give a layer's own sizes either by its index, or for all full layers at once."""
        config = self.config
        if config["per_layer_config"] is not None:
            by_index = {int(key): own for key, own in config["per_layer_config"].items()}
            return config.changed(**by_index.get(index, {}))
        if config.layer_type(index) != FULL:
            return config
        config = config.changed(head_dim=config["global_head_dim"])
        if config["attention_k_eq_v"] and config["num_global_key_value_heads"]:
            config = config.changed(num_key_value_heads=config["num_global_key_value_heads"])
        return config


class Gemma4Unified(Gemma4):
    name = "Gemma 4 Unified"
    model_types = ("gemma4_unified", "gemma4_unified_text")
    architectures = ("Gemma4UnifiedForCausalLM", "Gemma4UnifiedForConditionalGeneration")
    defaults = {
        **Gemma4.defaults,
        "max_position_embeddings": 262144,
        "sliding_window": 1024,
    }
    del defaults["hidden_size_per_layer_input"]  # It has no per-layer embeddings.
    both_ways_layers = (SLIDING, FULL)

    def vision_tower(self, whole: Config, processor: Config) -> VisionTower:
        return Gemma4UnifiedTower(whole, processor, self.hidden_size)
