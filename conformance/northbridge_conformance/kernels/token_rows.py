"""An input with a row for each token, whose cost to the host does not grow with a step's size."""

import torch
from torch import Tensor

from northbridge.backend import TensorLayout, ceil_div
from northbridge_conformance.harness.buffers import Buffers


class TokenRows:
    """`count` rows on the device. Given fewer, it repeats them, and then leaves no gaps."""

    def __init__(self, buffers: Buffers, name: str, rows: Tensor, count: int, gap: int) -> None:
        self._buffers = buffers
        if len(rows) == count:
            self.on_device = buffers.place(name, rows, gap)
        else:
            layout = TensorLayout.of(rows[0]).stacked(count)
            self.on_device = buffers.allocate(name, layout, poisoned=False)
        self.refill(rows)

    def refill(self, rows: Tensor) -> None:
        self._rows = rows
        if self._buffers.holds_input(self.on_device):
            self._buffers.refill(self.on_device, rows)
        else:
            fill_with_copies(self.on_device, rows)

    def __getitem__(self, tokens: Tensor) -> Tensor:
        """On the host."""
        return self._rows[tokens % len(self._rows)]


def fill_with_copies(target: Tensor, rows: Tensor) -> None:
    rows = rows.to(target.device)
    for part in target.split(len(rows)):
        part.copy_(rows[: len(part)])


def spread_over(count: int, most: int) -> Tensor:
    """Up to `most` of `count` indices, with the last. An odd stride meets every row of a tile."""
    return torch.arange(count - 1, -1, -(ceil_div(count, most) | 1)).flip(0)


def rows_on_host(tensor: Tensor, rows: Tensor) -> Tensor:
    return tensor.index_select(0, rows.to(tensor.device)).cpu()
