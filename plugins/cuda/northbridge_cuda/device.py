"""NVIDIA cards, as torch's CUDA build sees them."""

from typing import Any

from northbridge.backend import Hardware
from northbridge_cuda.cards import CARDS, describe
from northbridge_triton import GraphGpu


class Cuda(GraphGpu):
    name = "cuda"
    cards = CARDS
    visible_devices_variable = "CUDA_VISIBLE_DEVICES"
    runtime = "cuda"
    pci_vendor = 0x10DE
    driver_file = "/dev/nvidiactl"
    torch_remedy = "Install a CUDA build: pip uninstall -y torch && pip install torch"
    driver_remedy = (
        "Install an NVIDIA driver as new as torch's CUDA, and check it with nvidia-smi. "
        "A container also needs --gpus all."
    )

    def describe(self, properties: Any, libraries: frozenset[str]) -> Hardware:
        capability = properties.major * 10 + properties.minor
        memory, units = properties.total_memory, properties.multi_processor_count
        return describe(properties.name, capability, memory, units, libraries)
