"""Adapters in float32. Every slot runs on all tokens, so no shape depends on the data."""

import torch
from torch import Tensor

from northbridge.backend import AdapterKernel, AdapterSpec, AdapterWeights, Hardware, Reference


class ReferenceAdapter(Reference, AdapterKernel):
    capturable = True

    @classmethod
    def workspace_bytes(cls, spec: AdapterSpec, hardware: Hardware, tokens: int) -> int:
        inner = spec.slots * spec.rank
        weights = 2 * inner * (spec.inputs + max(spec.outputs))
        return 4 * (weights + tokens * (spec.inputs + 3 * inner + 3 * max(spec.outputs)))

    def run(self, x: Tensor, result: Tensor, weights: AdapterWeights, step: Tensor) -> None:
        spec, x = self.spec, x.float()
        is_other = step[:, None] != torch.arange(spec.slots, device=x.device)
        start = 0
        for projection, width in enumerate(spec.outputs):
            columns = slice(start, start + width)
            down = weights.down[:, projection].flatten(0, 1).float()
            up = weights.up[:, :, columns].flatten(0, 1).float()
            inner = (x @ down.T).unflatten(1, (spec.slots, spec.rank))
            inner = inner.masked_fill(is_other[:, :, None], 0).flatten(1)
            result[:, columns] = (result[:, columns] + inner @ up).to(result.dtype)
            start += width
