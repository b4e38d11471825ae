"""The interface for attention in both directions, which keeps no cache."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from northbridge.backend.kernels import Kernel
from northbridge.backend.specs import Spec


@dataclass(frozen=True, kw_only=True)
class EncoderAttentionSpec(Spec):
    """Each token sees all the tokens of its own segment: a text, an image or a window of one.

    Query head h reads KV head `h // (heads // kv_heads)`.
    """

    heads: int
    kv_heads: int
    head_size: int
    scale: float

    def features(self) -> set[str]:
        return super().features() | {f"head_size:{self.head_size}"}

    def summary(self) -> str:
        return f"head {self.head_size}"


class EncoderAttentionKernel(Kernel[EncoderAttentionSpec]):
    interface = "encoder_attention"

    @abstractmethod
    def run(
        self, q: Tensor, k: Tensor, v: Tensor, starts: Tensor, host_starts: Sequence[int]
    ) -> Tensor:
        """q, k and v are [tokens, heads, head_size], with the segments end to end.

        `starts` is int32 [segments + 1], from 0 to the number of tokens, and `host_starts` is its
        copy on the host. No segment is empty. These steps are never captured.
        """
