"""Launch code for low-rank adapters. A step's tokens are sorted by slot once, for every layer."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from northbridge.backend import (
    AdapterKernel,
    AdapterSpec,
    AdapterWeights,
    Hardware,
    ceil_div,
    round_up,
)
from northbridge_triton.base import DTYPES, VECTOR_ELEMENTS, Portable
from northbridge_triton.experts import sort_choices
from northbridge_triton.launching import launch, next_power_of_2
from northbridge_triton.packing import MIN_TILE
from northbridge_triton.tuning import AdapterTiles

_MAX_SPLITS = 8
_FLOAT32_TILE = 32


class SortedTokens(NamedTuple):
    order: Tensor
    """The tokens in their slots' order."""
    row_tiles: Tensor
    """int32 [tiles, 3]: a slot, and the first and the end of its places in `order`."""


@dataclass(frozen=True)
class _Schedule:
    rows: int
    """The tokens in a row tile."""
    splits: int
    """How many programs share the inputs of a first product, so that a few tokens fill the card."""


class TritonAdapter(Portable, AdapterKernel):
    features = DTYPES

    def __init__(self, spec: AdapterSpec, hardware: Hardware, device: torch.device) -> None:
        super().__init__(spec, hardware, device)
        self.tiles = self._tiles(spec, hardware)
        self.alignment = math.gcd(VECTOR_ELEMENTS, *spec.outputs)
        self.column_tiles = torch.tensor(self._column_tiles(), dtype=torch.int32).to(device)
        self._schedules: dict[int, _Schedule] = {}

    @classmethod
    def workspace_bytes(cls, spec: AdapterSpec, hardware: Hardware, tokens: int) -> int:
        sizes = [min(1 << bit, tokens) for bit in range((tokens - 1).bit_length() + 1)]
        rows = max(size * cls._schedule(spec, hardware, size).splits for size in sizes)
        inner = rows * len(spec.outputs) * round_up(spec.rank, cls._tiles(spec, hardware).ranks)
        return 4 * (inner + 5 * tokens + spec.slots + 1)

    def prepare(self, slots: Tensor) -> SortedTokens:
        count, rows = self.spec.slots, self._tile_rows(self.hardware, len(slots))
        # The copy is aligned wherever the step's inputs lie, so the sort compiles only once.
        order, starts = sort_choices(slots.clone(), count, some_absent=True)
        row_tiles = slots.new_empty((_most_row_tiles(len(slots), count, rows), 3))
        launch(
            "adapters.list_row_tiles",
            (len(row_tiles),),
            starts=starts,
            row_tiles=row_tiles,
            SLOTS=count,
            BLOCK_M=rows,
            num_warps=1,
        )
        return SortedTokens(order, row_tiles)

    def run(self, x: Tensor, result: Tensor, weights: AdapterWeights, step: SortedTokens) -> None:
        spec, tiles, size = self.spec, self.tiles, next_power_of_2(len(x))
        if size not in self._schedules:
            self._schedules[size] = self._schedule(spec, self.hardware, size)
        schedule = self._schedules[size]
        projections, rank_blocks = len(spec.outputs), ceil_div(spec.rank, tiles.ranks)
        shape = (schedule.splits, len(x), projections, rank_blocks * tiles.ranks)
        shared = {
            "ranks": weights.ranks,
            "inner": x.new_empty(shape, dtype=torch.float32),
            "order": step.order,
            "row_tiles": step.row_tiles,
            "token_count": len(x),
            "RANK": spec.rank,
            "PROJECTIONS": projections,
            "SPLITS": schedule.splits,
            "BLOCK_M": schedule.rows,
            "BLOCK_R": tiles.ranks,
            "num_warps": tiles.warps,
        }
        launch(
            "adapters.project_down",
            (len(step.row_tiles), projections * rank_blocks, schedule.splits),
            x=x,
            down=weights.down,
            x_stride=x.stride(0),
            K=spec.inputs,
            BLOCK_K=tiles.inputs,
            num_stages=tiles.stages,
            **shared,
        )
        launch(
            "adapters.project_up",
            (len(step.row_tiles), len(self.column_tiles)),
            result=result,
            up=weights.up,
            column_tiles=self.column_tiles,
            N=sum(spec.outputs),
            ALIGNMENT=self.alignment,
            BLOCK_N=tiles.outputs,
            num_stages=1,  # Its loop is short, and a stage would hold every split.
            **shared,
        )

    @classmethod
    def _tiles(cls, spec: AdapterSpec, hardware: Hardware) -> AdapterTiles:
        tiles = cls.tuning.adapters(hardware)
        if spec.dtype == "float32":
            sides = ("inputs", "ranks", "outputs")
            tiles = replace(tiles, **{s: min(getattr(tiles, s), _FLOAT32_TILE) for s in sides})
        return replace(tiles, ranks=min(tiles.ranks, max(MIN_TILE, next_power_of_2(spec.rank))))

    @classmethod
    def _tile_rows(cls, hardware: Hardware, tokens: int) -> int:
        """Decodes scatter over the slots, so only a step of prompts fills tall tiles."""
        tiles = cls.tuning.adapters(hardware)
        return max(MIN_TILE, min(tiles.rows, next_power_of_2(tokens) // MIN_TILE))

    @classmethod
    def _schedule(cls, spec: AdapterSpec, hardware: Hardware, tokens: int) -> _Schedule:
        tiles, rows = cls._tiles(spec, hardware), cls._tile_rows(hardware, tokens)
        row_tiles = ceil_div(next_power_of_2(tokens), rows)
        # Most adapters use only the first block of their slot's rank.
        wanted = ceil_div(hardware.compute_units, row_tiles * len(spec.outputs))
        splits = min(next_power_of_2(wanted), _MAX_SPLITS, ceil_div(spec.inputs, tiles.inputs))
        return _Schedule(rows, splits)

    def _column_tiles(self) -> list[tuple[int, int, int]]:
        """No tile spans two projections, since each has a first product of its own."""
        entries, start = [], 0
        for projection, width in enumerate(self.spec.outputs):
            end = start + width
            for first in range(start, end, self.tiles.outputs):
                entries.append((projection, first // self.alignment, end // self.alignment))
            start = end
        return entries


def _most_row_tiles(tokens: int, slots: int, rows: int) -> int:
    """Each slot's last tile may hold a single token."""
    return min(tokens, (tokens + slots * (rows - 1)) // rows)
