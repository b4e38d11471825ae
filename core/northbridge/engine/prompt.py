"""A prompt that is more than its token ids."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from northbridge.modeling import Picture


@dataclass(frozen=True, eq=False)
class PlacedPicture:
    picture: Picture
    digest: bytes
    """Of its content."""
    positions: NDArray[np.int64]
    """Of the prompt's tokens that it fills, in rising order."""

    @property
    def span(self) -> range:
        return range(int(self.positions[0]), int(self.positions[-1]) + 1)


@dataclass(frozen=True)
class Prompt:
    ids: Sequence[int]
    pictures: Sequence[PlacedPicture] = ()
    token_types: Sequence[int] | None = None
    """For an encoder that is given a pair of texts: which of them each token is from."""

    @classmethod
    def of(cls, prompt: "Prompt | Sequence[int]") -> "Prompt":
        return prompt if isinstance(prompt, Prompt) else cls(prompt)

    def __len__(self) -> int:
        return len(self.ids)

    def axis_positions(self) -> NDArray[np.int64]:
        """[3, tokens]. Text counts on from the highest position of the picture before it."""
        axes = np.tile(np.arange(len(self.ids)), (3, 1))
        for placed in self.pictures:
            offsets, span = placed.picture.axis_offsets, placed.span
            assert offsets is not None
            axes[:, placed.positions] = axes[0, span.start] + offsets
            axes[:, span.stop :] += offsets.max() + 1 - len(span)
        return axes
