"""The right answers: each interface's textbook formula, dense, on the host.

It shares no kernel code with the reference, so the suite can judge the reference too.
"""

import math

import torch
from torch import Tensor

from northbridge.backend import Activation, AttentionSpec, NormSpec, PackedWeight, RotarySpec
from northbridge_conformance.tolerance import Expected

_TILE_ELEMENTS = 1 << 24


def attention(spec: AttentionSpec, q: Tensor, positions: Tensor, k: Tensor, v: Tensor) -> Expected:
    """For queries at `positions` of the sequence whose keys and values are k and v."""
    q, k, v = q.double().unflatten(1, (spec.kv_heads, -1)), k.double(), v.double()
    scores = torch.einsum("qhgd,khd->hgqk", q, k) * spec.scale
    if spec.soft_cap:
        scores = spec.soft_cap * (scores / spec.soft_cap).tanh()
    age = positions[:, None] - torch.arange(len(k))
    shares = scores.masked_fill((age < 0) | (age >= (spec.window or len(k))), -math.inf).softmax(-1)
    size = torch.einsum("hgqk,kh->qhg", shares.square(), v.square().mean(-1)).sqrt()
    values = torch.einsum("hgqk,khd->qhgd", shares, v)
    return Expected(values.flatten(1, 2), size.flatten(1, 2)[..., None])


def linear(x: Tensor, weight: PackedWeight, bias: Tensor | None = None) -> Expected:
    x, step = x.double(), max(1, _TILE_ELEMENTS // weight.columns)
    products, norms = [], []
    for start in range(0, weight.rows, step):
        tile = weight.slice_rows(start, start + step).dequantize().double()
        products.append(x @ tile.T)
        norms.append(tile.norm(dim=1))
    values, size = torch.cat(products, 1), _rms(x) * torch.cat(norms)
    return Expected(values, size) if bias is None else Expected(values + bias, size + bias.abs())


def activate(x: Tensor, activation: Activation) -> Tensor:
    if activation == "silu":
        return x / (1 + torch.exp(-x))
    if activation == "gelu":
        return x * (1 + torch.erf(x / math.sqrt(2))) / 2
    return x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2


def gated_activation(gate: Tensor, up: Tensor, activation: Activation) -> Expected:
    return Expected(activate(gate.double(), activation) * up, up.double().abs() / 4 + 1e-3)


def moe(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    experts: dict[int, list[PackedWeight]],
    activation: Activation,
) -> Expected:
    total = torch.zeros(x.shape, dtype=torch.float64)
    squares = torch.zeros_like(total)
    for expert in ids.unique().tolist():
        gate, up, down = experts[expert]
        tokens = (ids == expert).any(1)
        share = (weights * (ids == expert)).sum(1, keepdim=True)[tokens]
        opened = activate(linear(x[tokens], gate).values, activation)
        output = linear(opened * linear(x[tokens], up).values, down)
        total[tokens] += share * output.values
        squares[tokens] += (share * output.size) ** 2
    return Expected(total, squares.sqrt())


def norm(
    spec: NormSpec, x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None
) -> list[Expected]:
    total = x.double() if residual is None else residual.double() + x.double() * spec.input_scale
    centered = total - total.mean(-1, keepdim=True) if spec.centered else total
    gain = torch.ones(spec.width) if weight is None else weight
    normed = centered / (_rms(centered) ** 2 + spec.eps).sqrt() * gain
    offset = torch.zeros(spec.width) if bias is None else bias
    return [Expected(normed + offset, gain.abs() + offset.abs()), Expected(total, _rms(total))]


def rotary(spec: RotarySpec, x: Tensor, cos: Tensor, sin: Tensor) -> Expected:
    pairs = torch.arange(spec.rotary_size // 2)
    real, imaginary = (
        (2 * pairs, 2 * pairs + 1) if spec.interleaved else (pairs, pairs + len(pairs))
    )
    rotated = x.to(torch.float64, copy=True)
    turn = torch.complex(cos.double(), sin.double())[:, None]
    turned = torch.complex(rotated[..., real], rotated[..., imaginary]) * turn
    rotated[..., real], rotated[..., imaginary] = turned.real, turned.imag
    return Expected(rotated, _rms(rotated))


def _rms(x: Tensor) -> Tensor:
    return x.square().mean(-1, keepdim=True).sqrt()
