"""A plugin that puts the XPU plugin's host communicators under the reference kernels.

Starting takes seconds that way, where an emulated card takes minutes.
"""

import ctypes
import os
from dataclasses import replace
from pathlib import Path

from northbridge.backend import Communicator, HostDevice, hookimpl
from northbridge_xpu.communicators import over_tcp
from northbridge_xpu.device import announce_rank
from northbridge_xpu.oneccl import HostOneCcl

API_VERSION = 1


def stale_files():
    """Those that libfabric's shm provider would name after this process."""
    return list(Path("/dev/shm").glob(f"{os.getpid()}:*"))


class OneCclHost(HostDevice):
    name = "oneccl-on-cpu"
    priority = -1

    def probe(self):
        found = super().probe()
        cards = (replace(card, libraries=frozenset({"oneccl"})) for card in found.hardware)
        return replace(found, hardware=tuple(cards))

    def activate(self, local_rank, local_ranks):
        announce_rank(local_rank, local_ranks)
        return super().activate(local_rank, local_ranks)


class Real(HostOneCcl):
    devices = (OneCclHost.name,)


class Planted(Real):
    """Crashes in its first all-reduce whenever old libfabric might."""

    def __init__(self, *arguments):
        self.doomed = os.environ["FI_PROVIDER"] == "shm" and stale_files()
        if not self.doomed:
            super().__init__(*arguments)
        else:
            Communicator.__init__(self, *arguments)

    def all_reduce(self, tensor):
        return ctypes.string_at(0) if self.doomed else super().all_reduce(tensor)


@hookimpl
def register_devices():
    return [OneCclHost()]


@hookimpl
def register_communicators():
    transport = Planted if os.environ.get("PLANT_A_CRASH") else Real
    return [transport, over_tcp(transport)]
