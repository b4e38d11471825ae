"""Turns hidden states into tokens and log-probabilities, batched on the device."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor


@dataclass
class SamplingBatch:
    pass


@dataclass
class StepResult:
    token_ids: list[int]
