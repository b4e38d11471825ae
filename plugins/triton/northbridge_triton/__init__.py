"""Portable GPU kernels: a library for device plugins, with no device of its own."""

from typing import Any

from northbridge.backend import Kernel
from northbridge_triton.attention import TritonAttention
from northbridge_triton.gpu import GraphGpu, TorchGpu, pci_cards, triton_problem
from northbridge_triton.matmul import TritonLinear, TritonMoE
from northbridge_triton.ops import TritonGatedActivation, TritonNorm, TritonRotary
from northbridge_triton.torch_matmul import BlasLinear, Fp8Linear
from northbridge_triton.tuning import AttentionTiles, Matmul, MatmulTiles, Tuning

__all__ = [
    "AttentionTiles",
    "BlasLinear",
    "Fp8Linear",
    "GraphGpu",
    "Matmul",
    "MatmulTiles",
    "TorchGpu",
    "Tuning",
    "pci_cards",
    "triton_kernels",
    "triton_problem",
]


def triton_kernels(device: str, tuning: Tuning) -> list[type[Kernel[Any]]]:
    """Every Triton kernel, bound to one device and its tile sizes."""
    kernels = (
        TritonAttention,
        TritonLinear,
        TritonMoE,
        TritonNorm,
        TritonRotary,
        TritonGatedActivation,
    )
    bound = {"devices": (device,), "tuning": tuning, "__module__": __name__}
    return [type(kernel.__name__, (kernel,), bound) for kernel in kernels]
