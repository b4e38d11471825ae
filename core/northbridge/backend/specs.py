"""What a kernel is asked to do: frozen, with every size already local to one rank.

A spec's `features` are what a kernel must have declared to be considered. A field added later
that changes results is a feature whenever it is off its default, so an earlier kernel declines it.
"""

from dataclasses import dataclass
from typing import Literal

from northbridge.backend.encodings import Encoding
from northbridge.backend.hardware import DType
from northbridge.backend.layout import TensorLayout

CacheType = Literal["auto", "fp8_e4m3", "fp8_e5m2", "int8_per_token_head", "int4_per_token_head"]
Activation = Literal["silu", "gelu", "gelu_tanh"]
MlpActivation = Literal[Activation, "relu2"]
"""Those, and the square of ReLU."""
InputRounding = Literal["int8", "fp8", "fp4"]


def _present(**optional: object) -> set[str]:
    return {name for name, value in optional.items() if value}


@dataclass(frozen=True, kw_only=True)
class Spec:
    dtype: DType
    """Of activations, in and out."""

    def features(self) -> set[str]:
        return {f"dtype:{self.dtype}"}

    def summary(self) -> str:
        """What sets it apart in a plan's summary. With nothing, it is listed as a small op."""
        return ""


@dataclass(frozen=True, kw_only=True)
class AttentionSpec(Spec):
    """Causal attention. Query head h reads KV head `h // (heads // kv_heads)`."""

    heads: int
    kv_heads: int
    head_size: int
    page_size: int
    scale: float
    window: int | None = None
    """A query sees this many tokens, itself included."""
    soft_cap: float | None = None
    """Scaled scores become `soft_cap * tanh(score / soft_cap)`."""
    cache_type: CacheType = "auto"
    """"auto" is `dtype`. The layout and the rounding scheme of the others are the kernel's own."""
    chunked: bool = False
    """The window does not slide: a query sees back to the last multiple of `window`."""
    sinks: bool = False
    """Each head has one more score, from `load_sinks`, which joins the softmax and has no value."""
    max_context: int | None = None
    """No sequence is longer. It is no feature, since a kernel is right without it."""
    both_ways: bool = False
    """A query also sees as many later tokens as `AttentionBatch.ahead` says: its image's rest."""

    def features(self) -> set[str]:
        named = {f"head_size:{self.head_size}", f"cache:{self.cache_type}"}
        optional = _present(
            window=self.window,
            soft_cap=self.soft_cap,
            chunked=self.chunked,
            sinks=self.sinks,
            both_ways=self.both_ways,
        )
        return super().features() | named | optional

    def summary(self) -> str:
        reach = "full"
        if self.window:
            reach = f"{'chunk' if self.chunked else 'window'} {self.window}"
        return f"{reach}, head {self.head_size}"

    def first_seen(self, position: int) -> int:
        """The earliest position that a query at `position` sees."""
        if self.window is None:
            return 0
        if self.chunked:
            return position - position % self.window
        return max(0, position - self.window + 1)


@dataclass(frozen=True, kw_only=True)
class MatrixStateSpec(Spec):
    """A recurrence whose state is a [key_size, value_size] matrix for each value head.

    Value head h reads key head `h // (value_heads // key_heads)`.
    """

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int

    def features(self) -> set[str]:
        return super().features() | {f"key_size:{self.key_size}", f"value_size:{self.value_size}"}

    def summary(self) -> str:
        return f"head {self.key_size} x {self.value_size}"

    def matrices(self) -> dict[str, TensorLayout]:
        """One sequence's state, unless a kernel holds it in another way."""
        shape = self.value_heads, self.key_size, self.value_size
        return {"matrices": TensorLayout(shape, "float32")}


@dataclass(frozen=True, kw_only=True)
class WeightSpec(Spec):
    input_rounding: InputRounding | None = None
    """The kernel may round its inputs to this type, with scales that it takes from each token.

    If no fast kernel accepts that, the core asks again without it.
    """

    def features(self) -> set[str]:
        rounding = {f"inputs:{self.input_rounding}"} if self.input_rounding else set()
        return super().features() | rounding

    def _summary_of(self, *encodings: Encoding) -> str:
        details = list(dict.fromkeys(map(str, encodings)))
        if self.input_rounding:
            details.append(f"{self.input_rounding} inputs")
        return ", ".join(details)


@dataclass(frozen=True, kw_only=True)
class LinearSpec(WeightSpec):
    inputs: int
    outputs: int
    encoding: Encoding
    bias: bool = False

    def features(self) -> set[str]:
        return super().features() | self.encoding.features() | _present(bias=self.bias)

    def summary(self) -> str:
        return self._summary_of(self.encoding)


@dataclass(frozen=True, kw_only=True)
class Clamp:
    """A bounded SwiGLU: `g * sigmoid(steepness * g) * (u + 1)`.

    g is the gate, held below `limit`, and u is the up, held between `-limit` and `limit`.
    """

    limit: float
    steepness: float


@dataclass(frozen=True, kw_only=True)
class MoESpec(WeightSpec):
    """Experts that each compute `down(activation(gate(x)) * up(x))`."""

    experts: int
    top_k: int
    hidden_size: int
    width: int
    activation: MlpActivation
    gate_up_encoding: Encoding
    down_encoding: Encoding
    gated: bool = True
    """Without a gate, an expert computes `down(activation(up(x)))`."""
    clamp: Clamp | None = None
    """It takes the place of `activation(gate) * up`, for gated experts with "silu"."""
    bias: bool = False
    """Every projection of every expert has one."""
    weighs_inputs: bool = False
    """An expert's weight multiplies its input and not its result. Such experts have no bias."""
    absent_experts: int = 0
    """The layer has this many more, which run elsewhere. Their id is -1, and they add nothing.

    `top_k` may then exceed `experts`, and a token may have none that is here.
    """

    def __post_init__(self) -> None:
        if self.clamp and not (self.gated and self.activation == "silu"):
            raise ValueError("only gated experts with silu can be clamped")
        if self.weighs_inputs and self.bias:
            raise ValueError("experts that weigh their inputs cannot have biases")

    def features(self) -> set[str]:
        encodings = self.gate_up_encoding.features() | self.down_encoding.features()
        # Earlier kernels declare "activation:*", or "bias" along with their linear kernels.
        activation = "relu2" if self.activation == "relu2" else f"activation:{self.activation}"
        variants = _present(
            ungated=not self.gated,
            clamp=self.clamp,
            expert_bias=self.bias,
            weighs_inputs=self.weighs_inputs,
            absent_experts=self.absent_experts,
        )
        return super().features() | encodings | {activation} | variants

    def matrices(self) -> dict[str, tuple[Encoding, int, int]]:
        """The encoding, outputs and inputs of an expert's "gate" (if any), "up" and "down"."""
        widening = self.gate_up_encoding, self.width, self.hidden_size
        narrowing = self.down_encoding, self.hidden_size, self.width
        gate = {"gate": widening} if self.gated else {}
        return gate | {"up": widening, "down": narrowing}

    def bias_layout(self) -> dict[str, TensorLayout]:
        """The part of a kernel's `weight_layout` that `load_biases` is given."""
        if not self.bias:
            return {}
        return {
            f"{matrix}.bias": TensorLayout((self.experts, rows), self.dtype)
            for matrix, (_, rows, _) in self.matrices().items()
        }

    def summary(self) -> str:
        return self._summary_of(self.gate_up_encoding, self.down_encoding)


@dataclass(frozen=True, kw_only=True)
class NormSpec(Spec):
    width: int
    eps: float
    centered: bool = False
    """LayerNorm, which subtracts the mean and may have a bias, rather than RMSNorm."""
    input_scale: float = 1.0
    """Multiplies the input before it is added to the residual."""

    def features(self) -> set[str]:
        optional = _present(centered=self.centered, input_scale=self.input_scale != 1)
        return super().features() | optional


@dataclass(frozen=True, kw_only=True)
class RotarySpec(Spec):
    head_size: int
    rotary_size: int
    """The leading part of each head that rotates."""
    interleaved: bool = False
    """Pairs are (2i, 2i + 1) rather than (i, i + rotary_size / 2)."""
    heads: tuple[int, int] | None = None
    """Those of q and of k on this rank, if the block said."""

    def features(self) -> set[str]:
        partial = self.rotary_size != self.head_size
        return super().features() | _present(interleaved=self.interleaved, partial=partial)


@dataclass(frozen=True, kw_only=True)
class GatedActivationSpec(Spec):
    width: int
    activation: Activation

    def features(self) -> set[str]:
        return super().features() | {f"activation:{self.activation}"}
