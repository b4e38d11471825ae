"""The embedding and the head. Each rank has the rows of its part of the vocabulary."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from northbridge.backend import Communicator, PackedWeight, torch_dtype
from northbridge.models.blueprint import Blueprint, EmbeddingPart, HeadPart, Matrix
from northbridge.models.loader import Linear, Loader

LookUp = Callable[[Tensor], Tensor]

_COMPARED_ROWS = 4096


class Embedding:
    def __init__(
        self,
        part: EmbeddingPart,
        blueprint: Blueprint,
        loader: Loader,
        all_reduce: Callable[[Tensor], Tensor],
        in_head: LookUp | None,
    ) -> None:
        self.part = part
        self.all_reduce = all_reduce
        self.hidden_size = blueprint.hidden_size
        self.dtype = torch_dtype(blueprint.dtype)
        self.look_up = in_head
        if part.table and not in_head:
            table = loader.matrix(part.table, len(part.table.rows), self.hidden_size)
            self.look_up = partial(_rows_of, table.map(loader.keep), self.dtype)
        self.positions = loader.keep(loader.floats(part.positions)) if part.positions else None

    def __call__(self, token_ids: Tensor, positions: Tensor) -> Tensor:
        x = self.all_reduce(self._own_rows(token_ids))
        if self.part.scale != 1:
            x = x * self.part.scale
        return x if self.positions is None else x + functional.embedding(positions, self.positions)

    def _own_rows(self, token_ids: Tensor) -> Tensor:
        """Zeros for tokens that other ranks hold."""
        if self.part.table is None or self.look_up is None:
            return token_ids.new_zeros((len(token_ids), self.hidden_size), dtype=self.dtype)
        rows = self.part.table.rows
        if len(rows) == self.part.table.shape[0]:
            return self.look_up(token_ids)
        nearest = token_ids.clamp(rows.start, rows.stop - 1)
        found = self.look_up(nearest - rows.start)
        return found.masked_fill_((nearest != token_ids)[:, None], 0)


class Head:
    def __init__(self, part: HeadPart, loader: Loader, communicator: Communicator | None) -> None:
        self.part = part
        self.communicator = communicator
        self.norm = loader.norm(part.norm)
        self.linear: Linear | None = None
        self.look_up: LookUp | None = None
        """The embedding's rows, if this holds them."""
        self.width = 0
        self.untied = False
        """The config ties the head, but the checkpoint has another, which transformers uses."""
        if part.linear is None:
            return
        (matrix,), choice = part.linear.matrices, part.linear.choice
        self.width = len(matrix.rows)
        if loader.real and part.stored_copy and _differs(matrix, part.stored_copy, loader):
            self.untied = True
            own = replace(matrix, name=part.stored_copy, role="head")
            self.linear = loader.linear(replace(part.linear, matrices=(own,)))
        elif part.shares_embedding:
            table = loader.matrix(matrix, choice.spec.outputs, choice.spec.inputs).to(loader.device)
            kernel = loader.loaded(choice, table, None)
            self.linear = kernel.run
            dtype = torch_dtype(choice.spec.dtype)
            self.look_up = kernel.rows if choice.gives_rows else partial(_rows_of, table, dtype)
        else:
            self.linear = loader.linear(part.linear)

    def __call__(self, x: Tensor) -> Tensor:
        logits = self.linear(x) if self.linear else x.new_empty((len(x), 0))
        if logits.shape[1] != self.width:
            logits = logits[:, : self.width].contiguous()
        if self.communicator:
            logits = self.communicator.all_gather(logits, self.part.widths)
        scale, cap = self.part.scale, self.part.cap
        if cap:
            return logits.float().mul_(scale / cap).tanh_().mul_(cap)
        return logits if scale == 1 else logits.float().mul_(scale)


def _rows_of(table: PackedWeight, dtype: torch.dtype, rows: Tensor) -> Tensor:
    if table.encoding.element == "dense":
        return functional.embedding(rows, table.data)
    picked = replace(table, group_index=None).map(lambda tensor: tensor.index_select(0, rows))
    return replace(picked, group_index=table.group_index).dequantize().to(dtype)


def _differs(embedding: Matrix, head: str, loader: Loader) -> bool:
    for start in range(0, len(embedding.rows), _COMPARED_ROWS):
        rows = embedding.rows[start : start + _COMPARED_ROWS]
        tied, stored = (
            loader.weights.tensor(f"{name}.weight", embedding.shape, rows)
            for name in (embedding.name, head)
        )
        if not torch.equal(tied, stored):
            return True
    return False
