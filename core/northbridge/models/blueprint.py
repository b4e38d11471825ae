"""One rank's share of a model, as data: its slices, and the kernel for each part.

The planner counts bytes from a blueprint and the worker builds from the same one, so the two
cannot disagree. Inside a layer, names are relative to the layer.
"""

from collections.abc import Iterator
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any, Generic, TypeVar

from northbridge.backend import (
    Activation,
    AttentionSpec,
    DType,
    Encoding,
    InputRounding,
    LinearSpec,
    ModuleRole,
    MoESpec,
    RotarySpec,
    Spec,
    TensorLayout,
)
from northbridge.models.rope import Rope

PartT = TypeVar("PartT")
SpecT = TypeVar("SpecT", bound=Spec, covariant=True)


@dataclass(frozen=True, kw_only=True)
class Choice(Generic[SpecT]):
    """The kernel that runs a spec, with what it said about itself."""

    interface: str
    spec: SpecT
    kernel: str
    passed_over: tuple[tuple[str, str], ...]
    """Each kernel that would have been preferred, and why it was not taken."""
    weight_only: bool
    """Inputs could have been rounded too, but no kernel does that."""
    tensors: tuple[TensorLayout, ...]
    """Its weights or, for attention, one page."""
    workspace_bytes: int
    capturable: bool
    repacks: bool
    gives_rows: bool
    loads_by_expert: bool


@dataclass(frozen=True, kw_only=True)
class Matrix:
    """A slice of a stored module."""

    name: str
    """With `{}` for the index, if experts are stored one by one."""
    shape: tuple[int, int]
    """The whole module's outputs and inputs."""
    rows: range
    columns: range
    encoding: Encoding
    input_rounding: InputRounding | None
    role: ModuleRole = "linear"
    transposed: bool = False
    bias: bool = False
    experts: int = 0

    @property
    def stacked(self) -> int:
        """The number of experts that one stored tensor holds, if it has a dimension for them."""
        return 0 if "{}" in self.name else self.experts

    def cut_rows(self, part: range) -> "Matrix":
        return replace(self, rows=self.rows[part.start : part.stop])

    def cut_columns(self, part: range) -> "Matrix":
        """Ranks' results are summed, so only the first slice keeps the bias."""
        encoding = self.encoding.from_column(part.start)
        return replace(self, columns=part, encoding=encoding, bias=self.bias and part.start == 0)


@dataclass(frozen=True)
class Floats:
    """A whole stored tensor, by its full name."""

    name: str
    shape: tuple[int, ...]
    dtype: DType = "float32"


@dataclass(frozen=True, kw_only=True)
class LinearPart:
    choice: Choice[LinearSpec]
    matrices: tuple[Matrix, ...]
    """Run as one, each under the one before."""
    heights: tuple[int, ...]
    """Each one's rows, with padding."""


@dataclass(frozen=True, kw_only=True)
class NormPart:
    choice: Choice[Spec]
    weight: Floats | None = None
    bias: Floats | None = None
    offset: float = 0.0
    factor: float = 1.0
    """The kernel is given `(weight + offset) * factor`."""


@dataclass(frozen=True, kw_only=True)
class AttentionPart:
    heads: range
    kv_heads: range
    qkv: tuple[LinearPart, ...]
    """Together they give q, k and v, or only q and k if the keys are the values too."""
    q_norm: NormPart | None
    k_norm: NormPart | None
    v_norm: NormPart | None
    rope: Rope | None
    rotary: Choice[RotarySpec] | None
    choice: Choice[AttentionSpec]
    pool: int
    output: LinearPart


@dataclass(frozen=True, kw_only=True)
class MlpPart:
    gate_up: tuple[LinearPart, ...]
    activation: Activation
    gating: Choice[Spec] | None
    """None if the MLP has no gate."""
    down: LinearPart


@dataclass(frozen=True, kw_only=True)
class ExpertsPart:
    router_norm: NormPart | None
    router: LinearPart
    renormalize: bool
    expert_scale: Floats | None
    norm: NormPart | None
    choice: Choice[MoESpec]
    gate: Matrix
    up: Matrix
    down: Matrix


@dataclass(frozen=True, kw_only=True)
class LayerPart:
    """One kind of layer. A rank that has no unit of the MLP or the experts has None for them."""

    indices: tuple[int, ...]
    attention_norm: NormPart
    attention: AttentionPart
    after_attention_norm: NormPart | None
    mlp_norm: NormPart
    mlp: MlpPart | None
    experts: ExpertsPart | None
    branch_norms: tuple[NormPart, NormPart] | None
    """After the MLP and after the experts, in a layer that has both."""
    after_mlp_norm: NormPart | None
    scale: Floats | None


@dataclass(frozen=True, kw_only=True)
class EmbeddingPart:
    table: Matrix | None
    """None if this rank has none of the vocabulary."""
    scale: float
    positions: Floats | None


@dataclass(frozen=True, kw_only=True)
class HeadPart:
    norm: NormPart
    linear: LinearPart | None
    shares_embedding: bool
    stored_copy: str | None
    """The name under which the checkpoint also has a head, although it is tied."""
    widths: tuple[int, ...]
    """Every tensor rank's part of the vocabulary."""
    scale: float
    cap: float | None


@dataclass(frozen=True, kw_only=True)
class Blueprint:
    dtype: DType
    hidden_size: int
    residual_scale: float
    layer_prefix: str
    """With `{}` for the index."""
    embedding: EmbeddingPart | None
    layers: tuple[LayerPart, ...]
    head: HeadPart | None


def parts(whole: Any, kind: type[PartT]) -> Iterator[PartT]:
    """Everything of one type inside a blueprint, or inside any of its parts."""
    if isinstance(whole, kind):
        yield whole
    elif isinstance(whole, tuple):
        for item in whole:
            yield from parts(item, kind)
    elif is_dataclass(whole) and not isinstance(whole, Choice | Matrix | Rope):
        for field in fields(whole):
            yield from parts(getattr(whole, field.name), kind)
