"""A step's tokens while they are still on a device that queues its work."""

import torch
from torch import Tensor

from northbridge.backend import Device
from northbridge.execution.sampling.batch import StepResult


class PendingTokens:
    def __init__(self, tokens: Tensor, device: Device) -> None:
        self._tokens = tokens
        self._on_host = device.download(tokens)

    def wait(self) -> StepResult:
        return StepResult(self._on_host().tolist())

    def resolve(self, token_ids: Tensor) -> None:
        """Replaces the next step's placeholders, as `Batch.resolve` does on the host."""
        sampled = self._tokens.index_select(0, (-1 - token_ids).clamp_(min=0))
        token_ids.copy_(torch.where(token_ids < 0, sampled, token_ids))
