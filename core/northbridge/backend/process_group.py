"""A communicator on torch.distributed, to which a vendor names its backend."""

from typing import ClassVar

from northbridge.backend.communicator import Communicator

__all__ = ["ProcessGroupCommunicator"]


class ProcessGroupCommunicator(Communicator):
    backend: ClassVar[str]
