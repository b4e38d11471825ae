"""The room that a linear layer keeps for low-rank adapters, and its call."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from northbridge.backend import AdapterWeights
from northbridge.modeling.parts import AdapterPart
from northbridge.modeling.step import Step


@dataclass(frozen=True)
class AdapterRoom:
    slots: int
    rank: int


@dataclass(frozen=True)
class LinearAdapters:
    """Ranks' results are summed, so a slice of the inputs may go through the whole of `up`."""

    root: str
    part: AdapterPart
    kernel: Any
    weights: AdapterWeights

    def add(self, x: Tensor, result: Tensor, step: Step) -> None:
        # The last layer may have dropped rows since the first one prepared.
        prepared = step.once((AdapterPart, self.part.choice.kernel, len(x)), self._prepare)
        self.kernel.run(x, result, self.weights, prepared)

    def _prepare(self, step: Step) -> Any:
        return self.kernel.prepare(step.adapter_slots[0])
