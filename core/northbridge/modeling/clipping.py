"""Linear layers whose inputs and results are clamped to bounds that are stored beside them."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from northbridge.modeling.builder import Builder
from northbridge.modeling.linear import FusedLinear, Linear
from northbridge.modeling.shares import Share
from northbridge.modeling.step import Step


class ClippedLinear(Linear):
    def __init__(self, b: Builder, name: str, linear: Linear) -> None:
        self._linear = linear
        self._input_bounds = b.scalar(f"{name}.input_min"), b.scalar(f"{name}.input_max")
        self._output_bounds = b.scalar(f"{name}.output_min"), b.scalar(f"{name}.output_max")

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        return self._linear(x.clamp(*self._input_bounds), step).clamp_(*self._output_bounds)


class SeparateLinears(FusedLinear):
    """Each clamps the input in its own way, so they cannot run as one."""

    def __init__(self, linears: Sequence[Linear]) -> None:
        self._linears = linears
        self.biases = [None] * len(linears)

    def __call__(self, x: Tensor, step: Step) -> list[Tensor]:
        return [linear(x, step) for linear in self._linears]


class ClippingBuilder(Builder):
    """Gives any block clipped linear layers. Each one's bounds are in the module around it."""

    def __init__(self, b: Builder) -> None:
        vars(self).update(vars(b))

    def linear(self, name: str, *, inputs: int | Share, **rest: Any) -> Linear:
        self.temporaries(inputs.size if isinstance(inputs, Share) else inputs)
        linear = super().linear(name, inputs=inputs, **rest)
        return ClippedLinear(self, name.rpartition(".")[0], linear)

    def fused_linear(
        self, names: Sequence[str], *, outputs: Sequence[int | Share], **rest: Any
    ) -> FusedLinear:
        pairs = zip(names, outputs, strict=True)
        return SeparateLinears([self.linear(name, outputs=size, **rest) for name, size in pairs])
