"""The Plan: plain data that decides everything the workers do."""

import json
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any

from northbridge.backend import DType, Hardware, Spec
from northbridge.checkpoint.scheme import Scheme
from northbridge.checkpoint.source import ModelSource
from northbridge.config import EngineConfig
from northbridge.models.blueprint import Blueprint, Choice, parts


@dataclass(frozen=True)
class PagePool:
    """The pages of all layers with one window. A page id means the same on every rank."""

    window: int | None
    pages: int
    """Page 0, which belongs to no sequence, included."""

    def pages_for(self, length: int, page_size: int, step_tokens: int) -> int:
        """The most that a sequence holds on its way to this length, in steps of this size."""
        whole = -(-length // page_size)
        if self.window is None:
            return whole
        return min(whole, -(-(self.window - 1 + step_tokens) // page_size) + 1)


@dataclass(frozen=True, kw_only=True)
class RankPlan:
    rank: int
    """stage * tensor_parallel_size + tensor_rank."""
    stage: int
    tensor_rank: int
    machine: str
    hardware: Hardware
    weight_bytes: int
    kv_bytes: int
    activation_bytes: int
    page_bytes: tuple[int, ...]
    """What one page of each pool takes on this rank."""
    blueprint: Blueprint = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class Plan:
    config: EngineConfig
    source: ModelSource
    scheme: Scheme = field(repr=False, compare=False)
    family: str
    device: str
    dtype: DType
    vocab_size: int
    hidden_size: int
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    long_prompt_threshold: int | None
    """Prompts longer than this rotate by other frequencies, so their keys are not a shorter's."""
    page_size: int
    pools: tuple[PagePool, ...]
    ranks: tuple[RankPlan, ...]
    communicator: str | None
    """None with one rank."""
    communicators_passed_over: tuple[tuple[str, str], ...]
    capture: bool
    notices: tuple[str, ...]

    def specs(self) -> list[tuple[str, Spec, str]]:
        """Every distinct interface, spec and kernel name."""
        choices = parts(tuple(rank.blueprint for rank in self.ranks), Choice)
        return list(dict.fromkeys((c.interface, c.spec, c.kernel) for c in choices))

    def concurrency(self, length: int) -> int:
        """How many sequences of this length the cache holds at once."""
        return min(
            (pool.pages - 1) // pool.pages_for(length, self.page_size, 1) for pool in self.pools
        )

    def to_json(self) -> str:
        source = {"name": self.source.name, "commit": self.source.commit}
        return json.dumps(_plain(self, ("scheme", "source")) | {"source": source}, indent=2)


def _plain(value: Any, without: tuple[str, ...] = ()) -> Any:
    if is_dataclass(value):
        names = [field.name for field in fields(value) if field.name not in without]
        return {name: _plain(getattr(value, name)) for name in names}
    if isinstance(value, range):
        return {"start": value.start, "stop": value.stop}
    if isinstance(value, frozenset):
        return sorted(value)
    return [_plain(item) for item in value] if isinstance(value, tuple) else value
