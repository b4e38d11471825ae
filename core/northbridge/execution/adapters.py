"""Writes an adapter into one slot of a rank's linear layers."""

from collections.abc import Mapping, Sequence

import safetensors.torch
import torch
from torch import Tensor

from northbridge.backend import AdapterSpec
from northbridge.modeling.adapters import LinearAdapters


def load_adapter(layers: Sequence[LinearAdapters], slot: int, data: bytes) -> None:
    """`data` is what `planning.adapters.fit_adapter` made."""
    tensors = safetensors.torch.load(data)
    for layer in layers:
        _load_layer(layer, slot, tensors)


def _load_layer(layer: LinearAdapters, slot: int, tensors: Mapping[str, Tensor]) -> None:
    spec, weights = layer.part.choice.spec, layer.weights
    assert isinstance(spec, AdapterSpec)
    down, up, ranks = (
        torch.zeros(held.shape[1:], dtype=held.dtype)
        for held in (weights.down, weights.up, weights.ranks)
    )
    start = 0
    for projection, matrix in enumerate(layer.part.matrices):
        module, rows, columns = layer.root + matrix.name, matrix.rows, matrix.columns
        if f"{module}.down" in tensors:
            own_down = tensors[f"{module}.down"][:, columns.start : columns.stop]
            own_up = tensors[f"{module}.up"][rows.start : rows.stop]
            rank = len(own_down)
            ranks[projection] = rank
            down[projection, :rank, : len(columns)] = own_down
            up[:rank, start : start + len(rows)] = own_up.T
        start += spec.outputs[projection]
    weights.down[slot].copy_(down)
    weights.up[slot].copy_(up)
    weights.ranks[slot].copy_(ranks)
