"""Tile sizes for Intel cards. They are known to fit, and have never been timed."""

from northbridge.backend import AttentionSpec, Hardware
from northbridge_triton import AttentionTiles, Matmul, MatmulTiles, Tuning
from northbridge_xpu.cards import TRITON_MATRIX_UNITS


class XpuTuning(Tuning):
    """A thread has few registers, so a tile is spread over more warps than on other cards."""

    def matmul(self, product: Matmul, hardware: Hardware) -> MatmulTiles:
        if TRITON_MATRIX_UNITS not in hardware.features:
            # On the plain units a large dot spills past the card's scratch memory.
            return MatmulTiles(16, 32, 32, warps=16, stages=1, programs_per_unit=4)
        rows = max(16, product.rows * 2 if product.routed else product.rows)
        if rows <= 32:
            return MatmulTiles(rows, 64, 64, warps=8, stages=2, programs_per_unit=4)
        return MatmulTiles(min(rows, 128), 128, 32, warps=16, stages=2)

    def prefill(self, spec: AttentionSpec, hardware: Hardware) -> AttentionTiles:
        if TRITON_MATRIX_UNITS not in hardware.features:
            return self.decode(spec, hardware)
        return AttentionTiles(64 if spec.head_size <= 128 else 32, 32, warps=8, stages=2)

    def decode(self, spec: AttentionSpec, hardware: Hardware) -> AttentionTiles:
        if TRITON_MATRIX_UNITS not in hardware.features:
            return AttentionTiles(16, 16, warps=16, stages=1)
        return AttentionTiles(16, 32 if spec.head_size <= 256 else 16, warps=8, stages=1)
