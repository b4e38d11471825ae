"""A vision tower: a stack that turns one picture into features for the decoder's image tokens."""

from abc import abstractmethod
from typing import Any

from northbridge.modeling.pictures import ImageReader, Picture
from northbridge.modeling.stack import Stack


class VisionTower(Stack):
    """Its rows are the patches of `Step.picture`, and its head gives [tokens, feature_size]."""

    feature_size: int
    most_tokens: int
    """Of the largest picture that its image processor makes."""
    patches_per_token: int
    """A picture has no more rows in the tower than this for each of its tokens."""
    both_ways: bool = False
    """In the decoder, a picture's tokens see one another. A step then takes it whole."""
    multi_axis: bool = False
    """Its pictures have `axis_offsets`, and steps have `axis_positions`."""

    @abstractmethod
    def example(self, tokens: int) -> Picture:
        """For rehearsal: the largest picture of at most so many tokens, or else its smallest."""

    @abstractmethod
    def reader(self, tokenizer: Any) -> ImageReader:
        """Takes transformers' tokenizer. Only this may import transformers, which is slow.

        If it raises NorthbridgeError, the model serves only text.
        """
