"""Integers packed into 32-bit words, the earlier in the low bits."""

import torch
from torch import Tensor

from northbridge.backend import StoredTensor, unpack_nibbles


def words(count: int, bits: int) -> int:
    return -(-count * bits // 32)


def word_slice(part: slice, bits: int) -> slice:
    return slice(words(part.start, bits), words(part.stop, bits))


def length(part: slice) -> int:
    return part.stop - part.start


def as_bytes(packed: Tensor, count: int, bits: int) -> Tensor:
    """The bytes that hold each row's first `count` elements."""
    flat = packed.contiguous().flatten().view(torch.uint8)
    return flat.view(len(packed), -1)[:, : -(-count * bits // 8)]


def unpack(packed: Tensor, count: int, bits: int) -> Tensor:
    """Each row's first `count` elements, unsigned."""
    content = as_bytes(packed, count, bits)
    return unpack_nibbles(content, count) if bits == 4 else content


def canonical(unsigned: Tensor, bits: int) -> Tensor:
    """Stored elements are unsigned. Ours are too at 4 bits, and signed at 8."""
    return unsigned if bits == 4 else (unsigned ^ 0x80).view(torch.int8)


def group_index(stored: StoredTensor, columns: slice, groups: int) -> Tensor:
    index = stored[columns].int()
    if index.min() < 0 or index.max() >= groups:
        raise ValueError(f"its g_idx names a group outside 0 to {groups - 1}")
    return index
