"""Attention in both directions, within each text or picture. It keeps no cache."""

from collections.abc import Callable, Sequence

from torch import Tensor

from northbridge.backend import EncoderAttentionKernel, EncoderAttentionSpec
from northbridge.modeling.blocks.norm import Norm
from northbridge.modeling.blocks.patch_rotary import PatchRope, PatchRotary
from northbridge.modeling.builder import Builder
from northbridge.modeling.config import Heads
from northbridge.modeling.patches import Segments
from northbridge.modeling.step import Step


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
        rope: PatchRope | None = None,
        norms: tuple[Norm, Norm, Norm] | None = None,
        qkv: Sequence[str] = ("q_proj", "k_proj", "v_proj"),
        output: str = "o_proj",
        bias: bool = False,
        may_idle: bool = False,
    ) -> None:
        """`qkv` is three modules, or one that holds them all.

        `norms` are for each head of the queries, the keys and the values.
        With `may_idle` its heads do not limit the number of ranks, as a tower's must not.
        """
        shares = b.split_heads(heads.query, heads.kv, may_idle=may_idle)
        q_rows, kv_rows = shares.query.times(heads.size), shares.kv.times(heads.size)
        self.segments, self.head_size, self.norms = segments, heads.size, norms
        self.project = b.fused_linear(
            qkv, inputs=hidden, outputs=[q_rows, kv_rows, kv_rows], bias=bias
        )
        self.output = b.linear(output, inputs=q_rows, outputs=hidden, bias=bias)
        self.is_idle = not shares.query.size
        if self.is_idle:
            return
        own = shares.query.size, shares.kv.size
        self.rotary = PatchRotary(b, rope, own) if rope else None
        if rope or norms:
            # Heads are held again as normed and as rotated, and in float32 on the way.
            b.temporaries(2 * (q_rows.size + 2 * kv_rows.size))
            b.temporaries(2 * q_rows.size, "float32")
        spec = EncoderAttentionSpec(
            dtype=b.dtype,
            heads=shares.query.size,
            kv_heads=shares.kv.size,
            head_size=heads.size,
            scale=scale or heads.size**-0.5,
        )
        self.attend = b.kernel(EncoderAttentionKernel, spec).run

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        if self.is_idle:
            return self.output(x[:, :0], step)
        q, k, v = (each.view(len(x), -1, self.head_size) for each in self.project(x, step))
        if self.norms:
            q_norm, k_norm, v_norm = self.norms
            q, k, v = q_norm(q), k_norm(k), v_norm(v)
        if self.rotary:
            q, k = self.rotary(q, k, step)
        attended = self.attend(q, k, v, *step.once(self.segments, self.segments))
        return self.output(attended.flatten(1), step)
