"""DeepStack: further features of an image's tokens, which are added after the first layers."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional

from northbridge.modeling.stack import Layer
from northbridge.modeling.step import Step


@dataclass(frozen=True)
class DeepStackEmbedding:
    """Gives the embedding and then the further features, which are zeros for text."""

    embedding: Callable[[Step], Tensor]
    carried_size: int

    def __call__(self, step: Step) -> Tensor:
        x = functional.pad(self.embedding(step), (0, self.carried_size))
        if step.image_rows is not None and step.image_features is not None:
            x.index_copy_(0, step.image_rows, step.image_features)
        return x


@dataclass(frozen=True)
class WithDeepStack:
    layer: Layer
    index: int

    def __call__(
        self, x: Tensor, residual: Tensor | None, step: Step
    ) -> tuple[Tensor, Tensor | None]:
        assert step.carried is not None, "the stack must carry a DeepStackEmbedding's features"
        own, rows = step.carried.split(x.shape[1], 1)[self.index], step.wanted_rows
        x, residual = step.drop_unwanted_rows(*self.layer(x, residual, step))
        if rows is not None:
            own = own.index_select(0, rows)
        return x + own, residual
