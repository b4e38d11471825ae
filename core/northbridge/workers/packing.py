"""Lays a step's integer arrays end to end, so that one copy takes them all to the device."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_ALIGNMENT = 4
"""In int32 words. Compiled kernels specialize on whether a pointer is a multiple of 16 bytes."""


class Packed:
    def __init__(self, arrays: Sequence[NDArray[Any]]) -> None:
        """Takes int32 and int64 arrays."""
        self._arrays = arrays
        self._starts = [0]
        for array in arrays:
            self._starts.append(self._starts[-1] + aligned(array.nbytes // 4))
        words = np.zeros(self._starts[-1], np.int32)
        for array, start in zip(arrays, self._starts, strict=False):
            words[start : start + array.nbytes // 4] = array.ravel().view(np.int32)
        self.words = torch.from_numpy(words)

    def view(self, index: int, copy: Tensor) -> Tensor:
        """One of the arrays, within a copy of `words`."""
        array, start = self._arrays[index], self._starts[index]
        part = copy[start : start + array.nbytes // 4]
        if array.itemsize == 8:
            part = part.view(torch.int64)
        return part if array.ndim == 1 else part.view(array.shape)

    def views(self, copy: Tensor) -> list[Tensor]:
        return [self.view(index, copy) for index in range(len(self._arrays))]


def aligned(words: int) -> int:
    return -(-words // _ALIGNMENT) * _ALIGNMENT
