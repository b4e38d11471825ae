"""Checks of the small ops."""

from typing import Any

import torch

from northbridge.backend import GatedActivationSpec, NormSpec, RotarySpec, torch_dtype
from northbridge_conformance import exact
from northbridge_conformance.bench import Bench, Trial


def check_norm(bench: Bench, kernel_class: Any, spec: NormSpec, **how: Any) -> None:
    kernel = kernel_class(spec, bench.hardware, bench.torch_device)
    dtype = torch_dtype(spec.dtype)

    def check(heads: tuple[int, ...], adds: bool, weighted: bool, biased: bool) -> None:
        def trial_for(tokens: int) -> Trial:
            shape = (tokens, *heads, spec.width)
            # Rows so small that eps counts, so large that a float16 square overflows, and zero.
            sizes = torch.tensor([1, spec.eps**0.5, 300, 0.2, 0])[torch.arange(tokens) % 5]
            sizes = sizes.view(-1, *[1] * (len(shape) - 1))
            x = ((bench.normal(*shape) + 0.5) * sizes).to(dtype)
            residual = (bench.normal(*shape) * sizes).to(dtype) if adds else None
            weight = 0.5 + bench.uniform(spec.width) if weighted else None
            bias = bench.normal(spec.width) if biased else None
            inputs = {"x": x, "residual": residual, "weight": weight, "bias": bias}
            return Trial(inputs, exact.norm(spec, x, residual, weight, bias), ("x", "residual"))

        bench.exercise(kernel, trial_for, **how)

    check((), adds=True, weighted=True, biased=spec.centered)
    check((), adds=False, weighted=True, biased=False)
    check((3,), adds=False, weighted=spec.width % 3 == 0, biased=False)


def check_rotary(bench: Bench, kernel_class: Any, spec: RotarySpec, **how: Any) -> None:
    heads, kv_heads = how.pop("heads", (6, 2))

    def trial_for(tokens: int) -> Trial:
        q, k = (
            bench.normal(tokens, count, spec.head_size).to(torch_dtype(spec.dtype))
            for count in (heads, kv_heads)
        )
        angles = bench.uniform(tokens, spec.rotary_size // 2) * 2 * torch.pi
        # Some rotary types scale both tables, so cos² + sin² need not be 1.
        cos, sin = 1.2 * angles.cos(), 1.2 * angles.sin()
        expected = [exact.rotary(spec, x, cos, sin) for x in (q, k)]
        return Trial({"q": q, "k": k, "cos": cos, "sin": sin}, expected, ("q", "k"))

    bench.exercise(kernel_class(spec, bench.hardware, bench.torch_device), trial_for, **how)


def check_gated_activation(
    bench: Bench, kernel_class: Any, spec: GatedActivationSpec, **how: Any
) -> None:
    def trial_for(tokens: int) -> Trial:
        gate, up = 2 * bench.normal(tokens, spec.width), bench.normal(tokens, spec.width)
        gate[:, ::7] *= 40  # Far enough out to overflow a careless exp.
        gate, up = (t.to(torch_dtype(spec.dtype)) for t in (gate, up))
        expected = exact.gated_activation(gate, up, spec.activation)
        return Trial({"gate": gate, "up": up}, [expected], ("gate", "up"))

    bench.exercise(kernel_class(spec, bench.hardware, bench.torch_device), trial_for, **how)
