"""Which matrices a checkpoint holds for a model, under which names and in which encodings."""

from dataclasses import dataclass
from itertools import accumulate

from northbridge.backend import ModuleRole
from northbridge.checkpoint.scheme import Scheme
from northbridge.models.blueprint import Matrix
from northbridge.models.shape import ExpertsShape, LayerShape, ModelShape


@dataclass(frozen=True, kw_only=True)
class StoredLayer:
    """Layers that are equal in this are of one kind, and are planned and rehearsed once."""

    shape: LayerShape
    qkv: tuple[Matrix, ...]
    output: Matrix
    mlp: tuple[Matrix, ...]
    """Gate (if there is one), up and down."""
    router: Matrix | None
    experts: tuple[Matrix, ...]


class StoredModel:
    def __init__(self, shape: ModelShape, scheme: Scheme) -> None:
        self.shape = shape
        self.scheme = scheme
        names = shape.family.names
        self.prefix = self._find_prefix()
        self.layer_prefix = self.prefix + names.layer
        self.layers = tuple(self._layer(index) for index in range(len(shape.layers)))

        size = shape.vocab_size, shape.hidden_size
        # Older multimodal checkpoints keep the head beside the language model.
        beside = self.prefix.removesuffix("model.") + names.head
        head = self._matrix("", beside if beside in scheme else names.head, size, role="head")
        is_stored = head.name in scheme
        quantized_apart = is_stored and scheme.format and head.encoding.element != "dense"
        self.tied = shape.tied and not quantized_apart
        role: ModuleRole = "tied_embedding" if self.tied else "embedding"
        self.embedding = self._matrix("", self.prefix + names.embedding, size, role=role)
        self.head = self.embedding if self.tied else head
        self.stored_copy = head.name if self.tied and is_stored else None

    def _find_prefix(self) -> str:
        names = self.shape.family.names
        found = [prefix for prefix in names.prefixes if prefix + names.embedding in self.scheme]
        nested = [p for p in names.prefixes if self.shape.multimodal and "language_model" in p]
        return (found or nested or names.prefixes)[0]

    def _layer(self, index: int) -> StoredLayer:
        family, shape, hidden = self.shape.family, self.shape.layers[index], self.shape.hidden_size
        names, at = family.names, self.layer_prefix.format(index)

        def linear(name: str, size: tuple[int, int], bias: bool) -> Matrix:
            return self._matrix(at, name, size, bias=bias, transposed=family.transposed)

        def widening(modules: tuple[str, ...], heights: list[int], bias: bool) -> list[Matrix]:
            if len(modules) > 1:
                return [linear(modules[i], (rows, hidden), bias) for i, rows in enumerate(heights)]
            return _apart(linear(modules[0], (sum(heights), hidden), bias), heights)

        q, kv = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
        qkv = widening(
            names.qkv, [q, kv] if shape.values_from_keys else [q, kv, kv], shape.qkv_bias
        )
        mlp = []
        if width := shape.mlp_width:
            mlp = widening(names.gate_up, [width] * (1 + family.gated), shape.mlp_bias)
            mlp.append(linear(names.down, (hidden, width), shape.mlp_bias))
        router = None
        if shape.experts:
            size = shape.experts.count, hidden
            router = self._matrix(at, names.experts.router, size, role="router")
        return StoredLayer(
            shape=shape,
            qkv=tuple(qkv),
            output=linear(names.output, (hidden, q), shape.output_bias),
            mlp=tuple(mlp),
            router=router,
            experts=self._experts(at, shape.experts) if shape.experts else (),
        )

    def _experts(self, at: str, shape: ExpertsShape) -> tuple[Matrix, ...]:
        names, hidden, width = self.shape.family.names.experts, self.shape.hidden_size, shape.width

        def matrix(name: str, rows: int, columns: int) -> Matrix:
            return self._matrix(at, name, (rows, columns), experts=shape.count)

        usually = names.usually_stacked and not self.scheme.format
        one_by_one = at + names.down.format(0) in self.scheme
        if at + names.stacked_down in self.scheme or (usually and not one_by_one):
            gate_up = _apart(matrix(names.stacked_gate_up, 2 * width, hidden), [width, width])
            return *gate_up, matrix(names.stacked_down, hidden, width)
        gate, up = (matrix(name, width, hidden) for name in (names.gate, names.up))
        return gate, up, matrix(names.down, hidden, width)

    def _matrix(
        self,
        at: str,
        name: str,
        shape: tuple[int, int],
        *,
        role: ModuleRole = "linear",
        bias: bool = False,
        transposed: bool = False,
        experts: int = 0,
    ) -> Matrix:
        stacked = 0 if "{}" in name else experts
        encoding, rounding = self.scheme.describe(
            at + name.format(0), *shape, role=role, stacked=stacked
        )
        return Matrix(
            name=name,
            shape=shape,
            rows=range(shape[0]),
            columns=range(shape[1]),
            encoding=encoding,
            input_rounding=rounding,
            role=role,
            transposed=transposed,
            bias=bias,
            experts=experts,
        )


def _apart(fused: Matrix, heights: list[int]) -> list[Matrix]:
    ends = accumulate(heights)
    return [fused.cut_rows(range(end - rows, end)) for rows, end in zip(heights, ends, strict=True)]
