"""Chooses how many tokens to guess, from how guesses have fared and what steps have cost."""

import math
import statistics
from collections import deque
from collections.abc import Sequence

_WORTHWHILE = 1.03
_KEPT_TIMES = 5
_LEAST_TIMES = 2
"""The first step of a size may be slow for once, so it is not judged by that alone."""
_PLAIN_LIFETIME = 400
_LIFETIME = 2000
"""In steps. A size that has not run for so long is tried again, since loads change."""

_PRIOR_RATE, _PRIOR_TRIALS = 0.6, 3.0
_MEMORY = 0.95
_MEMORY_WHILE_IDLE = 0.99
"""Without new guesses the rate drifts back to the prior, until one is worth trying again."""


class Costs:
    """The seconds that recent steps of each size took. Large sizes share an entry."""

    def __init__(self, lifetime: int) -> None:
        self._lifetime = lifetime
        self._times: dict[int, deque[float]] = {}
        self._last_step: dict[int, int] = {}
        self._medians: dict[int, float] = {}

    def add(self, size: int, seconds: float, step: int) -> None:
        key = _rounded(size)
        times = self._times.setdefault(key, deque(maxlen=_KEPT_TIMES))
        times.append(seconds * key / size if size > 32 else seconds)
        self._last_step[key] = step
        if len(times) >= _LEAST_TIMES:
            self._medians[key] = statistics.median_low(times)

    def forget_old(self, step: int) -> None:
        for key, last in list(self._last_step.items()):
            if step - last > self._lifetime:
                del self._times[key], self._last_step[key]
                self._medians.pop(key, None)

    def measured(self, size: int) -> float | None:
        return self._medians.get(_rounded(size))

    def at_best(self, size: int) -> float:
        """A step takes no less than a smaller one, and no less a row than a larger one."""
        measured = self.measured(size)
        if measured is not None:
            return measured
        bounds = [seconds * min(1, size / key) for key, seconds in self._medians.items()]
        return max(bounds, default=0.0)


class Tuner:
    """It is hopeful about what it has not measured, and so tries whatever might be better."""

    def __init__(self) -> None:
        self._steps = 0
        self._plain = Costs(_PLAIN_LIFETIME)
        self._others = Costs(_LIFETIME)
        self._drafts = Costs(_LIFETIME)
        self._hits = self._trials = 0.0

    @property
    def acceptance(self) -> float:
        """The chance that a guess is right, if those before it were."""
        return (self._hits + _PRIOR_RATE * _PRIOR_TRIALS) / (self._trials + _PRIOR_TRIALS)

    def note_step(self, sequences: int, rows: int, seconds: float, *, guessed: bool) -> None:
        self._steps += 1
        (self._plain if rows == sequences else self._others).add(rows, seconds, self._steps)
        memory = _MEMORY if guessed else _MEMORY_WHILE_IDLE
        self._hits *= memory
        self._trials *= memory
        if self._steps % 50 == 0:
            for costs in (self._plain, self._others, self._drafts):
                costs.forget_old(self._steps)

    def note_drafting(self, sequences: int, seconds_a_token: float) -> None:
        self._drafts.add(sequences, seconds_a_token, self._steps)

    def note_guesses(self, guessed: int, accepted: int) -> None:
        self._hits += accepted
        self._trials += min(guessed, accepted + 1)

    def best(self, rows: int, available: Sequence[int], spare_rows: int) -> int:
        """How many to guess for each sequence, of those that it has `available`.

        The step has `rows` without any, and room for `spare_rows` more.
        """
        sequences = len(available)
        plain = self._plain.measured(sequences)
        if plain is None:
            return 0
        drafting, acceptance = self._drafts.at_best(sequences), self.acceptance
        best, best_rate = 0, _WORTHWHILE * sequences / plain
        tokens, guesses = float(sequences), 0
        for count in range(1, max(available) + 1):
            reaching = sum(each >= count for each in available)
            guesses += reaching
            if guesses > spare_rows:
                break
            tokens += reaching * acceptance**count
            seconds = max(plain, self._others.at_best(rows + guesses)) + count * drafting
            # Each further guess has to earn its place, or noise would choose among equals.
            if tokens / seconds > best_rate:
                best, best_rate = count, 1.005 * tokens / seconds
        return best


def _rounded(size: int) -> int:
    """Exact up to 16, and then eight sizes to each doubling."""
    return size if size <= 16 else round(2 ** (round(8 * math.log2(size)) / 8))
