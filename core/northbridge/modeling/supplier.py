"""What stands behind a Builder: the planner, which records parts, or a worker, which loads them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from northbridge.backend import CacheType, DType, ModuleRole, PackedWeight, Spec, torch_dtype
from northbridge.checkpoint.scheme import Scheme
from northbridge.modeling.adapters import AdapterRoom, LinearAdapters
from northbridge.modeling.parts import (
    ExpertsPart,
    KernelChoice,
    LinearPart,
    Matrix,
    PagedPart,
    Part,
    RecurrentPart,
    SharedPart,
    TablePart,
    TensorPart,
)
from northbridge.modeling.shares import ExpertShares, Share
from northbridge.modeling.state import PagedState, RecurrentState
from northbridge.modeling.step import Step


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What the plan has decided for the whole model."""

    scheme: Scheme
    dtype: DType
    cache_type: CacheType
    page_size: int
    context: int
    planned_context: int
    """The context before it shrank to fit, if it did. It decides which layers have a window."""
    max_context: int | None = None
    """The longest sequence that a kernel can meet, padding included."""
    whole_experts: bool | None = None
    """Ranks hold whole experts rather than slices. None leaves it to each layer's sizes."""
    adapters: AdapterRoom | None = None
    keeps_all_pages: bool = False
    """Even behind a window. A draft's pages are those of its target's layers with none."""


@dataclass(frozen=True, kw_only=True)
class ShareUse:
    """A matrix that is cut by a share, and so has a say in its units."""

    share: Share
    interface: str
    spec_at: Callable[[int], Spec]
    """What its kernel would be asked, for a share of this size."""
    unit: int = 1
    """What its format keeps together."""


class Collectives(NamedTuple):
    """The exchanges between the ranks of a stage, as `Communicator` describes them."""

    all_reduce: Callable[[Tensor], Tensor]
    all_gather: Callable[[Tensor, Sequence[int]], Tensor]


ALONE = Collectives(lambda tensor: tensor, lambda part, widths: part)


class LoadedLinear(NamedTuple):
    kernel: Any
    weight: PackedWeight
    bias: Tensor | None


class Target(NamedTuple):
    """The ends of the model that a draft head guesses for."""

    embedding: Callable[[Step], Tensor]
    head: Callable[[Tensor, Step], Tensor]


class TiedHead(NamedTuple):
    share: Share
    look_up: Callable[[Tensor], Tensor] | None
    """The embedding's rows, if the head's kernel holds them in a form that can be read."""


class Supplier(ABC):
    """Serves the blocks of one layer, or those at the two ends of a stack, on one rank."""

    planning: bool
    device: torch.device
    collectives = ALONE

    def __init__(self, settings: Settings, root: str, rank: int, ranks: int) -> None:
        self.settings = settings
        self.root = root
        """Stands before every part's name in the checkpoint."""
        self.rank = rank
        self.ranks = ranks
        self.tied_heads: dict[Hashable, TiedHead] = {}
        """By their `Vocabulary`."""
        self.activation_bytes = 0
        """What the most demanding block holds for each token of a step."""

    @abstractmethod
    def split(self, total: int) -> Share: ...

    @abstractmethod
    def split_experts(self, count: int, width: int) -> ExpertShares: ...

    @abstractmethod
    def choose(self, interface: str, spec: Spec, *, for_logits: bool = False) -> KernelChoice:
        """A kernel `for_logits` runs on the sampled rows, not on all of a step's tokens."""

    @abstractmethod
    def kernel(self, choice: KernelChoice) -> Any: ...

    @abstractmethod
    def linear(self, part: LinearPart, instead: Sequence[Matrix] = ()) -> LoadedLinear:
        """`instead` has matrices of the same sizes, to be read in place of the part's own."""

    def adapters(self, part: LinearPart) -> LinearAdapters | None:
        """Room for adapters on a linear layer, if the plan has any there."""
        return None

    @abstractmethod
    def experts(self, part: ExpertsPart) -> Any: ...

    @abstractmethod
    def table(self, part: TablePart) -> PackedWeight: ...

    @abstractmethod
    def tensor(self, part: TensorPart) -> Tensor: ...

    @abstractmethod
    def paged_state(self, part: PagedPart) -> PagedState: ...

    @abstractmethod
    def recurrent_state(self, part: RecurrentPart) -> RecurrentState: ...

    @abstractmethod
    def shared_state(self, part: SharedPart) -> Any: ...

    @abstractmethod
    def stack(self, name: str) -> Callable[[Step], Tensor]: ...

    @abstractmethod
    def target(self) -> Target: ...

    # Only the planner has a use for these two.

    def note(self, part: Part) -> None:  # noqa: B027
        """A part that needs no loading."""

    def note_use(self, use: ShareUse) -> None:  # noqa: B027
        pass

    # Only a worker has a use for these two.

    def notice(self, text: str) -> None:  # noqa: B027
        pass

    def differs(self, matrix: Matrix, other: str) -> bool:
        """Whether the checkpoint's module `other` has different values in the matrix's rows."""
        return False


class Scope:
    """One block's place in the checkpoint, and the count of its activations."""

    def __init__(
        self, supplier: Supplier, prefix: str, all_reduce: Callable[[Tensor], Tensor] | None = None
    ) -> None:
        self.supplier = supplier
        self.all_reduce = all_reduce or supplier.collectives.all_reduce
        self.prefix = prefix
        self.settings = supplier.settings
        self._activation_bytes = 0

    def full_name(self, name: str) -> str:
        return self.supplier.root + self.prefix + name

    def is_stored(self, name: str) -> bool:
        return self.full_name(name) in self.settings.scheme

    def matrix(
        self,
        name: str,
        shape: tuple[int, int],
        *,
        role: ModuleRole = "linear",
        bias: bool = False,
        transposed: bool = False,
        experts: int = 0,
        expert: int = 0,
    ) -> Matrix:
        """A whole module, in the encoding in which it, or this one of its experts, will be held."""
        name = self.prefix + name
        stacked = 0 if "{}" in name else experts
        encoding, input_rounding = self.settings.scheme.describe(
            self.supplier.root + name.format(expert), *shape, role=role, stacked=stacked
        )
        return Matrix(
            name=name,
            shape=shape,
            rows=range(shape[0]),
            columns=range(shape[1]),
            encoding=encoding,
            input_rounding=input_rounding,
            role=role,
            transposed=transposed,
            bias=bias,
            experts=experts,
        )

    def count_activations(self, values: int, dtype: DType | None = None) -> None:
        self._activation_bytes += values * torch_dtype(dtype or self.settings.dtype).itemsize
        supplier = self.supplier
        supplier.activation_bytes = max(supplier.activation_bytes, self._activation_bytes)
