"""What a model is given for one step, and what it derives from that once for all its layers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from northbridge.backend import AttentionBatch


@dataclass(frozen=True, kw_only=True)
class StepInputs:
    """Tensors on the rank's device."""

    token_ids: Tensor
    """int64 [tokens]."""
    positions: Tensor
    """int64 [tokens]."""
    prompt_lengths: Tensor | None = None
    """[tokens]: the length of each token's prompt. Read only with a `long_prompt_threshold`."""
    attention: Sequence[AttentionBatch]
    """One for each of the Plan's pools."""


@dataclass(frozen=True)
class Step:
    """Each layer knows its own place in these lists."""

    angles: Sequence[tuple[Tensor, Tensor]]
    """Cosines and sines, for each distinct rotary."""
    attention: Sequence[Any]
    """What the attention kernel prepared, for each distinct spec."""
