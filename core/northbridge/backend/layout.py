"""A tensor's shape and dtype, from which both its bytes and its allocation follow."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch


def torch_dtype(name: str) -> torch.dtype:
    dtype = getattr(torch, name, None)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"{name!r} is not the name of a torch dtype")
    return dtype


@dataclass(frozen=True)
class TensorLayout:
    shape: tuple[int, ...]
    dtype: str
    """A torch dtype's name, such as "uint8"."""

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "TensorLayout":
        return cls(tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."))

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * torch_dtype(self.dtype).itemsize

    def stacked(self, count: int) -> "TensorLayout":
        return TensorLayout((count, *self.shape), self.dtype)

    def empty(self, device: torch.device) -> torch.Tensor:
        return torch.empty(self.shape, dtype=torch_dtype(self.dtype), device=device)


def total_bytes(layouts: Mapping[str, TensorLayout]) -> int:
    return sum(layout.bytes for layout in layouts.values())
