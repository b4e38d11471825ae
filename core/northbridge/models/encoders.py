"""BERT, RoBERTa and XLM-RoBERTa: attention in both directions, and a norm after each block."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from northbridge.errors import NorthbridgeError
from northbridge.modeling import (
    Block,
    Builder,
    Config,
    EncoderAttention,
    Family,
    Layer,
    Mlp,
    Norm,
    Pooling,
    Step,
)
from northbridge.modeling.blocks.pooled_head import Classifier

_ENDINGS = ("Model", "ForMaskedLM", "ForSequenceClassification")


class PostNormLayer:
    def __init__(self, attention: Block, attention_norm: Norm, mlp: Mlp, mlp_norm: Norm) -> None:
        self.attention, self.attention_norm = attention, attention_norm
        self.mlp, self.mlp_norm = mlp, mlp_norm

    def __call__(self, x: Tensor, residual: Tensor | None, step: Step) -> tuple[Tensor, None]:
        term, residual = step.drop_unwanted_rows(self.attention(x, step), x)
        x, _ = self.attention_norm.add(term, residual)
        x, _ = self.mlp_norm.add(self.mlp(x, step), x)
        return x, None


class Bert(Family):
    name = "BERT"
    model_types = ("bert",)
    architectures = ("BertForPreTraining", *(f"Bert{ending}" for ending in _ENDINGS))
    aliases = {"layer_norm_eps": "rms_norm_eps"}
    defaults = {
        "hidden_act": "gelu",
        "max_position_embeddings": 512,
        "rms_norm_eps": 1e-12,
        "type_vocab_size": 2,
        "position_embedding_type": "absolute",
        "torch_dtype": "float32",  # Configs that do not say are older than any other choice.
    }
    ignored = ("attention_probs_dropout_prob", "hidden_dropout_prob")
    unsupported = {"is_decoder": "causal attention"}
    prefixes = ("", "bert.")
    layer_prefix = "encoder.layer.{}."
    norm_kind = "layer"
    is_encoder = True

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        config.choice("position_embedding_type", {"absolute": None})
        embedding = "embeddings.word_embeddings"
        self.vocabulary = replace(self.vocabulary, embedding=embedding, tied=False)
        self.position_rows = config.size("max_position_embeddings")

    def positions(self, step: Step) -> Tensor:
        """Each token's row of the learned positions."""
        return step.positions

    def embedding(self, b: Builder) -> Callable[[Step], Tensor]:
        hidden, type_count = self.hidden_size, self.config.size("type_vocab_size")
        look_up = b.look_up(self.vocabulary)
        b = b.at("embeddings")
        positions = b.tensor("position_embeddings.weight", self.position_rows, hidden)
        types = b.tensor("token_type_embeddings.weight", type_count, hidden)
        norm = self.residual_norm(b.at("LayerNorm"))

        def embed(step: Step) -> Tensor:
            x = look_up(step.token_ids)
            x = x + (functional.embedding(step.token_types[0], types) if type_count > 1 else types)
            return norm.add(functional.embedding(self.positions(step), positions), x)[0]

        return embed

    def layer(self, b: Builder, index: int) -> Layer:
        config, hidden = self.config, self.hidden_size
        attention = EncoderAttention(
            b.at("attention"),
            hidden,
            config.heads(),
            qkv=["self.query", "self.key", "self.value"],
            output="output.dense",
            bias=True,
        )
        width, activation = config.size("intermediate_size"), config.activation()
        mlp = Mlp(
            b, hidden, width, activation, up="intermediate.dense", down="output.dense", bias=True
        )
        attention_norm = self.residual_norm(b.at("attention.output.LayerNorm"))
        mlp_norm = self.residual_norm(b.at("output.LayerNorm"))
        return PostNormLayer(attention, attention_norm, mlp, mlp_norm)

    def final_norm(self, b: Builder) -> None:
        return None

    def pooled_head(self, b: Builder, pooling: Pooling) -> Block:
        if pooling.task == "embed":
            return super().pooled_head(b, pooling)
        dense, output = self.classifiers(b)
        return lambda x, step: output(dense(x, step).tanh(), step)

    def classifiers(self, b: Builder) -> tuple[Block, Block]:
        hidden = self.hidden_size
        dense = Classifier(b, "pooler.dense", hidden, hidden, bias=True)
        return dense, Classifier(b.outermost(), "classifier", hidden, 1, bias=True)


class Roberta(Bert):
    name = "RoBERTa"
    model_types = ("roberta",)
    architectures = tuple(f"Roberta{ending}" for ending in _ENDINGS)
    defaults = {**Bert.defaults, "pad_token_id": 1}
    prefixes = ("", "roberta.")

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.padding = config["pad_token_id"]
        if type(self.padding) is not int or not 0 <= self.padding < self.position_rows - 1:
            raise NorthbridgeError(f"pad_token_id is {self.padding!r}, which leaves no positions")
        self.config = config.changed(max_position_embeddings=self.position_rows - self.padding - 1)

    def positions(self, step: Step) -> Tensor:
        """They count on from the padding token's id, and skip that token if a text spells it."""
        is_text = (step.token_ids != self.padding).long()
        before = is_text.cumsum(0) - is_text
        rows = torch.arange(len(is_text), device=is_text.device)
        first_rows = (rows - step.positions).clamp(min=0)
        return (before - before.index_select(0, first_rows) + 1) * is_text + self.padding

    def classifiers(self, b: Builder) -> tuple[Block, Block]:
        b, hidden = b.outermost().at("classifier"), self.hidden_size
        dense = Classifier(b, "dense", hidden, hidden, bias=True)
        return dense, Classifier(b, "out_proj", hidden, 1, bias=True)


class XlmRoberta(Roberta):
    name = "XLM-RoBERTa"
    model_types = ("xlm-roberta",)
    architectures = tuple(f"XLMRoberta{ending}" for ending in _ENDINGS)


ENCODERS: list[type[Family]] = [Bert, Roberta, XlmRoberta]
