"""What the engine counts. Everything but the gauges only ever grows."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1.0, 2.5, 5.0)
_SECONDS_BOUNDS = (*_SECONDS, 7.5, 10.0, 20.0, 40.0, 80.0, 160.0, 640.0, 2560.0)
_TOKEN_BOUNDS = tuple(digit * 10**power for power in range(6) for digit in (1, 2, 5))


class Histogram:
    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        """Not cumulative: the values up to each bound and above the one before, then the rest."""
        self.total = 0.0

    def observe(self, value: float, times: int = 1) -> None:
        self.counts[bisect_left(self.bounds, value)] += times
        self.total += value * times

    def add(self, other: "Histogram") -> None:
        for bucket, count in enumerate(other.counts):
            self.counts[bucket] += count
        self.total += other.total


def _seconds() -> Histogram:
    return Histogram(_SECONDS_BOUNDS)


def _tokens() -> Histogram:
    return Histogram(_TOKEN_BOUNDS)


def _counts() -> Histogram:
    return Histogram((0, 1, 2, 5, 10, 20))


@dataclass
class Stats:
    """Each of a request's `n` choices counts as a request. Histograms have vLLM's names."""

    running: int = 0
    waiting: int = 0
    cache_usage: float = 0.0
    """The share of the fullest pool's pages that requests hold, from 0 to 1."""

    prompt_tokens: int = 0
    generation_tokens: int = 0
    prefix_cache_queries: int = 0
    prefix_cache_hits: int = 0
    """Both in tokens."""
    preemptions: int = 0
    restarts: int = 0
    drafts: int = 0
    """Times that a sequence had guesses verified."""
    draft_tokens: int = 0
    accepted_tokens: int = 0
    finished: dict[str, int] = field(
        default_factory=lambda: dict.fromkeys(("stop", "length", "abort", "error"), 0)
    )

    time_to_first_token_seconds: Histogram = field(default_factory=_seconds)
    inter_token_latency_seconds: Histogram = field(default_factory=_seconds)
    e2e_request_latency_seconds: Histogram = field(default_factory=_seconds)
    request_queue_time_seconds: Histogram = field(default_factory=_seconds)
    request_inference_time_seconds: Histogram = field(default_factory=_seconds)
    request_prefill_time_seconds: Histogram = field(default_factory=_seconds)
    request_decode_time_seconds: Histogram = field(default_factory=_seconds)
    request_time_per_output_token_seconds: Histogram = field(default_factory=_seconds)
    request_prompt_tokens: Histogram = field(default_factory=_tokens)
    request_generation_tokens: Histogram = field(default_factory=_tokens)
    request_prefill_kv_computed_tokens: Histogram = field(default_factory=_tokens)
    request_params_max_tokens: Histogram = field(default_factory=_tokens)
    request_params_n: Histogram = field(default_factory=_counts)
    request_num_preemptions: Histogram = field(default_factory=_counts)
    iteration_tokens_total: Histogram = field(default_factory=_tokens)


def combined(replicas: Sequence[Stats]) -> Stats:
    """Their sums, and the mean of their caches' usage."""
    total = Stats()
    for stats in replicas:
        for name, value in vars(stats).items():
            if isinstance(value, Histogram):
                getattr(total, name).add(value)
            elif isinstance(value, dict):
                for reason, count in value.items():
                    total.finished[reason] += count
            else:
                setattr(total, name, getattr(total, name) + value)
    total.cache_usage /= len(replicas)
    return total
