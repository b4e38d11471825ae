"""Collectives through shared memory, for the ranks of one machine.

The memory is an anonymous file, which the other ranks open through /proc. It has no name to
clean up, and goes when the last rank does, however that happens.
"""

import contextlib
import ctypes
import mmap
import os
import secrets
import sys
from collections.abc import Iterable, Sequence
from datetime import timedelta

import torch
from torch import Tensor

from northbridge.backend import (
    Communicator,
    CommunicatorSpec,
    Hardware,
    NorthbridgeError,
    Rendezvous,
)
from northbridge_cpu import native
from northbridge_cpu.base import Compiled
from northbridge_cpu.native import NUMBERS, Op

_KEY = "shared-memory"


class SharedMemory(Compiled, Communicator):
    name = "shm"

    @classmethod
    def check(cls, spec: CommunicatorSpec, hardware: Hardware) -> Iterable[str]:
        if not spec.one_machine:
            yield "works only within one machine"
        if sys.platform != "linux":
            yield "needs Linux"

    def __init__(self, spec: CommunicatorSpec, meeting: Rendezvous, device: torch.device) -> None:
        super().__init__(spec, meeting, device)
        self._row_bytes: dict[tuple[int, ...], ctypes.Array[ctypes.c_int64]] = {}
        size_for = native.library().nb_exchange_bytes
        size_for.restype, size_for.argtypes = ctypes.c_int64, [ctypes.c_int64]
        size = size_for(spec.ranks)
        with contextlib.ExitStack() as resources:
            file = _create(meeting, size) if self.rank == 0 else _find(meeting)
            resources.callback(os.close, file)
            memory = resources.enter_context(mmap.mmap(file, size))
            address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
            place = (address, file, self.rank, spec.ranks)
            native.call(Op.JOIN, *place, round(meeting.open_timeout * 1e6))
            self._group: tuple[int, ...] | None = (*place, round(meeting.timeout * 1e6))
            self._resources = resources.pop_all()

    def all_reduce(self, tensor: Tensor) -> Tensor:
        dtype = NUMBERS[str(tensor.dtype).removeprefix("torch.")]
        self._call(Op.ALL_REDUCE, tensor.data_ptr(), tensor.numel(), dtype)
        return tensor

    def all_gather(self, part: Tensor, widths: Sequence[int]) -> Tensor:
        out = native.empty((*part.shape[:-1], sum(widths)), part.dtype)
        sizes = tuple(width * part.itemsize for width in widths)
        # Kept, because a captured step holds its address.
        row_bytes = self._row_bytes.setdefault(sizes, (ctypes.c_int64 * len(sizes))(*sizes))
        rows = part.shape[:-1].numel()
        self._call(
            Op.ALL_GATHER, part.data_ptr(), out.data_ptr(), rows, ctypes.addressof(row_bytes)
        )
        return out

    def send(self, tensor: Tensor, peer: int) -> None:
        self._call(Op.SEND, tensor.data_ptr(), tensor.nbytes, self._checked(peer))

    def receive(self, tensor: Tensor, peer: int) -> None:
        self._call(Op.RECEIVE, tensor.data_ptr(), tensor.nbytes, self._checked(peer))

    def close(self) -> None:
        self._group = None
        self._resources.close()

    def _checked(self, peer: int) -> int:
        if peer == self.rank or not 0 <= peer < self.spec.ranks:
            raise ValueError(f"rank {self.rank} of {self.spec.ranks} has no peer {peer}")
        return peer

    def _call(self, op: Op, *words: int) -> None:
        if self._group is None:
            raise RuntimeError("this communicator is closed")
        native.call(op, *self._group, *words)


def _create(meeting: Rendezvous, size: int) -> int:
    name = f"northbridge-{secrets.token_hex(8)}"
    file = os.memfd_create(name)
    os.fchmod(file, 0o600)
    os.ftruncate(file, size)
    meeting.store.set(_KEY, f"/proc/{os.getpid()}/fd/{file} {name}")
    return file


def _find(meeting: Rendezvous) -> int:
    meeting.store.wait([_KEY], timedelta(seconds=meeting.open_timeout))
    path, name = meeting.store.get(_KEY).decode().split()
    # In another PID namespace the same path is some other process's file.
    with contextlib.suppress(OSError):
        if name in os.readlink(path):
            return os.open(path, os.O_RDWR)
    raise NorthbridgeError(
        f"Rank {meeting.rank} cannot open rank 0's shared memory at {path}.",
        "Run the ranks as one user in one container, or pass --communicator-backend gloo.",
    )
