"""A stack: layers that run one after the other, between an embedding and a head."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from northbridge.modeling.blocks.norm import Norm
from northbridge.modeling.builder import Builder
from northbridge.modeling.step import Step

Block = Callable[[Tensor, Step], Tensor]
"""From [tokens, hidden_size] to a result that is the same on every rank of the stage."""
Layer = Callable[[Tensor, Tensor | None, Step], tuple[Tensor, Tensor | None]]
"""Takes and gives a term and the residual, which the next norm adds as it reads them. Where the
residual is None, the term is the whole hidden state."""

Guide = Callable[[Sequence[Tensor], Step], Tensor]
"""From some of a target's hidden states to what its draft head is given."""


class Stack(ABC):
    """Each method builds a block. A rank calls only those for its own pipeline stage."""

    layer_count: int
    hidden_size: int
    prefixes: tuple[str, ...] = ("model.", "")
    """What may stand before its tensors' names, likeliest first."""
    layer_prefix: str = "layers.{}."
    residual_scale: float = 1.0
    """Multiplies each term as it is added to the residual."""
    carried_size: int = 0
    """The columns that the embedding gives after the hidden state, which become `Step.carried`."""

    @abstractmethod
    def embedding(self, b: Builder) -> Callable[[Step], Tensor]:
        """From a step's inputs to [tokens, hidden_size + carried_size]."""

    @abstractmethod
    def layer(self, b: Builder, index: int) -> Layer: ...

    @abstractmethod
    def final_norm(self, b: Builder) -> Norm | None:
        """With None, the head is given the last layer's term and residual added up."""

    @abstractmethod
    def head(self, b: Builder) -> Block:
        """What the stack ends in: logits for a decoder, and otherwise whatever pooling it likes."""

    def guide(self, b: Builder) -> Guide | None:
        """Only a `DraftHead` has one."""
        return None

    def ending(self, b: Builder) -> Block:
        """The head that is built, for a stack that has more than one."""
        return self.head(b)


@dataclass(frozen=True)
class Ends:
    """Those of a stack's end blocks that one pipeline stage holds."""

    embedding: Callable[[Step], Tensor] | None
    final_norm: Norm | None
    head: Block | None
    guide: Guide | None

    @classmethod
    def build(cls, stack: Stack, b: Builder, layers: range) -> "Ends":
        embedding = final_norm = head = None
        # The head comes first, since a tied embedding reads its rows from there.
        if layers.stop == stack.layer_count:
            final_norm, head = stack.final_norm(b), stack.ending(b)
        if layers.start == 0:
            embedding = stack.embedding(b)
        return cls(embedding, final_norm, head, stack.guide(b))
