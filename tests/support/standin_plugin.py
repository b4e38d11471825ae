"""A plugin with only the strict stand-in device, on which the reference does all the work."""

from northbridge.backend import Hardware, StandInDevice, hookimpl

API_VERSION = 1


@hookimpl
def register_devices():
    return [StandInDevice(Hardware(device="stand-in", card="strict", memory_bytes=16 << 30))]
