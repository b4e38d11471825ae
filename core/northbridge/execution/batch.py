"""What the engine sends to the workers for one step. Workers keep no state about requests."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from northbridge.backend import Draws
from northbridge.execution.sampling.batch import SamplingBatch
from northbridge.modeling.pictures import Picture
from northbridge.modeling.step import StepInputs

StateCopy = tuple[int | None, int]
"""The source and the target, as slots of recurrent state. A source of None gives zeros."""
AdapterLoad = tuple[int, bytes]
"""A slot, and the adapter to write there."""
Message = dict[str, Any]


class PictureUse(NamedTuple):
    """Some of a picture's features, from its token `first` on, go to these rows of the step."""

    digest: bytes
    first: int
    rows: list[int]
    picture: Picture | None = None
    """Set if the workers do not have its features yet."""
    evicted: Sequence[bytes] = ()
    """The pictures whose features make room for those."""


@dataclass(kw_only=True)
class Batch(StepInputs[list[int], bytes]):
    """A step's inputs on the host, and what to sample from its results.

    For a step of decodes, lists and bytes are far cheaper to build and send than arrays. A page
    table is as wide as the longest sequence's pages, with 0 for none.

    A negative token id, -1 - i, stands for the token of sampled row i of the batch before. That
    lets the engine schedule a step while that one still runs, if there is only one stage.
    """

    drafts: bool = False
    """It is for the draft model or head."""
    decodes: int
    state_copies: Sequence[StateCopy] = ()
    adapter_loads: Sequence[AdapterLoad] = ()
    pictures: Sequence[PictureUse] = ()
    """Each of these three is followed in order, before the step."""
    sample_rows: list[int]
    """The tokens whose successors are sampled, in rising order."""
    sampling: SamplingBatch

    def to_message(self) -> Message:
        """With no class in it in the usual case, since pickle is slow to look one up."""
        sampling = dict(vars(self.sampling))
        if self.sampling.draws:
            sampling["draws"] = vars(self.sampling.draws)
        return {**vars(self), "sampling": sampling}

    @classmethod
    def from_message(cls, message: Message) -> Self:
        sampling = dict(message["sampling"])
        if sampling["draws"]:
            sampling["draws"] = Draws(**sampling["draws"])
        return cls(**{**message, "sampling": SamplingBatch(**sampling)})

    def resolve(self, previous: Sequence[int]) -> None:
        """Replaces every placeholder, given the tokens that the batch before sampled."""
        self.token_ids = _resolved(self.token_ids, previous)
        if penalties := self.sampling.penalties:
            penalties.latest = np.array(_resolved(penalties.latest.tolist(), previous))


def table_array(table: bytes, sequences: int) -> NDArray[np.int32]:
    return np.frombuffer(table, np.int32).reshape(sequences, -1)


def _resolved(ids: list[int], previous: Sequence[int]) -> list[int]:
    return [token if token >= 0 else previous[-1 - token] for token in ids]
