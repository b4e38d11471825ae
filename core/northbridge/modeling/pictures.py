"""An image as a model takes it: text for the prompt, and pictures for the vision tower."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from PIL.Image import Image


@dataclass(frozen=True, eq=False)
class Picture:
    """What the tower takes in one run: an image or, if the model cuts it up, one of its tiles."""

    arrays: Mapping[str, NDArray[Any]]
    """Its pixels, and whatever else the tower needs. The prefix cache knows it by these."""
    tokens: int
    """How many of the prompt's image tokens it fills."""
    axis_offsets: NDArray[np.int64] | None = None
    """For a multi-axis rotary, [3, tokens]: time, height and width, from its first position."""


class ReadImage(NamedTuple):
    text: str
    """It takes the place of the image's mark, and has an image token for each of the pictures'."""
    pictures: Sequence[Picture]


class ImageReader(ABC):
    """Runs in the front process, on any thread."""

    mark: str
    """What the chat template writes for an image."""
    token_id: int
    """Of the image token, whose embedding the tower's features replace."""

    @abstractmethod
    def read(self, image: "Image") -> ReadImage:
        """Takes an upright RGB image. Raises RequestError if the model cannot take it."""
