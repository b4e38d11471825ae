"""Tile sizes for NVIDIA cards."""

from northbridge.backend import AttentionSpec, Hardware
from northbridge_triton import AttentionTiles, Matmul, MatmulTiles, Tuning


class CudaTuning(Tuning):
    def matmul(self, product: Matmul, hardware: Hardware) -> MatmulTiles:
        if product.rows <= 64:
            return MatmulTiles(max(product.rows, 16), 64, 128, 4, 4, 4)
        return MatmulTiles(128, 128, 64, 8, 3, 1)

    def prefill(self, spec: AttentionSpec, hardware: Hardware) -> AttentionTiles:
        if spec.head_size <= 256:
            return AttentionTiles(128, 64, 8, 3)
        return AttentionTiles(32, 32, 8, 2)

    def decode(self, spec: AttentionSpec, hardware: Hardware) -> AttentionTiles:
        return AttentionTiles(32, 64 if spec.head_size <= 128 else 32, 4, 3)
