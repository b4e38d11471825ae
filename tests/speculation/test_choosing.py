"""The n-gram drafter against a plain search, and the tuner on made-up costs."""

import random
from array import array

import pytest

from northbridge.engine.speculation.tuning import Tuner
from northbridge.reference.ngram import NgramDrafter


def plain_search(tokens, shortest, longest):
    """Where the latest of the longest matches ends."""
    for length in range(longest, shortest - 1, -1):
        for end in range(len(tokens) - 1, length - 1, -1):
            if tokens[end - length : end] == tokens[-length:]:
                return end
    return None


@pytest.mark.parametrize("seed", range(5))
def test_ngrams_follow_the_latest_longest_match(seed):
    rng = random.Random(seed)
    for _ in range(300):
        # These ids' bytes also match across the tokens' boundaries.
        tokens = rng.choices([0, 1, 256, 65536, 257], k=rng.randint(1, 40))
        shortest = rng.randint(1, 3)
        longest, most = shortest + rng.randint(0, 4), rng.randint(1, 9)
        drafter = NgramDrafter({"prompt_lookup_min": shortest, "prompt_lookup_max": longest})
        guesses = list(drafter.propose(array("i", tokens), most))
        end = plain_search(tokens, shortest, longest)
        if end is None:
            assert guesses == []
        else:
            assert min(most, 2 * shortest) <= len(guesses) <= most
            assert guesses == (tokens[end:] * most)[: len(guesses)]


def tokens_a_second(tuner, *, sequences, acceptance, free_rows, draft_cost, steps=3000, fixed=None):
    """A step costs 1 up to `free_rows`, and then in proportion. Times are noisy."""
    rng, tokens, seconds = random.Random(0), 0, 0.0
    for _ in range(steps):
        count = tuner.best(sequences, [8] * sequences, 200) if fixed is None else fixed
        rows = sequences * (1 + count)
        cost = max(1, rows / free_rows)
        tuner.note_step(sequences, rows, cost * rng.uniform(0.97, 1.1), guessed=count > 0)
        seconds += cost + count * draft_cost
        tokens += sequences
        if count:
            tuner.note_drafting(sequences, draft_cost)
        for _ in range(sequences if count else 0):
            accepted = next((n for n in range(count) if rng.random() >= acceptance), count)
            tuner.note_guesses(count, accepted)
            tokens += accepted
    return tokens / seconds


@pytest.mark.parametrize(
    "sequences, acceptance, free_rows, draft_cost",
    [
        (1, 0.6, 8, 0.07),
        (1, 0.95, 4, 0.0),
        (1, 0.0, 8, 0.1),
        (1, 0.3, 1, 0.1),
        (4, 0.7, 16, 0.05),
        (16, 0.6, 8, 0.2),
    ],
)
def test_the_tuner_comes_near_the_best_fixed_count(sequences, acceptance, free_rows, draft_cost):
    load = {"sequences": sequences, "acceptance": acceptance}
    load |= {"free_rows": free_rows, "draft_cost": draft_cost}
    fixed = [tokens_a_second(Tuner(), **load, fixed=count) for count in range(9)]
    tuned = tokens_a_second(Tuner(), **load)
    assert tuned > 0.93 * max(fixed)
    assert tuned > 0.97 * fixed[0]


def test_it_starts_again_once_guesses_come_right():
    tuner, load = Tuner(), {"sequences": 1, "free_rows": 8, "draft_cost": 0.1}
    assert tokens_a_second(tuner, acceptance=0, **load) < 1
    assert tokens_a_second(tuner, acceptance=0.9, steps=300, **load) > 2
