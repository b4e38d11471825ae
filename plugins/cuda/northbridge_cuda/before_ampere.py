"""The kernels for the T4 and the V100, whose tensor cores torch reaches and Triton does not."""

from typing import Any, ClassVar

from northbridge.backend import Hardware, Kernel
from northbridge_cuda.cards import PLAIN_DOTS
from northbridge_cuda.tuning import CudaTuning
from northbridge_triton import ExpandingLinear, SdpaAttention, SdpaEncoderAttention, Tuning


class BeforeAmpere(Kernel[Any]):
    devices = ("cuda",)
    tuning: ClassVar[Tuning] = CudaTuning()

    @classmethod
    def is_for(cls, hardware: Hardware) -> bool:
        return PLAIN_DOTS in hardware.features


class Sdpa(BeforeAmpere, SdpaAttention):
    pass


class EncoderSdpa(BeforeAmpere, SdpaEncoderAttention):
    pass


class ExpandingCublas(BeforeAmpere, ExpandingLinear):
    name = "triton_cublas"
