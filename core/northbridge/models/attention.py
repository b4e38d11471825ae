"""A layer's attention, from its projections to this rank's term of the output."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from northbridge.models.blueprint import AttentionPart
from northbridge.models.conditioning import Conditioner
from northbridge.models.loader import Loader
from northbridge.models.step import Step


class Attention:
    def __init__(
        self, part: AttentionPart, loader: Loader, angles: int, prepared: int, context: int
    ) -> None:
        """`angles` and `prepared` are its places in a Step's lists."""
        self.part = part
        self.angles = angles
        self.prepared = prepared
        self.head_size = size = part.choice.spec.head_size
        self.projections = [
            (loader.linear(linear), [rows // size for rows in linear.heights])
            for linear in part.qkv
        ]
        self.conditioner = None
        if part.choice.spec.cache_type != "auto":
            self.conditioner = Conditioner(part, loader, context)
        balance = self.conditioner.balance if self.conditioner else 1.0
        self.q_norm = loader.norm(part.q_norm, balance) if part.q_norm else None
        self.k_norm = loader.norm(part.k_norm, 1 / balance) if part.k_norm else None
        self.v_norm = loader.optional_norm(part.v_norm)
        self.rotary = loader.kernel(part.rotary).run if part.rotary else None
        self.kernel = loader.kernel(part.choice)
        self.output = loader.linear(part.output)
        self.cache: Mapping[str, Tensor] = {}

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        q, k, *values = self._project(x)
        v = values[0] if values else k
        if self.q_norm:
            q = self.q_norm(q)
        if self.k_norm:
            k = self.k_norm(k)
        if self.v_norm:
            v = self.v_norm(v)
        if self.rotary:
            q, k = self.rotary(q, k, *step.angles[self.angles])
        if self.conditioner:
            q, k = self.conditioner(q, k)
        attended = self.kernel.run(q, k, v, self.cache, step.attention[self.prepared])
        return self.output(attended.flatten(1))

    def _project(self, x: Tensor) -> Sequence[Tensor]:
        by_head = (x.shape[0], -1, self.head_size)
        return [
            part
            for linear, heads in self.projections
            for part in linear(x).view(by_head).split_with_sizes(heads, 1)
        ]
