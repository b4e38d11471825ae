"""What a block's constructor asks for everything that it needs."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from northbridge.backend import (
    Activation,
    CacheType,
    DType,
    GatedActivationKernel,
    GatedActivationSpec,
    Kernel,
    MlpActivation,
    ModuleRole,
    Spec,
    TensorLayout,
)
from northbridge.modeling.experts import Experts, build_experts
from northbridge.modeling.linear import FusedLinear, Linear, build_fused_linear, build_linear
from northbridge.modeling.parts import PagedPart, RecurrentPart, SharedPart, TablePart, TensorPart
from northbridge.modeling.rope import Rope, RopeTable, rope_table
from northbridge.modeling.shares import HeadShares, Share, split_heads
from northbridge.modeling.state import PagedState, RecurrentState
from northbridge.modeling.step import Step
from northbridge.modeling.stored_experts import ExpertForm, ExpertModules
from northbridge.modeling.supplier import ALONE, Scope, Supplier, Target
from northbridge.modeling.vocabulary import Vocabulary, build_logits, build_look_up

KernelT = TypeVar("KernelT", bound=Kernel[Any])


class Builder:
    """The same constructor runs to plan, to rehearse on random weights, and to load.

    It must make the same requests each time, so they may depend on the config and on the builder's
    answers, but not on `planning` or on a weight's values. Names are those of the checkpoint,
    relative to the builder's place in it.
    """

    def __init__(self, supplier: Supplier, prefix: str = "", layer: int | None = None) -> None:
        self._supplier = supplier
        self._scope = Scope(supplier, prefix)
        self._as_stored = False
        self.layer = layer
        """The index of the layer being built, or None at the ends of a stack."""
        self.planning: bool = supplier.planning
        """Nothing is loaded: tensors have shapes but no values, and a kernel is only its class."""
        self.device: torch.device = supplier.device
        self.dtype: DType = supplier.settings.dtype
        self.cache_type: CacheType = supplier.settings.cache_type
        self.page_size: int = supplier.settings.page_size
        self.context: int = supplier.settings.context
        """The longest sequence. It may shrink after planning, so no request may depend on it."""
        self.max_context: int | None = supplier.settings.max_context
        """A bound on it that does not change, for the specs of kernels that keep pages."""

    def at(self, name: str) -> "Builder":
        """A builder for the block whose tensors are under `name`, or beside this one's if empty."""
        prefix = self._scope.prefix + (f"{name}." if name else "")
        return self._with_scope(Scope(self._supplier, prefix, self._scope.all_reduce))

    def outermost(self) -> "Builder":
        """A builder for what stands outside the stack's prefix, as a classifier does."""
        return self._with_scope(Scope(self._supplier, ""))

    def find(self, *names: str) -> str:
        """Whichever of these spellings the checkpoint has tensors under, and else the first."""
        for name in names:
            if self._scope.is_stored(name):
                return name
        return names[0]

    def has(self, name: str) -> bool:
        """Whether the checkpoint's headers show tensors under this name."""
        return self._scope.is_stored(name)

    def without_sums(self) -> "Builder":
        """A builder whose blocks give only this rank's term, so that one sum can serve several."""
        return self._with_scope(Scope(self._supplier, self._scope.prefix, ALONE.all_reduce))

    def with_sums(self) -> "Builder":
        """Undoes `without_sums`, for a sum that a block needs on the way to its result."""
        return self._with_scope(Scope(self._supplier, self._scope.prefix))

    def as_stored(self) -> "Builder":
        """A builder whose linear layers are not quantized on load, as routers are not."""
        builder = copy.copy(self)
        builder._as_stored = True
        return builder

    def _with_scope(self, scope: Scope) -> "Builder":
        builder = copy.copy(self)
        builder._scope = scope
        return builder

    # Shares

    def split(self, total: int) -> Share:
        """This rank's units of a width, which may be none.

        They suit the formats and the kernels of the matrices that the share is given to.
        """
        return self._supplier.split(total)

    def split_heads(self, heads: int, kv_heads: int, *, may_idle: bool = False) -> HeadShares:
        """Every rank gets at least one query head, with the KV heads that it reads.

        If ranks `may_idle`, they may outnumber the heads, and some then get no query head.
        """
        supplier = self._supplier
        query, kv = zip(*split_heads(heads, kv_heads, supplier.ranks), strict=True)
        shares = HeadShares(Share.of(list(query), supplier.rank), Share.of(list(kv), supplier.rank))
        if not may_idle:
            supplier.note(shares)
        return shares

    # Weights

    def linear(
        self,
        name: str,
        *,
        inputs: int | Share,
        outputs: int | Share | Sequence[Share],
        bias: bool = False,
        transposed: bool = False,
        role: ModuleRole = "linear",
    ) -> Linear:
        """Its outputs may be several shares one after the other. `transposed` says that it is
        stored as [inputs, outputs], and the role "router" keeps it from being quantized on load."""
        if self._as_stored:
            role = "router"
        return build_linear(
            self._scope, name, inputs, outputs, bias=bias, transposed=transposed, role=role
        )

    def fused_linear(
        self,
        names: Sequence[str],
        *,
        inputs: int,
        outputs: Sequence[int | Share],
        bias: bool = False,
        transposed: bool = False,
        role: ModuleRole = "linear",
    ) -> FusedLinear:
        """`names` has a module for each of `outputs`, or one that holds them all in that order."""
        if self._as_stored:
            role = "router"
        return build_fused_linear(
            self._scope, names, inputs, outputs, bias=bias, transposed=transposed, role=role
        )

    def experts(
        self,
        modules: ExpertModules,
        form: ExpertForm,
        *,
        count: int,
        top_k: int,
        hidden: int,
        width: int,
        activation: MlpActivation,
    ) -> Experts:
        """The plan gives each rank either a slice of every expert's width or some whole experts."""
        return build_experts(
            self._scope,
            modules,
            form,
            count=count,
            top_k=top_k,
            hidden=hidden,
            width=width,
            activation=activation,
        )

    def look_up(self, vocabulary: Vocabulary) -> Callable[[Tensor], Tensor]:
        """From token ids to the embedding's rows."""
        return build_look_up(self._scope, vocabulary)

    def logits(self, vocabulary: Vocabulary) -> Callable[[Tensor], Tensor]:
        """From hidden states to the head's result for every token id."""
        return build_logits(self._scope, vocabulary)

    def matrix(self, name: str, *, inputs: int, outputs: Share) -> Tensor:
        """A linear layer's [outputs, inputs] in the model's dtype, however it is stored."""
        # Like a router, it gains nothing from being quantized on load.
        matrix = self._scope.matrix(name, (outputs.total, inputs), role="router")
        layout = TensorLayout((len(outputs.held), inputs), self.dtype)
        part = TablePart(matrix.cut_rows(outputs.held), (layout,), dequantized=True)
        table = self._supplier.table(part)
        return layout.empty(self.device) if self.planning else table.data

    def tensor(
        self,
        name: str,
        rows: int | Share | Sequence[Share],
        *others: int,
        dtype: DType | None = None,
    ) -> Tensor:
        """Any other tensor of floats, in the model's dtype unless told another.

        Its first dimension may be a share, or several one after the other. The tensor is the
        block's own, to change in place.
        """
        shares: Sequence[Share] = ()
        if not isinstance(rows, int):
            shares = [rows] if isinstance(rows, Share) else rows
            rows = sum(share.total for share in shares)
        part = TensorPart(
            name=self._scope.prefix + name,
            shape=(rows, *others),
            dtype=dtype or self.dtype,
            shares=tuple(shares),
        )
        return self._supplier.tensor(part)

    def scalar(self, name: str) -> Tensor:
        """A stored number, which has no dimensions."""
        part = TensorPart(name=self._scope.prefix + name, shape=(), dtype=self.dtype)
        return self._supplier.tensor(part)

    # Kernels

    def kernel(self, interface: Callable[..., KernelT], spec: Spec) -> KernelT:
        """The device's best kernel of this interface for the spec, in which no size may be zero."""
        # mypy would not take an abstract class as a `type`.
        name = cast(type[KernelT], interface).interface
        return self._supplier.kernel(self._supplier.choose(name, spec))

    def gated_activation(
        self, width: Share, activation: Activation
    ) -> Callable[[Tensor, Tensor], Tensor]:
        """`activation(gate) * up`."""
        if not width.size:
            return lambda gate, up: gate
        spec = GatedActivationSpec(dtype=self.dtype, width=width.size, activation=activation)
        return self.kernel(GatedActivationKernel, spec).run

    def rope(self, rope: Rope) -> RopeTable:
        self._supplier.note(rope)
        return rope_table(rope, self.device)

    def all_reduce(self) -> Callable[[Tensor], Tensor]:
        """The sum of a contiguous tensor over the stage's ranks. It may overwrite its argument."""
        return self._scope.all_reduce

    def stack(self, name: str) -> Callable[[Step], Tensor]:
        """One of the family's other stacks, from its embedding to its head.

        They are on the first pipeline stage, so it is for the decoder's embedding to ask.
        """
        return self._supplier.stack(name)

    def target(self) -> Target:
        """For a `DraftHead`."""
        return self._supplier.target()

    # State

    def window(self, tokens: int | None) -> int | None:
        """The window to compute with: None if no sequence can outgrow it."""
        if tokens is None or tokens >= self._supplier.settings.planned_context:
            return None
        return tokens

    def paged_state(
        self, page: Mapping[str, TensorLayout], window: int | None = None
    ) -> PagedState:
        """Takes the tensors of one page. Pages that a window has passed are given back."""
        block, window = self._scope.prefix, self.window(window)
        if self._supplier.settings.keeps_all_pages:
            window = None
        part = PagedPart(block=block, page=tuple(page.items()), window=window)
        return self._supplier.paged_state(part)

    def recurrent_state(self, slot: Mapping[str, TensorLayout]) -> RecurrentState:
        """Takes the tensors of one sequence."""
        part = RecurrentPart(block=self._scope.prefix, slot=tuple(slot.items()))
        return self._supplier.recurrent_state(part)

    def shared_state(self, layer: int) -> Any:
        """The state that the block in this place asked for in an earlier layer."""
        return self._supplier.shared_state(SharedPart(block=self._scope.prefix, layer=layer))

    # Reports

    def temporaries(self, values: int, dtype: DType | None = None) -> None:
        """The block holds this many values for each token, besides its linear layers' results."""
        self._scope.count_activations(values, dtype)

    def notice(self, text: str) -> None:
        """Tells the user something that loading found."""
        self._supplier.notice(text)
