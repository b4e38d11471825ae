"""Compiles the Triton programs that an Intel card would launch, to SPIR-V and on to its own code.

It needs Intel's Triton, so it is a program: `python -m tests.xpu.build_kernels CARD OUTPUT.json`.
"""

import ast
import functools
import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import torch
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler.code_generator import CodeGenerator
from triton.runtime import driver

from northbridge.backend import (
    AttentionBatch,
    AttentionSpec,
    Clamp,
    Encoding,
    LinearSpec,
    MoESpec,
    PackedWeight,
    RoutingSpec,
    reasons_against,
    torch_dtype,
)
from northbridge.config import EngineConfig
from northbridge.planning.planner import make_plan
from northbridge.registry import installed
from northbridge_triton import launching_with
from northbridge_xpu.cards import CARDS, TRITON_MATRIX_UNITS
from tests.support.launches import IMAGES_AND_ADAPTERS, STATEFUL, fast_specs, launcher
from tests.support.twins import DEPLOYMENTS

META = torch.device("meta")
DECODE_TOKENS = 16
MOST_DECODED = {"attention": 1, "encoder_attention": 0}
ENCODINGS = [
    Encoding(),
    Encoding("int8"),
    Encoding("int4", 128, "float16", zero_points=True),
    Encoding("int4", None, "float16", zero_points=True, indexed_groups=16),
    Encoding("fp8_e4m3", 128),
    Encoding("fp4_e2m1", 16, "fp8_e4m3", row_scales=True),
    Encoding("fp4_e2m1", 32, "e8m0"),
]
CACHES = [
    (64, "fp8_e4m3"),
    (128, "int8_per_token_head"),
    (256, "int4_per_token_head"),
    (512, "auto"),
]


def planned(card):
    """Deployment 4's kernels on this card, with every number of tokens that is warmed up."""
    deployment = DEPLOYMENTS[4]
    flags = deployment.flags | {"hardware": card, "load_format": "dummy"}
    plan = make_plan(EngineConfig(model=str(deployment.folder), **flags), installed())
    counts = [1 << bit for bit in range(flags["max_num_batched_tokens"].bit_length())]
    return [(interface, spec, counts) for interface, spec, _ in fast_specs(plan)]


def spread(dtype):
    for encoding in ENCODINGS:
        yield "linear", LinearSpec(dtype=dtype, inputs=2048, outputs=4096, encoding=encoding)
    for encoding in (ENCODINGS[0], ENCODINGS[2]):
        sizes = {"experts": 32, "top_k": 8, "hidden_size": 1024, "width": 512}
        both = {"gate_up_encoding": encoding, "down_encoding": encoding}
        yield "moe", MoESpec(dtype=dtype, activation="silu", **sizes, **both)
    variants = {"clamp": Clamp(limit=7.0, steepness=1.702), "bias": True, "absent_experts": 96}
    yield "moe", MoESpec(dtype=dtype, activation="silu", **sizes, **both, **variants)
    grouped = {"sigmoid": True, "groups": 8, "top_groups": 4}
    for kind in ({}, grouped):
        yield "routing", RoutingSpec(dtype=dtype, experts=256, top_k=8, **kind)
    plain = AttentionSpec(dtype=dtype, heads=16, kv_heads=4, head_size=128, page_size=16, scale=0.1)
    yield "attention", replace(plain, window=1024, soft_cap=50.0)
    yield "attention", replace(plain, head_size=64, window=128, chunked=True, sinks=True)
    for size, cache_type in CACHES:
        yield "attention", replace(plain, head_size=size, cache_type=cache_type)
    for interface, spec in STATEFUL + IMAGES_AND_ADAPTERS:
        yield interface, replace(spec, dtype=dtype)


def weight(encoding, rows, columns, dtype, *leading):
    layouts = encoding.layout(rows, columns, dtype).items()
    tensors = {n: empty(t.dtype, *leading, *t.shape) for n, t in layouts}
    return PackedWeight(encoding, columns, **tensors)


def empty(dtype, *shape):
    return torch.empty(shape, dtype=torch_dtype(dtype), device=META)


def load(kernel):
    spec, interface = kernel.spec, kernel.interface
    if interface == "linear":
        bias = empty(spec.dtype, spec.outputs) if spec.bias else None
        kernel.load(weight(spec.encoding, spec.outputs, spec.inputs, spec.dtype), bias)
    elif interface == "moe":
        up = weight(spec.gate_up_encoding, spec.width, spec.hidden_size, spec.dtype, spec.experts)
        down = weight(spec.down_encoding, spec.hidden_size, spec.width, spec.dtype, spec.experts)
        kernel.load(up, up, down)
        if spec.bias:
            sizes = {name: (spec.experts, rows) for name, (_, rows, _) in spec.matrices().items()}
            kernel.load_biases({name: empty(spec.dtype, *size) for name, size in sizes.items()})
    elif interface == "attention" and spec.sinks:
        kernel.load_sinks(empty("float32", spec.heads))
    return kernel


def inputs(kernel, tokens):
    spec, interface = kernel.spec, kernel.interface

    def rows(*shape, dtype=spec.dtype):
        return empty(dtype, tokens, *shape)

    if interface == "linear":
        yield (rows(spec.inputs),)
    elif interface == "moe":
        ids = torch.zeros(tokens, spec.top_k, dtype=torch.int32)  # On the host, to be readable.
        yield rows(spec.hidden_size), ids, rows(spec.top_k, dtype="float32")
    elif interface == "routing":
        yield rows(spec.experts), empty("float32", spec.experts) if spec.sigmoid else None
    elif interface == "norm":
        for residual in (None, rows(spec.width)):
            yield rows(spec.width), residual, empty("float32", spec.width), None
    elif interface == "rotary":
        angles = rows(spec.rotary_size // 2, dtype="float32")
        yield rows(7, spec.head_size), rows(1, spec.head_size), angles, angles
    elif interface == "gated_activation":
        yield rows(2 * spec.width).chunk(2, -1)
    else:
        cache = {n: page.stacked(64).empty(META) for n, page in kernel.page_layout(spec).items()}
        batch = AttentionBatch(
            query_starts=empty("int32", 2),
            lengths=empty("int32", 1),
            page_table=empty("int32", 1, 2048),
            slots=rows(dtype="int64"),
            decodes=int(tokens == 1),
            host_query_starts=[0, tokens],
            host_lengths=[tokens + 100],
        )
        kv = rows(spec.kv_heads, spec.head_size)
        yield rows(spec.heads, spec.head_size), kv, kv, cache, kernel.prepare(batch)


def pretend_to_have(hardware):
    """What Triton would learn from the driver. It asks for nothing else until a launch."""
    newer = TRITON_MATRIX_UNITS in hardware.features
    properties = {
        "sub_group_sizes": [16, 32] if newer else [8, 16, 32],
        "has_fp64": newer,
        "has_subgroup_matrix_multiply_accumulate": newer,
        "has_subgroup_2d_block_io": newer,
        "has_bfloat16_conversions": newer,
    }
    target = GPUTarget("xpu", properties, 32)
    driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: None,
            get_current_target=lambda: target,
        )
    )


def short_circuit(generator, node):
    """`and` and `or` on constants, which came with Triton 3.4, the oldest that we support."""
    decides, result = isinstance(node.op, ast.Or), None
    for operand in node.values:
        value = generator.visit(operand)
        if not isinstance(value, tl.tensor):
            if bool(value) == decides:
                return value
        elif result is None:
            result = value
        else:
            method = "logical_or" if decides else "logical_and"
            result = generator._apply_binary_method(method, result, value)
    return value if result is None else result


def build(binary, arch):
    """Like Triton's loader, it tries again with twice the registers if many were spilled."""
    if not ocloc_knows(arch):
        return {}
    result = ocloc(binary, arch)
    if result.get("scratch_bytes", 0) > 1000:
        large = ocloc(binary, arch, "-options", "-cl-intel-256-GRF-per-thread")
        return large | {"registers": 256}
    return result


@functools.cache
def ocloc_knows(arch):
    # Older versions print their help and then fail.
    return arch in subprocess.getoutput("ocloc compile --help")


def ocloc(binary, arch, *options):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.spv").write_bytes(binary.asm["spv"])
        command = ["ocloc", "compile", "-file", "kernel.spv", "-spirv_input", "-device", arch]
        command += ["--format", "zebin", "-output", "kernel", "-output_no_suffix", *options]
        run = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if run.returncode:
            return {"error": (run.stdout + run.stderr)[-600:]}
        built = b"".join(p.read_bytes() for p in Path(folder).iterdir() if p.suffix != ".spv")
    # The binary describes itself in YAML. Scratch memory holds spills and private arrays.
    assert b"execution_env" in built, "ocloc's output has no description"
    scratch = re.findall(rb"type: +scratch\s+usage: +\w+\s+size: +(\d+)", built)
    return {"scratch_bytes": sum(map(int, scratch))}


def main(card, output):
    hardware, registry, seen, records = CARDS[card], installed(), [], []
    pretend_to_have(hardware)
    CodeGenerator.visit_BoolOp = short_circuit

    def compile_only(program, grid, arguments):
        binary = program.warmup(grid=grid, **arguments)
        if all(binary is not known for known in seen):
            seen.append(binary)
            record = {
                "program": binary.name,
                "spec": str(spec),
                "planned": (interface, spec, counts) in deployment,
                "interface": interface,
                "decode": tokens <= MOST_DECODED.get(interface, DECODE_TOKENS),
                "rows": arguments.get("BLOCK_M"),
                "shared_bytes": binary.metadata.shared,
                "matrix_units": ".dpas<" in binary.asm["ttgir"],
            }
            records.append(record | build(binary, hardware.arch))
            print(records[-1], flush=True)

    deployment = planned(card)
    others = [(interface, spec, (1, 512)) for interface, spec in spread(hardware.dtypes[0])]
    with launching_with(compile_only), torch.inference_mode():
        for interface, spec, counts in deployment + others:
            kernels = registry.kernels("xpu", interface)
            kernel = next(k for k in kernels if not reasons_against(k, spec, hardware))
            if interface in (*dict(STATEFUL), "encoder_attention", "adapter"):
                run = launcher(kernel, spec, hardware)
                for tokens in counts:
                    run([tokens])
                continue
            layer = load(kernel(spec, hardware, META))
            for tokens in counts:
                for arguments in inputs(layer, tokens):
                    layer.run(*arguments)
    Path(output).write_text(json.dumps(records))


if __name__ == "__main__":
    main(*sys.argv[1:])
