"""What the sampler is asked and what it answers, as host arrays."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from northbridge.backend import Draws, ceil_div

Ranges = tuple[tuple[int, int], ...]
"""Of token ids, each as a start and an end."""


@dataclass
class Biases:
    """Amounts to add to single logits."""

    places: NDArray[np.int64]
    """row * vocabulary + token, each at most once."""
    amounts: NDArray[np.float32]


@dataclass
class Penalties:
    """The tokens that the penalized rows have seen."""

    rows: NDArray[np.int64]
    strengths: NDArray[np.float32]
    """[rows, 3]: repetition, frequency and presence."""
    sizes: NDArray[np.int64]
    """[rows]: how many entries of `seen` belong to each."""
    seen: NDArray[np.int32]
    """[entries, 2]: a token, once for its row, and how often it is in the output."""
    latest: NDArray[np.int64]
    """[rows]: an output token that `seen` does not count yet, or a placeholder for it."""
    has_latest: NDArray[np.bool_]


@dataclass
class Masks:
    """The only tokens that some rows may pick."""

    rows: NDArray[np.int64]
    bits: NDArray[np.uint8]
    """[rows, vocabulary / 8 rounded up], lowest bit first."""


@dataclass
class PromptScoring:
    rows: NDArray[np.int64]
    """Rows of the step's hidden states."""
    targets: NDArray[np.int64]
    """The prompt token that follows each."""
    top: int


@dataclass
class SamplingBatch:
    """Whatever is None costs nothing; with nothing else, every row is greedy."""

    rows: int
    draws: Draws | None = None
    biases: Biases | None = None
    penalties: Penalties | None = None
    masks: Masks | None = None
    top_logprobs: int | None = None
    """Score each row's token, and this many of its likeliest."""
    prompts: PromptScoring | None = None
    barred: Ranges = ()
    """No row picks these."""

    @classmethod
    def greedy(cls, rows: int) -> "SamplingBatch":
        return cls(rows)

    @classmethod
    def plain_draws(cls, rows: int) -> "SamplingBatch":
        return cls(rows, Draws(Draws.pack(1, 0, 1, 0, 0) * rows, [0] * rows))

    @classmethod
    def worst_case(cls, rows: int, vocab: int, tokens: int = 0) -> "SamplingBatch":
        """Uses everything that takes memory, and scores the step's first `tokens` as prompts."""
        every, scored, top = np.arange(rows), np.arange(tokens), min(20, vocab)
        return cls(
            rows,
            # So hot that the nucleus is nearly the whole vocabulary, which forces the full sort.
            Draws(Draws.pack(100, 0, 0.99, 0, 0) * rows, every.tolist()),
            Biases(every * vocab, np.ones(rows, np.float32)),
            Penalties(
                rows=every,
                strengths=np.full((rows, 3), 1.5, np.float32),
                sizes=np.ones(rows, np.int64),
                seen=np.zeros((rows, 2), np.int32),
                latest=every * 0,
                has_latest=np.ones(rows, np.bool_),
            ),
            Masks(every, np.full((rows, ceil_div(vocab, 8)), 255, np.uint8)),
            top,
            PromptScoring(scored, scored * 0, top) if tokens else None,
        )


@dataclass
class Scores:
    """The model's own log-probabilities, before any bias, penalty or temperature."""

    table: NDArray[np.float32]
    """A row for each token: its id, log-probability and rank, then the ids of the likeliest
    tokens, then their log-probabilities. float32 holds every id below 2**24 exactly."""

    @property
    def top(self) -> int:
        return (self.table.shape[1] - 3) // 2

    @property
    def token_ids(self) -> NDArray[np.int64]:
        return self.table[:, 0].astype(np.int64)

    @property
    def logprobs(self) -> NDArray[np.float32]:
        return self.table[:, 1]

    @property
    def ranks(self) -> NDArray[np.int64]:
        return self.table[:, 2].astype(np.int64)

    @property
    def top_ids(self) -> NDArray[np.int64]:
        return self.table[:, 3 : 3 + self.top].astype(np.int64)

    @property
    def top_logprobs(self) -> NDArray[np.float32]:
        return self.table[:, 3 + self.top :]


@dataclass
class StepResult:
    token_ids: list[int]
    """One for each sampled row."""
    scores: Scores | None = None
    prompt_scores: Scores | None = None
    """What `score_prompts` gave."""
    pooled: NDArray[np.float32] | None = None
    """From a model that pools, in place of tokens: the head's result for each sampled row."""
