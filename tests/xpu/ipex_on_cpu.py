"""A plugin that puts the XPU plugin's IPEX kernels on the CPU, for IPEX's CPU build to run."""

from dataclasses import replace

from northbridge.backend import HostDevice, hookimpl
from northbridge_xpu.ipex import IPEX_KERNELS

API_VERSION = 1


class IpexCpuBuild(HostDevice):
    name = "ipex-cpu-build"
    priority = -1

    def probe(self):
        found = super().probe()
        cards = (replace(card, libraries=frozenset({"ipex"})) for card in found.hardware)
        return replace(found, hardware=tuple(cards))


@hookimpl
def register_devices():
    return [IpexCpuBuild()]


@hookimpl
def register_kernels():
    moved = {"devices": (IpexCpuBuild.name,), "__module__": __name__}
    return [type(kernel.__name__, (kernel,), moved) for kernel in IPEX_KERNELS]
