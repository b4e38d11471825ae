"""Causal attention on a paged cache, from its projections to its output."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from northbridge.backend import AttentionKernel, AttentionSpec, RotaryKernel, RotarySpec
from northbridge.modeling.blocks.conditioning import Conditioner, HeadNorm
from northbridge.modeling.blocks.norm import Norm
from northbridge.modeling.builder import Builder
from northbridge.modeling.config import Heads
from northbridge.modeling.rope import Rope
from northbridge.modeling.step import Step


class Rotary:
    """Turns queries and keys by their positions."""

    def __init__(
        self,
        b: Builder,
        rope: Rope,
        heads: tuple[int, int],
        head_size: int,
        *,
        interleaved: bool = False,
    ) -> None:
        """`heads` are this rank's, of the queries and of the keys."""
        spec = RotarySpec(
            dtype=b.dtype,
            head_size=head_size,
            rotary_size=2 * len(rope.frequencies),
            interleaved=interleaved,
            heads=heads,
        )
        self.table = b.rope(rope)
        self.run = b.kernel(RotaryKernel, spec).run

    def __call__(self, q: Tensor, k: Tensor, step: Step) -> tuple[Tensor, Tensor]:
        return self.run(q, k, *step.once(self.table, self.table.angles_of))


@dataclass(frozen=True)
class QueryGrowth:
    """Multiplies queries by 1 + rate * ln(1 + position // period)."""

    rate: float
    period: int
    first_position: int = 0
    """What the model calls a sequence's first position here."""

    def factors(self, step: Step) -> Tensor:
        periods = ((step.positions + self.first_position) // self.period).float()
        return (periods.log1p() * self.rate + 1)[:, None, None]


class Attention:
    def __init__(
        self,
        b: Builder,
        hidden: int,
        heads: Heads,
        *,
        rope: Rope | None,
        interleaved: bool = False,
        window: int | None = None,
        chunk: int | None = None,
        both_ways: bool = False,
        scale: float | None = None,
        soft_cap: float | None = None,
        sinks: str | None = None,
        query_growth: QueryGrowth | None = None,
        q_norm: HeadNorm | None = None,
        k_norm: HeadNorm | None = None,
        v_norm: Norm | None = None,
        values_are_keys: bool = False,
        gated: bool = False,
        gate: str | None = None,
        lends: bool = False,
        borrows_from: int | None = None,
        qkv: Sequence[str] = ("q_proj", "k_proj", "v_proj"),
        output: str = "o_proj",
        bias: bool = False,
        output_bias: bool | None = None,
        transposed: bool = False,
        inputs: int | None = None,
    ) -> None:
        """`qkv` is three modules, or one that holds them all. A `Norm` here is for each head.

        With `values_are_keys` there is no value projection: values are the keys before their norm.
        If it is `gated`, each query is followed by as many values whose sigmoid weighs its result.
        `gate` names a module that gives those values instead.
        A layer that `borrows_from` another has only queries, and that one must say that it `lends`.
        With a `chunk` in place of a window, a query sees only its own run of that many tokens.
        With `both_ways` it also sees the rest of its picture, if the tower says `both_ways` too.
        `sinks` names a score for each head, which takes a share of the softmax and gives nothing.
        `scale` defaults to 1 / sqrt(head size), `output_bias` to `bias` and `inputs` to `hidden`.
        """
        shares = b.split_heads(heads.query, heads.kv)
        q_rows, kv_rows = shares.query.times(heads.size), shares.kv.times(heads.size)
        rows = [q_rows.times(2) if gated else q_rows]
        if borrows_from is None:
            rows += [kv_rows] if values_are_keys else [kv_rows, kv_rows]
        self.gated, self.query_growth = gated, query_growth
        self.gate = b.linear(gate, inputs=hidden, outputs=q_rows) if gate else None
        self.lends, self.borrows = lends, borrows_from is not None
        self.project = b.fused_linear(
            qkv[: len(rows)],
            inputs=inputs or hidden,
            outputs=rows,
            bias=bias,
            transposed=transposed,
        )
        self.q_norm, self.k_norm, self.v_norm = q_norm, k_norm, v_norm
        own = shares.query.size, shares.kv.size
        self.rotary = Rotary(b, rope, own, heads.size, interleaved=interleaved) if rope else None
        self.spec = AttentionSpec(
            dtype=b.dtype,
            heads=shares.query.size,
            kv_heads=shares.kv.size,
            head_size=heads.size,
            page_size=b.page_size,
            max_context=b.max_context,
            scale=scale or heads.size**-0.5,
            window=b.window(chunk or window),
            chunked=b.window(chunk) is not None,
            sinks=sinks is not None,
            soft_cap=soft_cap,
            cache_type=b.cache_type,
            both_ways=both_ways,
        )
        self.kernel = b.kernel(AttentionKernel, self.spec)
        if borrows_from is None:
            self.cache = b.paged_state(self.kernel.page_layout(self.spec), chunk or window)
        else:
            self.cache = b.shared_state(borrows_from)
        if sinks:
            scores = b.tensor(sinks, shares.query, dtype="float32")
            if not b.planning:
                self.kernel.load_sinks(scores)
        self.output = b.linear(
            output,
            inputs=q_rows,
            outputs=hidden,
            bias=bias if output_bias is None else output_bias,
            transposed=transposed,
        )
        # Heads are held again as normed and as rotated, and twice in float32 on the way.
        head_values = q_rows.size + 2 * kv_rows.size
        b.temporaries(2 * head_values)
        b.temporaries(2 * head_values, "float32")

        self.conditioner = None
        if b.cache_type != "auto" and not b.planning:
            key_bias = None if self.borrows else self.project.biases[1]
            if lends:
                q_norm = None  # Keys that other layers read cannot be balanced against these.
            self.conditioner = Conditioner(
                b, self.spec, rope, interleaved, key_bias, q_norm, k_norm
            )

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        by_head = (len(x), -1, self.spec.head_size)
        q, *keys_and_values = (projected.view(by_head) for projected in self.project(x, step))
        gate = self.gate(x, step).view(by_head) if self.gate else None
        if self.gated:
            q, gate = q[:, ::2], q[:, 1::2]
        if self.borrows:
            # Kernels write what they are given, so the same values are written again.
            k, v = step.passed_on[self.cache]
            q, _ = self._positioned(q, k, step)
        else:
            k, v = keys_and_values[0], keys_and_values[-1]
            if self.k_norm:
                k = self.k_norm(k)
            if self.v_norm:
                v = self.v_norm(v)
            q, k = self._positioned(q, k, step)
        if self.lends:
            step.passed_on[self.cache] = k, v
        prepared = step.once(self.spec, self._prepare)
        attended = self.kernel.run(q, k, v, self.cache.tensors, prepared)
        if gate is not None:
            attended.mul_(gate.sigmoid())
        return self.output(attended.flatten(1), step)

    def _positioned(self, q: Tensor, k: Tensor, step: Step) -> tuple[Tensor, Tensor]:
        """Queries and keys as the kernel takes them."""
        if self.q_norm:
            q = self.q_norm(q)
        if self.rotary:
            q, k = self.rotary(q, k, step)
        if self.query_growth:
            q = (q * step.once(self.query_growth, self.query_growth.factors)).to(q.dtype)
        if self.conditioner:
            q, k = self.conditioner(q, k)
        return q, k

    def _prepare(self, step: Step) -> Any:
        return self.kernel.prepare(self.cache.batch(step))
