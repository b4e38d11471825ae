"""From the hidden states of a step's texts to one row for each."""

import torch
from torch import Tensor

from northbridge.checkpoint.pooling import PoolingMethod
from northbridge.modeling import Step

_REDUCTIONS = {"mean": "mean", "max": "amax"}


def pooled_rows(method: PoolingMethod, step: Step, last_rows: Tensor) -> Tensor | None:
    """The one token of each text that is read, or None if all are."""
    if method in _REDUCTIONS:
        return None
    return last_rows if method == "last" else step.query_starts[:-1].long()


def reduce_texts(method: PoolingMethod, hidden: Tensor, step: Step) -> Tensor:
    """For the methods that read all tokens. Every text is whole in the step."""
    rows = torch.arange(len(hidden), device=hidden.device)
    texts = torch.searchsorted(step.query_starts[1:].long(), rows, right=True)
    pooled = hidden.new_zeros((len(step.lengths), hidden.shape[1]), dtype=torch.float32)
    pooled.scatter_reduce_(
        0, texts[:, None].expand_as(hidden), hidden.float(), _REDUCTIONS[method], include_self=False
    )
    return pooled.to(hidden.dtype)
