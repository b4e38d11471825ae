"""Tile sizes for Intel cards. They fit, but none has been timed. docs/xpu.md lists the spills."""

from northbridge.backend import AttentionSpec, Hardware, LatentAttentionSpec, MatrixStateSpec
from northbridge_triton import (
    DECODE_WITHOUT_DOTS,
    MATMUL_WITHOUT_DOTS,
    AdapterTiles,
    AttentionTiles,
    Matmul,
    MatmulTiles,
    RecurrenceTiles,
    Tuning,
    next_power_of_2,
    scale_run,
)
from northbridge_xpu.cards import TRITON_MATRIX_UNITS


class XpuTuning(Tuning):
    """A thread has few registers, so a tile is spread over more warps than on other cards."""

    def matmul(self, product: Matmul, hardware: Hardware) -> MatmulTiles:
        if TRITON_MATRIX_UNITS not in hardware.features:
            encoding = product.encoding
            if product.rows <= 16 and (encoding.four_bit or scale_run(encoding, 16) < 16):
                # A `dot` has no room for 4-bit tiles, which are 64 wide, or for a tile of scales.
                return MatmulTiles(
                    1, 16, 256, warps=16, stages=1, programs_per_unit=4, program=MATMUL_WITHOUT_DOTS
                )
            # On the plain units a large dot spills past the card's scratch memory.
            return MatmulTiles(16, 32, 32, warps=16, stages=1, programs_per_unit=4)
        rows = max(16, product.rows * 2 if product.routed else product.rows)
        if rows <= 32:
            return MatmulTiles(rows, 64, 64, warps=8, stages=2, programs_per_unit=4)
        return MatmulTiles(min(rows, 128), 128, 32, warps=16, stages=2)

    def prefill(self, spec: AttentionSpec, hardware: Hardware) -> AttentionTiles:
        if TRITON_MATRIX_UNITS not in hardware.features:
            return AttentionTiles(16, 16, warps=16, stages=1)
        return AttentionTiles(64 if spec.head_size <= 128 else 32, 32, warps=8, stages=2)

    def decode(self, spec: AttentionSpec, hardware: Hardware) -> AttentionTiles:
        newer = TRITON_MATRIX_UNITS in hardware.features
        if newer and spec.head_size <= 128:
            return AttentionTiles(16, 32, warps=8, stages=1, merged_at_once=4)
        # The tile is heads by keys by the head size, over 512 threads. Newer registers are wider.
        pairs = (4096 if newer else 2048) // max(64, next_power_of_2(spec.head_size))
        heads = min(next_power_of_2(spec.heads // spec.kv_heads), 4)
        return AttentionTiles(
            heads,
            max(1, pairs // heads),
            warps=16,
            stages=1,
            merged_at_once=4,
            program=DECODE_WITHOUT_DOTS,
        )

    def latent(self, spec: LatentAttentionSpec, hardware: Hardware) -> AttentionTiles:
        slices = 8 if TRITON_MATRIX_UNITS in hardware.features else 32
        return AttentionTiles(16, 16, warps=16, stages=1, slices=slices, merged_at_once=4)

    def recurrence(self, spec: MatrixStateSpec, hardware: Hardware) -> RecurrenceTiles:
        # Chunks would spill on the A770, and Triton 3.3 fails to compile them for newer cards.
        return RecurrenceTiles(state_values=2048, chunk=None, warps=32)

    def adapters(self, hardware: Hardware) -> AdapterTiles:
        if TRITON_MATRIX_UNITS not in hardware.features:
            return AdapterTiles(rows=16, inputs=16, ranks=16, outputs=32, warps=16, stages=1)
        return AdapterTiles(rows=32, inputs=64, ranks=32, outputs=64, warps=8, stages=1)
