"""Checks of attention. A cache's layout is the kernel's own, so only its `run` ever fills it."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from northbridge.backend import AttentionBatch, AttentionSpec
from northbridge_conformance import exact
from northbridge_conformance.bench import Bench
from northbridge_conformance.buffers import POISON, Buffers, as_bytes
from northbridge_conformance.cases import require
from northbridge_conformance.paging import Pager, Step, Stream
from northbridge_conformance.tolerance import noise

_SPARE_TOKENS = 8
_HISTORY_CHUNK = 2048
_MOST_ROWS_CHECKED = 320


def check_attention(
    bench: Bench,
    kernel_class: Any,
    spec: AttentionSpec,
    *,
    history: int,
    prefill: int,
    crowd: int = 0,
    followers: int = 0,
    gap: int = 0,
    pull: float = 1.5,
    far: bool = False,
    thorough: bool = True,
) -> None:
    """Runs prefills, a mixed step, decodes and then replays, each on the cache of those before.

    `crowd` short sequences join the decodes, and `followers` long ones that share the history.
    With `far`, pages lie beyond element 2**31.
    """
    size = spec.page_size
    # An interpreter takes a third of a second for each decode, so emulation has fewer.
    full = not bench.hardware.emulated
    lengths = [
        history,
        size - 1 or 1 if full or thorough else 2,
        history + prefill,
        prefill,
        1,
        3,
        *range(1, crowd + 1),
    ]
    pages = sum(-(-(length + prefill + _SPARE_TOKENS) // size) for length in lengths[:6])
    pages += sum(-(-(length + _SPARE_TOKENS) // size) for length in lengths[6:])
    rig = _Rig(bench, kernel_class, spec, pages + followers, gap, pull, far)
    pager = rig.pager
    long = pager.stream(history + prefill + _SPARE_TOKENS)
    short, brief = pager.stream(size + _SPARE_TOKENS), pager.stream(3)
    others = [(pager.stream(count + _SPARE_TOKENS), count) for count in lengths[6:]]

    while history - long.length > _HISTORY_CHUNK:
        rig.run("a long prefill", pager.step([(long, _HISTORY_CHUNK)]))
    work = [(long, history - long.length), (short, lengths[1]), (brief, 3), *others]
    rig.run("a step of prefills", pager.step(work))

    pager.release(brief)
    twin = pager.stream(history + prefill + _SPARE_TOKENS, sharing=long)
    fresh, single = pager.stream(prefill // 2 + _SPARE_TOKENS), pager.stream(_SPARE_TOKENS)
    mixed = [(short, 1), (long, 1), (twin, prefill), (single, 1), (fresh, prefill // 2 + 1)]
    rig.run(
        "a mixed step", pager.step(mixed if full else mixed[:1] + mixed[2:4]), thorough and full
    )

    everyone = [short, twin, long, single, fresh] if full else [short, long]
    everyone += [stream for stream, _ in others]
    everyone += [pager.stream(len(long.k), sharing=long, bar=2 * n) for n in range(followers)]
    rig.run("a step of decodes", pager.step([(s, 1) for s in everyone]), measure=thorough)
    if full:
        rig.run("a step of one token", pager.step([(long, 1)]))
    if thorough and kernel_class.capturable:
        columns = max(len(stream.pages) for stream in everyone) + 2 * _SPARE_TOKENS
        batches = [[single, long, short], [twin, short, fresh, long], [fresh]]
        rig.replay(batches if full else [[single, long], [twin]], columns)


class _Rig:
    """A kernel and its poisoned cache."""

    def __init__(
        self,
        bench: Bench,
        kernel_class: Any,
        spec: AttentionSpec,
        pages: int,
        gap: int,
        pull: float,
        far: bool,
    ) -> None:
        self.bench, self.spec, self.gap = bench, spec, gap
        # One layer prepares a step for all, so what it returns must not depend on the instance.
        self.kernel, self.first_layer = (
            kernel_class(spec, bench.hardware, bench.torch_device) for _ in range(2)
        )
        self.allowed = noise(spec.dtype, spec.features()) * max(1, pull / 10)
        layouts = kernel_class.page_layout(spec)
        first = 2**31 // max(math.prod(page.shape) for page in layouts.values()) + 1 if far else 1
        self.watched = slice(first - 1, first + pages)
        stacked = {name: page.stacked(first + pages) for name, page in layouts.items()}
        if far:
            bench.need_memory([layout.bytes for layout in stacked.values()], copies=0)
        self.buffers = Buffers(bench.torch_device)
        self.cache = {
            name: self.buffers.allocate(f"the cache's {name}", layout, poisoned=False)
            for name, layout in stacked.items()
        }
        for tensor in self.cache.values():
            as_bytes(tensor[:1]).fill_(POISON)
            as_bytes(tensor[self.watched]).fill_(POISON)
        self.pager = Pager(bench, spec, range(first, first + pages), pull)

    def run(self, what: str, step: Step, measure: bool = False) -> None:
        buffers = Buffers(self.bench.torch_device)
        placed, before = self._place(buffers, step), self._snapshot()

        def call() -> Tensor:
            return self._call(placed, step, captured=False)

        (result,) = self.bench.run_guarded(self.kernel, buffers, call)
        self._verify(what, step, result, before)
        if measure:
            self.bench.check_workspace(self.kernel, len(result), call, result)

    def replay(self, batches: Sequence[Sequence[Stream]], columns: int) -> None:
        """Captures a step of padding alone, as a worker does, and replays it on real sequences."""
        rows = max(len(batch) for batch in batches)
        buffers, blank = Buffers(self.bench.torch_device), self.pager.step([], rows, columns)
        placed = self._place(buffers, blank)
        replay = self.bench.capture(lambda: self._call(placed, blank, captured=True))
        for batch in batches:
            step = self.pager.step([(stream, 1) for stream in batch], rows, columns)
            for name, values in step.tensors.items():
                buffers.refill(placed[name], values)
            before = self._snapshot()
            self._verify(
                f"a replay with {len(batch)} of {rows} rows used", step, replay()[0], before
            )
            buffers.verify()

    def _place(self, buffers: Buffers, step: Step) -> dict[str, Tensor]:
        gaps = {"q": self.gap, "k": 2 * self.gap, "v": 3 * self.gap, "page_table": self.gap}
        return {name: buffers.place(name, t, gaps.get(name, 0)) for name, t in step.tensors.items()}

    def _call(self, placed: dict[str, Tensor], step: Step, captured: bool) -> Tensor:
        batch = AttentionBatch(
            query_starts=placed["query_starts"],
            lengths=placed["lengths"],
            page_table=placed["page_table"],
            slots=placed["slots"],
            decodes=step.decodes,
            host_query_starts=None if captured else step.tensors["query_starts"].tolist(),
            host_lengths=None if captured else step.tensors["lengths"].tolist(),
        )
        prepared = self.first_layer.prepare(batch)
        return self.kernel.run(placed["q"], placed["k"], placed["v"], self.cache, prepared)

    def _snapshot(self) -> Tensor:
        """The watched pages' bytes, a row each."""
        parts = [as_bytes(t[self.watched].reshape(-1)).cpu() for t in self.cache.values()]
        return torch.cat([p.view(self.watched.stop - self.watched.start, -1) for p in parts], 1)

    def _verify(self, what: str, step: Step, result: Tensor, before: Tensor) -> None:
        self.buffers.verify()
        changed = (self._snapshot() != before).any(1).nonzero().flatten() + self.watched.start
        written = set((step.tensors["slots"] // self.spec.page_size).tolist()) - {0}
        stray = sorted(set(changed.tolist()) - written - {0})
        require(not stray, f"in {what} it changed pages {stray[:8]}, which got no new token")
        missed = sorted(written - set(changed.tolist()))
        require(not missed, f"in {what} it did not write the new tokens of pages {missed[:8]}")

        q, result = step.tensors["q"], result.cpu()
        require(result.shape == q.shape, f"its result has shape {list(result.shape)}, unlike q")
        rows, parts, start = [], [], 0
        for stream, positions in step.parts:
            stride = -(-len(positions) // _MOST_ROWS_CHECKED) | 1
            picked = torch.arange(len(positions) - 1, -1, -stride).flip(0)
            k, v = stream.k[: positions.stop], stream.v[: positions.stop]
            rows.append(start + picked)
            parts.append(exact.attention(self.spec, q[rows[-1]], positions.start + picked, k, v))
            start += len(positions)
        expected = exact.Expected(
            torch.cat([part.values for part in parts]), torch.cat([part.size for part in parts])
        )
        shown = ", ".join(f"{positions.start}+{len(positions)}" for _, positions in step.parts[:8])
        what = f"{what} (cached+new tokens: {shown})"
        self.bench.compare(what, result[torch.cat(rows)], expected, self.allowed)
