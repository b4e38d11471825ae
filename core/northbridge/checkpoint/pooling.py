"""Whether a model gives vectors or scores rather than text, and how, as its files say."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from northbridge.checkpoint.source import ModelSource
from northbridge.config import EngineConfig

PoolingMethod = Literal["cls", "mean", "max", "last"]


@dataclass(frozen=True, kw_only=True)
class Pooling:
    task: Literal["embed", "score"]
    method: PoolingMethod
    """How a text's hidden states become one, which the family's `pooled_head` is then given."""
    max_length: int | None = None
    """The tokens that its files say it is meant for, which is the default context."""


def read_pooling(
    source: ModelSource, config: EngineConfig, raw: Mapping[str, Any], *, is_encoder: bool
) -> Pooling | None:
    """None for a model that generates text. `raw` is config.json, with any overrides."""
    if config.runner != "pooling" and not is_encoder:
        return None
    return Pooling(task="embed", method="cls" if is_encoder else "last")
