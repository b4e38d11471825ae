"""A vision tower's rotary, which turns half of a head's pairs by row and half by column."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from northbridge.backend import RotaryKernel, RotarySpec
from northbridge.errors import NorthbridgeError
from northbridge.modeling.builder import Builder
from northbridge.modeling.config import Config
from northbridge.modeling.patches import Patching
from northbridge.modeling.step import Step

PatchRopeKind = Literal["alike", "alternating", "halves"]
"""Rows and columns have the same frequencies, or take turns at them. With "halves" they have the
same, and each half of a head is paired within itself, the first for columns."""


@dataclass(frozen=True)
class PatchRope:
    patching: Patching
    head_size: int
    theta: float
    kind: PatchRopeKind

    @classmethod
    def read(
        cls, vision: Config, patching: Patching, head_size: int, kind: PatchRopeKind
    ) -> "PatchRope":
        """`vision` must have a default `rope_theta`."""
        parameters = vision.section("rope_parameters", {"rope_type": "default"})
        parameters.choice("rope_type", {"default": None, "axial": None})
        if head_size % 4:
            raise NorthbridgeError(f"vision heads of {head_size} cannot rotate on two axes")
        theta = parameters.factor("rope_theta", vision.factor("rope_theta", 0.0))
        return cls(patching, head_size, theta, kind)

    def angles_of(self, step: Step) -> tuple[Tensor, Tensor]:
        """float32 cosines and sines, each [patches, pairs]."""
        grid, size = self.patching.grid(step), self.head_size
        exponents = torch.arange(0, size, 2, dtype=torch.float32) / size
        frequencies = (1 / self.theta**exponents).to(grid.rows.device)
        first_column = 1 if self.kind == "alternating" else 0
        by_row = grid.rows[:, None] * frequencies[::2]
        by_column = grid.columns[:, None] * frequencies[first_column::2]
        angles = torch.cat([by_column, by_row] if self.kind == "halves" else [by_row, by_column], 1)
        return angles.cos(), angles.sin()


class PatchRotary:
    def __init__(self, b: Builder, rope: PatchRope, heads: tuple[int, int]) -> None:
        """`heads` are this rank's, of the queries and of the keys."""
        size = rope.head_size
        spec = RotarySpec(
            dtype=b.dtype, head_size=size, rotary_size=size, interleaved=False, heads=heads
        )
        self.rope = rope
        self.run = b.kernel(RotaryKernel, spec).run

    def __call__(self, q: Tensor, k: Tensor, step: Step) -> tuple[Tensor, Tensor]:
        if self.rope.kind == "halves":
            q, k = _swap_middle_quarters(q), _swap_middle_quarters(k)
        return self.run(q, k, *step.once(self.rope, self.rope.angles_of))


def _swap_middle_quarters(heads: Tensor) -> Tensor:
    """Gives the pairs that a kernel turns. Scores are the same in any order of dimensions."""
    return heads.unflatten(2, (2, 2, -1)).transpose(2, 3).flatten(2)
