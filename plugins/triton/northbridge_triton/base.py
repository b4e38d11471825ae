"""What all Triton kernels share."""

from collections.abc import Set
from typing import ClassVar

from northbridge.backend import Hardware
from northbridge_triton.tuning import Tuning

DTYPES = frozenset({"dtype:bfloat16", "dtype:float16", "dtype:float32"})
ACTIVATIONS = frozenset({"activation:silu", "activation:gelu", "activation:gelu_tanh"})
VECTOR_ELEMENTS = 8
"""The 16-bit values in a thread's widest load."""
FLUSHES_BFLOAT16 = "flushes_bfloat16"
"""The feature of cards on which a product reads a subnormal bfloat16 as zero."""


def unpacking(hardware: Hardware) -> dict[str, bool]:
    """What a program that unpacks codes must be told about this card, if anything."""
    return {"VIA_FLOAT16": True} if FLUSHES_BFLOAT16 in hardware.features else {}


class Portable:
    name: ClassVar[str] = "triton"
    priority: ClassVar[int] = 10
    libraries: ClassVar[Set[str]] = frozenset({"triton"})
    capturable: ClassVar[bool] = True
    tuning: ClassVar[Tuning] = Tuning()
