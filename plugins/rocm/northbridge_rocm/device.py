"""AMD cards. torch's ROCm build calls them "cuda"; `torch.version.hip` tells the two apart."""

from typing import Any

from northbridge.backend import Hardware
from northbridge_rocm.cards import CARDS, describe
from northbridge_triton import GraphGpu


class Rocm(GraphGpu):
    name = "rocm"
    cards = CARDS
    visible_devices_variable = "HIP_VISIBLE_DEVICES"
    runtime = "hip"
    pci_vendor = 0x1002
    driver_file = "/dev/kfd"
    torch_remedy = (
        "Install a ROCm build: pip uninstall -y torch && "
        "pip install torch --index-url https://download.pytorch.org/whl/rocm7.2"
    )
    driver_remedy = (
        "Install the amdgpu driver, join the render group, and check with rocminfo. "
        "A container also needs --device /dev/kfd --device /dev/dri."
    )

    def describe(self, properties: Any, libraries: frozenset[str]) -> Hardware:
        arch = properties.gcnArchName.partition(":")[0]
        memory, units = properties.total_memory, properties.multi_processor_count
        return describe(properties.name, arch, memory, units, libraries)
