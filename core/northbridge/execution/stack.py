"""One rank's part of a stack, loaded and ready to run."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from northbridge.execution.loader import Loader, Loading
from northbridge.modeling import Builder, Layer, Stack, Step
from northbridge.modeling.parts import SharedPart
from northbridge.modeling.stack import Ends
from northbridge.modeling.supplier import Target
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
        self.guide = self._ends.guide
        self.before: Callable[[Step], None] | None = None
        self.listener: Callable[[Sequence[Tensor], Step], None] | None = None
        self._heard_layers: Sequence[int] = ()
        self.is_first = self._ends.embedding is not None
        self.is_last = self._ends.head is not None
        record_of = {index: record for record in blueprint.kinds for index in record.layers}
        self._layers: list[Layer] = []
        for index in layers:
            root = blueprint.layer_prefix.format(index)
            loader = Loader(loading, record_of[index], root, blueprint.layer_prefix)
            self._layers.append(stack.layer(Builder(loader, layer=index), index))

    def listen(
        self, layers: Sequence[int], listener: Callable[[Sequence[Tensor], Step], None]
    ) -> None:
        """After each pass it gets these layers' inputs, and then the normed result."""
        self.listener = listener
        # A rehearsal has fewer layers.
        self._heard_layers = [min(index, len(self._layers)) for index in layers]

    def as_target(self) -> Target:
        embedding, hidden_size = self._ends.embedding, self._hidden_size
        assert embedding and self._ends.head, "a draft head's target is all on one stage"
        return Target(lambda step: embedding(step)[:, :hidden_size], self._ends.head)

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
        if self.before:
            self.before(step)
        x = self._ends.embedding(step) if self._ends.embedding else hidden
        assert x is not None, "a later stage needs the hidden states of the one before"
        if self._carried_size:
            x, step.carried = x.split_with_sizes([self._hidden_size, self._carried_size], -1)
            x = x.contiguous()
        if self.listener:
            return self._forward_heard(x, step)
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
        x = self._added(x, residual)
        return x if step.carried is None else torch.cat([x, step.carried], -1)

    def _forward_heard(self, x: Tensor, step: Step) -> Tensor:
        assert self.listener and self._ends.final_norm
        residual, inputs = None, {}
        for index, layer in enumerate(self._layers):
            if index in self._heard_layers:
                inputs[index] = self._added(x, residual)
            x, residual = layer(x, residual, step)
        normed, inputs[len(self._layers)] = self._ends.final_norm.add(x, residual)
        self.listener([*(inputs[index] for index in self._heard_layers), normed], step)
        return normed

    def _added(self, x: Tensor, residual: Tensor | None) -> Tensor:
        return x if residual is None else torch.add(residual, x, alpha=self._residual_scale)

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
