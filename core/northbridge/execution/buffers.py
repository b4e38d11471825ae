"""The input buffers that captured steps read: one for each of a step's declared inputs."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from northbridge.backend import ceil_div, round_up, torch_dtype
from northbridge.execution.batch import Batch, table_array
from northbridge.execution.packing import ALIGNMENT, Copy
from northbridge.modeling.step import Input, Step, StepInputs, make_inputs
from northbridge.planning.plan import Plan

_WORD_BYTES = 4


class _Mirror:
    """int32 words on the device, written from the host. In host memory the two are one."""

    def __init__(self, rows: int, columns: int, device: torch.device, copy: Copy) -> None:
        self._copy = copy
        self.array = np.zeros((rows, round_up(columns, ALIGNMENT // _WORD_BYTES)), np.int32)
        self._host = torch.from_numpy(self.array)
        self.tensor = self._host.to(device)

    def upload(self, *part: slice) -> None:
        if self.tensor is not self._host:
            self._copy(self.tensor[part], self._host[part])


class _Vector:
    """In a step of decodes, tokens and sequences are one. It is a row of a shared mirror."""

    def __init__(self, declared: Input, words: _Mirror, row: int) -> None:
        self._padding = declared.padding
        self._array = words.array[row].view(declared.dtype)
        self._tensor = words.tensor[row].view(torch_dtype(declared.dtype))

    def write(self, values: list[int], sequences: int, rows: int) -> None:
        self._array[:rows] = values + [self._padding] * (rows - sequences)

    def view(self, rows: int) -> Tensor:
        return self._tensor[:rows]


class _Boundaries:
    """Every sequence has one token, so they never change."""

    def __init__(self, declared: Input, rows: int, device: torch.device) -> None:
        self._tensor = torch.arange(rows + 1, dtype=torch_dtype(declared.dtype), device=device)

    def write(self, values: list[int], sequences: int, rows: int) -> None:
        pass

    def view(self, rows: int) -> Tensor:
        return self._tensor[: rows + 1]


class _Table:
    """It has room for the longest context, so only the part in use is written and copied."""

    def __init__(self, mirror: _Mirror) -> None:
        self._mirror = mirror

    def write(self, values: bytes, sequences: int, rows: int) -> None:
        array, width = self._mirror.array, 1
        if sequences:
            table = table_array(values, sequences)
            width = table.shape[1]
            array[:sequences, :width] = table
        array[sequences:rows, :width] = 0
        self._mirror.upload(slice(rows), slice(width))

    def view(self, rows: int) -> Tensor:
        return self._mirror.tensor[:rows]


class InputBuffers:
    """Rows past a batch's own are padding: one-token sequences on page 0 and slot 0."""

    def __init__(self, plan: Plan, most_rows: int, device: torch.device, copy: Copy) -> None:
        self._input_counts = plan.input_counts
        inputs: StepInputs[Any, Any] = StepInputs(
            **make_inputs(self._input_counts, lambda each: each)
        )
        declared = [each for each, _ in inputs.declared_values()]
        # One copy takes all the vectors to the device. A row has room for int64.
        self._words = _Mirror(len(declared), 2 * most_rows, device, copy)
        self._mirrors = [self._words]
        self._buffers: list[_Vector | _Boundaries | _Table] = []
        for row, each in enumerate(declared):
            if each.per == "boundary":
                self._buffers.append(_Boundaries(each, most_rows, device))
            elif each.per == "page":
                pages = ceil_div(plan.max_model_len, plan.page_size)
                self._mirrors.append(_Mirror(most_rows, pages, device, copy))
                self._buffers.append(_Table(self._mirrors[-1]))
            else:
                self._buffers.append(_Vector(each, self._words, row))

    @property
    def bytes(self) -> int:
        return sum(mirror.tensor.nbytes for mirror in self._mirrors)

    def step(self, rows: int) -> Step:
        """A step that reads the first rows of the buffers, whatever they hold when it runs."""
        views = (buffer.view(rows) for buffer in self._buffers)
        return Step(**make_inputs(self._input_counts, lambda _: next(views)), decodes=rows)

    def write(self, batch: Batch, rows: int) -> None:
        for buffer, (_, values) in zip(self._buffers, batch.declared_values(), strict=True):
            buffer.write(values, batch.decodes, rows)
        self._words.upload()

    def write_padding(self, rows: int) -> None:
        nothing: Any = []
        for buffer in self._buffers:
            buffer.write(nothing, 0, rows)
        self._words.upload()
