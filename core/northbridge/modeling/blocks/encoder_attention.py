"""Attention in both directions, within each text or picture. It keeps no cache."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from northbridge.backend import EncoderAttentionKernel, EncoderAttentionSpec
from northbridge.modeling.builder import Builder
from northbridge.modeling.config import Heads
from northbridge.modeling.step import Step


class Segments(NamedTuple):
    """Where each run of rows that see one another starts, and where the last one ends."""

    starts: Tensor
    host_starts: Sequence[int]


def each_sequence(step: Step) -> Segments:
    assert step.host_query_starts is not None, "an encoder's steps are not captured"
    return Segments(step.query_starts, step.host_query_starts)


class EncoderAttention:
    def __init__(
        self,
        b: Builder,
        hidden: int,
        heads: Heads,
        *,
        segments: Callable[[Step], Segments] = each_sequence,
        scale: float | None = None,
        qkv: Sequence[str] = ("q_proj", "k_proj", "v_proj"),
        output: str = "o_proj",
        bias: bool = False,
    ) -> None:
        """`qkv` is three modules, or one that holds them all."""
        shares = b.split_heads(heads.query, heads.kv)
        q_rows, kv_rows = shares.query.times(heads.size), shares.kv.times(heads.size)
        self.segments, self.head_size = segments, heads.size
        self.project = b.fused_linear(
            qkv, inputs=hidden, outputs=[q_rows, kv_rows, kv_rows], bias=bias
        )
        spec = EncoderAttentionSpec(
            dtype=b.dtype,
            heads=shares.query.size,
            kv_heads=shares.kv.size,
            head_size=heads.size,
            scale=scale or heads.size**-0.5,
        )
        self.attend = b.kernel(EncoderAttentionKernel, spec).run
        self.output = b.linear(output, inputs=q_rows, outputs=hidden, bias=bias)

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        q, k, v = (each.view(len(x), -1, self.head_size) for each in self.project(x, step))
        attended = self.attend(q, k, v, *step.once(self.segments, self.segments))
        return self.output(attended.flatten(1), step)
