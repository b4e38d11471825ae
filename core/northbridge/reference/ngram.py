"""Guesses that a text goes on as it did the last time that its end appeared."""

from array import array
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

from northbridge.backend import Drafter, NorthbridgeError

_GUESSES_PER_MATCHED_TOKEN = 2


class NgramDrafter(Drafter):
    method = "ngram"
    defaults = MappingProxyType({"prompt_lookup_min": None, "prompt_lookup_max": 8})
    usual_tokens = 16

    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__(settings)
        shortest, longest = settings["prompt_lookup_min"], settings["prompt_lookup_max"]
        if shortest is None:
            shortest = 1 if longest == 1 else 2
        if not (type(shortest) is int and type(longest) is int and 0 < shortest <= longest):
            raise NorthbridgeError(
                "prompt_lookup_min and prompt_lookup_max must be whole numbers, with "
                "1 <= min <= max."
            )
        self._shortest, self._longest = shortest, longest

    def propose(self, tokens: "array[int]", most: int) -> Sequence[int]:
        data, size = tokens.tobytes(), tokens.itemsize
        # A longer match ends where a shorter one does, so each search goes on from the last.
        matched, end = 0, len(tokens) - 1
        for length in range(self._shortest, min(self._longest, end) + 1):
            found = _last_match(data, length * size, end * size, size)
            if found is None:
                break
            matched, end = length, found // size
        if not matched:
            return ()
        while matched < min(most, end) and tokens[end - matched - 1] == tokens[-matched - 1]:
            matched += 1
        # A short match is weak evidence, and one near the end is of a text that repeats itself.
        count, following = min(most, _GUESSES_PER_MATCHED_TOKEN * matched), tokens[end : end + most]
        return [following[index % len(following)] for index in range(count)]


def _last_match(data: bytes, length: int, limit: int, token_bytes: int) -> int | None:
    """Where the data's last `length` bytes last ended, at `limit` or before."""
    ending = data[-length:]
    start = data.rfind(ending, 0, limit)
    while start > 0 and start % token_bytes:
        start = data.rfind(ending, 0, start + length - 1)
    return None if start < 0 else start + length
