"""How the reference holds keys and values in each cache type."""

import torch
from torch import Tensor

from northbridge.backend import AttentionSpec, TensorLayout, decode, pack_nibbles, unpack_nibbles

_FP8 = {"fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}


def token_layout(spec: AttentionSpec) -> dict[str, TensorLayout]:
    """The tensors that hold one token's keys, or its values."""
    heads, size = spec.kv_heads, spec.head_size
    if spec.cache_type == "auto":
        return {"data": TensorLayout((heads, size), spec.dtype)}
    if spec.cache_type in _FP8:
        return {"data": TensorLayout((heads, size), "uint8")}
    if spec.cache_type == "int8_per_token_head":
        return {
            "data": TensorLayout((heads, size), "int8"),
            "scale": TensorLayout((heads, 1), "float32"),
        }
    return {
        "data": TensorLayout((heads, (size + 1) // 2), "uint8"),
        "scale": TensorLayout((heads, 1), "float16"),
        "lowest": TensorLayout((heads, 1), "float16"),
    }


def encode_tokens(x: Tensor, spec: AttentionSpec) -> dict[str, Tensor]:
    if spec.cache_type == "auto":
        return {"data": x}
    x = x.float()
    if spec.cache_type in _FP8:
        dtype = _FP8[spec.cache_type]
        limit = torch.finfo(dtype).max
        return {"data": x.clamp(-limit, limit).to(dtype).view(torch.uint8)}
    if spec.cache_type == "int8_per_token_head":
        scale = x.abs().amax(-1, keepdim=True).clamp(min=1e-20) / 127
        return {"data": (x / scale).round().to(torch.int8), "scale": scale}
    limit = torch.finfo(torch.float16).max
    x = x.clamp(-limit, limit)
    lowest = x.amin(-1, keepdim=True).half()
    scale = ((x.amax(-1, keepdim=True) - lowest) / 15).clamp(min=1e-7).half()
    codes = ((x - lowest) / scale).round().clamp(0, 15)
    return {"data": pack_nibbles(codes), "scale": scale, "lowest": lowest}


def decode_tokens(stored: dict[str, Tensor], spec: AttentionSpec) -> Tensor:
    """The stored tokens in float32."""
    if spec.cache_type == "int4_per_token_head":
        codes = unpack_nibbles(stored["data"], spec.head_size)
        return codes.float() * stored["scale"] + stored["lowest"]
    values = decode(stored["data"], spec.cache_type)
    return values * stored["scale"] if "scale" in stored else values
