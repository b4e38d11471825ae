"""One choice of one request, from the queue to its last token."""

import copy
import itertools
import time
from array import array
from collections import abc

import numpy as np
from numpy.typing import NDArray

from northbridge.backend import Draws
from northbridge.engine.request import Request, hash_pages, hash_root

_arrivals = itertools.count()


class Sequence:
    def __init__(self, request: Request, seed: int, call: object = None) -> None:
        self.request = request
        self.call = call or request
        """What it shares with the sequences that were queued together with it."""
        self.priority = request.priority
        self.arrival = next(_arrivals)
        self.rules = request.rules
        self.draw = Draws.pack(*self.rules.draw, seed)
        self.prompt_length = len(request.prompt)
        self.max_length = self.prompt_length + max(1, request.max_tokens)
        self.tokens = array("i", request.prompt.tobytes())
        """The prompt's, then the output's."""
        self.last_token = self.tokens[-1]
        """While that is being sampled, its placeholder in `Batch.token_ids`."""
        self.known = self.prompt_length
        """The tokens whose ids the engine has."""
        self.length = self.known
        """Those, and the ones that batches in flight are sampling."""
        self.computed = 0
        """The tokens that are in the cache, or will be once the batches in flight have run."""

        self.row = 0
        """In the page tables, while it runs."""
        self.room = 0
        """The cache needs no attention while `computed` is below this."""
        self.published = 0
        """How many of its pages the prefix cache has been told of."""
        self.admitted_length = self.prompt_length
        """Its length when it last started to run, by which longrope chooses its factors."""
        self._root_hash = request.root_hash
        self.hashes: list[bytes] = []
        """Of its full pages, as far as they have been needed."""

        self.awaited_page = b""
        """The hash of the last page of its prompt that another sequence was about to fill."""
        self.to_compute = 0
        """While it waits: the tokens that the prefix cache lacked when it was last asked."""
        self.passed_others = False
        """It started ahead of its turn, by being short."""

        self.mask = self.rules.first_mask
        """The tokens that may follow the known ones, if not all may."""
        self.watched_from = self.max_length + 1
        """From this length on, its rules have to see the last token before the next step."""
        if self.rules.reads_output:
            self.watched_from = 0
        elif self.rules.reasoning_closing:
            self.watched_from = self.prompt_length + (self.rules.params.thinking_token_budget or 0)
        self.awaits_mask = False
        """A grammar is at work on its last token."""
        self.slow_grammar = False
        """Other sequences do not wait for it."""

        self.guesses: abc.Sequence[Sequence] = ()
        """Itself as it would be after each of the guesses that the step in flight verifies."""
        self.guess = 0
        """In each of those, the token that was guessed."""
        self.repeating = False
        """Its recurrent state went back behind a wrong guess, and takes the right ones again."""
        self.drafted = 0
        """The rows that are in a draft's cache, if it has run since the sequence was admitted."""
        self.draft_guesses: list[int] = []
        """The guesses that follow them there."""
        self.preemptions = 0
        self.crashes = 0
        """Worker failures that it was present at, in quick succession."""
        self.known_at_crash = 0
        self.cached_tokens = 0
        self.arrived_at = time.monotonic()
        self.admitted_at = 0.0
        self._seen: SeenTokens | None = None

    def append(self, token: int) -> None:
        self.tokens.append(token)
        self.known += 1
        if self.known == self.length:
            self.last_token = token
        if self._seen:
            self._seen.count(token)

    def followed_by(self, guess: int) -> "Sequence":
        """A copy that is good only for sampling the token after the guess."""
        after = copy.copy(self)
        after.tokens = self.tokens[:] if self.rules.bad_words else array("i")
        after._seen = self.seen.copy() if self.rules.penalties else None
        after.length += 1
        after.append(guess)
        after.guess = guess
        return after

    def forget_unknown(self) -> None:
        """For when the batches in flight are lost."""
        self.guesses = ()
        self.length = self.known
        self.last_token = self.tokens[-1]

    def choose_rotary(self, *, long: bool) -> None:
        """For while it holds no pages, since the other rotary gives every key another value."""
        self.admitted_length = self.length
        root_hash = hash_root(self.request.salt, self.request.adapter, long_rotary=long)
        if root_hash != self._root_hash:
            self._root_hash, self.hashes = root_hash, []

    def page_hashes(self, end: int, start: int = 0) -> list[bytes]:
        hashes, size = self.hashes, self.request.page_size
        if not hashes and self._root_hash == self.request.root_hash:
            hashes += self.request.page_hashes
        if len(hashes) < end:
            tokens = self.tokens[len(hashes) * size : end * size]
            before = hashes[-1] if hashes else self._root_hash
            hashes += hash_pages(before, tokens, self.request, len(hashes))
        return hashes[start:end]

    def chunk_within(self, tokens: int) -> int:
        """The most of its next `tokens` that a step may compute, which may be none."""
        end = self.computed + tokens
        for span in self.request.whole_spans:
            if span.start < end < span.stop:
                return max(0, span.start - self.computed)
        return tokens

    @property
    def least_chunk(self) -> int:
        """The fewest tokens with which it can go on."""
        for span in self.request.whole_spans:
            if self.computed in span:
                return span.stop - self.computed
        return 1

    @property
    def uncomputed(self) -> int:
        return self.length - self.computed

    @property
    def generated(self) -> int:
        return self.known - self.prompt_length

    @property
    def unscored(self) -> range:
        """The positions whose logits the prompt's log-probabilities still need."""
        scores = self.request.prompt_scores
        if scores is None:
            return range(0)
        return range(len(scores) - 1, self.prompt_length - 1)

    @property
    def skippable(self) -> int:
        """How many tokens may come from the prefix cache, which holds no logits."""
        return self.unscored.start if self.unscored else self.known - 1

    @property
    def lacks_mask(self) -> bool:
        return self.awaits_mask or (self.length > self.known and self.length >= self.watched_from)

    @property
    def seen(self) -> "SeenTokens":
        if self._seen is None:
            self._seen = SeenTokens(self.request.prompt)
            for token in self.tokens[self.prompt_length :]:
                self._seen.count(token)
        return self._seen


class SeenTokens:
    """Each distinct token of a sequence, with how often its output has it, for the penalties."""

    def __init__(self, prompt: NDArray[np.int32]) -> None:
        distinct = np.unique(prompt)
        self._places = {token: place for place, token in enumerate(distinct.tolist())}
        self.pairs = array("i", np.stack([distinct, np.zeros_like(distinct)], 1).tobytes())

    def copy(self) -> "SeenTokens":
        duplicate = copy.copy(self)
        duplicate._places, duplicate.pairs = self._places.copy(), self.pairs[:]
        return duplicate

    def count(self, token: int) -> None:
        if token in self._places:
            self.pairs[2 * self._places[token] + 1] += 1
        else:
            self._places[token] = len(self._places)
            self.pairs.extend((token, 1))
