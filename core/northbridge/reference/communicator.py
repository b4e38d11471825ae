"""gloo through host memory: the last resort on any device."""

from northbridge.backend import ProcessGroupCommunicator


class HostGloo(ProcessGroupCommunicator):
    name = "gloo"
    devices = ("*",)
    priority = 0
    backend = "gloo"
    through_host = True
