"""Replays decode steps that the device has recorded, one recording for each bucket of rows."""

import bisect
import contextlib
from collections import Counter
from collections.abc import Callable

import torch
from torch import Tensor

from northbridge.backend import Device, torch_dtype
from northbridge.execution.batch import Batch
from northbridge.execution.buffers import InputBuffers
from northbridge.execution.kernels import Watch
from northbridge.execution.model import Model
from northbridge.modeling.step import Step
from northbridge.planning.plan import Plan

CAPTURE = ("capture", "")
"""The interface and name under which recording and replaying are watched."""

_MOST_EXACT_ROWS = 64
_USES_BEFORE_RECORDING = 3


def bucket_sizes(limit: int) -> list[int]:
    """1, 2, 4, 8, 16, 24, 32, 48, 64, 96 and so on, ending at `limit`."""
    sizes = {2**exponent for exponent in range(limit.bit_length())}
    sizes |= {size * 3 // 2 for size in sizes if size >= 16}
    return sorted({size for size in sizes if size < limit} | {limit})


class CapturedDecodes:
    """All buckets read the same input buffers and write the same output buffer.

    A bucket is recorded on padding alone, which touches no sequence's state. So each batch is
    computed exactly once, whether or not the device runs a step as it records it.
    """

    def __init__(self, plan: Plan, model: Model, device: Device, watch: Watch | None) -> None:
        self._decoder, self._device, self._watch = model.decoder, device, watch
        card = plan.ranks[0].hardware
        self.buckets = bucket_sizes(plan.max_num_seqs)
        self._unrecorded_uses = 0
        if card.uses_host_memory and not (card.emulated or device.compiles):
            # On a CPU padded rows cost their full arithmetic, and a size met in passing is not
            # worth the step that recording takes.
            self.buckets = list(range(1, min(plan.max_num_seqs, _MOST_EXACT_ROWS) + 1))
            self._unrecorded_uses = 0 if watch else _USES_BEFORE_RECORDING
        self._buffers = InputBuffers(plan, self.buckets[-1], model.device, device.upload)
        self.hidden: Tensor | None = None
        """Where the stage before puts its result."""
        if not model.decoder.is_first:
            shape, dtype = (self.buckets[-1], plan.stage_width), torch_dtype(plan.dtype)
            self.hidden = torch.zeros(shape, dtype=dtype, device=model.device)
        self._outputs: list[Tensor] = []
        """The output buffer, once the first step has shown its width and dtype."""
        self._steps: dict[int, Step] = {}
        self._uses: Counter[int] = Counter()
        self._replays: dict[int, Callable[[], None]] = {}

    def load(self, batch: Batch) -> Step:
        """Puts a batch of decodes in the input buffers, having recorded its bucket if it is due."""
        rows = self.buckets[bisect.bisect_left(self.buckets, batch.decodes)]
        if rows not in self._steps:
            self._steps[rows] = self._buffers.step(rows)
        if rows not in self._replays:
            self._uses[rows] += 1
            if self._uses[rows] > self._unrecorded_uses:
                self._record(rows)
        self._buffers.write(batch, rows)
        return self._steps[rows]

    def run(self, step: Step) -> Tensor:
        """Logits on the last stage and hidden states on the others, padded rows included."""
        if step.decodes in self._replays:
            with self._watched():
                self._replays[step.decodes]()
        else:
            self._work(step)()
        return self._outputs[0]

    def buffer_bytes(self) -> int:
        tensors = [tensor for tensor in (self.hidden, *self._outputs) if tensor is not None]
        return self._buffers.bytes + sum(tensor.nbytes for tensor in tensors)

    def _record(self, rows: int) -> None:
        work = self._work(self._steps[rows])
        self._buffers.write_padding(rows)
        if not self._unrecorded_uses:
            work()  # Devices are promised that it has run, and compiled, before they record it.
        with self._watched():
            self._replays[rows] = self._device.capture(work)

    def _watched(self) -> contextlib.AbstractContextManager[None]:
        return self._watch(*CAPTURE) if self._watch else contextlib.nullcontext()

    def _work(self, step: Step) -> Callable[[], None]:
        # The work does not refer to `self`, so dropping that frees the recordings at once.
        decoder, outputs, most_rows = self._decoder, self._outputs, self.buckets[-1]
        received = None if self.hidden is None else self.hidden[: step.decodes]

        def work() -> None:
            result = decoder.forward(step, received)
            if decoder.is_last:
                result = decoder.head(result, step)
            if not outputs:
                outputs.append(result.new_empty((most_rows, result.shape[1])))
            outputs[0][: step.decodes].copy_(result)

        return work
