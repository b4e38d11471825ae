"""The generated kernel cases: every awkward feature by itself, then seeded mixtures of them."""

import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, get_args

from northbridge.backend import (
    Activation,
    AttentionSpec,
    CacheType,
    Encoding,
    GatedActivationSpec,
    Hardware,
    LinearSpec,
    MoESpec,
    NormSpec,
    RotarySpec,
)
from northbridge_conformance.cases import Case
from northbridge_conformance.check_attention import check_attention
from northbridge_conformance.check_ops import check_gated_activation, check_norm, check_rotary
from northbridge_conformance.check_weights import check_linear, check_moe

CHECKS: dict[str, Callable[..., None]] = {
    "attention": check_attention,
    "linear": check_linear,
    "moe": check_moe,
    "norm": check_norm,
    "rotary": check_rotary,
    "gated_activation": check_gated_activation,
}

# What the formats produce, and the finer groups that slicing them leaves.
ENCODINGS = {
    "dense": Encoding(),
    "int8": Encoding("int8"),
    "int8-zeros": Encoding("int8", zero_points=True),
    "int8-g128": Encoding("int8", 128, "float16"),
    "int8-g32-zeros": Encoding("int8", 32, "float16", zero_points=True),
    "int8-act-order": Encoding("int8", None, "float16", zero_points=True, indexed_groups=3),
    "int4": Encoding("int4", None, "float16"),
    "int4-g128": Encoding("int4", 128, "bfloat16"),
    "int4-g128-zeros": Encoding("int4", 128, "float16", zero_points=True),
    "int4-g32": Encoding("int4", 32),
    "int4-g16-zeros": Encoding("int4", 16, "bfloat16", zero_points=True),
    "int4-g8": Encoding("int4", 8, "float16"),
    "int4-g96": Encoding("int4", 96, "float16"),
    "int4-g1-zeros": Encoding("int4", 1, zero_points=True),
    "int4-act-order": Encoding("int4", None, "bfloat16", indexed_groups=5),
    "int4-act-order-zeros": Encoding("int4", None, "float16", zero_points=True, indexed_groups=4),
    "fp8_e4m3": Encoding("fp8_e4m3"),
    "fp8_e4m3-bfloat16": Encoding("fp8_e4m3", None, "bfloat16"),
    "fp8_e4m3-g128": Encoding("fp8_e4m3", 128),
    "fp8_e4m3-g32-e8m0": Encoding("fp8_e4m3", 32, "e8m0"),
    "fp8_e5m2": Encoding("fp8_e5m2"),
    "nvfp4": Encoding("fp4_e2m1", 16, "fp8_e4m3", row_scales=True),
    "nvfp4-g8": Encoding("fp4_e2m1", 8, "fp8_e4m3", row_scales=True),
    "mxfp4": Encoding("fp4_e2m1", 32, "e8m0"),
}
_ROUNDED = [
    ("int8", "int8"),
    ("int4-g32", "int8"),
    ("fp8_e4m3", "fp8"),
    ("fp8_e4m3-bfloat16", "fp8"),
    ("fp8_e4m3-g128", "fp8"),
    ("nvfp4", "fp4"),
]
_EACH_KIND = ("dense", "int8", "int4-g128-zeros", "fp8_e4m3", "nvfp4")
_MODEL_SIZED = [*((name, None) for name in _EACH_KIND), ("fp8_e4m3", "fp8")]
_MIXTURES = 4


class CaseMaker:
    """Fills in what a case is not about: dtypes, strides and token counts take turns."""

    def __init__(self, hardware: Hardware, seed: int) -> None:
        self.dtypes, self.small = hardware.dtypes, hardware.emulated
        # Kernels choose their tiles by size, so some paths run only on model-sized layers.
        on_a_card = not hardware.uses_host_memory
        self.model_sizes = (2816, 1408) if on_a_card else (1408, 704)
        self.model_tokens = (1, 17, 40, 100, 300, *[1100] * on_a_card)
        self.random = random.Random(seed)
        self.turn = seed

    def size(self, full: Any, emulated: Any) -> Any:
        """An interpreter is thousands of times slower than a card."""
        return emulated if self.small else full

    def pick(self, values: Sequence[Any]) -> Any:
        return values[self.turn % len(values)]

    def case(
        self,
        interface: str,
        label: str,
        spec: Any,
        plainer: Sequence[Sequence[dict[str, Any]]] = (),
        alone: bool = False,
        **options: Any,
    ) -> Case:
        self.turn += 1
        # Rows of a fused projection, no gap, and now and then a stride that spoils alignment.
        defaults: dict[str, Any] = {"gap": self.pick([16, 0, 32, 16, 3])}
        defaults["thorough"] = not self.small or self.turn % 7 == 0
        if interface == "attention":
            defaults["history"] = self.size(self.pick([150, 257, 96, 333]), self.pick([37, 48]))
            defaults["prefill"] = self.size(self.pick([70, 131, 33, 200]), self.pick([9, 18]))
        else:
            few, many = self.pick([3, 8, 16, 5, 24]), self.pick([70, 300, 129, 200])
            defaults["tokens"] = self.size(
                (1, few, many), self.pick([(1, 35), (5,), (3, 66), (18,)])
            )
            if self.small and interface not in ("linear", "moe"):
                defaults["tokens"] = (1, 6)
        if not label.endswith(self.dtypes):
            spec = replace(spec, dtype=self.pick(self.dtypes))
            plainer = [*plainer, [{"dtype": dtype} for dtype in self.dtypes]]
        return Case(
            interface, "", label, CHECKS[interface], spec, defaults | options, plainer, alone
        )


def kernel_cases(hardware: Hardware, seed: int) -> list[Case]:
    """Cases with no subject yet: each is put to every kernel of its interface."""
    makers = (_attention, _linear, _moe, _small_ops)
    return [case for cases in makers for case in cases(CaseMaker(hardware, seed))]


def _attention(make: CaseMaker) -> Iterator[Case]:
    def case(label: str, options: dict[str, Any] | None = None, **fields: Any) -> Case:
        plain = {"dtype": make.dtypes[0], "head_size": 64}
        plain |= make.size({"heads": 4, "kv_heads": 2}, {"heads": 2, "kv_heads": 1})
        merged: dict[str, Any] = plain | {"page_size": 16} | fields
        spec = AttentionSpec(**{"scale": merged["head_size"] ** -0.5} | merged)
        free = {"head_size": (128, 256), "page_size": (32, 64, 128, 256)}
        plainer = [[{n: value} for value in free[n]] for n in free if n not in fields]
        return make.case("attention", label, spec, plainer, **options or {})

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
    yield case("soft-cap", soft_cap=3.0)
    yield case("scale-1", scale=1.0)
    yield case("large-scores", {"pull": 120})
    yield case("large-scores-soft-cap", {"pull": 120}, soft_cap=50.0)
    for cache_type in get_args(CacheType)[1:]:
        yield case(f"cache-{cache_type}", cache_type=cache_type, heads=4, kv_heads=2)
        wide = {"head_size": make.pick([256, 512, 128]), "kv_heads": 1}
        yield case(f"cache-{cache_type}-window", cache_type=cache_type, window=20, **wide)
    long = {"history": make.size(5300, 270)}
    yield case("long", long, heads=make.size(4, 2), kv_heads=make.size(2, 1))
    yield case("long-window", long, window=make.size(1024, 200), heads=2, kv_heads=1)
    yield case("long-and-many", long | {"followers": make.size(65, 2)}, heads=2, kv_heads=1)
    yield case("many-sequences", {"crowd": make.size(70, 7)})
    far = {"far": True, "alone": True, "history": 40, "prefill": 20}
    yield case("beyond-2-31", far)
    yield case("beyond-2-31-int8", far, cache_type="int8_per_token_head")
    for index in range(_MIXTURES):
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


def _linear(make: CaseMaker) -> Iterator[Case]:
    def case(
        label: str, encoding: str, options: dict[str, Any] | None = None, **fields: Any
    ) -> Case:
        # The inputs leave a short last group of 128.
        plain = {"inputs": make.size(416, 160), "outputs": make.size(208, 48)}
        merged: dict[str, Any] = {"dtype": make.dtypes[0], "bias": make.turn % 2 == 0} | plain
        spec = LinearSpec(encoding=ENCODINGS[encoding], **merged | fields)
        aligned = [] if "inputs" in fields else [{"inputs": n, "outputs": n} for n in (256, 768)]
        return make.case("linear", label, spec, [aligned, [{"bias": False}]], **options or {})

    for name in ENCODINGS:
        yield case(name, name)
    counts = make.size((1, 2, 4, 7, 15, 17, 32, 33, 64, 65, 128, 257, 600), (1, 2, 17, 130, 260))
    for name in _EACH_KIND:
        yield case(f"{name}-token-counts", name, {"tokens": counts, "thorough": True})
        yield case(f"{name}-unaligned", name, inputs=make.size(331, 77), outputs=make.size(67, 19))
        deep = {"inputs": make.size(4096 + 128, 1024 + 128), "outputs": make.size(384, 32)}
        yield case(f"{name}-deep", name, {"tokens": make.size((1, 12, 40), (2,))}, **deep)
        for dtype in make.dtypes:
            yield case(f"{name}-{dtype}", name, dtype=dtype)
    for name, rounding in _ROUNDED:
        for bias, dtype in itertools.product(
            (False, True), make.size(make.dtypes[:2], make.dtypes[:1])
        ):
            label = f"{name}-inputs-{rounding}{'-bias' * bias}-{dtype}"
            tokens = {"tokens": make.size((1, 40, 65, 300), (1, 18))}
            yield case(label, name, tokens, input_rounding=rounding, bias=bias, dtype=dtype)
    for name, rounding in make.size(_MODEL_SIZED, []):
        inputs, outputs = make.model_sizes
        label, tokens = (
            f"model-size-{name}{f'-inputs-{rounding}' * bool(rounding)}",
            {"tokens": make.model_tokens},
        )
        yield case(label, name, tokens, inputs=inputs, outputs=outputs, input_rounding=rounding)
    yield case("one-output", "dense", inputs=64, outputs=1)
    yield case("wide", "dense", inputs=64, outputs=make.size(9001, 515))
    for index in range(_MIXTURES):
        sizes = {n: 8 * make.random.randint(1, make.size(90, 20)) for n in ("inputs", "outputs")}
        yield case(f"mixture-{index}", make.random.choice(list(ENCODINGS)), None, **sizes)


def _moe(make: CaseMaker) -> Iterator[Case]:
    activations = itertools.cycle(["silu", "gelu_tanh"])

    def case(
        label: str, encoding: str, options: dict[str, Any] | None = None, **fields: Any
    ) -> Case:
        merged: dict[str, Any] = {
            "dtype": make.dtypes[0],
            "experts": make.size(6, 3),
            "top_k": 2,
            "hidden_size": make.size(288, 64),
            "width": make.size(160, 32),
            "activation": next(activations),
            "gate_up_encoding": ENCODINGS[encoding],
            "down_encoding": ENCODINGS[encoding],
        }
        aligned = [{"hidden_size": n, "width": n} for n in (128, 256)]
        silu = [] if "activation" in fields else [{"activation": "silu"}]
        plainer: list[Any] = [[] if "width" in fields else aligned, silu]
        return make.case("moe", label, MoESpec(**merged | fields), plainer, **options or {})

    for name in ENCODINGS:
        yield case(name, name)
    for name, rounding in _ROUNDED:
        yield case(f"{name}-inputs-{rounding}", name, input_rounding=rounding)
    for dtype in make.dtypes:
        yield case(dtype, "dense", {"thorough": True}, dtype=dtype)
    for activation in get_args(Activation):
        yield case(activation, "dense", activation=activation)
    counts = {"tokens": make.size((1, 2, 7, 16, 33, 65, 257, 600), (1, 2, 17, 130))}
    for name in ("dense", "nvfp4"):
        yield case(f"{name}-token-counts", name, counts)
        yield case(
            f"{name}-unaligned", name, hidden_size=make.size(203, 45), width=make.size(75, 19)
        )
    yield case("finer-down-groups", "int4-g128", down_encoding=Encoding("int4", 32, "bfloat16"))
    yield case("dense-down", "int8", down_encoding=Encoding())
    yield case("empty-experts", "dense", {"routing": "narrow"}, experts=11)
    yield case("top-1", "dense", top_k=1)
    yield case("every-expert", "dense", experts=3, top_k=3)
    yield case("one-expert", "dense", experts=1, top_k=1)
    yield case(
        "many-experts", "dense", {"tokens": make.size((1, 9, 150), (2,))}, experts=130, top_k=8
    )
    if not make.small:
        sizes = dict(zip(("hidden_size", "width"), make.model_sizes, strict=True))
        for name in _EACH_KIND:
            yield case(f"model-size-{name}", name, {"tokens": make.model_tokens}, **sizes)
        far = {"routing": "far", "alone": True, "tokens": (2, 40)}
        for name in ("dense", "int8"):
            yield case(f"beyond-2-31-{name}", name, far, experts=520, hidden_size=2048, width=2048)


def _small_ops(make: CaseMaker) -> Iterator[Case]:
    first, wide = make.dtypes[0], {"tokens": make.size((1, 5, 70), (3,))}
    for dtype in make.dtypes:
        yield make.case("norm", dtype, NormSpec(dtype=dtype, width=256, eps=1e-5), thorough=True)
        rotary = RotarySpec(dtype=dtype, head_size=128, rotary_size=128)
        yield make.case("rotary", dtype, rotary, thorough=True)
        for activation in get_args(Activation):
            spec = GatedActivationSpec(dtype=dtype, width=352, activation=activation)
            yield make.case("gated_activation", f"{activation}-{dtype}", spec)
    for width in (64, 77, 960, 5376, 16384):
        yield make.case(
            "norm", f"width-{width}", NormSpec(dtype=first, width=width, eps=1e-6), **wide
        )
    norm = NormSpec(dtype=first, width=768, eps=1e-5)
    yield make.case("norm", "centered", replace(norm, centered=True), **wide)
    yield make.case("norm", "centered-unaligned", replace(norm, centered=True, width=50), **wide)
    yield make.case("norm", "input-scale", replace(norm, input_scale=0.22), **wide)
    for (head, turned), interleaved in itertools.product(
        [(64, 64), (80, 20), (96, 96), (128, 64), (512, 128)], (False, True)
    ):
        rotary = RotarySpec(
            dtype=first, head_size=head, rotary_size=turned, interleaved=interleaved
        )
        label = f"{turned}-of-{head}{'-interleaved' * interleaved}"
        yield make.case(
            "rotary", label, rotary, heads=make.pick([(7, 1), (3, 3), (40, 10)]), **wide
        )
    for width in (1, 77, 4096, 18944):
        spec = GatedActivationSpec(dtype=first, width=width, activation="silu")
        plainer = [[{"activation": activation} for activation in get_args(Activation)]]
        yield make.case("gated_activation", f"width-{width}", spec, plainer, **wide)
