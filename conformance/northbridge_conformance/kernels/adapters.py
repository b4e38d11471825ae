"""The interface for low-rank adapters."""

import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from northbridge.backend import (
    AdapterKernel,
    AdapterSpec,
    AdapterWeights,
    DType,
    TensorLayout,
    torch_dtype,
)
from northbridge_conformance.harness.buffers import Buffers
from northbridge_conformance.harness.cases import Case, Options, require
from northbridge_conformance.harness.tester import Tester
from northbridge_conformance.harness.tolerance import Expected, noise, rms
from northbridge_conformance.kernels.case_maker import MIXTURES, PAST_16_BITS, CaseMaker, one_of
from northbridge_conformance.kernels.interface import (
    MAX_DECODES,
    InterfaceChecks,
    Timing,
    Workload,
    each_value,
)
from northbridge_conformance.kernels.token_rows import (
    TokenRows,
    fill_with_copies,
    rows_on_host,
    spread_over,
)
from northbridge_conformance.kernels.weights import uneven_tokens

NO_ADAPTER = -1
_REHEARSED_TOKENS = 13
"""In a rehearsal, so many rows are drawn and repeated, and at most so many are judged."""


@dataclass(frozen=True)
class Pair:
    """What one adapter has for one projection."""

    down: Tensor
    """[rank, inputs]."""
    up: Tensor
    """[rank, the projection's width]."""


def exact(x: Tensor, before: Tensor, adapter: Sequence[Pair]) -> Expected:
    """For tokens that all use this adapter."""
    x, before = x.double(), before.double()
    added, sizes = [], []
    for pair in adapter:
        down, up = pair.down.double(), pair.up.double()
        added.append(x @ down.T @ up)
        sizes.append(rms(x) * (down.square().sum(1) @ up.square()).sqrt())
    return Expected(before + torch.cat(added, 1), before.abs() + torch.cat(sizes, 1))


class Rig:
    """A kernel, and slots that are rewritten in place as the core's are."""

    def __init__(
        self, tester: Tester, kernel_class: Any, spec: AdapterSpec, magnitude: float
    ) -> None:
        self.tester, self.spec, self.magnitude = tester, spec, magnitude
        self.random = random.Random(tester.seed)
        self.kernel = tester.instantiate(kernel_class, spec)
        # Any layer may prepare a step for all, so what it returns must not depend on its sizes.
        self.first_layer = tester.instantiate(
            kernel_class, replace(spec, inputs=2 * spec.inputs, outputs=spec.outputs[:1])
        )
        self.buffers = Buffers(tester.torch_device)
        tensors = {}
        for name, layout in spec.weight_layout().items():
            tensors[name] = self.buffers.allocate(name, layout, poisoned=False).zero_()
        self.weights = AdapterWeights(**tensors)
        self.adapters: dict[int, list[Pair]] = {}
        self.load_adapters()

    def load_adapters(self) -> None:
        """One slot has the full rank throughout. Others have any rank for each projection."""
        spec = self.spec
        slots = sorted({0, spec.slots - 1}) if self.tester.rehearsing else range(spec.slots)
        full = self.random.choice(slots)
        for slot in slots:
            self.adapters[slot] = []
            for width in spec.outputs:
                some = self.random.randint(1, spec.rank)
                rank = spec.rank if slot == full else self.random.choice([0, 1, some, some])
                self.adapters[slot].append(self._new_pair(rank, width))
            self._write(slot)

    def _new_pair(self, rank: int, width: int) -> Pair:
        down = self.tester.normal(rank, self.spec.inputs) / self.spec.inputs**0.5
        up = self.tester.normal(rank, width) / max(1, rank) ** 0.5
        dtype = torch_dtype(self.spec.dtype)
        return Pair(down.to(dtype), up.to(dtype))

    def _stacked(self, slot: int) -> Mapping[str, Tensor]:
        """A slot's part of each of the weights, on the host."""
        pairs = self.adapters[slot]

        def padded(rows: Tensor) -> Tensor:
            return torch.cat([rows, rows.new_zeros(self.spec.rank - len(rows), rows.shape[1])])

        return {
            "down": torch.stack([padded(pair.down) for pair in pairs]),
            "up": torch.cat([padded(pair.up) for pair in pairs], 1),
            "ranks": torch.tensor([len(pair.down) for pair in pairs], dtype=torch.int32),
        }

    def _write(self, slot: int) -> None:
        for name, values in self._stacked(slot).items():
            getattr(self.weights, name)[slot].copy_(values)

    def verify_weights(self) -> None:
        self.buffers.verify()
        for slot in self.adapters:
            for name, values in self._stacked(slot).items():
                held = getattr(self.weights, name)[slot].cpu()
                require(held.equal(values), f"it changed its input {name}")

    def assign(self, count: int, longest_run: int) -> Tensor:
        """Each token's slot. Runs of tokens take the slots and no adapter in shuffled turns."""
        slots: list[int] = []
        while len(slots) < count:
            turns = self.random.sample(list(self.adapters), len(self.adapters))
            turns.insert(self.random.randint(1, min(3, len(turns))), NO_ADAPTER)
            for slot in turns:
                slots += [slot] * self.random.randint(1, longest_run)
        return torch.tensor(slots[:count], dtype=torch.int32)


class Step:
    """One size of step, in buffers that keep their addresses."""

    def __init__(self, rig: Rig, slots: Tensor, gap: int) -> None:
        self.rig, self.count = rig, len(slots)
        self.buffers = Buffers(rig.tester.torch_device)
        self.placed_slots = self.buffers.place("slots", slots)
        layout = TensorLayout((self.count, sum(rig.spec.outputs)), rig.spec.dtype)
        self.result = self.buffers.allocate("result", layout, poisoned=False)
        self.x = TokenRows(self.buffers, "x", self._draw(slots), self.count, gap)

    def refill(self, slots: Tensor) -> None:
        self.buffers.refill(self.placed_slots, slots)
        self.x.refill(self._draw(slots))

    def _draw(self, slots: Tensor) -> Tensor:
        """Fills the result with what a base layer might give, and returns a new x."""
        tester, spec, magnitude = self.rig.tester, self.rig.spec, self.rig.magnitude
        count = min(self.count, _REHEARSED_TOKENS) if tester.rehearsing else self.count
        self.slots = slots
        self.before = (magnitude * tester.normal(count, sum(spec.outputs))).to(self.result.dtype)
        fill_with_copies(self.result, self.before)
        x = magnitude * uneven_tokens(tester, count, spec.inputs, spread=4)
        if count == self.count:
            x[slots == NO_ADAPTER] = torch.nan  # As the rows that pad a step may be.
        return x.to(self.result.dtype)

    def call(self) -> tuple[()]:
        rig = self.rig
        prepared = rig.first_layer.prepare(self.placed_slots)
        rig.kernel.run(self.x.on_device, self.result, rig.weights, prepared)
        return ()

    def run(self, which_run: str) -> None:
        self.rig.tester.run_guarded(self.rig.kernel, self.buffers, self.call)
        self.judge(which_run)

    def judge(self, which_run: str) -> None:
        tester, spec = self.rig.tester, self.rig.spec
        rows = spread_over(self.count, _REHEARSED_TOKENS if tester.rehearsing else self.count)
        got, slots = rows_on_host(self.result, rows), self.slots[rows]
        x, before = self.x[rows], self.before[rows % len(self.before)]
        plain = slots == NO_ADAPTER
        problem = f"{which_run} it changed the result of a token with no adapter"
        require(got[plain].equal(before[plain]), problem)
        values, size = before.double(), before.double().abs()
        for slot in slots[~plain].unique().tolist():
            own = slots == slot
            expected = exact(x[own], before[own], self.rig.adapters[slot])
            values[own], size[own] = expected.values, expected.size
        what = f"the result {which_run} (slots {self.slots[:12].tolist()})"
        tester.compare(what, got, Expected(values, size), noise(spec.dtype, spec.features()))


def check(
    tester: Tester,
    kernel_class: Any,
    spec: AdapterSpec,
    *,
    tokens: Sequence[int],
    gap: int,
    thorough: bool,
    longest_run: int | None = None,
    magnitude: float = 1,
) -> None:
    """Neighbouring tokens share a slot in runs of up to `longest_run`, by default a few a step."""
    rig = Rig(tester, kernel_class, spec, magnitude)
    decodes = [count for count in tokens if count <= MAX_DECODES]
    for count in tokens:
        longest = longest_run or max(1, count // 3)
        step = Step(rig, rig.assign(count, longest), gap)
        step.run(f"for {count} tokens")
        if thorough and count == max(tokens):
            tester.check_workspace(rig.kernel, count, step.call)
        if not thorough or count not in decodes[:1] + decodes[-1:]:
            continue
        rig.load_adapters()
        step.refill(rig.assign(count, longest))
        step.run(f"for {count} other tokens and adapters in the same buffers")
        # A worker captures a step of padding alone.
        step.refill(torch.full((count,), NO_ADAPTER, dtype=torch.int32))
        step.run(f"for {count} tokens with no adapter")
        if tester.replays(rig.kernel):
            replay = tester.capture(step.call)
            rig.load_adapters()
            step.refill(rig.assign(count, longest_run=1))
            replay()
            step.judge(f"in a replay on {count} new tokens and adapters")
            step.buffers.verify()
    rig.verify_weights()


def cases(make: CaseMaker) -> Iterator[Case]:
    def case(label: str, options: Options | None = None, **fields: Any) -> Case:
        plain = {
            "dtype": make.dtypes[0],
            "inputs": make.size(416, 96),
            "outputs": make.size((208, 48, 80), (48, 16)),
            "rank": 16,
            "slots": 3,
        }
        alternatives: list[list[Options]] = []
        if "inputs" not in fields and "outputs" not in fields:
            alternatives.append([{"inputs": 256, "outputs": (256, 128)}])
        if "rank" not in fields:
            alternatives.append(one_of("rank", (64,)))
        options = {"tokens": make.token_counts(emulated=(6,)), **(options or {})}
        spec = AdapterSpec(**plain | fields)
        return make.case(label, spec, options, alternatives, keep_dtype="dtype" in fields)

    prefill = make.size(600, 70)
    for dtype in make.dtypes:
        yield case(dtype, {"thorough": True, "tokens": (1, 6, prefill)}, dtype=dtype)
    for rank in (1, 5, 8, 24, 64, 320, 512):
        yield case(f"rank-{rank}", {"tokens": make.size((1, 9, 130), (4,))}, rank=rank)
    for slots in (1, 2, 7, 33):
        options = {"tokens": make.size((1, 20, 300), (slots + 3,)), "longest_run": make.size(9, 1)}
        yield case(f"slots-{slots}", options, slots=slots)
    yield case("scattered", {"tokens": (24, prefill), "longest_run": 1})
    yield case("long-runs", {"tokens": (make.size(1100, 150),), "longest_run": make.size(500, 90)})
    counts = make.size((1, 2, 4, 7, 15, 17, 32, 33, 64, 65, 128, 257), (2, 17, 33))
    yield case("token-counts", {"tokens": counts}, outputs=(64,), inputs=128)
    both = {"tokens": (3, make.size(129, 40))}
    yield case("unaligned", both, inputs=make.size(331, 77), outputs=(67, 1, 19), rank=12)
    yield case("five-projections", both, outputs=(32, 16, 144, 8, 8))
    deep = {"tokens": make.size((1, 12, 140), (2,))}
    yield case("deep", deep, inputs=make.size(14336 + 64, 2048 + 64))
    yield case("wide", deep, outputs=make.size((9001, 9001), (515,)))
    for index in range(MIXTURES):
        widths = [8 * make.random.randint(1, make.size(90, 20)) for _ in range(4)]
        yield case(
            f"mixture-{index}",
            inputs=widths[0],
            outputs=tuple(widths[1 : make.random.randint(2, 4)]),
            rank=make.random.choice([8, 16, 32, 128]),
            slots=make.random.randint(1, 9),
        )
    for label, dtype, magnitude in make.magnitudes():
        yield case(label, {"magnitude": magnitude}, dtype=dtype)
    if not make.hardware.emulated:
        many = {"tokens": (PAST_16_BITS,), "thorough": False}
        yield case("tokens-past-2-16", many, inputs=64, outputs=(32,))
        yield case("outputs-past-2-16", {"tokens": (1, 40)}, outputs=(PAST_16_BITS, 64))


def timed_specs(dtype: DType, hidden: int) -> dict[str, AdapterSpec]:
    outputs = (hidden, hidden // 4, hidden // 4)
    return {
        f"rank-{rank}": AdapterSpec(dtype=dtype, inputs=hidden, outputs=outputs, rank=rank, slots=4)
        for rank in (16, 64)
    }


def workload(tester: Tester, kernel: AdapterKernel, tokens: int) -> Workload:
    """The slots share the tokens equally. Each run adds to the last one's result."""
    spec, layouts = kernel.spec, kernel.spec.weight_layout()
    weights = AdapterWeights(
        down=tester.on_device(spec.dtype, *layouts["down"].shape) / spec.inputs**0.5,
        up=tester.on_device(spec.dtype, *layouts["up"].shape) / spec.rank**0.5,
        ranks=layouts["ranks"].empty(kernel.device).fill_(spec.rank),
    )
    x = tester.on_device(spec.dtype, tokens, spec.inputs)
    result = tester.on_device(spec.dtype, tokens, sum(spec.outputs))
    step = kernel.prepare((torch.arange(tokens) * spec.slots // tokens).int().to(kernel.device))

    def run() -> Tensor:
        kernel.run(x, result, weights, step)
        return result

    return run


CHECKS = InterfaceChecks(
    interface=AdapterKernel.interface,
    check=check,
    cases=cases,
    timing=Timing(specs=timed_specs, workload=workload),
    support_features=[*each_value("dtype", DType), "capture"],
)
