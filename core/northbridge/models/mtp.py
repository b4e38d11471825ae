"""The heads for multi-token prediction that Qwen, GLM and DeepSeek checkpoints bring along."""

from collections.abc import Callable

import torch
from torch import Tensor

from northbridge.modeling import Block, Builder, DraftHead, Family, Layer, Norm, Step


class MtpHead(DraftHead):
    """One layer like the target's, whose input joins the next token to the last state."""

    name = "MTP"
    place = ""
    """Where its other tensors are, under its prefix."""
    embedding_norm: str
    state_norm: str
    join: str
    last_norm: str

    def __init__(self, one_layer: Family) -> None:
        super().__init__(one_layer.config)
        self.one_layer = one_layer
        self.norm_kind = one_layer.norm_kind

    def embedding(self, b: Builder) -> Callable[[Step], Tensor]:
        b, hidden = b.at(self.place), self.hidden_size
        embed = b.target().embedding
        embedding_norm = self.norm(b.at(self.embedding_norm), hidden)
        state_norm = self.norm(b.at(self.state_norm), hidden)
        join = b.linear(self.join, inputs=2 * hidden, outputs=hidden)
        b.temporaries(5 * hidden)

        def joined(step: Step) -> Tensor:
            assert step.guide is not None
            return join(torch.cat([embedding_norm(embed(step)), state_norm(step.guide)], -1), step)

        return joined

    def layer(self, b: Builder, index: int) -> Layer:
        return self.one_layer.layer(b, index)

    def final_norm(self, b: Builder) -> Norm:
        return self.residual_norm(b.at(self.place).at(self.last_norm))

    def head(self, b: Builder) -> Block:
        return b.target().head


class QwenMtp(MtpHead):
    prefixes = ("mtp.",)
    embedding_norm, state_norm = "pre_fc_norm_embedding", "pre_fc_norm_hidden"
    join, last_norm = "fc", "norm"


class TrailingMtp(MtpHead):
    """It is stored as one more layer after the target's last."""

    embedding_norm, state_norm = "enorm", "hnorm"
    join, last_norm = "eh_proj", "shared_head.norm"

    def __init__(self, target: Family) -> None:
        # Whatever is listed by layer falls back to an ordinary layer with experts.
        by_layer = dict.fromkeys(("mlp_layer_types", "indexer_types", "index_topk_pattern"))
        config = target.config.changed(
            num_hidden_layers=1, first_k_dense_replace=0, index_topk_freq=1, **by_layer
        )
        super().__init__(type(target)(config))
        self.prefixes = target.prefixes
        self.place = f"layers.{target.layer_count}"
        self.layer_prefix = f"{self.place}."
