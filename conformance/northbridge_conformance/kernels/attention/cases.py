"""Attention's cases: every awkward feature by itself, then seeded mixtures of them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, get_args

from northbridge.backend import AttentionSpec, CacheType, Hardware
from northbridge_conformance.harness.cases import Case, Options
from northbridge_conformance.kernels.attention.check import check_long_context
from northbridge_conformance.kernels.case_maker import MIXTURES, CaseMaker, one_of
from northbridge_conformance.kernels.interface import REHEARSED_CONTEXT

_OTHER_SIZES = {"head_size": (128, 256), "page_size": (32, 64, 128, 256)}
_LONGEST_REHEARSED = 1024


def attention_cases(make: CaseMaker) -> Iterator[Case]:
    def case(
        label: str, options: Options | None = None, alone: bool = False, **fields: Any
    ) -> Case:
        plain = {
            "dtype": make.dtypes[0],
            "heads": make.size(4, 2),
            "kv_heads": make.size(2, 1),
            "head_size": 64,
            "page_size": 16,
            "scale": fields.get("head_size", 64) ** -0.5,
        }
        lengths = {
            "history": make.size(make.pick([150, 257, 96, 333]), make.pick([37, 48])),
            "prefill": make.size(make.pick([70, 131, 33, 200]), make.pick([9, 18])),
        }
        alternatives = []
        for field, sizes in _OTHER_SIZES.items():
            if field not in fields:
                alternatives.append(one_of(field, sizes))
        spec = AttentionSpec(**plain | fields)
        options = {**lengths, **(options or {})}
        keep_dtype = "dtype" in fields
        return make.case(label, spec, options, alternatives, keep_dtype=keep_dtype, alone=alone)

    for dtype in make.dtypes:
        yield case(dtype, {"thorough": True}, dtype=dtype)
    for heads, kv_heads in ((1, 1), (3, 3), (7, 1), (9, 3), (10, 2), (24, 1)):
        yield case(f"heads-{heads}-on-{kv_heads}", heads=heads, kv_heads=kv_heads)
    for head_size in (16, 80, 96, 128, 256, 512):
        yield case(f"head-size-{head_size}", head_size=head_size, kv_heads=make.size(2, 1))
    for page_size in (1, 8, 24, 32, 64, 128, 256):
        history = make.size(2 * page_size + 70, page_size + 3)
        yield case(f"page-size-{page_size}", {"history": history}, page_size=page_size)
    for window in (1, 7, 32, 100):
        history = make.size(260, window + 30)
        yield case(f"window-{window}", {"history": history}, window=window)
    for window in (7, 48):
        history = make.size(260, window + 30)
        yield case(f"chunks-of-{window}", {"history": history}, window=window, chunked=True)
    yield case("sinks", sinks=True)
    yield case("sinks-window-soft-cap", sinks=True, window=7, soft_cap=3.0)
    yield case("soft-cap", soft_cap=3.0)
    yield case("scale-1", scale=1.0)
    yield case("large-scores", {"peak_score": 120})
    yield case("large-scores-soft-cap", {"peak_score": 120}, soft_cap=50.0)
    for cache_type in get_args(CacheType)[1:]:
        yield case(f"cache-{cache_type}", cache_type=cache_type, heads=4, kv_heads=2)
        wide = {"head_size": make.pick([128, 256, 512]), "kv_heads": 1}
        yield case(f"cache-{cache_type}-window", cache_type=cache_type, window=20, **wide)
    long = {"history": make.size(5300, 270)}
    yield case("long", long, heads=make.size(4, 2), kv_heads=make.size(2, 1))
    yield case("long-window", long, window=make.size(1024, 200), heads=2, kv_heads=1)
    chunk = {"window": make.size(2000, 136), "chunked": True}
    yield case("long-chunks-sinks", long, sinks=True, heads=2, kv_heads=1, **chunk)
    yield case("long-sinks", long, sinks=True, heads=2, kv_heads=1)
    yield case("long-and-many", long | {"followers": make.size(65, 2)}, heads=2, kv_heads=1)
    yield case("many-sequences", {"crowd": make.size(70, 7)})
    far = {"far": True, "history": 40, "prefill": 20}
    yield case("beyond-2-31", far, alone=True)
    yield case("beyond-2-31-int8", far, alone=True, cache_type="int8_per_token_head")
    for index in range(MIXTURES):
        choose, kv_heads = make.random.choice, make.random.randint(1, 3)
        yield case(
            f"mixture-{index}",
            heads=kv_heads * make.random.randint(1, 6),
            kv_heads=kv_heads,
            head_size=choose([64, 96, 128, 192, 256]),
            page_size=choose([8, 16, 32]),
            window=choose([None, make.random.randint(2, 90)]),
            soft_cap=choose([None, 5.0]),
            cache_type=choose(get_args(CacheType)),
        )
    for label, dtype, magnitude in make.magnitudes():
        yield case(label, {"magnitude": magnitude}, dtype=dtype)
    reaches: dict[str, Options] = {"-window": {"window": 40}}
    if not make.hardware.emulated:
        reaches |= {"": {}, "-page-size-1": {"page_size": 1}}
        reaches["-chunks"] = {"window": 1000, "chunked": True}
    for suffix, fields in reaches.items():
        plain = case(f"context-past-2-16{suffix}", heads=2, kv_heads=1, **fields)
        options = {"gap": 0, "thorough": not make.hardware.emulated}
        yield replace(plain, check=check_long_context, options=options)
    yield from _both_ways_cases(make, case)


def _both_ways_cases(make: CaseMaker, case: Callable[..., Case]) -> Iterator[Case]:
    case = partial(case, both_ways=True)
    yield case("both-ways-plain", {"thorough": True})
    yield case("both-ways-window-7", window=7, heads=3, kv_heads=1)
    yield case("both-ways-chunks-sinks", window=7, chunked=True, sinks=True, soft_cap=3.0)
    for head_size in (256, 512):
        yield case(f"both-ways-head-size-{head_size}", head_size=head_size, window=20)
    for cache_type in get_args(CacheType)[1:]:
        yield case(f"both-ways-cache-{cache_type}", cache_type=cache_type, window=20)
    # These images span several tiles of queries and of keys, and are longer than the window.
    long = {"history": make.size(2300, 270), "prefill": make.size(700, 40)}
    yield case("both-ways-long", long, heads=2, kv_heads=1)
    yield case("both-ways-long-window", long, window=make.size(512, 70), heads=2, kv_heads=1)


def planned_options(spec: AttentionSpec, hardware: Hardware, max_tokens: int) -> Options:
    if hardware.emulated:
        return {"history": 40, "prefill": 9}
    return {"history": (spec.window or 200) + 100, "prefill": 70}


def rehearsal_options(spec: AttentionSpec, hardware: Hardware, tokens: Sequence[int]) -> Options:
    """The history passes the window's edge, if that is near enough."""
    history = 100
    if spec.window and spec.window <= _LONGEST_REHEARSED:
        history = spec.window + 20
    sizes = [count for count in tokens if 1 < count <= _LONGEST_REHEARSED]
    options = {"history": history, "prefill": min(20, tokens[-1]), "step_sizes": sizes}
    if not hardware.emulated:
        options["distance"] = min(REHEARSED_CONTEXT, spec.max_context or REHEARSED_CONTEXT)
    return options
