"""The kernels for the A770's generation, whose matrix units torch reaches and Triton does not."""

from typing import Any, ClassVar

from northbridge.backend import Hardware, Kernel
from northbridge_triton import (
    ExpandingLinear,
    ExpandingMoE,
    SdpaAttention,
    SdpaEncoderAttention,
    Tuning,
)
from northbridge_xpu.cards import TRITON_MATRIX_UNITS
from northbridge_xpu.tuning import XpuTuning


class Alchemist(Kernel[Any]):
    devices = ("xpu",)
    tuning: ClassVar[Tuning] = XpuTuning()

    @classmethod
    def is_for(cls, hardware: Hardware) -> bool:
        return TRITON_MATRIX_UNITS not in hardware.features


class AlchemistAttention(Alchemist, SdpaAttention):
    pass


class AlchemistEncoderAttention(Alchemist, SdpaEncoderAttention):
    pass


class OneDnnLinear(Alchemist, ExpandingLinear):
    name = "triton_onednn"


class OneDnnMoE(Alchemist, ExpandingMoE):
    name = "triton_onednn"
