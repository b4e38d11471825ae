"""The books of the features that the workers keep, so that a picture is encoded once."""

from collections import OrderedDict

from northbridge.engine.prompt import PlacedPicture
from northbridge.execution.batch import PictureUse


class PictureManager:
    """Workers follow a batch's uses in order, so nothing has to be held on to between them."""

    def __init__(self, tokens: int) -> None:
        self._free_tokens = tokens
        self._tokens_by_digest: OrderedDict[bytes, int] = OrderedDict()
        """The one that was used longest ago is first."""

    def use(self, placed: PlacedPicture, first: int, rows: list[int]) -> PictureUse:
        held = self._tokens_by_digest
        if placed.digest in held:
            held.move_to_end(placed.digest)
            return PictureUse(placed.digest, first, rows)
        evicted = []
        while self._free_tokens < placed.picture.tokens:
            digest, tokens = held.popitem(last=False)
            self._free_tokens += tokens
            evicted.append(digest)
        held[placed.digest] = placed.picture.tokens
        self._free_tokens -= placed.picture.tokens
        return PictureUse(placed.digest, first, rows, placed.picture, evicted)
