"""Keeps the target's hidden states beside its cache, for a draft head to read when it is needed."""

from collections.abc import Sequence

from torch import Tensor

from northbridge.backend import TensorLayout
from northbridge.execution.stack import LoadedStack
from northbridge.modeling import DraftHead, PagedState, Step
from northbridge.planning.plan import Plan


class Guides:
    """Holding them lets the head sit out any number of steps, and follow the prefix cache."""

    def __init__(self, plan: Plan, head: DraftHead, own: LoadedStack, target: LoadedStack) -> None:
        page = TensorLayout((plan.page_size, plan.hidden_size), plan.dtype)
        self.state = PagedState({"states": page}, pool=0)
        assert own.guide is not None
        self._guide = own.guide
        target.listen(head.target_layers, self._keep_targets)
        own.listen(() if head.passes_on_normed else (head.layer_count,), self._keep_own)
        own.before = self._read

    @property
    def _rows(self) -> Tensor:
        return self.state.tensors["states"].flatten(0, 1)

    def _keep_targets(self, states: Sequence[Tensor], step: Step) -> None:
        self._rows.index_copy_(0, step.slots[0], self._guide(states, step))

    def _keep_own(self, states: Sequence[Tensor], step: Step) -> None:
        self._rows.index_copy_(0, step.guide_slots[0], states[0])

    def _read(self, step: Step) -> None:
        step.guide = self._rows.index_select(0, step.slots[0])
