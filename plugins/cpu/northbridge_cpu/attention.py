"""Paged attention, whose pages csrc/cache.h describes, and encoders' attention."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from northbridge.backend import (
    AttentionBatch,
    AttentionKernel,
    AttentionSpec,
    EncoderAttentionKernel,
    EncoderAttentionSpec,
    Hardware,
    TensorLayout,
    round_up,
)
from northbridge_cpu import native
from northbridge_cpu.base import DTYPES, Compiled
from northbridge_cpu.cache import CACHE_TYPES, row_bytes, stored_number
from northbridge_cpu.native import NUMBERS, Op

_STRIP, _VECTOR_BYTES = 16, 64
_VARIANTS = frozenset({"window", "soft_cap", "chunked", "sinks", "both_ways"})


def _strip_tokens(page_size: int) -> int:
    return max(tokens for tokens in range(1, _STRIP + 1) if page_size % tokens == 0)


def _head_bytes(head_size: int) -> int:
    return 4 * (round_up(head_size, 32) + 32)


def _panel_bytes(head_size: int, hardware: Hardware) -> int:
    """A thread holds 256 queries with their totals, and 96 keys and values."""
    return hardware.compute_units * 1024 * _head_bytes(head_size)


class CpuAttention(Compiled, AttentionKernel):
    features = DTYPES | CACHE_TYPES | _VARIANTS | {"head_size:*"}

    def __init__(self, spec: AttentionSpec, hardware: Hardware, device: torch.device) -> None:
        super().__init__(spec, hardware, device)
        self._fixed = (
            *(NUMBERS[spec.dtype], stored_number(spec.cache_type, spec.dtype)),
            *(spec.heads, spec.kv_heads, spec.head_size, spec.page_size),
            _strip_tokens(spec.page_size),
            *(spec.window or 0, spec.chunked),
            *(native.double(spec.scale), native.double(spec.soft_cap or 0)),
        )

    @classmethod
    def page_layout(cls, spec: AttentionSpec) -> dict[str, TensorLayout]:
        rows = spec.kv_heads * 2 * spec.page_size
        held = rows * row_bytes(spec.head_size, spec.cache_type, spec.dtype)
        # A vector that starts in a page's last strip must end within the page.
        spare = _VECTOR_BYTES if spec.page_size % _STRIP else 0
        return {"strips": TensorLayout((held + spare,), "uint8")}

    @classmethod
    def workspace_bytes(cls, spec: AttentionSpec, hardware: Hardware, tokens: int) -> int:
        partial_results = (tokens + 8 * hardware.compute_units) * spec.heads
        partial_bytes = partial_results * _head_bytes(spec.head_size)
        return partial_bytes + _panel_bytes(spec.head_size, hardware)

    def run(
        self, q: Tensor, k: Tensor, v: Tensor, cache: Mapping[str, Tensor], step: AttentionBatch
    ) -> Tensor:
        out, pages = native.empty(q.shape, q.dtype), cache["strips"]
        native.call(
            Op.ATTENTION,
            *(*native.heads(q), *native.heads(k), *native.heads(v)),
            *(q.shape[0], out.data_ptr(), pages.data_ptr(), pages.stride(0)),
            *(step.query_starts.data_ptr(), step.lengths.data_ptr(), step.page_table.data_ptr()),
            *(step.slots.data_ptr(), step.lengths.shape[0], step.page_table.stride(0)),
            *self._fixed,
            native.address(self.sinks),
            native.address(step.ahead if self.spec.both_ways else None),
        )
        return out


class CpuEncoderAttention(Compiled, EncoderAttentionKernel):
    features = DTYPES | {"head_size:*"}

    @classmethod
    def workspace_bytes(cls, spec: EncoderAttentionSpec, hardware: Hardware, tokens: int) -> int:
        # With segments of one token, each head of each is a task.
        tasks = tokens * (spec.kv_heads + spec.heads)
        return 32 * tasks + _panel_bytes(spec.head_size, hardware)

    def run(
        self, q: Tensor, k: Tensor, v: Tensor, starts: Tensor, host_starts: Sequence[int]
    ) -> Tensor:
        spec, out = self.spec, native.empty(q.shape, q.dtype)
        native.call(
            Op.ENCODER_ATTENTION,
            *(*native.heads(q), *native.heads(k), *native.heads(v)),
            *(starts.data_ptr(), len(host_starts) - 1, out.data_ptr(), NUMBERS[spec.dtype]),
            *(spec.heads, spec.kv_heads, spec.head_size, native.double(spec.scale)),
        )
        return out
