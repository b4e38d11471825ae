"""Attention in both directions: in Triton, or with torch where Triton misses the matrix units."""

import math
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from northbridge.backend import (
    AttentionSpec,
    EncoderAttentionKernel,
    EncoderAttentionSpec,
    Hardware,
    torch_dtype,
)
from northbridge_triton import sdpa
from northbridge_triton.attention import TritonAttention
from northbridge_triton.base import DTYPES, VECTOR_ELEMENTS, Portable
from northbridge_triton.launching import launch, next_power_of_2
from northbridge_triton.packing import MIN_TILE
from northbridge_triton.tuning import fit_attention

PACKED_TOKENS = 512
"""Short segments share a call of torch's attention, and a mask, up to this many tokens."""
MAX_KEY_ELEMENTS = 1 << 23
"""A segment with more than this in its keys goes a few heads at a time."""


class TritonEncoderAttention(Portable, EncoderAttentionKernel):
    features = DTYPES | {"head_size:*"}

    def __init__(
        self, spec: EncoderAttentionSpec, hardware: Hardware, device: torch.device
    ) -> None:
        super().__init__(spec, hardware, device)
        paged = _as_paged(spec)
        self.tiles = fit_attention(self.tuning.prefill(paged, hardware), paged, hardware)
        self.column_tiles = _column_tiles(spec.head_size)

    @classmethod
    def check(cls, spec: EncoderAttentionSpec, hardware: Hardware) -> Iterable[str]:
        return TritonAttention.check(_as_paged(spec), hardware)

    def run(
        self, q: Tensor, k: Tensor, v: Tensor, starts: Tensor, host_starts: Sequence[int]
    ) -> Tensor:
        spec, tiles, segments = self.spec, self.tiles, len(host_starts) - 1
        strides = {}
        for name, tensor in (("q", q), ("k", k), ("v", v)):
            strides[f"{name}_token_stride"], strides[f"{name}_head_stride"], _ = tensor.stride()
        out = q.new_empty(q.shape)
        launch(
            "encoder.attend_in_segments",
            (len(q) // tiles.rows + segments, spec.heads),
            q=q,
            k=k,
            v=v,
            out=out,
            starts=starts,
            segments=segments,
            **strides,
            SCALE=spec.scale,
            HEADS=spec.heads,
            GROUP=spec.heads // spec.kv_heads,
            SIZE=spec.head_size,
            ALIGNMENT=math.gcd(VECTOR_ELEMENTS, *strides.values()),
            BLOCK_M=tiles.rows,
            BLOCK_N=tiles.keys,
            BLOCK_D=self.column_tiles[0],
            BLOCK_REST=self.column_tiles[1],
            num_warps=tiles.warps,
            num_stages=tiles.stages,
        )
        return out


def _as_paged(spec: EncoderAttentionSpec) -> AttentionSpec:
    """A prefill holds the same tiles, so its sizes and limits apply."""
    return AttentionSpec(
        dtype=spec.dtype,
        heads=spec.heads,
        kv_heads=spec.kv_heads,
        head_size=spec.head_size,
        page_size=MIN_TILE,
        scale=spec.scale,
    )


def _column_tiles(head_size: int) -> tuple[int, int]:
    """Two powers of two that cover a head, such as 64 and 16 for 72, or one and a zero."""
    whole = max(MIN_TILE, next_power_of_2(head_size))
    half = whole // 2
    rest = max(MIN_TILE, next_power_of_2(head_size - half))
    if rest < half:
        return half, rest
    return whole, 0


class SdpaEncoderAttention(EncoderAttentionKernel):
    """For cards whose matrix units torch reaches and Triton does not."""

    name = "sdpa"
    priority = 15
    features = DTYPES | {"head_size:*"}

    @classmethod
    def workspace_bytes(cls, spec: EncoderAttentionSpec, hardware: Hardware, tokens: int) -> int:
        """Should torch fall back to matmuls, it holds its inputs and scores in float32."""
        rows = tokens * spec.heads
        scores = min(rows * tokens, max(sdpa.MAX_SCORES, rows))
        queries = min(rows, math.isqrt(scores * spec.heads) + spec.heads) * spec.head_size
        one_head = tokens * spec.head_size
        keys = min(one_head * spec.kv_heads, max(MAX_KEY_ELEMENTS, one_head))
        copies = 2 * keys * torch_dtype(spec.dtype).itemsize
        return copies + 4 * (5 * scores + 5 * queries + 3 * keys + 3 * tokens)

    def run(
        self, q: Tensor, k: Tensor, v: Tensor, starts: Tensor, host_starts: Sequence[int]
    ) -> Tensor:
        packs = list(_packs(host_starts, PACKED_TOKENS))
        out = self._attend_packs(q, k, v, starts, packs)
        some_share = len(packs) < len(host_starts) - 1
        # A mask does not hold back a NaN or an infinity, so one text's would spoil its whole pack.
        if some_share and out.amax().isnan():
            del out
            return self._attend_packs(q, k, v, starts, _packs(host_starts, 0))
        return out

    def _attend_packs(
        self, q: Tensor, k: Tensor, v: Tensor, starts: Tensor, packs: Iterable[tuple[slice, int]]
    ) -> Tensor:
        tokens = torch.arange(len(q), dtype=starts.dtype, device=self.device)
        owners = torch.bucketize(tokens, starts, right=True)
        out = q.new_empty(q.shape)
        # [KV heads, tokens, group, size]: a KV head's queries are rows of one product.
        q, results = (t.unflatten(1, (self.spec.kv_heads, -1)).transpose(0, 1) for t in (q, out))
        k, v = k.transpose(0, 1), v.transpose(0, 1)
        for rows, segments in packs:
            apart = owners[rows] if segments > 1 else None
            at_once = max(1, MAX_KEY_ELEMENTS // ((rows.stop - rows.start) * self.spec.head_size))
            for first in range(0, len(k), at_once):
                part = slice(first, first + at_once), rows
                self._attend(q[part], k[part], v[part], results[part], apart)
        return out

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, out: Tensor, owners: Tensor | None) -> None:
        """`owners` gives each token's segment, unless all are of one."""
        kv_heads, tokens, group, _ = q.shape
        step = max(1, sdpa.MAX_SCORES // (kv_heads * group * tokens))
        # torch's fused kernels refuse some strides.
        keys, values = k.contiguous()[None], v.contiguous()[None]
        for start in range(0, tokens, step):
            rows, mask = slice(start, start + step), None
            if owners is not None:
                mask = owners[rows, None].expand(-1, group).reshape(-1, 1) == owners
            grouped = q[:, rows].flatten(1, 2).contiguous()[None]
            result = functional.scaled_dot_product_attention(
                grouped, keys, values, mask, scale=self.spec.scale
            )
            out[:, rows] = result[0].unflatten(1, (-1, group))


def _packs(starts: Sequence[int], most_tokens: int) -> Iterator[tuple[slice, int]]:
    """The tokens of one long segment or of several short ones, and the number of those."""
    first, last = 0, len(starts) - 1
    for end in range(1, last + 1):
        if end == last or starts[end + 1] - starts[first] > most_tokens:
            yield slice(starts[first], starts[end]), end - first
            first = end
