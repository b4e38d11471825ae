"""Runs the vision tower, and keeps its features for as long as the engine says."""

from collections.abc import Sequence

import torch
from torch import Tensor

from northbridge.execution.batch import PictureUse
from northbridge.execution.stack import LoadedStack
from northbridge.modeling import Picture, Step, VisionTower


class PictureEncoder:
    def __init__(self, tower: VisionTower, loaded: LoadedStack) -> None:
        self.example = tower.example
        self._feature_size = tower.feature_size
        self._tower = loaded
        self.features: dict[bytes, Tensor] = {}
        """By the pictures' digests."""

    def fill(self, step: Step, uses: Sequence[PictureUse]) -> None:
        """Gives the step the features of its image tokens."""
        pieces, rows = [], []
        for use in uses:
            for digest in use.evicted:
                del self.features[digest]
            if use.picture:
                self.features[use.digest] = self._encode(use.picture, step)
            # A copy, or the piece would keep all of an evicted picture's features alive.
            pieces.append(self.features[use.digest][use.first :][: len(use.rows)].clone())
            rows += use.rows
        step.image_rows = torch.tensor(rows, dtype=torch.int64).to(step.token_ids.device)
        step.image_features = torch.cat(pieces)

    def _encode(self, picture: Picture, step: Step) -> Tensor:
        step = step.anew()
        step.picture = picture
        features = self._tower(step)
        expected = picture.tokens, self._feature_size
        if features.shape != expected:
            raise ValueError(f"the vision tower gave {tuple(features.shape)}, not {expected}")
        return features
