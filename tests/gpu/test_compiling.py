"""The kernels compile for cards that are not here, fit them, and stop compiling once warm."""

import random

import pytest

from northbridge.backend import AttentionSpec, Encoding, LinearSpec, MoESpec, reasons_against
from northbridge.config import EngineConfig
from northbridge.planning.planner import make_plan
from northbridge.registry import installed
from northbridge_triton.offline import compiling_for
from tests.support.launches import launcher
from tests.support.twins import DEPLOYMENTS

CARDS = {
    name: card
    for device in ("cuda", "rocm")
    for name, card in installed().devices[device].cards.items()
}
ONE_OF_EACH_ARCH = sorted({card.arch: name for name, card in CARDS.items()}.values())
NVFP4 = Encoding("fp4_e2m1", 16, "fp8_e4m3", row_scales=True)
DECODE_TOKENS = 32


def attention(heads, kv_heads, head_size, **more):
    sizes = {"heads": heads, "kv_heads": kv_heads, "head_size": head_size, "page_size": 16}
    return "attention", AttentionSpec(**{"dtype": "bfloat16", "scale": 0.1} | sizes | more)


def linear(encoding, **more):
    sizes = {"dtype": "bfloat16", "inputs": 4096, "outputs": 6144}
    return "linear", LinearSpec(**sizes | more, encoding=encoding)


def moe(encoding):
    sizes = {"experts": 32, "top_k": 8, "hidden_size": 2048, "width": 768}
    encodings = {"gate_up_encoding": encoding, "down_encoding": encoding}
    return "moe", MoESpec(dtype="bfloat16", activation="silu", **sizes, **encodings)


SPREAD = [
    attention(32, 8, 128),
    attention(15, 5, 64, cache_type="fp8_e4m3"),
    attention(16, 8, 256, window=1024, soft_cap=50.0, cache_type="int8_per_token_head"),
    attention(16, 1, 512),
    linear(Encoding("int4", 128, "float16", zero_points=True), dtype="float16"),
    linear(Encoding("fp8_e4m3"), input_rounding="fp8"),
    linear(Encoding("fp8_e4m3", 128)),
    linear(Encoding("int4", None, "float16", zero_points=True, indexed_groups=32)),
    moe(Encoding()),
    moe(NVFP4),
]


def best_kernel(interface, spec, hardware):
    kernels = installed().kernels(hardware.device, interface)
    return next(kernel for kernel in kernels if not reasons_against(kernel, spec, hardware))


def faults(kernel, spec, hardware, token_counts):
    """Compiles each size. Spills are faults in decode, and only printed elsewhere."""
    run = launcher(kernel, spec, hardware)
    with compiling_for(hardware) as variants:
        for tokens in token_counts:
            known = len(variants)
            run([1] * tokens if tokens <= DECODE_TOKENS else [tokens])
            for variant in variants[known:]:
                where = f"{variant.program} at {tokens} tokens of {spec}"
                if variant.shared_bytes > hardware.shared_memory_bytes:
                    yield f"{variant.shared_bytes} bytes of shared memory in {where}"
                if variant.program in ("matmul", "attend") and not variant.uses_matrix_units:
                    yield f"no matrix instruction in {where}"
                if variant.spilled_bytes:
                    spill = f"{variant.spilled_bytes} bytes spilled in {where}"
                    print(hardware.arch, spill)
                    # On RDNA 3, 16 queries of 512 are by themselves all of a lane's registers.
                    unavoidable = hardware.arch == "gfx1100" and getattr(spec, "head_size", 0) > 256
                    if tokens <= DECODE_TOKENS and not unavoidable:
                        yield spill


@pytest.mark.parametrize("card", ["a10g", "mi300x"])
def test_a_decode_compiles_and_fits(card):
    for interface, spec in (SPREAD[0], linear(NVFP4)):
        kernel = best_kernel(interface, spec, CARDS[card])
        assert kernel.name == "triton"
        assert list(faults(kernel, spec, CARDS[card], [1])) == []


@pytest.mark.vendors
@pytest.mark.parametrize("card", ONE_OF_EACH_ARCH)
def test_a_spread_of_specs_compiles_and_fits(card):
    chosen = [(best_kernel(*case, CARDS[card]), case[1]) for case in SPREAD]
    found = [
        fault
        for kernel, spec in chosen
        if kernel.name != "reference"
        for fault in faults(kernel, spec, CARDS[card], [1, 64, 4096])
    ]
    assert found == []
    assert all(kernel.name != "reference" or spec.input_rounding for kernel, spec in chosen)


@pytest.mark.vendors
@pytest.mark.parametrize("number", [n for n, d in DEPLOYMENTS.items() if d.card in CARDS])
def test_every_variant_of_a_full_size_plan_compiles_and_fits(number):
    deployment = DEPLOYMENTS[number]
    config = EngineConfig(
        model=str(deployment.folder), hardware=deployment.card, **deployment.flags
    )
    plan, hardware = make_plan(config, installed()), CARDS[deployment.card]
    sizes = [1 << bit for bit in range((plan.max_num_batched_tokens - 1).bit_length() + 1)]
    found = []
    for interface, spec, name in plan.specs():
        assert name != "reference", spec
        kernel = next(k for k in installed().kernels(plan.device, interface) if k.name == name)
        found += faults(kernel, spec, hardware, sizes)
    assert found == []


@pytest.mark.parametrize(
    "case",
    [attention(6, 2, 64), linear(Encoding("int8"), inputs=256, outputs=128), moe(Encoding())],
    ids=lambda case: case[0],
)
def test_varied_batches_add_no_variant_to_the_warm_ones(case):
    hardware, generator = CARDS["a10g"], random.Random(0)
    run = launcher(best_kernel(*case, hardware), case[1], hardware)
    with compiling_for(hardware) as variants:
        for bit in range(7):
            run([1] * (1 << bit))
            run([1 << bit])
        warm = len(variants)
        for _ in range(200):
            prompts = [generator.randint(2, 16) for _ in range(generator.randint(0, 2))]
            run([1] * generator.randint(not prompts, 32) + prompts)
        assert len(variants) == warm > 0
