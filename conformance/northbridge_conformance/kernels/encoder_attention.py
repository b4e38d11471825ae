"""The interface for attention in both directions."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from northbridge.backend import DType, EncoderAttentionKernel, EncoderAttentionSpec, torch_dtype
from northbridge_conformance.harness.buffers import Buffers
from northbridge_conformance.harness.cases import Case, Options, require
from northbridge_conformance.harness.tester import Tester
from northbridge_conformance.harness.tolerance import Expected, noise
from northbridge_conformance.kernels.case_maker import MIXTURES, PAST_16_BITS, CaseMaker, one_of
from northbridge_conformance.kernels.interface import InterfaceChecks, Timing, Workload, each_value
from northbridge_conformance.kernels.token_rows import TokenRows, rows_on_host, spread_over

_HEAD_SIZES = (32, 64, 72, 80, 104, 128)
_SHORT_SEGMENTS = (1, 64, 7, 130, 2, 33)
_REHEARSED_TOKENS = 1103
"""A rehearsal's longest segment, and the period of its rows, which no tile's size divides."""
_MOST_JUDGED, _MOST_REHEARSED = 320, 8
"""How many segments of a step are judged, and how many rows of each."""
_TIMED_SEGMENT = 256


def exact(spec: EncoderAttentionSpec, q: Tensor, k: Tensor, v: Tensor) -> Expected:
    """For some queries of the segment whose keys and values are k and v."""
    q, k, v = q.double().unflatten(1, (spec.kv_heads, -1)), k.double(), v.double()
    shares = (torch.einsum("qhgd,khd->hgqk", q, k) * spec.scale).softmax(-1)
    size = torch.einsum("hgqk,kh->qhg", shares.square(), v.square().mean(-1)).sqrt()
    values = torch.einsum("hgqk,khd->qhgd", shares, v)
    return Expected(values.flatten(1, 2), size.flatten(1, 2)[..., None])


def segment_starts(tokens: int, first: int, others: Sequence[int]) -> list[int]:
    """A segment of `first` tokens, and then the `others` in turn, until the tokens run out."""
    ends = itertools.accumulate(itertools.chain([first], itertools.cycle(others)))
    return [0, *itertools.takewhile(lambda end: end < tokens, ends), tokens]


def check(
    tester: Tester,
    kernel_class: Any,
    spec: EncoderAttentionSpec,
    *,
    tokens: Sequence[int],
    gap: int,
    thorough: bool,
    first: int = _REHEARSED_TOKENS,
    others: Sequence[int] = _SHORT_SEGMENTS,
    score_spread: float = 1.5,
    magnitude: float = 1,
) -> None:
    """`first` and `others` are the segments' lengths. `score_spread` is the scores' deviation."""
    kernel = tester.instantiate(kernel_class, spec)
    allowed = noise(spec.dtype, spec.features()) * max(1, score_spread / 3)
    for count in tokens:
        starts, buffers = segment_starts(count, first, others), Buffers(tester.torch_device)
        draw = partial(_draw, tester, spec, count, score_spread, magnitude)
        inputs = []
        for index, (name, rows) in enumerate(zip("qkv", draw(), strict=True)):
            inputs.append(TokenRows(buffers, name, rows, count, gap * (index + 1)))
        placed = [rows.on_device for rows in inputs]
        placed.append(buffers.place("starts", torch.tensor(starts, dtype=torch.int32)))
        call = partial(kernel.run, *placed, starts)
        (result,) = tester.run_guarded(kernel, buffers, call)
        _judge(tester, spec, f"for {count} tokens", inputs, starts, result, allowed)
        if not thorough or count != max(tokens):
            continue
        tester.check_workspace(kernel, count, call)
        # As many segments in the other order, which shows a layout that was kept.
        starts = [count - start for start in reversed(starts)]
        buffers.refill(placed[-1], torch.tensor(starts, dtype=torch.int32))
        for held, rows in zip(inputs, draw(), strict=True):
            held.refill(rows)
        (result,) = tester.run_guarded(kernel, buffers, partial(kernel.run, *placed, starts))
        which_run = f"for {count} other tokens in the same buffers"
        _judge(tester, spec, which_run, inputs, starts, result, allowed)


def _draw(
    tester: Tester, spec: EncoderAttentionSpec, count: int, score_spread: float, magnitude: float
) -> list[Tensor]:
    if tester.rehearsing:
        count = min(count, _REHEARSED_TOKENS)
    q = tester.normal(count, spec.heads, spec.head_size)
    q *= score_spread / (spec.scale * spec.head_size**0.5 * magnitude)
    k = magnitude * tester.normal(count, spec.kv_heads, spec.head_size)
    v = magnitude * tester.normal(count, spec.kv_heads, spec.head_size)
    return [each.to(torch_dtype(spec.dtype)) for each in (q, k, v)]


def _judge(
    tester: Tester,
    spec: EncoderAttentionSpec,
    which_run: str,
    inputs: Sequence[TokenRows],
    starts: Sequence[int],
    result: Tensor,
    allowed: float,
) -> None:
    q, k, v = inputs
    shape = q.on_device.shape
    require(result.shape == shape, f"its result has shape {list(result.shape)}, unlike q")
    most = _MOST_REHEARSED if tester.rehearsing else _MOST_JUDGED
    rows, parts = [], []
    for segment in sorted({0, *spread_over(len(starts) - 1, most).tolist()}):
        own = torch.arange(starts[segment], starts[segment + 1])
        rows.append(own[spread_over(len(own), most)])
        parts.append(exact(spec, q[rows[-1]], k[own], v[own]))
    expected = Expected(
        torch.cat([part.values for part in parts]), torch.cat([part.size for part in parts])
    )
    what = f"the result {which_run} (segments start at {list(starts[:-1][:8])})"
    tester.compare(what, rows_on_host(result, torch.cat(rows)), expected, allowed)


def cases(make: CaseMaker) -> Iterator[Case]:
    def case(label: str, options: Options | None = None, **fields: Any) -> Case:
        plain = {
            "dtype": make.dtypes[0],
            "heads": make.size(4, 2),
            "kv_heads": make.size(4, 2),
            "head_size": 64,
            "scale": fields.get("head_size", 64) ** -0.5,
        }
        sizes = {
            "tokens": make.size((1, 5, make.pick([420, 700])), (make.pick([23, 30]),)),
            "first": make.size(make.pick([150, 257, 96]), make.pick([9, 18])),
        }
        alternatives = [] if "head_size" in fields else [one_of("head_size", (128,))]
        spec, options = EncoderAttentionSpec(**plain | fields), {**sizes, **(options or {})}
        return make.case(label, spec, options, alternatives, keep_dtype="dtype" in fields)

    narrow: dict[str, Any] = {"heads": 1, "kv_heads": 1}
    for dtype in make.dtypes:
        yield case(dtype, {"thorough": True}, dtype=dtype)
    for head_size in (4, 10, *_HEAD_SIZES, 256):
        yield case(f"head-size-{head_size}", head_size=head_size)
    for heads, kv_heads in ((1, 1), (3, 3), (7, 1), (6, 2)):
        yield case(f"heads-{heads}-on-{kv_heads}", heads=heads, kv_heads=kv_heads)
    yield case("scale-1", scale=1.0)
    yield case("large-scores", {"score_spread": 40})
    yield case("single-tokens", {"tokens": (1, make.size(70, 5)), "first": 1, "others": (1,)})
    equal = {"tokens": (make.size(640, 128),), "first": 64, "others": (64,)}
    yield case("equal-segments", equal, **narrow)
    many = {"tokens": (make.size(4000, 90),), "first": 3, "others": (5, 1, 17, 9, 2, 12, 16)}
    yield case("many-segments", many, **narrow)
    long = make.size(5300, 270)
    yield case("long", {"tokens": (long,), "first": long}, **narrow)
    yield case("long-and-many", {"tokens": (long + make.size(900, 9),), "first": long}, **narrow)
    for index in range(MIXTURES):
        kv_heads = make.random.randint(1, 3)
        lengths = [make.random.randint(1, make.size(200, 20)) for _ in range(5)]
        yield case(
            f"mixture-{index}",
            {"others": lengths},
            heads=kv_heads * make.random.randint(1, 3),
            kv_heads=kv_heads,
            head_size=make.random.choice(_HEAD_SIZES),
        )
    for label, dtype, magnitude in make.magnitudes():
        yield case(label, {"magnitude": magnitude}, dtype=dtype)
    if make.hardware.emulated:
        return
    past = {"tokens": (PAST_16_BITS,), "thorough": False}
    yield case("tokens-past-2-16", past | {"others": (300, 41)}, **narrow)
    if not make.hardware.uses_host_memory:  # Each would take a processor about a minute.
        one = case("segment-past-2-16", past | {"first": PAST_16_BITS}, **narrow)
        yield replace(one, model_sized=True)
        all_short = case("segments-past-2-16", past | {"first": 1, "others": (1,)}, **narrow)
        yield replace(all_short, model_sized=True)


def timed_specs(dtype: DType, hidden: int) -> dict[str, EncoderAttentionSpec]:
    heads = max(1, hidden // 256)
    return {
        f"head-{size}": EncoderAttentionSpec(
            dtype=dtype, heads=heads, kv_heads=heads, head_size=size, scale=size**-0.5
        )
        for size in (64, 72)
    }


def workload(tester: Tester, kernel: EncoderAttentionKernel, tokens: int) -> Workload:
    """Half of the tokens are one image, and the rest are shorter texts."""
    spec = kernel.spec
    starts = segment_starts(tokens, max(1, tokens // 2), [_TIMED_SEGMENT])
    on_device = torch.tensor(starts, dtype=torch.int32).to(kernel.device)
    q = tester.on_device(spec.dtype, tokens, spec.heads, spec.head_size)
    k = tester.on_device(spec.dtype, tokens, spec.kv_heads, spec.head_size)
    v = tester.on_device(spec.dtype, tokens, spec.kv_heads, spec.head_size)
    return lambda: kernel.run(q, k, v, on_device, starts)


CHECKS = InterfaceChecks(
    interface=EncoderAttentionKernel.interface,
    check=check,
    cases=cases,
    timing=Timing(specs=timed_specs, workload=workload, replayed=False),
    support_features=[
        *each_value("dtype", DType),
        *(f"head_size:{size}" for size in _HEAD_SIZES),
    ],
)
