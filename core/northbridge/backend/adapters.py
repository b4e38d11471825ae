"""The interface for low-rank adapters, of which each token of a step may use another."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from northbridge.backend.kernels import Kernel
from northbridge.backend.layout import TensorLayout
from northbridge.backend.specs import Spec


@dataclass(frozen=True, kw_only=True)
class AdapterSpec(Spec):
    """What adapters add to a linear layer, whose result may be several projections side by side."""

    inputs: int
    outputs: tuple[int, ...]
    """The width of each projection."""
    rank: int
    """The most that an adapter may have."""
    slots: int
    """How many adapters are held at once."""

    def summary(self) -> str:
        return f"rank {self.rank}"

    def weight_layout(self) -> dict[str, TensorLayout]:
        """The fields of `AdapterWeights`."""
        projections = len(self.outputs)
        return {
            "down": TensorLayout((self.slots, projections, self.rank, self.inputs), self.dtype),
            "up": TensorLayout((self.slots, self.rank, sum(self.outputs)), self.dtype),
            "ranks": TensorLayout((self.slots, projections), "int32"),
        }


@dataclass(frozen=True)
class AdapterWeights:
    """The core holds these, and rewrites a slot in place between steps, captured ones too."""

    down: Tensor
    """[slots, projections, rank, inputs]."""
    up: Tensor
    """[slots, rank, the sum of outputs], with any scale multiplied in."""
    ranks: Tensor
    """int32 [slots, projections]: how many rows are in use, perhaps none. The others are zeros."""


class AdapterKernel(Kernel[AdapterSpec]):
    interface = "adapter"

    def prepare(self, slots: Tensor) -> Any:
        """Takes int32 [tokens]: each token's slot, or -1 for no adapter.

        Its result is the `step` of every layer, so it may read only `spec.slots` of the spec.
        """
        return slots

    @abstractmethod
    def run(self, x: Tensor, result: Tensor, weights: AdapterWeights, step: Any) -> None:
        """Adds `x @ down.T @ up` of each token's slot to each projection's columns of `result`.

        x is [tokens, inputs]. `result` is contiguous [tokens, the sum of outputs], and is changed
        in place. The rows of tokens with no adapter stay exactly as they are.
        """
