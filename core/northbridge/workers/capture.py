"""Replays decode steps that the device has recorded, one recording for each bucket of rows."""

import bisect
import contextlib
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from northbridge.backend import AttentionBatch, Device, torch_dtype
from northbridge.models.model import Model
from northbridge.models.step import StepInputs
from northbridge.planning.plan import Plan
from northbridge.workers.batch import Batch
from northbridge.workers.messages import CAPTURE
from northbridge.workers.packing import Packed, aligned
from northbridge.workers.synthetic import most_rows
from northbridge.workers.watch import Watch

_MOST_EXACT_ROWS = 64
_USES_BEFORE_RECORDING = 3


def bucket_sizes(limit: int) -> list[int]:
    """1, 2, 4, 8, 16, 24, 32, 48, 64, 96 and so on, ending at `limit`."""
    sizes = {2**exponent for exponent in range(limit.bit_length())}
    sizes |= {size * 3 // 2 for size in sizes if size >= 16}
    return sorted({size for size in sizes if size < limit} | {limit})


class CapturedDecodes:
    """All buckets read the same input buffers and write the same output buffer."""

    def __init__(
        self, plan: Plan, model: Model, device: Device, where: torch.device, watch: Watch | None
    ) -> None:
        self._model, self._device, self._watch = model, device, watch
        card = plan.ranks[0].hardware
        # On a CPU padded rows cost their full arithmetic, and a size met in passing is not worth
        # the step that recording takes.
        exact = card.uses_host_memory and not (card.emulated or device.compiles)
        self._patience = _USES_BEFORE_RECORDING if exact and not watch else 0
        self.buckets = bucket_sizes(most_rows(plan))
        if exact:
            self.buckets = list(range(1, min(most_rows(plan), _MOST_EXACT_ROWS) + 1))
        rows, pools = self.buckets[-1], len(plan.pools)
        width = aligned(-(-plan.max_model_len // plan.page_size))
        words = (4 + pools) * aligned(2 * rows) + pools * rows * width
        self._words = torch.zeros(words, dtype=torch.int32, device=where)
        self._tables = [self._words.new_zeros((rows, width)) for _ in plan.pools]
        self._query_starts = torch.arange(rows + 1, dtype=torch.int32, device=where)
        dtype = torch_dtype(plan.dtype)
        self.hidden = None
        """Where the stage before puts its result."""
        if not model.first:
            self.hidden = torch.zeros((rows, plan.hidden_size), dtype=dtype, device=where)
        self._outputs: list[Tensor] = []
        self._inputs: dict[int, StepInputs] = {}
        self._uses: Counter[int] = Counter()
        self._replays: dict[int, Callable[[], None]] = {}

    def load(self, batch: Batch) -> StepInputs:
        """Puts a batch of decodes in the input buffers, padded with sequences on page 0."""
        rows = self.buckets[bisect.bisect_left(self.buckets, batch.decodes)]
        fixed = [
            _padded(batch.token_ids, rows, 0),
            _padded(batch.positions, rows, 0),
            _padded(batch.lengths, rows, 1),
            _padded(batch.prompt_lengths, rows, 1),
            *(_padded(slots, rows, 0) for slots in batch.slots),
        ]
        # The tables come last, so that their width moves nothing that a recording reads.
        packed = Packed([*fixed, *(_padded(table, rows, 0) for table in batch.page_tables)])
        self._words[: len(packed.words)].copy_(packed.words)
        for index, table in enumerate(self._tables, len(fixed)):
            used = packed.view(index, self._words)
            table[:rows, : used.shape[1]].copy_(used)
        if rows not in self._inputs:
            self._inputs[rows] = self._bind(rows, packed.views(self._words)[: len(fixed)])
        return self._inputs[rows]

    def run(self, inputs: StepInputs) -> Tensor:
        """Logits on the last stage and hidden states on the others, padded rows included."""
        rows = inputs.token_ids.shape[0]
        if rows not in self._replays:
            step = self._step(inputs, rows)
            self._uses[rows] += 1
            if self._uses[rows] <= self._patience:
                step()
                return self._outputs[0]
            if not self._patience:
                step()  # Running it again writes the same keys and values to the same slots.
            with self._watched():
                self._replays[rows] = self._device.capture(step)
        with self._watched():
            self._replays[rows]()
        return self._outputs[0]

    def buffer_bytes(self) -> int:
        buffers = [self._words, self.hidden, *self._tables, *self._outputs]
        return sum(buffer.nbytes for buffer in buffers if buffer is not None)

    def _watched(self) -> contextlib.AbstractContextManager[None]:
        return self._watch(*CAPTURE) if self._watch else contextlib.nullcontext()

    def _bind(self, rows: int, views: list[Tensor]) -> StepInputs:
        token_ids, positions, lengths, prompt_lengths, *slots = views
        attention = [
            AttentionBatch(
                query_starts=self._query_starts[: rows + 1],
                lengths=lengths,
                page_table=table[:rows],
                slots=pool_slots,
                decodes=rows,
                host_query_starts=None,
                host_lengths=None,
            )
            for table, pool_slots in zip(self._tables, slots, strict=True)
        ]
        return StepInputs(
            token_ids=token_ids,
            positions=positions,
            prompt_lengths=prompt_lengths,
            attention=attention,
        )

    def _step(self, inputs: StepInputs, rows: int) -> Callable[[], None]:
        # The step does not refer to `self`, so dropping that frees the recordings at once.
        model, outputs, most = self._model, self._outputs, self.buckets[-1]
        received = None if self.hidden is None else self.hidden[:rows]

        def step() -> None:
            result = model.forward(inputs, received)
            if model.last:
                result = model.logits(result)
            if not outputs:
                outputs.append(result.new_empty((most, result.shape[1])))
            outputs[0][:rows].copy_(result)

        return step


def _padded(array: NDArray[Any], rows: int, filler: int) -> NDArray[Any]:
    if len(array) == rows:
        return array
    padded = np.full((rows, *array.shape[1:]), filler, array.dtype)
    padded[: len(array)] = array
    return padded
