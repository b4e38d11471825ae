"""One rank's part of a stack, loaded and ready to run."""

from collections.abc import Iterable

import torch
from torch import Tensor

from northbridge.execution.loader import Loader, Loading
from northbridge.modeling import Builder, Layer, Stack, Step
from northbridge.modeling.parts import SharedPart
from northbridge.modeling.stack import Ends
from northbridge.planning.blueprint import StackBlueprint


class LoadedStack:
    """Its calls read nothing back to the host, so a device may capture them."""

    def __init__(
        self, stack: Stack, blueprint: StackBlueprint, loading: Loading, layers: Iterable[int]
    ) -> None:
        self._residual_scale = stack.residual_scale
        self._hidden_size, self._carried_size = stack.hidden_size, stack.carried_size
        loader = Loader(loading, blueprint.ends, "", blueprint.layer_prefix)
        self._ends = Ends.build(stack, Builder(loader, blueprint.prefix), blueprint.layers)
        self.is_first = self._ends.embedding is not None
        self.is_last = self._ends.head is not None
        record_of = {index: record for record in blueprint.kinds for index in record.layers}
        self._layers: list[Layer] = []
        for index in layers:
            root = blueprint.layer_prefix.format(index)
            loader = Loader(loading, record_of[index], root, blueprint.layer_prefix)
            self._layers.append(stack.layer(Builder(loader, layer=index), index))

    def __call__(self, step: Step) -> Tensor:
        """The whole stack, if this rank has both its ends."""
        return self.head(self.forward(step), step)

    def forward(
        self, step: Step, hidden: Tensor | None = None, rows: Tensor | None = None
    ) -> Tensor:
        """Takes the stage before's result. The last stage gives [tokens, hidden_size], normed.

        With `rows` it gives only those, which saves most of the last layer.
        """
        step = step.anew()
        x = self._ends.embedding(step) if self._ends.embedding else hidden
        assert x is not None, "a later stage needs the hidden states of the one before"
        if self._carried_size:
            x, step.carried = x.split_with_sizes([self._hidden_size, self._carried_size], -1)
            x = x.contiguous()
        residual = None
        for layer in self._layers[:-1]:
            x, residual = layer(x, residual, step)
        step.wanted_rows = rows
        if self._layers:  # A vision tower may be no more than its two ends.
            x, residual = self._layers[-1](x, residual, step)
        x, residual = step.drop_unwanted_rows(x, residual)
        if rows is not None and len(x) != len(rows):
            raise ValueError("the last layer read all of the step's tokens after dropping some")
        if self._ends.final_norm:
            return self._ends.final_norm.add(x, residual)[0]
        if residual is not None:
            x = torch.add(residual, x, alpha=self._residual_scale)
        return x if step.carried is None else torch.cat([x, step.carried], -1)

    def head(self, hidden: Tensor, step: Step) -> Tensor:
        """A new tensor. Every tensor rank of the last stage must call this."""
        assert self._ends.head is not None, "only the last stage has the head"
        return self._ends.head(hidden, step)


def layers_to_rehearse(blueprint: StackBlueprint) -> list[int]:
    """The last layer of each kind, since the very last has more to do, and any state's owner."""
    layers = set()
    for record in blueprint.kinds:
        layers.add(record.layers[-1])
        layers.update(part.layer for part in record.of_type(SharedPart))
    return sorted(layers)
