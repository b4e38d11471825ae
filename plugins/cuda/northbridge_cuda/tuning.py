"""Tile sizes for NVIDIA cards, timed on Hopper. Elsewhere they are only known to fit."""

from northbridge.backend import AttentionSpec, Hardware
from northbridge_triton import AttentionTiles, Matmul, MatmulTiles, Tuning


class CudaTuning(Tuning):
    def matmul(self, product: Matmul, hardware: Hardware) -> MatmulTiles:
        four_bit = product.encoding.four_bit
        # Some experts get well over their share, and a second tile reads the weights again.
        rows = max(16, product.rows * 2 if product.routed else product.rows)
        if rows <= 32 and four_bit and not product.routed:
            return MatmulTiles(rows, 128, 128, warps=4, stages=4, programs_per_unit=6)
        if rows <= 32:
            return MatmulTiles(rows, 64, 128, warps=4, stages=4, programs_per_unit=3)
        if rows == 64:
            return MatmulTiles(64, 128, 64, warps=4, stages=4, programs_per_unit=2)
        if hardware.arch == "sm90" and four_bit and rows >= 1024:
            return MatmulTiles(128, 256, 64, warps=8, stages=4, programs_per_unit=1)
        if hardware.arch == "sm90" and four_bit:
            return MatmulTiles(128, 128, 64, warps=4, stages=4, programs_per_unit=2)
        return MatmulTiles(128, 128, 64, warps=8, stages=3, programs_per_unit=2)

    def prefill(self, spec: AttentionSpec, hardware: Hardware) -> AttentionTiles:
        if spec.head_size <= 128:
            return AttentionTiles(128, 64, warps=8, stages=3)
        if spec.head_size <= 256:
            return AttentionTiles(128, 64, warps=8, stages=2)
        return AttentionTiles(64, 32, warps=8, stages=2)

    def decode(self, spec: AttentionSpec, hardware: Hardware) -> AttentionTiles:
        if spec.head_size <= 64:
            return AttentionTiles(32, 32, warps=2, stages=3, programs_per_unit=4)
        if spec.head_size <= 128:
            return AttentionTiles(32, 64, warps=4, stages=3, programs_per_unit=2)
        if spec.head_size <= 256:
            return AttentionTiles(16, 32, warps=4, stages=3, programs_per_unit=2)
        return AttentionTiles(16, 32, warps=8, stages=3, programs_per_unit=2)
