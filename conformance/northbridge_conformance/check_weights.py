"""Checks of the kernels that hold weights: linear layers and experts."""

from collections.abc import Iterator, Mapping, Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from northbridge.backend import (
    Encoding,
    LinearSpec,
    MoESpec,
    PackedWeight,
    random_weight,
    torch_dtype,
    total_bytes,
)
from northbridge_conformance import exact
from northbridge_conformance.bench import Bench, Trial
from northbridge_conformance.buffers import Buffers
from northbridge_conformance.cases import require
from northbridge_conformance.tolerance import Expected, noise

_SMALL_TABLES_BYTES = 2048
_MOST_EXPERTS_FILLED = 40


def check_linear(bench: Bench, kernel_class: Any, spec: LinearSpec, **how: Any) -> None:
    dtype, buffers = torch_dtype(spec.dtype), Buffers(bench.torch_device)
    weight = random_weight(spec.encoding, spec.outputs, spec.inputs, spec.dtype, bench.generator)
    bias = bench.normal(spec.outputs).to(dtype) if spec.bias else None
    placed = _placed(buffers, "weight", weight)
    kernel = kernel_class(spec, bench.hardware, bench.torch_device)
    kernel.load(placed, None if bias is None else buffers.place("bias", bias))
    _check_holdings(bench, kernel, placed)

    def trial_for(tokens: int) -> Trial:
        x = _activations(bench, tokens, spec.inputs, spread=8).to(dtype)
        return Trial({"x": x}, [exact.linear(x, weight, bias)])

    bench.exercise(kernel, trial_for, **how)
    if kernel.gives_rows:
        _check_rows(bench, kernel, weight)
    buffers.verify()


def check_moe(
    bench: Bench, kernel_class: Any, spec: MoESpec, routing: str = "spread", **how: Any
) -> None:
    """`routing` is "spread", "narrow" (all tokens to the same experts) or "far" (to the last)."""
    buffers = Buffers(bench.torch_device)
    shapes = {
        "gate": (spec.gate_up_encoding, spec.width, spec.hidden_size),
        "up": (spec.gate_up_encoding, spec.width, spec.hidden_size),
        "down": (spec.down_encoding, spec.hidden_size, spec.width),
    }
    if routing == "far":
        layouts = kernel_class.weight_layout(spec).values()
        bench.need_memory([layout.bytes for layout in layouts], copies=int(kernel_class.repacks))
    used = _used_experts(bench, spec, routing)
    experts = {
        expert: [random_weight(*shape, spec.dtype, bench.generator) for shape in shapes.values()]
        for expert in used
    }
    stacks = [
        _stacked(buffers, name, spec, shape, {e: held[index] for e, held in experts.items()})
        for index, (name, shape) in enumerate(shapes.items())
    ]
    kernel = kernel_class(spec, bench.hardware, bench.torch_device)
    load_experts(kernel, stacks)
    _check_holdings(bench, kernel, stacks[0])

    def trial_for(tokens: int) -> Trial:
        x = _activations(bench, tokens, spec.hidden_size, spread=2).to(torch_dtype(spec.dtype))
        choices = bench.uniform(tokens, len(used)).topk(spec.top_k).indices
        ids = torch.tensor(used, dtype=torch.int32)[choices]
        weights = 0.2 + bench.uniform(tokens, spec.top_k)
        expected = exact.moe(x, ids, weights, experts, spec.activation)
        return Trial({"x": x, "expert_ids": ids, "expert_weights": weights}, [expected])

    bench.exercise(kernel, trial_for, stages=2, **how)
    buffers.verify()
    for expert, matrices in experts.items():
        for name, stack, matrix in zip(shapes, stacks, matrices, strict=True):
            kept = all(stack.tensors[n][expert].cpu().equal(t) for n, t in matrix.tensors.items())
            require(kept, f"it changed its input {name}")


def load_experts(kernel: Any, stacks: Sequence[PackedWeight]) -> None:
    if not kernel.loads_by_expert:
        kernel.load(*stacks)
        return
    for expert in range(kernel.spec.experts):
        kernel.load(*(stack.map(itemgetter(slice(expert, expert + 1))) for stack in stacks))


def _check_rows(bench: Bench, kernel: Any, weight: PackedWeight) -> None:
    def draw() -> Tensor:
        return torch.tensor([weight.rows - 1, 0, 0, *(bench.uniform(6) * weight.rows).long()])

    def compare(what: str, result: Tensor, indices: Tensor) -> None:
        want = torch.cat([weight.slice_rows(i, i + 1).dequantize() for i in indices.tolist()])
        expected = Expected(want, want.abs().mean(1, keepdim=True))
        bench.compare(what, result, expected, noise(kernel.spec.dtype, set()))

    buffers, indices = Buffers(bench.torch_device), draw()
    placed = buffers.place("indices", indices)
    compare("rows", bench.run_guarded(kernel, buffers, lambda: kernel.rows(placed))[0], indices)
    replay, indices = bench.capture(lambda: kernel.rows(placed)), draw()
    buffers.refill(placed, indices)
    compare("a replay of rows", replay()[0], indices)


def _activations(bench: Bench, tokens: int, width: int, spread: float) -> Tensor:
    """Tokens differ in size, which shows a scale that was taken from the wrong one."""
    return bench.normal(tokens, width) * spread ** (2 * bench.uniform(tokens, 1) - 1)


def _used_experts(bench: Bench, spec: MoESpec, routing: str) -> list[int]:
    if routing == "far":
        return [0, *range(spec.experts - spec.top_k, spec.experts)]
    if routing == "narrow":
        count = spec.top_k
    else:
        count = max(spec.top_k, min(spec.experts - 1, _MOST_EXPERTS_FILLED))
    others = torch.randperm(spec.experts - 1, generator=bench.generator)[: count - 1]
    return [*others.tolist(), spec.experts - 1]


def _placed(buffers: Buffers, name: str, weight: PackedWeight) -> PackedWeight:
    tensors = {n: buffers.place(f"{name}.{n}", t) for n, t in weight.tensors.items()}
    return PackedWeight(weight.encoding, weight.columns, **tensors)


def _stacked(
    buffers: Buffers,
    name: str,
    spec: MoESpec,
    shape: tuple[Encoding, int, int],
    matrices: Mapping[int, PackedWeight],
) -> PackedWeight:
    """Stacks experts on the device. Those that get no token hold NaN, or nothing if it is huge."""
    encoding, rows, columns = shape
    tensors = {}
    for field, layout in encoding.layout(rows, columns, spec.dtype).items():
        layout = layout.stacked(spec.experts)
        tensor = buffers.allocate(f"{name}.{field}", layout, poisoned=layout.bytes < 1 << 28)
        if field == "group_index":
            tensor.zero_()  # `load` may follow these.
        for expert, matrix in matrices.items():
            tensor[expert].copy_(matrix.tensors[field])
        tensors[field] = tensor
    return PackedWeight(encoding, columns, **tensors)


def _check_holdings(bench: Bench, kernel: Any, given: PackedWeight) -> None:
    multiple = kernel.aligned_to
    require(isinstance(multiple, int) and multiple > 0, f"its aligned_to is {multiple!r}")
    found, held = list(_holdings(kernel, depth=5)), dict[int, int]()
    for tensor in (item for item in found if isinstance(item, Tensor)):
        held[tensor.data_ptr()] = max(tensor.nbytes, held.get(tensor.data_ptr(), 0))
    total, stated = sum(held.values()), total_bytes(kernel.weight_layout(kernel.spec))
    mismatch = f"it holds {total} bytes after load, and weight_layout says {stated}"
    require(total <= stated + _SMALL_TABLES_BYTES, mismatch)
    if total < stated / 2 or any(isinstance(item, torch.ScriptObject) for item in found):
        return  # The rest is inside a library's own objects, where it cannot be counted.
    require(total >= stated - _SMALL_TABLES_BYTES, mismatch)
    require(
        kernel.repacks or given.data.data_ptr() in held,
        "load made its own copy of the weight, so the kernel must set repacks = True",
    )


def _holdings(value: Any, depth: int) -> Iterator[object]:
    if isinstance(value, Tensor | torch.ScriptObject):
        yield value
    elif depth and not isinstance(value, str | bytes | type | type(torch)):
        if not isinstance(value, Sequence):
            value = (
                value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
            ).values()
        for item in value:
            yield from _holdings(item, depth - 1)
