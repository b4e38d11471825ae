"""From a step's tokens to hidden states."""

from torch import Tensor
from torch.nn import functional

from northbridge.modeling.builder import Builder
from northbridge.modeling.step import Step
from northbridge.modeling.vocabulary import Vocabulary


class Embedding:
    def __init__(
        self,
        b: Builder,
        vocabulary: Vocabulary,
        *,
        scale: float = 1.0,
        positions: Tensor | None = None,
    ) -> None:
        """`positions` is a learned table, whose rows are added after scaling.

        An image token gets the first columns of the tower's features, which are not scaled.
        """
        self.look_up = b.look_up(vocabulary)
        self.scale = scale
        self.positions = positions

    def __call__(self, step: Step) -> Tensor:
        x = self.look_up(step.token_ids)
        if self.scale != 1:
            x = x * self.scale
        if step.image_rows is not None and step.image_features is not None:
            x.index_copy_(0, step.image_rows, step.image_features[:, : x.shape[1]])
        if self.positions is not None:
            x = x + functional.embedding(step.positions, self.positions)
        return x
