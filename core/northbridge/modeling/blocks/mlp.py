"""MLPs, with a gate and without."""

from collections.abc import Sequence

from torch import Tensor
from torch.nn import functional

from northbridge.backend import Activation, MlpActivation
from northbridge.modeling.builder import Builder
from northbridge.modeling.step import Step


class FeedForward:
    """Marks a block that reads only each token's hidden state, so it may be given just some."""


class GatedMlp(FeedForward):
    def __init__(
        self,
        b: Builder,
        hidden: int,
        width: int,
        activation: Activation,
        *,
        gate_up: Sequence[str] = ("gate_proj", "up_proj"),
        down: str = "down_proj",
        bias: bool = False,
        transposed: bool = False,
    ) -> None:
        """`gate_up` is two modules, or one that holds both."""
        share = b.split(width)
        self.gate_up = b.fused_linear(
            gate_up, inputs=hidden, outputs=[share, share], bias=bias, transposed=transposed
        )
        self.activate = b.gated_activation(share, activation)
        self.down = b.linear(down, inputs=share, outputs=hidden, bias=bias, transposed=transposed)

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        return self.down(self.activate(*self.gate_up(x, step)), step)


class Mlp(FeedForward):
    def __init__(
        self,
        b: Builder,
        hidden: int,
        width: int,
        activation: MlpActivation,
        *,
        up: str = "up_proj",
        down: str = "down_proj",
        bias: bool = False,
        transposed: bool = False,
        outputs: int | None = None,
    ) -> None:
        """It gives `hidden` values for each token, unless `outputs` says another number."""
        share = b.split(width)
        self.up = b.linear(up, inputs=hidden, outputs=share, bias=bias, transposed=transposed)
        self.activation = activation
        self.down = b.linear(
            down, inputs=share, outputs=outputs or hidden, bias=bias, transposed=transposed
        )

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        x = self.up(x, step)
        if self.activation == "silu":
            x = functional.silu(x)
        elif self.activation == "relu2":
            x = x.relu_().square_()
        elif self.activation == "gelu_tanh":
            x = functional.gelu(x, approximate="tanh")
        else:
            x = functional.gelu(x)
        return self.down(x, step)
