"""Low-rank adapters. The call reads slots and ranks itself, so a replay follows their changes."""

import torch
from torch import Tensor

from northbridge.backend import AdapterKernel, AdapterSpec, AdapterWeights, Hardware, round_up
from northbridge_cpu import native
from northbridge_cpu.base import DTYPES, Compiled
from northbridge_cpu.native import NUMBERS, Op

_UP_COLUMNS = 256


class CpuAdapter(Compiled, AdapterKernel):
    features = DTYPES

    def __init__(self, spec: AdapterSpec, hardware: Hardware, device: torch.device) -> None:
        super().__init__(spec, hardware, device)
        self._widths = torch.tensor(spec.outputs, dtype=torch.int64)
        self._fixed = (
            *(NUMBERS[spec.dtype], spec.inputs, spec.rank, spec.slots),
            *(len(spec.outputs), self._widths.data_ptr()),
        )

    @classmethod
    def workspace_bytes(cls, spec: AdapterSpec, hardware: Hardware, tokens: int) -> int:
        rank_bytes = 4 * round_up(spec.rank, 4)
        inner = tokens * len(spec.outputs) * rank_bytes
        schedule = 8 * tokens + 64 * spec.slots
        return inner + schedule + hardware.compute_units * _UP_COLUMNS * rank_bytes

    def run(self, x: Tensor, result: Tensor, weights: AdapterWeights, step: Tensor) -> None:
        native.call(
            Op.ADAPTERS,
            *(x.data_ptr(), x.stride(0), x.shape[0], result.data_ptr()),
            *(step.data_ptr(), step.stride(0)),
            *(weights.down.data_ptr(), weights.up.data_ptr(), weights.ranks.data_ptr()),
            *self._fixed,
        )
