"""What blocks keep about sequences from one step to the next."""

from collections.abc import Mapping

import torch
from torch import Tensor

from northbridge.backend import AttentionBatch, RecurrentBatch, TensorLayout
from northbridge.modeling.step import Step


class State:
    def __init__(self, layouts: Mapping[str, TensorLayout]) -> None:
        self._layouts = layouts
        self.tensors: Mapping[str, Tensor] = {}
        """A stack of pages or slots for each layout. They are made after the weights have loaded,
        so a block reads this at each call."""

    def allocate(self, count: int, device: torch.device) -> None:
        self.tensors = {
            name: layout.stacked(count).empty(device) for name, layout in self._layouts.items()
        }


class PagedState(State):
    """It grows with a sequence, a page at a time. Pages start uninitialized."""

    def __init__(self, page: Mapping[str, TensorLayout], pool: int) -> None:
        super().__init__(page)
        self.pool = pool

    def batch(self, step: Step) -> AttentionBatch:
        return AttentionBatch(
            query_starts=step.query_starts,
            lengths=step.lengths,
            page_table=step.page_tables[self.pool],
            slots=step.slots[self.pool],
            decodes=step.decodes,
            host_query_starts=step.host_query_starts,
            host_lengths=step.host_lengths,
            ahead=step.ahead[0] if step.ahead else None,
        )


class RecurrentState(State):
    """It has a fixed size: one slot for each sequence, which starts as zeros."""

    def batch(self, step: Step) -> RecurrentBatch:
        (slots,) = step.state_slots
        return RecurrentBatch(
            query_starts=step.query_starts,
            slots=slots,
            decodes=step.decodes,
            host_query_starts=step.host_query_starts,
        )
