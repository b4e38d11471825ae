"""NVIDIA GPUs: the Triton kernels, cuBLAS, NCCL and CUDA graphs."""

from typing import Any

from northbridge.backend import Communicator, Device, Kernel, ProcessGroupCommunicator, hookimpl
from northbridge_cuda.device import Cuda
from northbridge_cuda.tuning import CudaTuning
from northbridge_triton import BlasLinear, Fp8Linear, triton_kernels

API_VERSION = 1


class Cublas(BlasLinear):
    name = "cublas"
    devices = ("cuda",)


class CublasFp8(Fp8Linear):
    name = "cublas_fp8"
    tuning = CudaTuning()
    devices = ("cuda",)


class Nccl(ProcessGroupCommunicator):
    name = "nccl"
    devices = ("cuda",)
    priority = 10
    libraries = frozenset({"nccl"})
    capturable = True
    backend = "nccl"


@hookimpl
def register_devices() -> list[Device]:
    return [Cuda()]


@hookimpl
def register_kernels() -> list[type[Kernel[Any]]]:
    return [Cublas, CublasFp8, *triton_kernels("cuda", CudaTuning())]


@hookimpl
def register_communicators() -> list[type[Communicator]]:
    return [Nccl]
