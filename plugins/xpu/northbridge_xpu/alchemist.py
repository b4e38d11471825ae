"""What the kernels for the A770's generation share."""

from collections.abc import Iterator
from typing import ClassVar

from northbridge.backend import Hardware
from northbridge_triton import Tuning
from northbridge_xpu.cards import TRITON_MATRIX_UNITS
from northbridge_xpu.tuning import XpuTuning


class Alchemist:
    """Decodes in Triton, where reading memory is the work, and prefills with torch's kernels.

    Those reach the matrix units of these cards, and Triton's `dot` does not.
    """

    devices: ClassVar[tuple[str, ...]] = ("xpu",)
    priority: ClassVar[int] = 15
    tuning: ClassVar[Tuning] = XpuTuning()


def reasons_against_card(hardware: Hardware) -> Iterator[str]:
    if TRITON_MATRIX_UNITS in hardware.features:
        yield "is for cards whose matrix units Triton cannot use"
