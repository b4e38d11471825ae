"""What all Triton kernels share."""

from collections.abc import Set
from typing import ClassVar

from northbridge_triton.tuning import Tuning

DTYPES = frozenset({"dtype:bfloat16", "dtype:float16", "dtype:float32"})
ACTIVATIONS = frozenset({"activation:silu", "activation:gelu", "activation:gelu_tanh"})


class Portable:
    name: ClassVar[str] = "triton"
    priority: ClassVar[int] = 10
    libraries: ClassVar[Set[str]] = frozenset({"triton"})
    capturable: ClassVar[bool] = True
    tuning: ClassVar[Tuning] = Tuning()
