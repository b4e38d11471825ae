"""The supplier behind a worker's builders. It follows the Plan, and puts weights on the device."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from northbridge.backend import (
    AdapterSpec,
    AdapterWeights,
    Encoding,
    MoESpec,
    PackedWeight,
    Spec,
    torch_dtype,
)
from northbridge.checkpoint.weights import RandomWeights, Weights
from northbridge.errors import NorthbridgeError
from northbridge.execution.kernels import KernelMaker
from northbridge.modeling.adapters import LinearAdapters
from northbridge.modeling.parts import (
    AdapterPart,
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
from northbridge.modeling.state import PagedState, RecurrentState, State
from northbridge.modeling.step import Step
from northbridge.modeling.supplier import Collectives, LoadedLinear, Settings, Supplier, Target
from northbridge.planning.blueprint import Record

StateT = TypeVar("StateT", bound=State)

_COMPARED_ROWS = 4096


@dataclass(kw_only=True)
class Loading:
    """What all of a rank's loaders share, and what they have loaded."""

    settings: Settings
    pool_windows: list[int | None]
    weights: Weights
    make_kernel: KernelMaker
    rank: int
    ranks: int
    collectives: Collectives
    stacks: Mapping[str, Callable[[Step], Tensor]]
    """Those that have been loaded so far."""
    target: Target | None = None
    holders: list[object] = field(default_factory=list)
    """The tensors that were loaded, or the kernels that took them."""
    states: list[State] = field(default_factory=list)
    states_by_block: dict[str, State] = field(default_factory=dict)
    adapters: list[LinearAdapters] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)


class Loader(Supplier):
    planning = False

    def __init__(self, loading: Loading, record: Record, root: str, layer_prefix: str) -> None:
        super().__init__(loading.settings, root, loading.rank, loading.ranks)
        self.device = loading.make_kernel.device
        self.collectives = loading.collectives
        self._loading, self._weights = loading, loading.weights
        self._is_random = isinstance(loading.weights, RandomWeights)
        self._planned, self._layer_prefix = set(record.parts), layer_prefix
        self._shares = iter(record.of_type(Share))
        self._expert_shares = iter(record.of_type(ExpertShares))
        self._choices = {(c.interface, c.asked): c for c in record.of_type(KernelChoice)}
        self._adapter_parts = record.of_type(AdapterPart)

    def split(self, total: int) -> Share:
        share = next(self._shares, None)
        if share is None or share.total != total:
            raise self._unplanned(f"a share of {total}")
        return share

    def split_experts(self, count: int, width: int) -> ExpertShares:
        shares = next(self._expert_shares, None)
        if shares is None or (shares.count, shares.width.total) != (count, width):
            raise self._unplanned(f"a share of {count} experts")
        return shares

    def choose(self, interface: str, spec: Spec, *, for_logits: bool = False) -> KernelChoice:
        if (interface, spec) not in self._choices:
            raise self._unplanned(f"a kernel for {spec}")
        return self._choices[interface, spec]

    def kernel(self, choice: KernelChoice) -> Any:
        return self._loading.make_kernel(choice)

    def linear(self, part: LinearPart, instead: Sequence[Matrix] = ()) -> LoadedLinear:
        self._expect(part)
        spec: Any = part.choice.spec
        pieces = list(zip(instead or part.matrices, part.heights, strict=True))
        matrices = [self._matrix(matrix).pad(rows, spec.inputs) for matrix, rows in pieces]
        weight = PackedWeight.concatenate(matrices) if len(matrices) > 1 else matrices[0]
        del matrices
        weight, bias = weight.to(self.device), None
        if spec.bias:
            bias = torch.cat([self._bias(*piece) for piece in pieces]).to(self.device)
        kernel = self._holding_kernel(part.choice)
        kernel.load(weight, bias)
        return LoadedLinear(kernel, weight, bias)

    def adapters(self, part: LinearPart) -> LinearAdapters | None:
        matrices = tuple(matrix for matrix in part.matrices if matrix.rows)
        planned = next((each for each in self._adapter_parts if each.matrices == matrices), None)
        if planned is None:
            return None
        spec = planned.choice.spec
        assert isinstance(spec, AdapterSpec)
        layouts = spec.weight_layout().items()
        weights = {name: self._keep(layout.empty(self.device).zero_()) for name, layout in layouts}
        kernel = self.kernel(planned.choice)
        adapters = LinearAdapters(self.root, planned, kernel, AdapterWeights(**weights))
        self._loading.adapters.append(adapters)
        return adapters

    def experts(self, part: ExpertsPart) -> Any:
        self._expect(part)
        spec, kernel = part.choice.spec, self._holding_kernel(part.choice)
        assert isinstance(spec, MoESpec)
        matrices = dict(zip(spec.matrices(), part.matrices, strict=True))
        sizes = {role: (rows, columns) for role, (_, rows, columns) in spec.matrices().items()}
        at_once = 1 if part.choice.loads_by_expert else spec.experts
        stacks: dict[str, PackedWeight] = {}
        for first in range(0, spec.experts, at_once):
            # Random experts are all alike, so they are drawn once.
            if not (self._is_random and stacks):
                experts = part.experts[first : first + at_once]
                for role, matrix in matrices.items():
                    stacks[role] = self._stacked(matrix, sizes[role], experts)
            kernel.load(stacks.get("gate"), stacks["up"], stacks["down"])
        if spec.bias:
            biases = {}
            for role, (rows, _) in sizes.items():
                biases[role] = self._biases(matrices[role], rows, part.experts)
            kernel.load_biases(biases)
        return kernel

    def table(self, part: TablePart) -> PackedWeight:
        # A tied embedding needs a table after all if the stored head turns out to differ.
        if part.matrix.role != "tied_embedding":
            self._expect(part)
        weight = self._matrix(part.matrix)
        if part.dequantized:
            values = weight.dequantize().to(torch_dtype(self.settings.dtype))
            weight = PackedWeight(Encoding(), values.shape[1], values)
        return weight.map(self._keep)

    def tensor(self, part: TensorPart) -> Tensor:
        self._expect(part)
        name = self.root + part.name
        if not part.shares:
            return self._keep(self._weights.tensor(name, part.shape, dtype=part.dtype))
        pieces, start = [], 0
        for share in part.shares:
            rows = range(start + share.held.start, start + share.held.stop)
            held = self._weights.tensor(name, part.shape, rows, part.dtype)
            pieces += [held, held.new_zeros((share.size - len(rows), *part.shape[1:]))]
            start += share.total
        return self._keep(torch.cat(pieces))

    def paged_state(self, part: PagedPart) -> PagedState:
        self._expect(part)
        state = PagedState(dict(part.page), self._loading.pool_windows.index(part.window))
        return self._add_state(part.block, state)

    def recurrent_state(self, part: RecurrentPart) -> RecurrentState:
        self._expect(part)
        return self._add_state(part.block, RecurrentState(dict(part.slot)))

    def shared_state(self, part: SharedPart) -> State:
        return self._loading.states_by_block[self._layer_prefix.format(part.layer) + part.block]

    def stack(self, name: str) -> Callable[[Step], Tensor]:
        if name not in self._loading.stacks:
            raise NorthbridgeError(
                f"The model asks for the stack {name!r}, which this rank does not have.",
                "List it in the family's other_stacks, and ask for it on the first stage.",
            )
        return self._loading.stacks[name]

    def target(self) -> Target:
        assert self._loading.target is not None, "only a draft head has a target"
        return self._loading.target

    def notice(self, text: str) -> None:
        self._loading.notices.append(text)

    def differs(self, matrix: Matrix, other: str) -> bool:
        if self._is_random or other not in self.settings.scheme:
            return False
        for start in range(0, len(matrix.rows), _COMPARED_ROWS):
            rows = matrix.rows[start : start + _COMPARED_ROWS]
            ours = self._weights.tensor(f"{matrix.name}.weight", matrix.shape, rows)
            if not torch.equal(ours, self._weights.tensor(f"{other}.weight", matrix.shape, rows)):
                return True
        return False

    def _expect(self, part: Part) -> None:
        if part not in self._planned:
            raise self._unplanned(str(part))

    def _unplanned(self, what: str) -> NorthbridgeError:
        return NorthbridgeError(
            f"While loading {self.root or 'its ends'}, the model asked for {what}, which is not "
            "in the plan.",
            "A block must make the same requests each time, and machines need the same plugins.",
        )

    def _add_state(self, block: str, state: StateT) -> StateT:
        self._loading.states.append(state)
        self._loading.states_by_block[self.root + block] = state
        return state

    def _keep(self, tensor: Tensor) -> Tensor:
        tensor = tensor.contiguous().to(self.device)
        self._loading.holders.append(tensor)
        return tensor

    def _holding_kernel(self, choice: KernelChoice) -> Any:
        kernel = self.kernel(choice)
        self._loading.holders.append(kernel)
        return kernel

    def _matrix(self, matrix: Matrix) -> PackedWeight:
        return self._weights.matrix(
            self.root + matrix.name,
            matrix.shape,
            matrix.rows,
            matrix.columns,
            role=matrix.role,
            transposed=matrix.transposed,
        )

    def _bias(self, matrix: Matrix, padded_rows: int) -> Tensor:
        name, shape = matrix.bias_tensor()
        bias = self._weights.tensor(self.root + name, shape, matrix.rows)
        return functional.pad(bias, (0, padded_rows - len(matrix.rows)))

    def _biases(self, matrix: Matrix, padded_rows: int, experts: Sequence[int]) -> Tensor:
        def read(expert: int) -> Tensor:
            name, shape = matrix.bias_tensor(expert)
            return self._weights.tensor(self.root + name, shape).cpu()

        biases = torch.zeros((len(experts), padded_rows), dtype=torch_dtype(self.settings.dtype))
        # Of a sum over the ranks, only the first term has the bias.
        if matrix.bias:
            whole = read(0)[list(experts)] if matrix.stacked else torch.stack([*map(read, experts)])
            biases[:, : len(matrix.rows)] = whole[:, list(matrix.rows)]
        return biases.to(self.device)

    def _stacked(
        self, matrix: Matrix, size: tuple[int, int], experts: Sequence[int]
    ) -> PackedWeight:
        name = self.root + matrix.name
        names = name if matrix.stacked else [name.format(i) for i in range(matrix.experts)]
        stack = self._weights.experts(
            names,
            matrix.experts,
            matrix.shape,
            matrix.rows,
            matrix.columns,
            pad_to=size,
            only=experts,
            transposed=matrix.transposed,
            planned=matrix.encoding,
        )
        return stack.to(self.device)
