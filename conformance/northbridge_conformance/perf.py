"""`--perf`: times each kernel beside the reference, on the sizes of a mid-sized model."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from northbridge.backend import (
    AttentionBatch,
    AttentionSpec,
    GatedActivationSpec,
    Hardware,
    LinearSpec,
    MoESpec,
    NormSpec,
    PackedWeight,
    RotarySpec,
    random_weight,
    torch_dtype,
)
from northbridge.registry import installed
from northbridge_conformance.bench import Bench
from northbridge_conformance.cases import Case
from northbridge_conformance.check_weights import load_experts
from northbridge_conformance.kernel_cases import ENCODINGS
from northbridge_conformance.tolerance import Expected, noise

_SECONDS_EACH = 0.1
_CONTEXT = 1024


def perf_cases(hardware: Hardware) -> Iterator[Case]:
    dtype = hardware.dtypes[0]
    shrink = 32 if hardware.emulated else 4 if hardware.uses_host_memory else 1
    hidden = 4096 // shrink
    attention = AttentionSpec(
        dtype=dtype, heads=hidden // 32 // 4, kv_heads=max(1, hidden // 512), head_size=128,
        page_size=16, scale=128**-0.5,
    )  # fmt: skip
    specs: dict[tuple[str, str], Any] = {
        ("attention", "auto"): attention,
        ("attention", "fp8_e4m3"): replace(attention, cache_type="fp8_e4m3"),
        ("attention", "int4"): replace(attention, cache_type="int4_per_token_head"),
        ("norm", "rms"): NormSpec(dtype=dtype, width=hidden, eps=1e-6),
        ("rotary", "full"): RotarySpec(dtype=dtype, head_size=128, rotary_size=128),
        ("gated_activation", "silu"): GatedActivationSpec(
            dtype=dtype, width=3 * hidden, activation="silu"
        ),
    }
    for name in ("dense", "int8", "int4-g128-zeros", "fp8_e4m3", "nvfp4"):
        encoding = ENCODINGS[name]
        specs["linear", name] = LinearSpec(
            dtype=dtype, inputs=hidden, outputs=3 * hidden, encoding=encoding
        )
        specs["moe", name] = MoESpec(
            dtype=dtype, experts=32, top_k=4, hidden_size=hidden // 2, width=hidden // 4,
            activation="silu", gate_up_encoding=encoding, down_encoding=encoding,
        )  # fmt: skip
    rounded = [{"input_rounding": rounding} for rounding in ("fp8", "int8", "fp4")]
    for (interface, name), spec in specs.items():
        plainer: list[list[dict[str, Any]]] = [[{"dtype": other} for other in hardware.dtypes]]
        if interface in ("linear", "moe"):
            plainer.insert(0, rounded)
        for tokens in (1, 32, 2048 // shrink):
            options = {"tokens": tokens, "context": _CONTEXT // shrink}
            label = f"perf-{name}-{tokens}-tokens"
            yield Case(interface, "", label, time_kernel, spec, options, plainer, timed=True)


def time_kernel(bench: Bench, kernel_class: Any, spec: Any, tokens: int, context: int) -> None:
    kernels = installed().kernels(bench.target.device, kernel_class.interface)
    reference = next(kernel for kernel in kernels if kernel.name == "reference")
    results = {}
    for role, chosen in (("reference", reference), ("kernel", kernel_class)):
        bench.generator.manual_seed(bench.seed)
        call = _workload(bench, chosen(spec, bench.hardware, bench.torch_device), tokens, context)
        results[role] = call().cpu().float()
        bench.timings[role] = _seconds(bench, call)
    if bench.device.captures and kernel_class.capturable and tokens <= 32:
        # Many runs to a replay, or its launch would be all that is measured.
        repeats = 1 if bench.hardware.emulated else 20
        replay = bench.capture(lambda: [call() for _ in range(repeats)][-1])
        bench.timings["replayed"] = _seconds(bench, replay) / repeats
    want = results["reference"]
    expected = Expected(want, want.square().mean(-1, keepdim=True).sqrt())
    bench.compare("the result", results["kernel"], expected, 3 * noise(spec.dtype, spec.features()))


def _seconds(bench: Bench, call: Callable[[], Any]) -> float:
    """The mean time of a call, over enough of them to hide the final wait."""
    repeats = 1
    while True:
        bench.device.synchronize()
        started = time.perf_counter()
        for _ in range(repeats):
            call()
        bench.device.synchronize()
        elapsed = time.perf_counter() - started
        if elapsed > _SECONDS_EACH / 3:
            return elapsed / repeats
        repeats *= 4


def _workload(bench: Bench, kernel: Any, tokens: int, context: int) -> Callable[[], Tensor]:
    spec, device = kernel.spec, bench.torch_device

    def normal(*shape: int) -> Tensor:
        return bench.normal(*shape).to(torch_dtype(spec.dtype)).to(device)

    def weight(encoding: Any, rows: int, columns: int) -> PackedWeight:
        return random_weight(encoding, rows, columns, spec.dtype, bench.generator).to(device)

    if kernel.interface == "attention":
        return _attention_workload(kernel, normal, tokens, context)
    inputs: list[Tensor | None]
    if kernel.interface == "linear":
        kernel.load(weight(spec.encoding, spec.outputs, spec.inputs), None)
        inputs = [normal(tokens, spec.inputs)]
    elif kernel.interface == "moe":
        widening = (spec.gate_up_encoding, spec.width, spec.hidden_size)
        shapes = (widening, widening, (spec.down_encoding, spec.hidden_size, spec.width))
        load_experts(kernel, [PackedWeight.stack([weight(*s)] * spec.experts) for s in shapes])
        weights, ids = bench.uniform(tokens, spec.experts).topk(spec.top_k)
        inputs = [normal(tokens, spec.hidden_size), ids.int().to(device), weights.to(device)]
    elif kernel.interface == "norm":
        x, residual = normal(tokens, spec.width), normal(tokens, spec.width)
        inputs = [x, residual, normal(spec.width).float(), None]
    elif kernel.interface == "rotary":
        cos, sin = (normal(tokens, spec.rotary_size // 2).float() for _ in range(2))
        inputs = [normal(tokens, 32, spec.head_size), normal(tokens, 8, spec.head_size), cos, sin]
    else:
        inputs = [normal(tokens, spec.width), normal(tokens, spec.width)]

    def call() -> Tensor:
        result = kernel.run(*inputs)
        return result[0] if isinstance(result, tuple) else result

    return call


def _attention_workload(
    kernel: Any, normal: Callable[..., Tensor], tokens: int, context: int
) -> Callable[[], Tensor]:
    """Up to 32 tokens are decodes, each on pages of its own; more are one prefill."""
    spec, device = kernel.spec, kernel.device
    sequences, length = (tokens, context) if tokens <= 32 else (1, tokens)
    pages = -(-length // spec.page_size)
    layouts = kernel.page_layout(spec)
    cache = {
        name: page.stacked(1 + sequences * pages).empty(device) for name, page in layouts.items()
    }
    table = 1 + torch.arange(sequences * pages, dtype=torch.int32).view(sequences, pages)

    def step(count: int, new: int) -> Callable[[], Tensor]:
        starts = list(range(0, count * new + 1, new))
        slots = table[:count, :1].long() * spec.page_size + torch.arange(length - new, length)
        batch = AttentionBatch(
            query_starts=torch.tensor(starts, dtype=torch.int32).to(device),
            lengths=torch.full((count,), length, dtype=torch.int32).to(device),
            page_table=table[:count].to(device),
            slots=slots.flatten().to(device),
            decodes=count if new == 1 else 0,
            host_query_starts=starts,
            host_lengths=[length] * count,
        )
        q, k, v = (
            normal(count * new, n, spec.head_size) for n in (spec.heads, *[spec.kv_heads] * 2)
        )
        prepared = kernel.prepare(batch)
        return lambda: kernel.run(q, k, v, cache, prepared)

    prefill = step(1, length)
    if tokens > 32:
        return prefill
    prefill()
    for tensor in cache.values():
        by_sequence = tensor[1:].unflatten(0, (sequences, pages))
        by_sequence[1:] = by_sequence[0].clone()
    return step(sequences, 1)
