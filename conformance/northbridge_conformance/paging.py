"""Sequences on shuffled, shared and reused pages, with queries that make a wrong mask show."""

import itertools
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from northbridge.backend import AttentionSpec, torch_dtype
from northbridge_conformance.bench import Bench


@dataclass
class Stream:
    """One sequence: all of its keys and values, of which the first `length` are in the cache."""

    k: Tensor
    v: Tensor
    length: int = 0
    pages: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class Step:
    """A step's host tensors, by the names of the arguments and batch fields that they fill."""

    tensors: dict[str, Tensor]
    parts: list[tuple[Stream, range]]
    """Each real sequence and its new positions. Padding rows follow them."""
    decodes: int


class Pager:
    def __init__(
        self, bench: Bench, spec: AttentionSpec, pages: Sequence[int], pull: float
    ) -> None:
        """`pull` is how far a query's chosen key scores above the rest."""
        self.bench, self.spec, self.pull = bench, spec, pull
        self.random = random.Random(bench.seed)
        self.free = self.random.sample(pages, len(pages))

    def stream(self, capacity: int, sharing: Stream | None = None, bar: int = 0) -> Stream:
        """A new sequence. It starts on the full pages, `bar` the last few, of `sharing`."""
        spec = self.spec
        k, v = (self.bench.normal(capacity, spec.kv_heads, spec.head_size) for _ in "kv")
        # Unequal sizes show a cache scale that was taken from another token or head.
        v *= 0.5 + 1.5 * self.bench.uniform(capacity, spec.kv_heads, 1)
        k *= 0.7 + 0.4 * self.bench.uniform(capacity, spec.kv_heads, 1)
        stream = Stream(k.to(torch_dtype(spec.dtype)), v.to(torch_dtype(spec.dtype)))
        if sharing is not None:
            stream.pages = sharing.pages[: max(0, sharing.length // spec.page_size - bar)]
            stream.length = shared = len(stream.pages) * spec.page_size
            stream.k[:shared], stream.v[:shared] = sharing.k[:shared], sharing.v[:shared]
        return stream

    def release(self, stream: Stream) -> None:
        """Its pages are the next to be used, with its tokens still on them."""
        self.free += stream.pages

    def step(
        self, work: Sequence[tuple[Stream, int]], rows: int | None = None, columns: int = 0
    ) -> Step:
        """Adds so many tokens to each sequence, padded to `rows` as in a captured step."""
        spec, size = self.spec, self.spec.page_size
        parts = [(stream, range(stream.length, stream.length + new)) for stream, new in work]
        padding = [(self.stream(1), range(1))] * (rows - len(parts) if rows else 0)
        for stream, positions in parts:
            stream.length = positions.stop
            while len(stream.pages) * size < stream.length:
                stream.pages.append(self.free.pop())
        everything = parts + padding
        columns = max(columns, *(len(stream.pages) for stream, _ in everything))
        table = torch.zeros((len(everything), columns), dtype=torch.int32)
        for row, (stream, positions) in enumerate(parts):
            first = max(0, positions.start - spec.window + 1) // size if spec.window else 0
            table[row, first : len(stream.pages)] = torch.tensor(stream.pages[first:])
        slots = [s.pages[p // size] * size + p % size for s, positions in parts for p in positions]
        counts = [len(positions) for _, positions in everything]
        tensors = {
            "q": torch.cat([self._queries(*part) for part in everything]),
            "k": torch.cat([stream.k[p.start : p.stop] for stream, p in everything]),
            "v": torch.cat([stream.v[p.start : p.stop] for stream, p in everything]),
            "query_starts": torch.tensor([0, *itertools.accumulate(counts)], dtype=torch.int32),
            "lengths": torch.tensor([p.stop for _, p in everything], dtype=torch.int32),
            "page_table": table,
            "slots": torch.tensor(slots + [0] * len(padding), dtype=torch.int64),
        }
        return Step(tensors, parts, len(list(itertools.takewhile(lambda n: n == 1, counts))))

    def _queries(self, stream: Stream, positions: range) -> Tensor:
        """Most queries point at one key that lies just inside or just outside what they may see.

        Among random keys, one more or fewer changes a result by less than a low-bit cache does.
        A key that takes most of the attention changes it entirely.
        """
        spec, shape = self.spec, (len(positions), self.spec.heads)
        own = torch.tensor(positions)[:, None].expand(shape)
        oldest = (own - (spec.window or positions.stop) + 1).clamp(min=0)
        anywhere = oldest + (self.bench.uniform(*shape) * (own - oldest + 1)).long()
        page_start = (own - own % spec.page_size).maximum(oldest)
        edges = torch.stack([own, oldest, oldest - 1, own + 1, anywhere, page_start])
        turn = torch.arange(math.prod(shape)).view(shape) + self.random.randrange(7)
        kind = turn % (len(edges) + 1)
        chosen = edges.gather(0, (kind % len(edges))[None])[0].clamp(0, len(stream.k) - 1)
        kv_head = torch.arange(spec.heads) // (spec.heads // spec.kv_heads)

        def towards(tokens: Tensor) -> Tensor:
            keys = stream.k[tokens, kv_head].float()
            return keys / keys.square().sum(-1, keepdim=True)

        pulled = towards(chosen) * (kind < len(edges))[..., None]
        if spec.soft_cap and self.pull > spec.soft_cap:
            pulled += 0.9 * towards(anywhere)  # A rival, which only the cap brings level.
        score = self.pull + (own - oldest + 1).log()[..., None]
        spread = self.bench.normal(*shape, spec.head_size) * 0.7 / spec.head_size**0.5
        return ((pulled * score + spread) / spec.scale).to(torch_dtype(spec.dtype))
