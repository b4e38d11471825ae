"""What the engine sends to the workers for one step. Workers keep no state about requests."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from northbridge.workers.sampler_batch import SamplingBatch


@dataclass
class Batch:
    """Sequences with one new token come first."""

    token_ids: NDArray[np.int64]
    """[tokens]. A negative id, -1 - i, stands for the token of sampled row i of the batch before,
    which lets the engine schedule a step while that one still runs. Only with one stage."""
    positions: NDArray[np.int64]
    """[tokens]."""
    query_starts: NDArray[np.int32]
    """[sequences + 1]."""
    lengths: NDArray[np.int32]
    """[sequences]: cached and new tokens together."""
    decodes: int
    page_tables: list[NDArray[np.int32]]
    """For each of the Plan's pools, [sequences, the longest one's pages]; 0 where there is none."""
    slots: list[NDArray[np.int64]]
    """For each pool, [tokens]."""
    prompt_lengths: NDArray[np.int32]
    """[sequences]: each whole prompt's length, which longrope's choice of factors depends on."""
    sample_rows: NDArray[np.int64]
    """The tokens whose successors are sampled."""
    sampling: SamplingBatch

    def resolve(self, previous: Sequence[int]) -> None:
        """Replaces every placeholder, given the tokens that the batch before sampled."""
        self.token_ids = _resolved(self.token_ids, previous)
        if penalties := self.sampling.penalties:
            penalties.latest = _resolved(penalties.latest, previous)


def _resolved(ids: NDArray[np.int64], previous: Sequence[int]) -> NDArray[np.int64]:
    places = (ids < 0).nonzero()[0]
    if not len(places):
        return ids
    ids = ids.copy()
    ids[places] = np.array(previous)[-1 - ids[places]]
    return ids
