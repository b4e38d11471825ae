"""Adds kernels to the reference device, and two devices that cannot be used."""

from northbridge.backend import Hardware, HostDevice, Probe, hookimpl
from northbridge.reference.attention import ReferenceAttention
from northbridge.reference.ops import ReferenceNorm

API_VERSION = 1


class Narrow(ReferenceAttention):
    name, devices, priority = "narrow", ("reference",), 5
    features = frozenset({"dtype:float16", "head_size:128", "cache:auto", "window"})


class NeedsALibrary(ReferenceNorm):
    name, devices, priority = "needy", ("reference",), 5
    libraries = frozenset({"libabsent"})


class Unplugged(HostDevice):
    name = "unplugged"
    cards = {"x1": Hardware(device="unplugged", card="x1", memory_bytes=1 << 30)}  # noqa: RUF012

    def probe(self):
        return Probe(problem="No driver is loaded.", remedy="Run: modprobe unplugged")


class Stillborn(HostDevice):
    name, priority = "stillborn", -1

    def activate(self, local_rank, local_ranks):
        raise RuntimeError("the firmware is too old")


@hookimpl
def register_devices():
    return [Unplugged(), Stillborn()]


@hookimpl
def register_kernels():
    return [Narrow, NeedsALibrary]
