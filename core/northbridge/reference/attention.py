"""Paged attention in float32, a tile at a time so that any context fits one workspace."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from northbridge.backend import (
    AttentionBatch,
    AttentionKernel,
    AttentionSpec,
    Hardware,
    Reference,
    TensorLayout,
)
from northbridge.reference.cache import CachedRows, query_tiles, slots_at

_QUERY_TILE = 256
_KEY_TILE = 1024
# Finite, so that a query which sees nothing in a tile does not compute inf - inf.
_HIDDEN = -1e30


class RunningSoftmax:
    """Weighs values by the softmax of scores that come a tile at a time."""

    def __init__(self, shape: Sequence[int], device: torch.device) -> None:
        """`shape` is the result's."""
        self.total = torch.zeros(shape, device=device)
        self.weight = self.total.new_zeros((*shape[:-1], 1))
        self.highest = torch.full_like(self.weight, _HIDDEN)

    def shares(self, scores: Tensor) -> Tensor:
        """The caller adds the values, weighed by these, to `total`."""
        previous = self.highest
        self.highest = torch.maximum(previous, scores.amax(-1, keepdim=True))
        shares, decay = torch.exp(scores - self.highest), torch.exp(previous - self.highest)
        self.weight = self.weight * decay + shares.sum(-1, keepdim=True)
        self.total *= decay
        return shares

    def result(self) -> Tensor:
        return self.total / self.weight


def _keys_and_values(spec: AttentionSpec) -> list[CachedRows]:
    sizes = spec.kv_heads, spec.head_size
    return [CachedRows(name, *sizes, spec.cache_type, spec.dtype) for name in "kv"]


class ReferenceAttention(Reference, AttentionKernel):
    @classmethod
    def page_layout(cls, spec: AttentionSpec) -> dict[str, TensorLayout]:
        keys, values = _keys_and_values(spec)
        return keys.page_layout(spec.page_size) | values.page_layout(spec.page_size)

    @classmethod
    def workspace_bytes(cls, spec: AttentionSpec, hardware: Hardware, tokens: int) -> int:
        rows = min(tokens, _QUERY_TILE) * spec.heads
        keys = (_KEY_TILE + tokens) * spec.kv_heads * spec.head_size
        return 4 * (4 * rows * (_KEY_TILE + spec.head_size) + 6 * keys)

    def run(
        self, q: Tensor, k: Tensor, v: Tensor, cache: Mapping[str, Tensor], step: AttentionBatch
    ) -> Tensor:
        keys, values = _keys_and_values(self.spec)
        keys.write(cache, step.slots, k)
        values.write(cache, step.slots, v)
        result = q.new_empty(q.shape)
        for rows, positions, pages in query_tiles(step, _QUERY_TILE):
            ahead = None
            if self.spec.both_ways and step.ahead is not None:
                ahead = step.ahead[rows]
            result[rows] = self._attend(q[rows], positions, ahead, pages, cache)
        return result

    def _attend(
        self,
        q: Tensor,
        queries: range,
        ahead: Tensor | None,
        pages: Tensor,
        cache: Mapping[str, Tensor],
    ) -> Tensor:
        spec, end = self.spec, queries.stop
        keys, values = _keys_and_values(spec)
        query_positions = torch.arange(queries.start, end, device=q.device)[:, None]
        reach: Tensor | int = spec.window or end
        if spec.chunked:
            reach = (query_positions % reach + 1)[:, None, None]
        nearest: Tensor | int = 0
        if ahead is not None:
            nearest = -ahead[:, None, None, None]
            end += int(ahead[-1])
        grouped = (q.float() * spec.scale).unflatten(1, (spec.kv_heads, -1))
        softmax = RunningSoftmax(grouped.shape, q.device)
        if self.sinks is not None:
            softmax.shares(self.sinks.view(spec.kv_heads, -1, 1))
        for start in range(spec.first_seen(queries.start), end, _KEY_TILE):
            positions = torch.arange(start, min(end, start + _KEY_TILE), device=q.device)
            slots = slots_at(pages, positions, spec.page_size)
            scores = torch.einsum("qhgd,khd->qhgk", grouped, keys.read(cache, slots))
            if spec.soft_cap:
                scores = spec.soft_cap * torch.tanh(scores / spec.soft_cap)
            distance = (query_positions - positions)[:, None, None]
            scores = scores.masked_fill((distance < nearest) | (distance >= reach), -torch.inf)
            shares = softmax.shares(scores)
            softmax.total += torch.einsum("qhgk,khd->qhgd", shares, values.read(cache, slots))
        return softmax.result().flatten(1, 2).to(q.dtype)
