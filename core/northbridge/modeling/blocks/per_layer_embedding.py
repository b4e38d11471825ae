"""Per-layer embeddings: a small input for each layer, made from the token beside its embedding."""

from collections.abc import Callable

import torch
from torch import Tensor

from northbridge.backend import Activation
from northbridge.modeling.blocks.norm import Norm
from northbridge.modeling.builder import Builder
from northbridge.modeling.shares import Share
from northbridge.modeling.stack import Layer
from northbridge.modeling.step import Step
from northbridge.modeling.vocabulary import Vocabulary


class PerLayerEmbedding:
    """Gives the embedding and then every layer's input, which the stack carries."""

    def __init__(
        self,
        b: Builder,
        embedding: Callable[[Step], Tensor],
        vocabulary: Vocabulary,
        *,
        layers: int,
        size: int,
        eps: float,
        image_stand_in: int = 0,
    ) -> None:
        """Image tokens take the inputs of the token `image_stand_in`."""
        self.embedding, self.size, self.image_stand_in = embedding, size, image_stand_in
        hidden, width = vocabulary.hidden, layers * size
        table = Vocabulary(size=vocabulary.size, hidden=width, embedding="embed_tokens_per_layer")
        self.look_up = b.look_up(table)
        # The input is the sum of two parts, divided by the square root of two.
        self.scale = (size / 2) ** 0.5
        self.project = b.linear("per_layer_model_projection", inputs=hidden, outputs=width)
        # Dividing what is normed by sqrt(hidden) is the same as this larger epsilon.
        self.norm = Norm(b.at("per_layer_projection_norm"), size, eps * hidden)
        if not b.planning:
            self.norm.scale(0.5**0.5)
        b.temporaries(3 * width)
        b.temporaries(3 * width, "float32")

    def __call__(self, step: Step) -> Tensor:
        x = self.embedding(step)
        projected = self.norm(self.project(x, step).unflatten(1, (-1, self.size)))
        token_ids = step.token_ids
        if step.image_rows is not None:
            token_ids = token_ids.index_fill(0, step.image_rows, self.image_stand_in)
        looked_up = self.look_up(token_ids) * self.scale
        return torch.cat([x, projected.flatten(1).add_(looked_up)], -1)


class WithPerLayerInput:
    """After a layer, adds its own input as gated by the hidden state."""

    def __init__(
        self,
        b: Builder,
        layer: Layer,
        index: int,
        *,
        hidden: int,
        size: int,
        activation: Activation,
        norm: Norm,
    ) -> None:
        self.layer, self.norm = layer, norm
        self.columns = slice(index * size, (index + 1) * size)
        self.gate = b.linear("per_layer_input_gate", inputs=hidden, outputs=size)
        self.activate = b.gated_activation(Share.of([range(size)], 0), activation)
        self.project = b.linear("per_layer_projection", inputs=size, outputs=hidden)

    def __call__(self, x: Tensor, residual: Tensor | None, step: Step) -> tuple[Tensor, Tensor]:
        assert step.carried is not None, "the stack must carry a PerLayerEmbedding's inputs"
        own, rows = step.carried[:, self.columns], step.wanted_rows
        x, residual = step.drop_unwanted_rows(*self.layer(x, residual, step))
        if rows is not None:
            own = own.index_select(0, rows)
        if residual is not None:
            x = residual + x
        return self.norm(self.project(self.activate(self.gate(x, step), own), step)), x
