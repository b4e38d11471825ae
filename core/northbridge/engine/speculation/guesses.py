"""A sequence as it would be after each of its guesses, and the verdict on them."""

from collections.abc import Sequence as Items

import numpy as np

from northbridge.engine.choice import Choice
from northbridge.engine.grammar_work import finish_or_fail
from northbridge.engine.sequence import Sequence
from northbridge.engine.stream import Delta, TokenScore
from northbridge.engine.text.masks import Mask


def lay_out(choice: Choice, tokens: Items[int]) -> list[Sequence]:
    """Stops at a guess that the rules forbid, or after which nothing would be sampled."""
    sequence, guesses = choice.sequence, []
    constraint = None
    for token in tokens:
        if token in sequence.rules.end_tokens or not _allows(sequence.mask, token):
            break
        sequence = sequence.followed_by(token)
        if choice.constraint:
            try:
                constraint = constraint or choice.constraint.copy()
                sequence.mask = constraint.advance(token)
            except BaseException:  # A panic in llguidance is no Exception.
                break  # If the model picks this token, the real grammar will report it.
            if constraint.complete:
                break
        guesses.append(sequence)
    return guesses


def verify(choice: Choice, tokens: Items[int], scores: Items[TokenScore | None]) -> Delta:
    """Takes what was sampled after the last known token and after each guess, as far as valid."""
    sequence = choice.sequence
    guesses, sequence.guesses = sequence.guesses, ()
    delta = choice.begin(tokens[0], scores[0])
    finish_or_fail(choice, delta)
    for after, token, score in zip(guesses, tokens[1:], scores[1:], strict=True):
        if delta.finish_reason or after.guess != sequence.last_token:
            break
        if not _same(after.mask, sequence.mask):  # A thinking budget has run out, say.
            break
        sequence.length += 1
        later = choice.begin(token, score)
        finish_or_fail(choice, later)
        delta.extend(later)
    return delta


def _allows(mask: Mask | None, token: int) -> bool:
    return mask is None or bool(mask[token // 8] >> token % 8 & 1)


def _same(first: Mask | None, second: Mask | None) -> bool:
    if first is None or second is None:
        return first is second
    return np.array_equal(first, second)
