"""Linear layers on the vendor's BLAS, which torch calls."""

from collections.abc import Iterable, Set
from typing import ClassVar

import torch
from torch import Tensor

from northbridge.backend import Hardware, LinearKernel, LinearSpec, PackedWeight, TensorLayout
from northbridge_triton.base import DTYPES
from northbridge_triton.launching import launch, power_of_two
from northbridge_triton.matmul import linear, linear_workspace
from northbridge_triton.ops import WIDEST_ROW, warps_for
from northbridge_triton.tuning import Tuning

# Up to here reading the weights is all the work, and Triton does that faster, on unrounded inputs.
_FEW_TOKENS = 64


class BlasLinear(LinearKernel):
    priority = 20
    features = DTYPES | {"weights:dense", "bias"}
    capturable = True
    aligned_to = 16

    def run(self, x: Tensor) -> Tensor:
        return torch.nn.functional.linear(x, self.weight.data, self.bias)


class Fp8Linear(LinearKernel):
    """fp8 weights times inputs rounded to fp8, on cards with the feature "fp8" or "fp8_fnuz"."""

    priority = 20
    # torch scales by rows only into bfloat16.
    features = frozenset(
        {"dtype:bfloat16", "weights:fp8_e4m3", "inputs:fp8", "bias"}
        | {"scales:float32", "scales:float16", "scales:bfloat16"}
    )
    libraries: ClassVar[Set[str]] = frozenset({"triton"})
    capturable = True
    aligned_to = 16
    tuning: ClassVar[Tuning] = Tuning()

    @classmethod
    def check(cls, spec: LinearSpec, hardware: Hardware) -> Iterable[str]:
        if not hardware.features & {"fp8", "fp8_fnuz"}:
            yield f"{hardware.arch} has no fp8 matrix units"
        if spec.input_rounding != "fp8":
            yield "the inputs may not be rounded to fp8"
        if spec.inputs % 16 or spec.outputs % 16:
            yield f"{spec.outputs} x {spec.inputs} is not in multiples of 16"
        if spec.inputs > WIDEST_ROW:
            yield f"{spec.inputs} inputs are over {WIDEST_ROW}"

    @classmethod
    def weight_layout(cls, spec: LinearSpec) -> dict[str, TensorLayout]:
        return super().weight_layout(spec) | {"scales": TensorLayout((1, spec.outputs), "float32")}

    @classmethod
    def workspace_bytes(cls, spec: LinearSpec, hardware: Hardware, tokens: int) -> int:
        few = linear_workspace(spec, cls.tuning, hardware, min(tokens, _FEW_TOKENS))
        return max(few, tokens * (spec.inputs + 4))

    def load(self, weight: PackedWeight, bias: Tensor | None) -> None:
        self.fnuz = "fp8_fnuz" in self.hardware.features
        self.fp8 = torch.float8_e4m3fnuz if self.fnuz else torch.float8_e4m3fn
        codes, scales = weight.data, weight.tensors["scales"].float()
        if self.fnuz:
            # The same bits mean half as much there, and negative zero's are NaN.
            codes, scales = codes.masked_fill(codes == 0x80, 0), scales * 2
        self.codes, self.scales, self.bias = codes.view(self.fp8), scales.view(1, -1), bias

    def run(self, x: Tensor) -> Tensor:
        if len(x) <= _FEW_TOKENS:
            weights = {"data": self.codes[None], "scales": self.scales}
            return linear(x, weights, self.bias, self.spec, self.tuning, self.hardware)
        codes = x.new_empty(x.shape, dtype=torch.uint8)
        scales = x.new_empty((len(x), 1), dtype=torch.float32)
        block = power_of_two(self.spec.inputs)
        launch(
            "ops.round_to_fp8",
            (len(x),),
            x=x,
            codes=codes,
            scales=scales,
            stride=x.stride(0),
            WIDTH=self.spec.inputs,
            BIAS=8 if self.fnuz else 7,
            LIMIT=torch.finfo(self.fp8).max,
            BLOCK=block,
            num_warps=warps_for(block),
        )
        return torch._scaled_mm(
            codes.view(self.fp8), self.codes.T, scales, self.scales, self.bias, out_dtype=x.dtype
        )
