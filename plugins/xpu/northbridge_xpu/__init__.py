"""Intel GPUs: the Triton kernels, oneDNN through torch, oneCCL and, where installed, IPEX."""

from typing import Any

from northbridge.backend import Communicator, Device, Kernel, ProcessGroupCommunicator, hookimpl
from northbridge_triton import BlasLinear, triton_kernels
from northbridge_xpu.device import Xpu
from northbridge_xpu.tuning import XpuTuning

API_VERSION = 1


class OneDnn(BlasLinear):
    name = "onednn"
    devices = ("xpu",)


class Xccl(ProcessGroupCommunicator):
    name = "xccl"
    devices = ("xpu",)
    priority = 10
    libraries = frozenset({"xccl"})
    backend = "xccl"


@hookimpl
def register_devices() -> list[Device]:
    return [Xpu()]


@hookimpl
def register_kernels() -> list[type[Kernel[Any]]]:
    return [OneDnn, *triton_kernels("xpu", XpuTuning())]


@hookimpl
def register_communicators() -> list[type[Communicator]]:
    return [Xccl]
