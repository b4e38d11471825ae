"""The Plan: plain data that decides everything the workers do."""

from dataclasses import dataclass

from northbridge.backend import DType, Hardware
from northbridge.checkpoint.source import ModelSource
from northbridge.config import EngineConfig


@dataclass(frozen=True)
class PagePool:
    """The pages of all layers with one window. A page id means the same on every rank."""

    window: int | None
    pages: int
    """Page 0, which belongs to no sequence, included."""


@dataclass(frozen=True, kw_only=True)
class RankPlan:
    rank: int
    """stage * tensor_parallel_size + tensor_rank."""
    stage: int
    tensor_rank: int
    hardware: Hardware
    weight_bytes: int
    kv_bytes: int
    activation_bytes: int


@dataclass(frozen=True, kw_only=True)
class Plan:
    config: EngineConfig
    source: ModelSource
    device: str
    dtype: DType
    vocab_size: int
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    page_size: int
    pools: tuple[PagePool, ...]
    ranks: tuple[RankPlan, ...]
    communicator: str | None
    """None with one rank."""
    capture: bool
    notices: tuple[str, ...]
