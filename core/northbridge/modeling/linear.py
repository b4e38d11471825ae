"""Linear layers: cuts stored matrices to a rank's shares, fuses them and pads them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor

from northbridge.backend import LinearKernel, LinearSpec, ModuleRole
from northbridge.errors import NorthbridgeError
from northbridge.modeling.adapters import LinearAdapters
from northbridge.modeling.parts import LinearPart, Matrix
from northbridge.modeling.shares import Share
from northbridge.modeling.step import Step
from northbridge.modeling.supplier import LoadedLinear, Scope, ShareUse

Size = int | Share
Run = Callable[[Tensor], Tensor]


@dataclass(frozen=True, slots=True)
class Product:
    """Matrices that run as one, and their adapters."""

    run: Run
    adapters: LinearAdapters | None = None

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        result = self.run(x)
        if self.adapters:
            self.adapters.add(x, result, step)
        return result


class Linear:
    """If its inputs are a share, its result is summed over the ranks."""

    def __init__(self, product: Product, all_reduce: Run | None) -> None:
        self._product = product
        self._all_reduce = all_reduce

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        result = self._product(x, step)
        return self._all_reduce(result) if self._all_reduce else result


class FusedLinear:
    """Several projections of one input. Those that are stored alike run as one."""

    def __init__(
        self, groups: Sequence[tuple[Product, list[int]]], biases: Sequence[Tensor | None]
    ) -> None:
        self._groups = groups
        self.biases = biases
        """This rank's part of each projection's bias, to be read but not changed."""

    def __call__(self, x: Tensor, step: Step) -> list[Tensor]:
        results: list[Tensor] = []
        for product, widths in self._groups:
            results += product(x, step).split_with_sizes(widths, -1)
        return results


@dataclass(frozen=True)
class Projection:
    """A rank's slice of a matrix, with the sizes that it is padded to."""

    matrix: Matrix
    inputs: Size
    outputs: Size

    @classmethod
    def cut(cls, matrix: Matrix, inputs: Size, outputs: Size) -> "Projection":
        if isinstance(inputs, Share) and isinstance(outputs, Share):
            raise ValueError(f"{matrix.name} can be split by its inputs or its outputs, not both")
        if isinstance(inputs, Share):
            if sum(len(part) for part in inputs.parts) != inputs.total:
                raise NorthbridgeError(
                    f"{matrix.name} is summed over the ranks, and several of them hold the same "
                    "inputs of it."
                )
            matrix = matrix.cut_columns(inputs.held)
        if isinstance(outputs, Share):
            matrix = matrix.cut_rows(outputs.held)
        return cls(matrix, inputs, outputs)

    @property
    def is_empty(self) -> bool:
        return not (self.matrix.rows and self.matrix.columns)


def build_linear(
    scope: Scope,
    name: str,
    inputs: Size,
    outputs: Size | Sequence[Share],
    *,
    bias: bool,
    transposed: bool,
    role: ModuleRole,
) -> Linear:
    sizes = [outputs] if isinstance(outputs, int | Share) else outputs
    heights = [_total(size) for size in sizes]
    shape = sum(heights), _total(inputs)
    whole = scope.matrix(name, shape, role=role, bias=bias, transposed=transposed)
    pieces = zip(cut_apart(whole, heights), sizes, strict=True)
    projections = [Projection.cut(piece, inputs, size) for piece, size in pieces]
    product, _ = _load_or_skip(scope, projections)
    if isinstance(inputs, Share):
        scope.count_activations(inputs.size)
        return Linear(product, scope.all_reduce)
    scope.count_activations(sum(_local(size) for size in sizes))
    return Linear(product, None)


def build_fused_linear(
    scope: Scope,
    names: Sequence[str],
    inputs: int,
    outputs: Sequence[Size],
    *,
    bias: bool,
    transposed: bool,
    role: ModuleRole,
) -> FusedLinear:
    stored = partial(scope.matrix, role=role, bias=bias, transposed=transposed)
    heights = [_total(size) for size in outputs]
    if len(names) == 1:
        matrices = cut_apart(stored(names[0], (sum(heights), inputs)), heights)
    else:
        matrices = [stored(n, (rows, inputs)) for n, rows in zip(names, heights, strict=True)]
    projections = [
        Projection.cut(matrix, inputs, size) for matrix, size in zip(matrices, outputs, strict=True)
    ]
    groups = []
    biases: list[Tensor | None] = []
    for group in _fusable_groups(projections):
        widths = [_local(projection.outputs) for projection in group]
        product, joined_bias = _load_or_skip(scope, group)
        groups.append((product, widths))
        biases += [None] * len(group) if joined_bias is None else joined_bias.split(widths)
        scope.count_activations(sum(widths))
    return FusedLinear(groups, biases)


def cut_apart(fused: Matrix, heights: Sequence[int]) -> list[Matrix]:
    """The matrices that one module holds, one under the other."""
    matrices, start = [], 0
    for rows in heights:
        matrices.append(fused.cut_rows(range(start, start + rows)))
        start += rows
    return matrices


def linear_part(
    scope: Scope, group: Sequence[Projection], *, for_logits: bool = False
) -> LinearPart:
    """Has a kernel chosen that runs these projections as one."""
    first = group[0]
    heights = tuple(_local(projection.outputs) for projection in group)
    spec = LinearSpec(
        dtype=scope.settings.dtype,
        input_rounding=first.matrix.input_rounding,
        inputs=_local(first.inputs),
        outputs=sum(heights),
        encoding=first.matrix.encoding,
        bias=first.matrix.bias,
    )
    _note_uses(scope, group, spec)
    choice = scope.supplier.choose(LinearKernel.interface, spec, for_logits=for_logits)
    matrices = tuple(projection.matrix for projection in group)
    return LinearPart(choice=choice, matrices=matrices, heights=heights)


def _note_uses(scope: Scope, group: Sequence[Projection], spec: LinearSpec) -> None:
    def with_inputs(size: int) -> LinearSpec:
        return replace(spec, inputs=size)

    def with_outputs(share: Share, size: int) -> LinearSpec:
        uses = sum(projection.outputs == share for projection in group)
        return replace(spec, outputs=spec.outputs + uses * (size - share.size))

    note_use, first = scope.supplier.note_use, group[0]
    use = partial(ShareUse, interface=LinearKernel.interface)
    if isinstance(first.inputs, Share):
        note_use(use(share=first.inputs, spec_at=with_inputs, unit=first.matrix.column_unit))
    for outputs in dict.fromkeys(projection.outputs for projection in group):
        if isinstance(outputs, Share):
            note_use(use(share=outputs, spec_at=partial(with_outputs, outputs)))


def _load_or_skip(scope: Scope, group: Sequence[Projection]) -> tuple[Product, Tensor | None]:
    """The call and the bias. A rank that holds no unit needs no kernel."""
    if all(projection.is_empty for projection in group):
        width = sum(_local(projection.outputs) for projection in group)
        return Product(lambda x: x.new_zeros((len(x), width))), None
    part = linear_part(scope, group)
    loaded: LoadedLinear = scope.supplier.linear(part)
    return Product(loaded.kernel.run, scope.supplier.adapters(part)), loaded.bias


def _fusable_groups(projections: Sequence[Projection]) -> list[list[Projection]]:
    groups = [[projections[0]]]
    for projection in projections[1:]:
        if _can_fuse(groups[-1][-1], projection):
            groups[-1].append(projection)
        else:
            groups.append([projection])
    return groups


def _can_fuse(first: Projection, second: Projection) -> bool:
    if first.matrix.encoding.indexed_groups:
        return False  # Each act-order matrix has a column order of its own.
    return (
        first.matrix.encoding == second.matrix.encoding
        and first.matrix.input_rounding == second.matrix.input_rounding
        and first.is_empty == second.is_empty
    )


def _total(size: Size) -> int:
    return size.total if isinstance(size, Share) else size


def _local(size: Size) -> int:
    return size.size if isinstance(size, Share) else size
