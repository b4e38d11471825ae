"""Times the CPU plugin's kernels on data too large for the processor's caches.

Linear layers in each encoding are set against our bfloat16 and torch's, and decode attention in
each cache type against the memory bandwidth. Encoders' attention is set against torch's, and
adapters against the layer that they add to. NORTHBRIDGE_CPU_ISA picks the instruction set.
"""

import argparse
import functools
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import get_args

import torch
from limits import Machine, fastest, read_memory

from northbridge.backend import (
    AdapterSpec,
    AdapterWeights,
    AttentionBatch,
    AttentionSpec,
    CacheType,
    EncoderAttentionSpec,
    Encoding,
    Hardware,
    InputRounding,
    LinearSpec,
    random_weight,
    total_bytes,
)
from northbridge_cpu import arena
from northbridge_cpu.adapters import CpuAdapter
from northbridge_cpu.attention import CpuAttention, CpuEncoderAttention
from northbridge_cpu.device import CpuDevice
from northbridge_cpu.linear import CpuLinear

HOST = torch.device("cpu")
ENCODINGS: dict[str, tuple[Encoding, InputRounding | None]] = {
    "bfloat16": (Encoding(), None),
    "int8, int8 inputs": (Encoding("int8"), "int8"),
    "int4 g32, int8 inputs": (Encoding("int4", 32, "float16"), "int8"),
    "int8": (Encoding("int8"), None),
    "int4 g128, zero points": (Encoding("int4", 128, "float16", zero_points=True), None),
    "int4, act-order": (Encoding("int4", None, "float16", True, indexed_groups=16), None),
    "fp8 e4m3": (Encoding("fp8_e4m3"), None),
    "fp8 e5m2": (Encoding("fp8_e5m2"), None),
    "NVFP4": (Encoding("fp4_e2m1", 16, "fp8_e4m3", row_scales=True), None),
    "MXFP4": (Encoding("fp4_e2m1", 32, "e8m0"), None),
}
LAYERS, WIDTH, TOKENS = 32, 2048, (1, 16, 512)
CONTEXT, PAGE = 8000, 16
ADAPTERS, RANK = 4, 16
PROBE_BYTES = 256 << 20


def interleaved(work: Mapping[str, Sequence[Callable[[], object]]], runs: int) -> dict[str, float]:
    """The median seconds for each name's calls, with the names and a probe taking turns."""
    memory = arena.zeroed_bytes(PROBE_BYTES).fill_(1)
    work = {**work, "probe": [functools.partial(read_memory, memory)]}
    seconds: dict[str, list[float]] = {name: [] for name in work}
    for _ in range(runs):
        for name, calls in work.items():
            time.sleep(0.1)  # After one of its kernels, torch's threads spin on the cores.
            seconds[name].append(fastest(lambda calls=calls: [c() for c in calls], 1))
    return {name: statistics.median(times) for name, times in seconds.items()}


def share_of_bandwidth(size: int, seconds: Mapping[str, float], name: str) -> float:
    """A shared machine's bandwidth changes by the second, so only the probe's turns compare."""
    return size / seconds[name] / (PROBE_BYTES / seconds["probe"])


def linear_layers(hardware: Hardware, runs: int) -> None:
    layers: dict[str, list[Callable[[torch.Tensor], torch.Tensor]]] = {}
    for name, (encoding, rounding) in ENCODINGS.items():
        spec = LinearSpec(
            dtype="bfloat16",
            inputs=WIDTH,
            outputs=WIDTH,
            encoding=encoding,
            input_rounding=rounding,
        )
        weight = random_weight(encoding, WIDTH, WIDTH, "bfloat16")
        kernels = [CpuLinear(spec, hardware, HOST) for _ in range(LAYERS)]
        for kernel in kernels:
            kernel.load(weight, None)
        layers[name] = [kernel.run for kernel in kernels]
    dense = random_weight(Encoding(), WIDTH, WIDTH, "bfloat16").data
    layers["torch, bfloat16"] = [
        functools.partial(torch.nn.functional.linear, weight=dense.clone()) for _ in range(LAYERS)
    ]
    columns = []
    for tokens in TOKENS:
        x = torch.randn(tokens, WIDTH, dtype=torch.bfloat16)
        timed_layers = 4 if tokens > 100 else LAYERS
        work = {}
        for name, products in layers.items():
            work[name] = [functools.partial(product, x) for product in products[:timed_layers]]
        columns.append(interleaved(work, runs))
    print(f"| Speed over our bfloat16, by tokens | {' | '.join(map(str, TOKENS))} |")
    print("|---" * (1 + len(TOKENS)) + "|")
    for name in layers:
        speeds = " | ".join(f"{times['bfloat16'] / times[name]:.2f}" for times in columns)
        print(f"| {name} | {speeds} |")
    share = share_of_bandwidth(LAYERS * dense.nbytes, columns[0], "bfloat16")
    print(f"\nFor one token, bfloat16 is read at {share:.2f} of bandwidth.")


def long_decode(hardware: Hardware, runs: int) -> None:
    """With the heads of SmolLM2-360M."""
    pages = CONTEXT // PAGE
    table = torch.arange(1, pages + 1, dtype=torch.int32)[None]
    batch = AttentionBatch(
        query_starts=torch.tensor([0, 1], dtype=torch.int32),
        lengths=torch.tensor([CONTEXT], dtype=torch.int32),
        page_table=table,
        slots=torch.tensor([PAGE + CONTEXT - 1]),
        decodes=1,
        host_query_starts=None,
        host_lengths=None,
    )
    q, k, v = torch.randn(1, 25, 64, dtype=torch.bfloat16).split([15, 5, 5], 1)
    work, sizes = {}, {}
    for cache_type in get_args(CacheType):
        spec = AttentionSpec(
            **{"heads": 15, "kv_heads": 5, "head_size": 64, "page_size": PAGE, "scale": 0.125},
            dtype="bfloat16",
            cache_type=cache_type,
        )
        layouts, kernel = CpuAttention.page_layout(spec), CpuAttention(spec, hardware, HOST)
        # In huge pages, as a worker's cache is. These bytes are an ordinary number in every type.
        caches = []
        for _ in range(LAYERS):
            strips = layouts["strips"].stacked(pages + 1)
            caches.append(
                {"strips": arena.zeroed_bytes(strips.bytes).view(strips.shape).fill_(0x3C)}
            )
        work[cache_type] = [functools.partial(kernel.run, q, k, v, c, batch) for c in caches]
        sizes[cache_type] = LAYERS * pages * total_bytes(layouts)
    seconds = interleaved(work, runs)
    print(f"\n| Decode at {CONTEXT} tokens | Share of bandwidth | Speed over auto |\n|---|---|---|")
    for name, size in sizes.items():
        share = share_of_bandwidth(size, seconds, name)
        print(f"| {name} | {share:.2f} | {seconds['auto'] / seconds[name]:.2f} |")


def encoder_attention(hardware: Hardware, runs: int) -> None:
    print("\n| Encoder attention, float32 | Speed over torch |\n|---|---|")
    for segments, length, size in [(32, 32, 32), (4, 256, 32), (1, 1024, 64)]:
        spec = EncoderAttentionSpec(
            dtype="float32", heads=12, kv_heads=12, head_size=size, scale=size**-0.5
        )
        qkv = torch.randn(segments * length, 3, spec.heads, size).unbind(1)
        batched = [x.unflatten(0, (segments, length)).transpose(1, 2) for x in qkv]
        starts = torch.arange(segments + 1, dtype=torch.int32) * length
        kernel = CpuEncoderAttention(spec, hardware, HOST)
        ours = functools.partial(kernel.run, *qkv, starts, starts.tolist())
        theirs = functools.partial(torch.nn.functional.scaled_dot_product_attention, *batched)
        seconds = interleaved({"ours": [ours], "torch": [theirs]}, runs)
        speed = seconds["torch"] / seconds["ours"]
        print(f"| {segments} x {length} tokens, heads of {size} | {speed:.2f} |")


def adapters(hardware: Hardware, runs: int) -> None:
    spec = AdapterSpec(dtype="bfloat16", inputs=WIDTH, outputs=(WIDTH,), rank=RANK, slots=ADAPTERS)
    base = LinearSpec(dtype="bfloat16", inputs=WIDTH, outputs=WIDTH, encoding=Encoding())
    kernel, layouts = CpuAdapter(spec, hardware, HOST), spec.weight_layout()
    dense = random_weight(Encoding(), WIDTH, WIDTH, "bfloat16")
    layers = []
    for _ in range(LAYERS):
        linear = CpuLinear(base, hardware, HOST)
        linear.load(dense, None)
        down, up, ranks = (layouts[name].empty(HOST) for name in ("down", "up", "ranks"))
        layers.append((linear, AdapterWeights(down.normal_(), up.normal_(), ranks.fill_(RANK))))

    def adapted(linear: CpuLinear, weights: AdapterWeights, x: torch.Tensor) -> None:
        kernel.run(x, linear.run(x), weights, slots[: len(x)])

    slots = torch.arange(max(TOKENS), dtype=torch.int32) % ADAPTERS
    print(f"\n| Tokens over {ADAPTERS} adapters of rank {RANK} | Speed over none |\n|---|---|")
    for tokens in TOKENS:
        x = torch.randn(tokens, WIDTH, dtype=torch.bfloat16)
        timed = layers[:4] if tokens > 100 else layers
        work = {
            "base": [functools.partial(linear.run, x) for linear, _ in timed],
            "adapted": [functools.partial(adapted, *layer, x) for layer in timed],
        }
        seconds = interleaved(work, runs)
        print(f"| {tokens} | {seconds['base'] / seconds['adapted']:.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=15)
    runs = parser.parse_args().runs
    hardware, machine = CpuDevice().probe().hardware[0], Machine.probe()
    print(f"{hardware.arch} on {torch.get_num_threads()} cores: {machine}.\n")
    linear_layers(hardware, runs)
    long_decode(hardware, runs)
    encoder_attention(hardware, runs)
    adapters(hardware, runs)


if __name__ == "__main__":
    main()
