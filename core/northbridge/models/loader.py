"""Turns a blueprint's parts into kernels that hold their weights on the device."""

from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from northbridge.backend import PackedWeight
from northbridge.checkpoint.weights import RandomWeights, Weights
from northbridge.models.blueprint import Choice, ExpertsPart, Floats, LinearPart, Matrix, NormPart

Linear = Callable[[Tensor], Tensor]


class Norm:
    def __init__(self, kernel: Any, weight: Tensor | None, bias: Tensor | None) -> None:
        self.run = kernel.run
        self.weight = weight
        self.bias = bias

    def __call__(self, x: Tensor) -> Tensor:
        return self.run(x, None, self.weight, self.bias)[0]

    def add(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        """Adds x to the residual; gives the sum normed, and the sum."""
        return self.run(x, residual, self.weight, self.bias)


class Loader:
    def __init__(
        self, weights: Weights, device: torch.device, kernel: Callable[[Choice], Any]
    ) -> None:
        self.weights = weights
        self.real = not isinstance(weights, RandomWeights)
        self.device = device
        self.kernel = kernel
        self.prefix = ""
        """Stands before every name: that of the layer being loaded."""
        self.holders: list[object] = []
        """The tensors that were loaded, or the kernels that took them."""

    def floats(self, part: Floats) -> Tensor:
        """Where the reader put it, and not yet counted as held."""
        return self.weights.tensor(self.prefix + part.name, part.shape, dtype=part.dtype)

    def keep(self, tensor: Tensor) -> Tensor:
        self.holders.append(held := tensor.contiguous().to(self.device))
        return held

    def matrix(self, part: Matrix, rows: int, columns: int) -> PackedWeight:
        """Padded to this size."""
        where = self.prefix + part.name, part.shape, part.rows, part.columns
        weight = self.weights.matrix(*where, role=part.role, transposed=part.transposed)
        return weight.pad(rows, columns)

    def experts(self, part: ExpertsPart) -> Any:
        """The kernel, loaded."""
        spec, kernel = part.choice.spec, self.kernel(part.choice)
        wide, narrow = (spec.width, spec.hidden_size), (spec.hidden_size, spec.width)
        step = 1 if part.choice.loads_by_expert else spec.experts
        stacks: list[PackedWeight] = []
        for first in range(0, spec.experts, step):
            # Random experts are all alike, so they are drawn once.
            if self.real or not stacks:
                stacks = [
                    self._stack(matrix, size, range(first, first + step))
                    for matrix, size in ((part.gate, wide), (part.up, wide), (part.down, narrow))
                ]
            kernel.load(*stacks)
        self.holders.append(kernel)
        return kernel

    def _stack(self, part: Matrix, size: tuple[int, int], only: range) -> PackedWeight:
        name = self.prefix + part.name
        names = name if part.stacked else [name.format(i) for i in range(part.experts)]
        where = part.experts, part.shape, part.rows, part.columns
        return self.weights.experts(names, *where, pad_to=size, only=only).to(self.device)

    def bias(self, part: Matrix, rows: int) -> Tensor:
        bias = self.weights.tensor(f"{self.prefix}{part.name}.bias", part.shape[:1], part.rows)
        return torch.nn.functional.pad(bias, (0, rows - len(part.rows)))

    def loaded(self, choice: Choice, weight: PackedWeight, bias: Tensor | None) -> Any:
        kernel = self.kernel(choice)
        kernel.load(weight.to(self.device), None if bias is None else bias.to(self.device))
        self.holders.append(kernel)
        return kernel

    def linear(self, part: LinearPart) -> Linear:
        spec, pieces = part.choice.spec, list(zip(part.matrices, part.heights, strict=True))
        matrices = [self.matrix(matrix, rows, spec.inputs) for matrix, rows in pieces]
        weight = PackedWeight.concatenate(matrices) if matrices[1:] else matrices[0]
        del matrices
        bias = torch.cat([self.bias(*piece) for piece in pieces]) if spec.bias else None
        return self.loaded(part.choice, weight, bias).run

    def norm(self, part: NormPart, factor: float | Tensor = 1.0) -> Norm:
        weight = self.keep(self.norm_weight(part) * factor) if part.weight else None
        bias = self.keep(self.floats(part.bias) * factor) if part.bias else None
        return Norm(self.kernel(part.choice), weight, bias)

    def optional_norm(self, part: NormPart | None) -> Norm | None:
        return self.norm(part) if part else None

    def norm_weight(self, part: NormPart) -> Tensor:
        assert part.weight is not None
        return (self.floats(part.weight) + part.offset) * part.factor


def held_bytes(holder: object) -> int:
    """Measures the tensors that can be reached from an object, counting shared memory once."""
    sizes: dict[int, int] = {}
    for tensor in _tensors(holder, set()):
        try:
            storage = tensor.untyped_storage()
            sizes[storage.data_ptr() or id(tensor)] = storage.nbytes()
        except RuntimeError:
            # A library's opaque layout has no storage to look at.
            sizes[id(tensor)] = tensor.numel() * tensor.element_size()
    return sum(sizes.values())


def _tensors(holder: object, seen: set[int]) -> Iterator[Tensor]:
    if id(holder) in seen or callable(holder) or isinstance(holder, ModuleType):
        return
    seen.add(id(holder))
    if isinstance(holder, Tensor):
        yield holder
        return
    if isinstance(holder, list | tuple):
        children = list(holder)
    else:
        named = holder if isinstance(holder, Mapping) else getattr(holder, "__dict__", {})
        children = list(named.values())
    for child in children:
        yield from _tensors(child, seen)
