"""A family of models: it reads their config, and composes their decoder from blocks."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, ClassVar

from torch import Tensor

from northbridge.checkpoint.pooling import Pooling
from northbridge.errors import NorthbridgeError
from northbridge.modeling.blocks.attention import Attention
from northbridge.modeling.blocks.embedding import Embedding
from northbridge.modeling.blocks.head import LogitsHead
from northbridge.modeling.blocks.layer import DecoderLayer
from northbridge.modeling.blocks.mlp import GatedMlp
from northbridge.modeling.blocks.norm import Norm, NormKind
from northbridge.modeling.blocks.pooled_head import decoder_pooled_head
from northbridge.modeling.builder import Builder
from northbridge.modeling.config import Config
from northbridge.modeling.stack import Block, Layer, Stack
from northbridge.modeling.step import Step
from northbridge.modeling.tower import VisionTower
from northbridge.modeling.vocabulary import Vocabulary

DECODER = "decoder"
TOWER = "vision tower"
MOST_LAYERS = 4096


class Family(Stack):
    """Its methods build a Llama. A subclass names itself, and overrides whatever differs."""

    name: ClassVar[str]
    model_types: ClassVar[tuple[str, ...]]
    architectures: ClassVar[tuple[str, ...]]
    """The values of config.json's `model_type` and `architectures` that mean this family."""
    text_model_types: ClassVar[tuple[str, ...]] = ()
    """If its multimodal type can hold any text model, the types in `text_config` that it takes."""
    defaults: Mapping[str, Any] = {}
    """The fields that it reads beyond the basic ones, and values for any that a config omits."""
    aliases: Mapping[str, str] = {}
    """This family's spelling of a field -> the usual one."""
    ignored: Collection[str] = ()
    """Fields that change other families' output, and have no effect on this one's."""
    unsupported: Mapping[str, str] = {}
    """Fields that must be off -> what they switch on, for the refusal."""
    lists_every_field: bool = True
    """Of those that transformers reads for it. Another family's field then only gets a notice."""
    overflows_float16: bool = False
    """Trained models have activations beyond float16's range."""
    norm_kind: NormKind = "rms"
    mlp_name: str = "mlp"

    is_encoder: ClassVar[bool] = False
    """Its tokens see those after them, so it takes texts whole and cannot generate."""
    pooling: Pooling | None = None
    tower: VisionTower | None = None
    """These two are set before any block is built, if the model pools or is to take images."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.layer_count = config.size("num_hidden_layers", most=MOST_LAYERS)
        self.hidden_size = config.size("hidden_size")
        self.vocabulary = Vocabulary(
            size=config.size("vocab_size"),
            hidden=self.hidden_size,
            tied=config.flag("tie_word_embeddings"),
        )
        check_layer_types(config, self.layer_count)

    def other_stacks(self) -> Mapping[str, Stack]:
        """Stacks beside the decoder, such as an encoder, by the names that `b.stack` takes."""
        return {}

    def vision_tower(self, whole: Config, processor: Config) -> VisionTower | None:
        """Takes all of a config.json that has a `vision_config`, and the image processor's
        settings, which are empty if only a plan is wanted and the files have none."""
        return None

    def mtp_head(self) -> "Family | None":
        """The `DraftHead` that this family's checkpoints may bring along."""
        return None

    def embedding(self, b: Builder) -> Callable[[Step], Tensor]:
        return Embedding(b, self.vocabulary)

    def layer(self, b: Builder, index: int) -> Layer:
        return DecoderLayer(
            attention_norm=self.residual_norm(b.at("input_layernorm")),
            attention=self.attention(b.at("self_attn"), index),
            mlp_norm=self.residual_norm(b.at("post_attention_layernorm")),
            mlp=self.mlp(b.at(b.find(self.mlp_name, "mlp")), index),
        )

    def attention(self, b: Builder, index: int) -> Block:
        config = self.config
        return Attention(
            b,
            self.hidden_size,
            config.heads(),
            rope=config.rope(index),
            window=config.window(index),
            bias=config.flag("attention_bias"),
        )

    def mlp(self, b: Builder, index: int) -> Block:
        config = self.config
        width, bias = config.size("intermediate_size"), config.flag("mlp_bias")
        return GatedMlp(b, self.hidden_size, width, config.activation(), bias=bias)

    def final_norm(self, b: Builder) -> Norm | None:
        return self.residual_norm(b.at("norm"))

    def head(self, b: Builder) -> Block:
        return LogitsHead(b, self.vocabulary)

    def pooled_head(self, b: Builder, pooling: Pooling) -> Block:
        """From [texts, hidden_size] to each one's embedding, not yet normalized, or its logit."""
        return decoder_pooled_head(b, self.vocabulary, pooling)

    def ending(self, b: Builder) -> Block:
        return self.pooled_head(b, self.pooling) if self.pooling else self.head(b)

    def norm(self, b: Builder, width: int, *, weight: str | None = "weight") -> Norm:
        return Norm(b, width, self._norm_eps(), kind=self.norm_kind, weight=weight)

    def residual_norm(self, b: Builder) -> Norm:
        """A norm that takes a term into the residual."""
        return Norm(
            b,
            self.hidden_size,
            self._norm_eps(),
            kind=self.norm_kind,
            term_scale=self.residual_scale,
        )

    def _norm_eps(self) -> float:
        return self.config.factor("rms_norm_eps", 0.0)


def check_layer_types(config: Config, layers: int) -> None:
    if config.get("layer_types") and len(config["layer_types"]) != layers:
        raise NorthbridgeError(f"layer_types does not have one entry for each of {layers} layers")


def stacks_of(family: Family) -> dict[str, Stack]:
    """In the order in which they are built, so that the decoder can ask for the others."""
    stacks = dict(family.other_stacks())
    if family.tower:
        stacks[TOWER] = family.tower
    return stacks | {DECODER: family}
