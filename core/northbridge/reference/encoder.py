"""Attention in both directions in float32, a tile at a time so that any image fits."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from northbridge.backend import EncoderAttentionKernel, EncoderAttentionSpec, Hardware, Reference
from northbridge.reference.attention import RunningSoftmax

_QUERY_TILE = 256
_KEY_TILE = 1024


class ReferenceEncoderAttention(Reference, EncoderAttentionKernel):
    @classmethod
    def workspace_bytes(cls, spec: EncoderAttentionSpec, hardware: Hardware, tokens: int) -> int:
        rows, keys = min(tokens, _QUERY_TILE) * spec.heads, min(tokens, _KEY_TILE)
        return 4 * (4 * rows * (keys + spec.head_size) + 4 * keys * spec.kv_heads * spec.head_size)

    def run(
        self, q: Tensor, k: Tensor, v: Tensor, starts: Tensor, host_starts: Sequence[int]
    ) -> Tensor:
        result = q.new_empty(q.shape)
        for start, end in pairwise(host_starts):
            for first in range(start, end, _QUERY_TILE):
                rows = slice(first, min(end, first + _QUERY_TILE))
                result[rows] = self._attend(q[rows], k[start:end], v[start:end])
        return result

    def _attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        grouped = (q.float() * self.spec.scale).unflatten(1, (self.spec.kv_heads, -1))
        softmax = RunningSoftmax(grouped.shape, q.device)
        for start in range(0, len(k), _KEY_TILE):
            keys, values = k[start : start + _KEY_TILE], v[start : start + _KEY_TILE]
            shares = softmax.shares(torch.einsum("qhgd,khd->qhgk", grouped, keys.float()))
            softmax.total += torch.einsum("qhgk,khd->qhgd", shares, values.float())
        return softmax.result().flatten(1, 2).to(q.dtype)
