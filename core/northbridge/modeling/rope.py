"""Rotary position embeddings: each variant's frequencies, and a step's cosines and sines."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from northbridge.errors import NorthbridgeError
from northbridge.modeling.step import Step

Parameters = Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class Rope:
    kind: str
    frequencies: tuple[float, ...]
    """Radians a position, for each pair that rotates."""
    magnitude: float = 1.0
    """Multiplies cosines and sines."""
    score_gain: float = 1.0
    """What latent attention multiplies its scores by."""
    long_frequencies: tuple[float, ...] = ()
    long_after: int | None = None
    """A sequence that is longer than this uses `long_frequencies` throughout."""
    reach: int = 0
    """The context that the scaling is meant for, which may exceed max_position_embeddings."""
    axes: tuple[int, ...] = ()
    """For each pair, which of `Step.axis_positions` turns it, in a step that has them."""


class RopeTable:
    """Computes angles as they are needed, since a table for a long context is large."""

    def __init__(self, rope: Rope, device: torch.device) -> None:
        self.rope = rope
        self.frequencies = torch.tensor(rope.frequencies, dtype=torch.float32).to(device)
        self.long_frequencies = torch.tensor(rope.long_frequencies, dtype=torch.float32).to(device)
        self.axes = torch.tensor(rope.axes, dtype=torch.int64).to(device)

    def __call__(self, positions: Tensor, prompt_lengths: Tensor | None) -> tuple[Tensor, Tensor]:
        """`positions` is [tokens], or [tokens, pairs] if each pair has its own."""
        if positions.ndim == 1:
            positions = positions[:, None]
        frequencies = self.frequencies
        if self.rope.long_after is not None:
            assert prompt_lengths is not None
            is_long = prompt_lengths[:, None] > self.rope.long_after
            frequencies = torch.where(is_long, self.long_frequencies, frequencies)
        angles = positions * frequencies
        if self.rope.magnitude == 1:
            return angles.cos(), angles.sin()
        return angles.cos() * self.rope.magnitude, angles.sin() * self.rope.magnitude

    def angles_of(self, step: Step) -> tuple[Tensor, Tensor]:
        """float32 cosines and sines, each [tokens, pairs]."""
        positions = step.positions
        if self.rope.axes and step.axis_positions:
            positions = torch.stack(step.axis_positions, 1).index_select(1, self.axes)
        return self(positions, step.prompt_lengths)


@functools.lru_cache(maxsize=16)
def rope_table(rope: Rope, device: torch.device) -> RopeTable:
    """Layers with the same rotary get the same table, and so share each step's angles."""
    return RopeTable(rope, device)


def read_rope(parameters: Parameters, head_size: int, max_positions: int) -> Rope:
    """Takes one layer's `rope_parameters`, with `rope_theta` and `rope_type` filled in."""
    kind = parameters["rope_type"]
    if kind not in _VARIANTS:
        raise NorthbridgeError(
            f"the rotary type {kind!r} is not supported; these are: {', '.join(_VARIANTS)}"
        )
    variant, fields = _VARIANTS[kind]
    if unknown := sorted(parameters.keys() - {*_COMMON_FIELDS, *fields}):
        raise NorthbridgeError(f"the {kind} rotary's {', '.join(unknown)} is not supported")
    share = parameters.get("partial_rotary_factor", 1.0)
    size = head_size if kind == "proportional" else int(head_size * share)
    if not 0 < size <= head_size or size % 2:
        raise NorthbridgeError(f"{size} of a head's {head_size} dimensions cannot rotate in pairs")
    # In float32 and in this order, as models were trained: at long range the last bit matters.
    periods = parameters["rope_theta"] ** (torch.arange(0, size, 2, dtype=torch.float32) / size)
    filled = {"original_max_position_embeddings": max_positions, **parameters}
    try:
        described = variant(periods, filled, max_positions)
    except KeyError as missing:
        raise NorthbridgeError(f"the {kind} rotary lacks its {missing.args[0]}") from None
    values: dict[str, Any] = {
        name: tuple(value.tolist()) if isinstance(value, Tensor) else value
        for name, value in described.items()
    }
    rope = Rope(kind=kind, **values)
    if not all(map(math.isfinite, (*rope.frequencies, *rope.long_frequencies, rope.magnitude))):
        raise NorthbridgeError(f"the {kind} rotary's parameters give no finite frequencies")
    return rope


def _default(periods: Tensor, parameters: Parameters, max_positions: int) -> dict[str, Any]:
    return {"frequencies": 1 / periods}


def _linear(periods: Tensor, parameters: Parameters, max_positions: int) -> dict[str, Any]:
    factor = parameters["factor"]
    reach = int(parameters["original_max_position_embeddings"] * factor)
    return {"frequencies": 1 / periods / factor, "reach": reach}


def _proportional(periods: Tensor, parameters: Parameters, max_positions: int) -> dict[str, Any]:
    """The whole head is paired up, but only the fastest pairs turn."""
    frequencies = 1 / periods / parameters.get("factor", 1.0)
    frequencies[int(parameters.get("partial_rotary_factor", 1.0) * len(periods)) :] = 0
    return {"frequencies": frequencies}


def _llama3(periods: Tensor, parameters: Parameters, max_positions: int) -> dict[str, Any]:
    low, high = parameters["low_freq_factor"], parameters["high_freq_factor"]
    turns = parameters["original_max_position_embeddings"] / (2 * math.pi * periods)
    kept = ((turns - low) / (high - low)).clamp(0, 1)
    frequencies = 1 / periods
    return {"frequencies": (1 - kept) * frequencies / parameters["factor"] + kept * frequencies}


def _yarn(periods: Tensor, parameters: Parameters, max_positions: int) -> dict[str, Any]:
    original = parameters["original_max_position_embeddings"]
    factor = parameters.get("factor", max_positions / original)

    def pair_that_turns(times: float) -> float:
        return len(periods) * math.log(original / (2 * math.pi * times), parameters["rope_theta"])

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    first = pair_that_turns(parameters.get("beta_fast") or 32)
    last = pair_that_turns(parameters.get("beta_slow") or 1)
    if parameters.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(periods) - 1)
    stretched = ((torch.arange(len(periods)) - first) / (last - first or 0.001)).clamp(0, 1)
    mscale, mscale_all_dim = parameters.get("mscale"), parameters.get("mscale_all_dim")
    magnitude = gain(1)
    if mscale and mscale_all_dim:
        magnitude = gain(mscale) / gain(mscale_all_dim)
    return {
        "frequencies": 1 / (factor * periods) * stretched + 1 / periods * (1 - stretched),
        "magnitude": parameters.get("attention_factor", magnitude),
        "score_gain": gain(mscale_all_dim or 0) ** 2,
        "reach": int(original * factor),
    }


def _longrope(periods: Tensor, parameters: Parameters, max_positions: int) -> dict[str, Any]:
    original = parameters["original_max_position_embeddings"]
    factor = max(1, parameters.get("factor", max_positions / original))

    def frequencies(name: str) -> Tensor:
        if len(parameters[name]) != len(periods):
            raise NorthbridgeError(
                f"the rotary's {name} has {len(parameters[name])} entries, not {len(periods)}"
            )
        return 1 / (torch.tensor(parameters[name], dtype=torch.float32) * periods)

    magnitude = math.sqrt(1 + math.log(factor, original))
    return {
        "frequencies": frequencies("short_factor"),
        "long_frequencies": frequencies("long_factor"),
        "long_after": original,
        "magnitude": parameters.get("attention_factor", magnitude),
    }


_COMMON_FIELDS = (
    "rope_type",
    "rope_theta",
    "partial_rotary_factor",
    "original_max_position_embeddings",
    "factor",
    "finetuned",
)
_YARN_FIELDS = ("beta_fast", "beta_slow", "truncate", "mscale", "mscale_all_dim")
_VARIANTS: dict[str, tuple[Callable[..., dict[str, Any]], tuple[str, ...]]] = {
    "default": (_default, ()),
    "linear": (_linear, ()),
    "llama3": (_llama3, ("low_freq_factor", "high_freq_factor")),
    "yarn": (_yarn, ("attention_factor", *_YARN_FIELDS)),
    "longrope": (_longrope, ("attention_factor", "short_factor", "long_factor")),
    "proportional": (_proportional, ()),
}
