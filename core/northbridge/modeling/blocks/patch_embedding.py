"""From a picture's bytes to a vision tower's first hidden states."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from northbridge.backend import torch_dtype
from northbridge.errors import NorthbridgeError
from northbridge.modeling.builder import Builder
from northbridge.modeling.config import Config
from northbridge.modeling.patches import Patching
from northbridge.modeling.step import Step


@dataclass(frozen=True)
class Colours:
    """Each channel's bytes become (byte * scale - mean) / deviation."""

    scale: float
    mean: tuple[float, ...]
    deviation: tuple[float, ...]

    @classmethod
    def read(cls, processor: Config) -> "Colours":
        """The settings must have defaults for `do_normalize`, `image_mean` and `image_std`."""
        scale = 1.0
        if processor.get("do_rescale", True):
            scale = processor.factor("rescale_factor", 1 / 255)
        if not processor.flag("do_normalize"):
            return cls(scale, (0.0,) * 3, (1.0,) * 3)
        deviation = _by_channel(processor, "image_std")
        if not all(deviation):
            raise NorthbridgeError("the image processor's image_std has a zero")
        return cls(scale, _by_channel(processor, "image_mean"), deviation)

    def stretched(self, factor: float, shift: float) -> "Colours":
        """Those whose result is this one's times `factor`, plus `shift`."""
        deviation = tuple(each / factor for each in self.deviation)
        mean = tuple(each - shift * by for each, by in zip(self.mean, deviation, strict=True))
        return Colours(self.scale, mean, deviation)


def _by_channel(processor: Config, name: str) -> tuple[float, ...]:
    values: Any = processor[name]
    if not isinstance(values, list | tuple):
        values = [values] * 3
    if len(values) != 3 or any(type(value) not in (int, float) for value in values):
        raise NorthbridgeError(f"the image processor's {name} must be one number or three")
    if not all(map(math.isfinite, values)):
        raise NorthbridgeError(f"the image processor's {name} must be finite, not {values}")
    return tuple(map(float, values))


class PatchPixels:
    """Gives [patches, 3, size, size] in the model's dtype.

    Pictures travel and wait as bytes, which are a quarter of the size of a processor's floats.
    """

    def __init__(self, b: Builder, patching: Patching, colours: Colours) -> None:
        self.patching, self.colours, self.dtype = patching, colours, torch_dtype(b.dtype)
        values = 3 * patching.size**2
        # Up to four copies as bytes and one in float32. The result may be reordered once.
        b.temporaries(2 * values, "float32")
        b.temporaries(2 * values)

    def __call__(self, step: Step) -> Tensor:
        x, colours = self.patching.cut(step).float(), self.colours
        by_channel = torch.tensor([colours.mean, colours.deviation], dtype=torch.float32)
        mean, deviation = by_channel.to(x.device)[:, :, None, None]
        return x.mul_(colours.scale).sub_(mean).div_(deviation).to(self.dtype)


class PatchConvolution:
    """A convolution whose stride is its size, which is one product for each patch."""

    def __init__(
        self,
        b: Builder,
        patching: Patching,
        colours: Colours,
        hidden: int,
        *,
        bias: bool,
        frames: int | None = None,
    ) -> None:
        """One that was made for video spans some `frames`, each of which is given the picture."""
        self.pixels = PatchPixels(b, patching, colours)
        self.frames, size = frames or 1, patching.size
        shape = (3, frames, size, size) if frames else (3, size, size)
        self.weight = b.tensor("weight", hidden, *shape)
        self.bias = b.tensor("bias", hidden) if bias else None
        b.temporaries((self.frames - 1) * 3 * size**2)

    def __call__(self, step: Step) -> Tensor:
        x = self.pixels(step)[:, :, None].expand(-1, -1, self.frames, -1, -1)
        return functional.linear(x.flatten(1), self.weight.flatten(1), self.bias)
