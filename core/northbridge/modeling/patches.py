"""How a picture is cut into the patches that are a vision tower's rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from northbridge.backend import ceil_div
from northbridge.modeling.step import Step

PIXELS = "pixels"
"""A picture's one array: uint8 [3, height, width], at the size at which the tower takes it."""


class Segments(NamedTuple):
    """Where each run of rows that see one another starts, and where the last one ends."""

    starts: Tensor
    host_starts: Sequence[int]

    @classmethod
    def of(cls, starts: Sequence[int], device: torch.device) -> "Segments":
        return cls(torch.tensor(starts, dtype=torch.int32).to(device), starts)


class PatchGrid(NamedTuple):
    height: int
    width: int
    rows: Tensor
    columns: Tensor
    """These four count patches. The last two say where each of the tower's rows lies."""
    token_order: Tensor
    """The place of each token, in the tower's order, among the picture's tokens."""
    window_starts: Sequence[int]


@dataclass(frozen=True)
class Patching:
    """A token's patches are consecutive rows, so that merging them is only a view.

    Tokens follow one another as in the picture, line by line, or else window by window.
    """

    size: int
    """Pixels along a patch's side."""
    merge: int
    """Patches along a token's side."""
    window: int | None = None
    """Tokens along the side of a window, if some layers attend within those."""

    @property
    def token_size(self) -> int:
        return self.size * self.merge

    def grid(self, step: Step) -> PatchGrid:
        return step.once(self, self._lay_out)

    def whole(self, step: Step) -> Segments:
        return Segments.of([0, len(self.grid(step).rows)], step.token_ids.device)

    def windows(self, step: Step) -> Segments:
        return Segments.of(self.grid(step).window_starts, step.token_ids.device)

    def cut(self, step: Step) -> Tensor:
        """uint8 [patches, 3, size, size] on the device. Any remainder at the edges is left out."""
        assert step.picture is not None
        grid, size = self.grid(step), self.size
        pixels = torch.tensor(step.picture.arrays[PIXELS]).to(step.token_ids.device)
        pixels = pixels[:, : grid.height * size, : grid.width * size]
        patches = pixels.reshape(3, grid.height, size, grid.width, size).permute(1, 3, 0, 2, 4)
        return patches[grid.rows, grid.columns]

    def _lay_out(self, step: Step) -> PatchGrid:
        assert step.picture is not None
        merge = self.merge
        down, across = (side // self.token_size for side in step.picture.arrays[PIXELS].shape[1:])
        window = self.window or max(down, across)
        token_rows, token_columns = np.divmod(np.arange(down * across), across)
        windows = token_rows // window * ceil_div(across, window) + token_columns // window
        order = np.argsort(windows, kind="stable")
        window_ends = np.bincount(windows).cumsum() * merge**2

        inner_rows, inner_columns = np.divmod(np.arange(merge**2), merge)
        rows = token_rows[order, None] * merge + inner_rows
        columns = token_columns[order, None] * merge + inner_columns
        device = step.token_ids.device
        return PatchGrid(
            height=down * merge,
            width=across * merge,
            rows=torch.from_numpy(rows.ravel()).to(device),
            columns=torch.from_numpy(columns.ravel()).to(device),
            token_order=torch.from_numpy(order).to(device),
            window_starts=[0, *window_ends.tolist()],
        )
