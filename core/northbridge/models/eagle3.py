"""EAGLE-3: one Llama layer that reads three of its target's layers, with a smaller vocabulary."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from northbridge.backend import NorthbridgeError
from northbridge.modeling import (
    Attention,
    Block,
    Builder,
    Config,
    DraftHead,
    Embedding,
    Family,
    Guide,
    Layer,
    LogitsHead,
    Norm,
    Step,
)


def is_eagle3(raw: Mapping[str, Any]) -> bool:
    return "draft_vocab_size" in raw or "eagle3" in str(raw.get("architectures")).lower()


def flattened(raw: Mapping[str, Any]) -> dict[str, Any]:
    """Each of the tools that train these heads nests some of the fields."""
    return {**raw, **(raw.get("transformer_layer_config") or {}), **(raw.get("eagle_config") or {})}


class Eagle3(DraftHead):
    name = "EAGLE-3"
    defaults = {
        "num_hidden_layers": 1,
        "attention_bias": False,
        "draft_vocab_size": None,
        "target_hidden_size": None,
        "eagle_aux_hidden_state_layer_ids": None,
        "use_aux_hidden_state": True,
        "norm_before_residual": False,
        "norm_output": False,
    }
    unsupported = {"norm_before_fc": "a norm before fc", "fc_norm": "norms before fc"}
    ignored = ("speculators_model_type", "pruned_heads", "use_sliding_window")
    # The layer's own name differs between tools, and nothing else has a prefix.
    prefixes = ("midlayer.", "layers.0.")
    layer_prefix = ""

    def __init__(self, config: Config, target: Family) -> None:
        super().__init__(config)
        if self.layer_count != 1 or not config["use_aux_hidden_state"]:
            raise NorthbridgeError("only one layer that reads the target's layers is supported")
        sizes = self.hidden_size, config.size("target_hidden_size", self.hidden_size)
        if set(sizes) != {target.hidden_size} or self.vocabulary.size != target.vocabulary.size:
            raise NorthbridgeError("hidden_size and vocab_size are not those of the target model")
        layers = target.layer_count
        usual = (2, layers // 2, layers - 3)
        self.target_layers = tuple(config["eagle_aux_hidden_state_layer_ids"] or usual)
        if not all(0 <= index <= layers for index in self.target_layers):
            raise NorthbridgeError(f"the target has no layers {self.target_layers}")
        self.passes_on_normed = config.flag("norm_output")
        self.carried_size = self.hidden_size
        self.vocabulary = replace(self.vocabulary, tied=False)

    def guide(self, b: Builder) -> Guide:
        inputs = len(self.target_layers) * self.hidden_size
        fc = b.outermost().linear("fc", inputs=inputs, outputs=self.hidden_size)
        return lambda states, step: fc(torch.cat(list(states[:-1]), -1), step)

    def embedding(self, b: Builder) -> Callable[[Step], Tensor]:
        b = b.outermost()
        embed = b.target().embedding
        if b.has(self.vocabulary.embedding):
            embed = Embedding(b, self.vocabulary)

        def state_and_token(step: Step) -> Tensor:
            assert step.guide is not None
            return torch.cat([step.guide, embed(step)], -1)

        return state_and_token

    def layer(self, b: Builder, index: int) -> Layer:
        config, hidden = self.config, self.hidden_size
        token_norm = self.norm(b.at("input_layernorm"), hidden)
        state_norm = self.norm(b.at("hidden_norm"), hidden)
        attention = Attention(
            b.at("self_attn"),
            hidden,
            config.heads(),
            rope=config.rope(index),
            bias=config.flag("attention_bias"),
            inputs=2 * hidden,
        )
        mlp_norm = self.residual_norm(b.at("post_attention_layernorm"))
        mlp = self.mlp(b.at("mlp"), index)
        adds_to_normed = config.flag("norm_before_residual")

        def layer(state: Tensor, _: Tensor | None, step: Step) -> tuple[Tensor, Tensor]:
            assert step.carried is not None
            normed = state_norm(state)
            attended = attention(torch.cat([token_norm(step.carried), normed], -1), step)
            x, residual = mlp_norm.add(attended, normed if adds_to_normed else state)
            return mlp(x, step), residual

        return layer

    def final_norm(self, b: Builder) -> Norm:
        return self.residual_norm(b.outermost().at("norm"))

    def head(self, b: Builder) -> Block:
        b, whole = b.outermost(), self.vocabulary.size
        size = self.config.size("draft_vocab_size", whole, most=whole)
        head = LogitsHead(b, replace(self.vocabulary, size=size))
        if size == whole:
            return head
        # d2t has how far each of its tokens lies from the target's id for it.
        ids = b.tensor("d2t", size, dtype="float32")
        if not b.planning:
            ids = (ids.long() + torch.arange(size).to(b.device)).clamp_(0, whole - 1)

        def spread(x: Tensor, step: Step) -> Tensor:
            logits = head(x, step)
            return logits.new_full((len(x), whole), -torch.inf).index_copy_(1, ids, logits)

        return spread
