"""One rank's share of a model, as data: the parts that its blocks asked for."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeVar

from northbridge.modeling.parts import Part

PartT = TypeVar("PartT")


@dataclass(frozen=True, kw_only=True)
class Record:
    """What one kind of layer asked for, or the blocks at a stack's ends."""

    layers: tuple[int, ...]
    """The layers of this kind. Empty for the ends."""
    parts: tuple[Part, ...]
    activation_bytes_per_token: int

    @property
    def copies(self) -> int:
        return len(self.layers) or 1

    def of_type(self, kind: type[PartT]) -> list[PartT]:
        return [part for part in self.parts if isinstance(part, kind)]


@dataclass(frozen=True, kw_only=True)
class StackBlueprint:
    name: str
    hidden_size: int
    carried_size: int
    tokens: int
    """The most rows that it runs on at once."""
    prefix: str
    prefixes: tuple[str, ...]
    """What other files may have in the place of `prefix`."""
    layer_prefix: str
    """The whole of what stands before a layer's names, with `{}` for its index."""
    layers: range
    """Those of this rank's pipeline stage."""
    ends: Record
    kinds: tuple[Record, ...]

    @property
    def records(self) -> tuple[Record, ...]:
        return self.ends, *self.kinds

    def roots(self, record: Record) -> list[str]:
        """What stands before the names of a record's parts, for each copy of it."""
        return [self.layer_prefix.format(index) for index in record.layers] or [""]


@dataclass(frozen=True)
class Blueprint:
    stacks: tuple[StackBlueprint, ...]
    """The decoder is the last."""

    @property
    def decoder(self) -> StackBlueprint:
        return self.stacks[-1]

    def records(self) -> Iterator[Record]:
        for stack in self.stacks:
            yield from stack.records

    def of_type(self, kind: type[PartT]) -> list[PartT]:
        """The parts of one type, once for each kind of layer."""
        return [part for record in self.records() for part in record.of_type(kind)]
