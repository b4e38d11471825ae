"""What the GPU devices share: torch's accelerator modules all have the same shape."""

import importlib.util
import os
import shutil
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from northbridge.backend import Device, Hardware, Memory, NorthbridgeError

_GPU_CLASSES = ("0x03", "0x12")


def pci_cards(vendor: int) -> int:
    """How many display controllers and accelerators of this vendor are on the PCI bus."""
    return sum(
        int((entry / "vendor").read_text(), 16) == vendor
        and (entry / "class").read_text().startswith(_GPU_CLASSES)
        for entry in Path("/sys/bus/pci/devices").glob("*")
    )


def triton_problem() -> str:
    """Why Triton's kernels cannot be used, if they cannot. It imports no Triton."""
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed. Reinstall your vendor's build of torch, which brings it."
    if not any(shutil.which(name) for name in (os.environ.get("CC", "cc"), "gcc", "clang")):
        return "Triton builds its launchers with a C compiler, and there is none. Install gcc."
    return ""


class TorchGpu(Device):
    """A device behind `torch.<torch_name>`. A subclass adds its name, its cards and `probe`."""

    torch_name: str
    priority = 10
    compiles = True

    @property
    def module(self) -> Any:
        return getattr(torch, self.torch_name)

    def activate(self, local_rank: int, local_ranks: int) -> torch.device:
        visible = self.module.device_count()
        if local_rank >= visible:
            raise NorthbridgeError(
                f"{local_ranks} ranks need a card each, and {self.name} sees {visible}.",
                f"Use fewer ranks, or list more cards in {self.visible_devices_variable}.",
            )
        self.module.set_device(local_rank)
        return torch.device(self.torch_name, local_rank)

    def memory(self) -> Memory:
        module = self.module
        module.synchronize()
        module.empty_cache()
        free, total = module.mem_get_info()
        report = Memory(total, free, module.memory_allocated(), module.max_memory_allocated())
        module.reset_peak_memory_stats()
        return report

    def synchronize(self) -> None:
        self.module.synchronize()

    def emulator(self, hardware: Hardware) -> Device:
        from northbridge_triton.emulation import Emulator

        return Emulator(self, hardware)


class GraphGpu(TorchGpu):
    """A device that torch calls "cuda", with its graphs: CUDA's, or HIP's on a ROCm build."""

    torch_name = "cuda"
    captures = True

    def __init__(self) -> None:
        self._graphs: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()

    def capture(self, step: Callable[[], None]) -> Callable[[], None]:
        graph = torch.cuda.CUDAGraph()
        # Replays never overlap, so all graphs take their temporaries from one pool. The pool
        # lasts only as long as a graph that uses it.
        pool = next((other.pool() for other in self._graphs), None)
        # A process group's watchdog thread may query events meanwhile.
        with torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):
            step()
        self._graphs.add(graph)
        return graph.replay
