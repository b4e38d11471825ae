"""Attention that expands a prefill's keys and values from the cache for torch's kernels."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from northbridge.backend import AttentionBatch, AttentionSpec, Hardware, ceil_div, torch_dtype
from northbridge_triton.attention import PreparedBatch, TritonAttention
from northbridge_triton.launching import launch

MAX_KEYS = 1 << 14
MAX_SCORES = 1 << 24
"""torch's attention may fall back to holding every score, so a call never has more than this."""
_MAX_KEY_ELEMENTS = 1 << 24
_MAX_QUERIES = 1024
_BLOCK_ELEMENTS = 4096


@dataclass(frozen=True, kw_only=True)
class _BatchWithImages(AttentionBatch):
    host_ahead: Sequence[int]


class _Ahead(NamedTuple):
    """How many later tokens each of a sequence's queries sees."""

    on_device: Tensor
    on_host: Sequence[int]


class SdpaAttention(TritonAttention):
    """For cards whose matrix units torch reaches and Triton does not. Triton still decodes."""

    name = "triton_sdpa"
    priority = 15
    features = TritonAttention.features | TritonAttention.variants | {"both_ways"}

    @classmethod
    def workspace_bytes(cls, spec: AttentionSpec, hardware: Hardware, tokens: int) -> int:
        keys, rows = _keys_at_once(spec), tokens * spec.heads
        scores = min(rows * keys, max(MAX_SCORES, spec.heads * keys))
        values = (5 * keys * spec.kv_heads + 5 * rows) * spec.head_size
        return max(super().workspace_bytes(spec, hardware, tokens), 4 * (5 * scores + values))

    def prepare(self, batch: AttentionBatch) -> PreparedBatch:
        has_prefills = batch.decodes < len(batch.lengths)
        if self.spec.both_ways and batch.ahead is not None and has_prefills:
            # The host chooses each tile's keys. A step with prefills is never captured.
            batch = _BatchWithImages(**vars(batch), host_ahead=batch.ahead.tolist())
        return PreparedBatch(batch, prefill_blocks=None)

    def run(
        self, q: Tensor, k: Tensor, v: Tensor, cache: Mapping[str, Tensor], step: PreparedBatch
    ) -> Tensor:
        # A step with no prefill tiles writes the cache and does the decodes.
        out = super().run(q, k, v, cache, step)
        batch = step.batch
        for sequence in range(batch.decodes, len(batch.lengths)):
            assert batch.host_query_starts is not None and batch.host_lengths is not None
            rows = slice(*batch.host_query_starts[sequence : sequence + 2])
            pages, length = batch.page_table[sequence], batch.host_lengths[sequence]
            ahead = None
            if isinstance(batch, _BatchWithImages) and batch.ahead is not None:
                ahead = _Ahead(batch.ahead[rows], batch.host_ahead[rows])
            self._prefill(q[rows], out[rows], cache, pages, length, ahead)
        return out

    def _prefill(
        self,
        q: Tensor,
        out: Tensor,
        cache: Mapping[str, Tensor],
        pages: Tensor,
        length: int,
        ahead: _Ahead | None,
    ) -> None:
        spec, queries = self.spec, range(length - len(q), length)
        seen = self._seen_by(queries)
        # [KV heads, tokens, group, size]: a KV head's queries are rows of one product.
        q, out = (t.unflatten(1, (spec.kv_heads, -1)).transpose(0, 1) for t in (q, out))
        if spec.soft_cap or spec.sinks or len(seen) > _keys_at_once(spec):
            out.copy_(self._in_blocks(q, queries, cache, pages, ahead))
            return
        k, v = self._expand(cache, pages, seen)
        for rows, columns, mask in self._tiles(queries, seen, ahead):
            grouped = q[:, rows].flatten(1, 2)
            result = functional.scaled_dot_product_attention(
                grouped[None], k[:, columns][None], v[:, columns][None], mask, scale=spec.scale
            )
            out[:, rows] = result[0].unflatten(1, (-1, self.group))

    def _in_blocks(
        self,
        q: Tensor,
        queries: range,
        cache: Mapping[str, Tensor],
        pages: Tensor,
        ahead: _Ahead | None,
    ) -> Tensor:
        """With matmuls: torch's attention has no cap or sinks, and its parts cannot be joined."""
        spec, seen, at_once = self.spec, self._seen_by(queries), _keys_at_once(self.spec)
        total = q.new_zeros(q.shape, dtype=torch.float32).flatten(1, 2)
        # Finite, so that a row which sees nothing in a block does not compute inf - inf.
        log_weight = total.new_full((*total.shape[:2], 1), -1e30)
        if self.sinks is not None:
            log_weight = self.sinks.view(spec.kv_heads, -1, 1).repeat(1, len(queries), 1)
        for start in range(0, len(seen), at_once):
            block = seen[start : start + at_once]
            k, v = (side.float() for side in self._expand(cache, pages, block))
            for rows, columns, mask in self._tiles(queries, block, ahead):
                scores = (q[:, rows].flatten(1, 2).float() * spec.scale) @ k[:, columns].mT
                if spec.soft_cap:
                    scores.div_(spec.soft_cap).tanh_().mul_(spec.soft_cap)
                scores.masked_fill_(~mask, -torch.inf)
                at = slice(rows.start * self.group, rows.stop * self.group)
                before = log_weight[:, at]
                after = torch.logaddexp(before, scores.logsumexp(-1, keepdim=True))
                total[:, at] *= (before - after).exp()
                total[:, at] += scores.sub_(after).exp_() @ v[:, columns]
                log_weight[:, at] = after
        return total.view(q.shape)

    def _seen_by(self, queries: range) -> range:
        return range(self.spec.first_seen(queries.start), queries.stop)

    def _tiles(
        self, queries: range, keys: range, ahead: _Ahead | None
    ) -> Iterator[tuple[slice, slice, Tensor]]:
        """Some of the queries, those of the keys that any of them sees, and which sees which."""
        step = min(_MAX_QUERIES, max(1, MAX_SCORES // (self.spec.heads * len(keys))))
        for start in range(0, len(queries), step):
            tile = queries[start : start + step]
            seen = self._seen_by(tile)
            if ahead is not None:
                seen = range(seen.start, seen.stop + ahead.on_host[start + len(tile) - 1])
            first, end = max(keys.start, seen.start), min(keys.stop, seen.stop)
            if first >= end:
                continue
            rows = torch.arange(len(tile) * self.group, device=self.device)[:, None]
            positions = tile.start + rows // self.group
            columns = torch.arange(first, end, device=self.device)
            newest = positions
            if ahead is not None:
                newest = positions + ahead.on_device[positions - queries.start]
            mask = columns <= newest
            if self.spec.window and self.spec.chunked:
                mask &= columns >= positions - positions % self.spec.window
            elif self.spec.window:
                mask &= columns > positions - self.spec.window
            yield slice(start, start + step), slice(first - keys.start, end - keys.start), mask

    def _expand(self, cache: Mapping[str, Tensor], pages: Tensor, keys: range) -> list[Tensor]:
        """These positions' keys and values, each [KV heads, positions, head size]."""
        spec, sides = self.spec, []
        block = max(1, _BLOCK_ELEMENTS // self.padded_head_size)
        for data, ranges in (("keys", "key_ranges"), ("values", "value_ranges")):
            shape = (spec.kv_heads, len(keys), spec.head_size)
            sides.append(pages.new_empty(shape, dtype=torch_dtype(spec.dtype)))
            launch(
                "without_dots.expand_cache",
                (ceil_div(len(keys), block), spec.kv_heads),
                out=sides[-1],
                data=cache[data],
                ranges=cache.get(ranges),
                pages=pages,
                first=keys.start,
                count=len(keys),
                **self.cache_constants,
                BLOCK_N=block,
                BLOCK_D=self.padded_head_size,
                num_warps=8,
            )
        return sides


def _keys_at_once(spec: AttentionSpec) -> int:
    return min(MAX_KEYS, _MAX_KEY_ELEMENTS // (spec.kv_heads * spec.head_size))
