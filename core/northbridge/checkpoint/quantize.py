"""Quantization on load. A scale depends only on its own row or group, never on the ranks."""

from dataclasses import dataclass

import torch
from torch import Tensor

from northbridge.backend import Encoding, InputRounding, PackedWeight, pack_nibbles

_FP8_TYPES = {"fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}
_INT4_GROUP = 32
# The codes onto which a group's largest element is tried. Q4_0 always takes -8.
_INT4_TARGETS = (-8.0, -7.0, -7.5, -8.5, -9.0)


@dataclass(frozen=True)
class OnLoad:
    encoding: Encoding
    input_rounding: InputRounding | None


INT8 = OnLoad(Encoding("int8"), "int8")
_INT4 = OnLoad(Encoding("int4", _INT4_GROUP, "float16"), "int8")
_E4M3 = OnLoad(Encoding("fp8_e4m3"), "fp8")
_E5M2 = OnLoad(Encoding("fp8_e5m2"), None)

QUANTIZATION = {"fp8": _E4M3, "int8": INT8, "int4": _INT4}
LOW_BIT = {"fp8": _E5M2, "fp8_e4m3": _E4M3, "fp8_e5m2": _E5M2, "sym_int8": INT8, "sym_int4": _INT4}


def quantize(matrix: Tensor, encoding: Encoding) -> PackedWeight:
    """Takes whole rows, or for int4 whole groups."""
    values = matrix.float()
    if encoding.element == "int4":
        return _int4(values, encoding)
    fp8 = _FP8_TYPES.get(encoding.element)
    limit = torch.finfo(fp8).max if fp8 else 127
    scales = values.abs().amax(dim=1, keepdim=True) / limit
    codes = (values * _reciprocal(scales)).clamp_(-limit, limit)
    data = codes.to(fp8).view(torch.uint8) if fp8 else codes.round_().to(torch.int8)
    return PackedWeight(encoding, matrix.shape[1], data, scales)


def _reciprocal(scales: Tensor) -> Tensor:
    return scales.reciprocal().nan_to_num_(nan=torch.nan, posinf=0, neginf=0)


def _int4(values: Tensor, encoding: Encoding) -> PackedWeight:
    """Tries a few roundings of each group, and keeps the best with its least-squares scale.

    Each error counts by its element's magnitude. A plain fit clips the largest elements, which
    lowers the squared error but brings a model's predictions no closer.
    """
    rows, columns = values.shape
    groups = torch.nn.functional.pad(values, (0, -columns % _INT4_GROUP)).reshape(-1, _INT4_GROUP)
    # With a group in each column, every operation runs along long rows.
    unit = groups.T.clone(memory_format=torch.contiguous_format)
    lowest, highest = unit.amin(dim=0), unit.amax(dim=0)
    largest = torch.where(highest > -lowest, highest, lowest)
    importance = unit.mul_(_reciprocal(largest)).abs()
    codes, weighted = torch.empty_like(unit), torch.empty_like(unit)
    best_fit, best_scale = torch.zeros_like(largest), torch.zeros_like(largest)
    for target in _INT4_TARGETS:
        torch.mul(unit, target, out=codes).round_().clamp_(-8, 7)
        torch.mul(codes, importance, out=weighted)
        energy = _add_rows(codes.mul_(weighted)).clamp_(min=1)
        overlap = _add_rows(weighted.mul_(unit))
        scale = overlap / energy
        fit = overlap * scale
        best_scale = torch.where(fit > best_fit, scale, best_scale)
        best_fit = torch.maximum(fit, best_fit)
    scales = (best_scale * largest).half()
    codes = (groups * _reciprocal(scales.float())[:, None]).round_().clamp_(-8, 7).add_(8)
    data = pack_nibbles(codes.view(rows, -1)[:, :columns])
    return PackedWeight(encoding, columns, data, scales.view(rows, -1))


def _add_rows(matrix: Tensor) -> Tensor:
    """In place, and in one order whatever the width, which torch's sum does not promise."""
    while (half := len(matrix) // 2) > 0:
        matrix = matrix[:half].add_(matrix[half:])
    return matrix[0]
