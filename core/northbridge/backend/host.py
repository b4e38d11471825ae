"""The machine's own memory and cores, within this process's cgroup and affinity limits."""

import os

import psutil
import torch

from northbridge.backend.device import Device
from northbridge.backend.hardware import Hardware, Memory, Probe


class HostDevice(Device):
    """A device whose tensors live in host memory. A subclass needs only a name."""

    def probe(self) -> Probe:
        hardware = Hardware(
            device=self.name,
            card="host",
            memory_bytes=self.memory().total,
            compute_units=_cores(),
            uses_host_memory=True,
        )
        return Probe((hardware,))

    def activate(self, local_rank: int, local_ranks: int) -> torch.device:
        torch.set_num_threads(max(1, _cores() // local_ranks))
        return torch.device("cpu")

    def memory(self) -> Memory:
        machine = psutil.virtual_memory()
        used = psutil.Process().memory_info().rss
        return Memory(machine.total, machine.available, used, used)


def _cores() -> int:
    return len(os.sched_getaffinity(0))
