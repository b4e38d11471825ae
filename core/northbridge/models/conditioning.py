"""Reshapes queries and keys so that a quantized cache loses less of the scores.

Kernels only round. Each change here leaves exact attention as it was, so it serves every backend.
"""

import functools
import math

import torch
from torch import Tensor

from northbridge.backend import torch_dtype
from northbridge.models.blueprint import AttentionPart
from northbridge.models.loader import Loader

# An offset is removed from the pairs that turn by less than a radian in this many positions.
_HORIZON = 2048
# Ordinary keys have elements of about 1. An offset beyond this takes most of a type's precision.
_HARMFUL_OFFSET = {
    "int8_per_token_head": 256.0,
    "fp8_e4m3": 64.0,
    "fp8_e5m2": 32.0,
    "int4_per_token_head": 24.0,
}


class Conditioner:
    def __init__(self, part: AttentionPart, loader: Loader, context: int) -> None:
        spec = part.choice.spec
        self.balance = _balance(part, loader)
        """Multiplies the queries' norm weight and divides the keys'."""
        self.offset: Tensor | None = None
        self.harmful_offset = 0.0
        """The largest key offset that remains, if it is large enough to matter."""
        dtype = torch_dtype(spec.dtype)
        keys = [matrix for linear in part.qkv for matrix in linear.matrices][1]
        if keys.bias and part.k_norm is None:
            bias = loader.bias(keys, len(keys.rows)).cpu().float().view(-1, spec.head_size)
            offset, remaining = _split_bias(bias, part, context)
            self.offset = offset.to(dtype).to(loader.device)
            if remaining > _HARMFUL_OFFSET[spec.cache_type]:
                self.harmful_offset = remaining
        self.mixing = _mixing(spec.head_size, dtype, loader.device)

    def __call__(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        if self.offset is not None:
            # This shifts all of a query's scores alike, which softmax ignores.
            k = k - self.offset
        return q @ self.mixing, k @ self.mixing


@functools.cache
def _mixing(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """An orthogonal matrix that spreads a head's few large elements over all of them."""
    hadamard = torch.ones(1, 1)
    while size % (2 * len(hadamard)) == 0:
        hadamard = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), hadamard)
    # A Hartley transform covers the odd factor of sizes such as 80 and 96.
    odd = torch.arange(size // len(hadamard))
    angles = 2 * math.pi / len(odd) * odd[:, None] * odd
    signs = torch.randint(2, (size, 1), generator=torch.Generator().manual_seed(0)) * 2 - 1
    matrix = signs * torch.kron(angles.cos() + angles.sin(), hadamard) / math.sqrt(size)
    return matrix.to(dtype).to(device)


def _pairs(part: AttentionPart) -> tuple[Tensor, Tensor]:
    """For each of a head's dimensions: the one that it turns with, and their radians a position."""
    size = part.choice.spec.head_size
    partners, speeds = torch.arange(size), torch.zeros(size)
    if part.rope and part.rotary:
        pair = torch.arange(len(part.rope.frequencies))
        interleaved = part.rotary.spec.interleaved
        first, second = (2 * pair, 2 * pair + 1) if interleaved else (pair, pair + len(pair))
        partners[first], partners[second] = second, first
        speeds[first] = speeds[second] = torch.tensor(part.rope.frequencies)
    return partners, speeds


def _split_bias(bias: Tensor, part: AttentionPart, context: int) -> tuple[Tensor, float]:
    """The part of a key bias that stays put as keys rotate, and the size of the largest rest."""
    partners, speeds = _pairs(part)
    if part.rope:
        bias[:, : 2 * len(part.rope.frequencies)] *= part.rope.magnitude
    still = speeds * min(context, _HORIZON) < 1
    if part.choice.spec.soft_cap:
        still[:] = False
    lengths = torch.where(speeds > 0, torch.hypot(bias, bias[:, partners]), bias.abs())
    drift = 2 * torch.sin((speeds * context).clamp(max=math.pi) / 2)
    return bias * still, float((lengths * torch.where(still, drift, 1)).max())


def _balance(part: AttentionPart, loader: Loader) -> Tensor | float:
    """Moves large factors out of the keys' norm weight and into the queries', which stay exact."""
    if not (part.q_norm and part.k_norm):
        return 1.0
    partners, _ = _pairs(part)
    weights = [loader.norm_weight(norm) for norm in (part.q_norm, part.k_norm)]
    q, k = (torch.hypot(w.cpu(), w.cpu()[partners]).clamp(min=1e-3) for w in weights)
    return (k / q).sqrt().to(weights[0].device)
