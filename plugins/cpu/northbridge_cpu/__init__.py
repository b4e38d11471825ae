"""The CPU plugin: vector kernels in C++ and a shared-memory communicator."""

from typing import Any

from northbridge.backend import Communicator, Device, Kernel, hookimpl
from northbridge_cpu.adapters import CpuAdapter
from northbridge_cpu.attention import CpuAttention, CpuEncoderAttention
from northbridge_cpu.communicator import SharedMemory
from northbridge_cpu.device import CpuDevice
from northbridge_cpu.latent import CpuIndexer, CpuLatentAttention
from northbridge_cpu.linear import CpuLinear, CpuMoE
from northbridge_cpu.ops import CpuGatedActivation, CpuNorm, CpuRotary
from northbridge_cpu.recurrent import CpuConvolution, CpuDeltaNet, CpuStateSpace
from northbridge_cpu.routing import CpuRouting
from northbridge_cpu.sampling import CpuSampling

API_VERSION = 1


@hookimpl
def register_devices() -> list[Device]:
    return [CpuDevice()]


@hookimpl
def register_kernels() -> list[type[Kernel[Any]]]:
    return [
        CpuAttention,
        CpuLinear,
        CpuMoE,
        CpuNorm,
        CpuRotary,
        CpuGatedActivation,
        CpuRouting,
        CpuSampling,
        CpuConvolution,
        CpuDeltaNet,
        CpuStateSpace,
        CpuLatentAttention,
        CpuIndexer,
        CpuEncoderAttention,
        CpuAdapter,
    ]


@hookimpl
def register_communicators() -> list[type[Communicator]]:
    return [SharedMemory]
