"""One sequence's place in a grammar, and in the reasoning that may come before it."""

import copy
import threading
import time

import llguidance
import numpy as np

from northbridge.backend import ceil_div
from northbridge.engine.answer_rules import ReasoningMarks
from northbridge.engine.params import SamplingParams
from northbridge.engine.text.grammar import Grammar, brief
from northbridge.engine.text.masks import Mask, mask_of
from northbridge.engine.text.tokenizer import Tokenizer
from northbridge.errors import RequestError

BUDGET_SECONDS = 1.0
BUDGET_SECONDS_PER_TOKEN = 0.02
"""Of processor time. docs/limits.md states both."""
_LONG_SECONDS = 0.002

_this_thread = threading.local()


class Constraint:
    """Used by one thread at a time. Its methods raise RequestError if the grammar cannot go on."""

    def __init__(
        self, grammar: Grammar, params: SamplingParams, tokenizer: Tokenizer, vocab_size: int
    ) -> None:
        self.recent_seconds = 0.0
        """A running mean of what a token costs."""
        self._grammar = grammar
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._seconds_left = BUDGET_SECONDS
        self._level = 0
        self._matcher = grammar.matcher(0)
        self._answer: list[int] = []
        """The tokens that the matcher has had."""

        self._marks = marks = _reasoning_marks(params)
        has_calls = params.answer_rules is not None and params.answer_rules.calls is not None
        self._interruptions = marks.interruptions if has_calls else ()
        self._answer_opening = "" if has_calls else marks.answer_opening
        self._lead = self._ids(self._answer_opening)
        """Tokens that have to come before the matcher's."""
        self._opener = [] if marks.is_open else self._ids(marks.opening)
        """The rest of the reasoning's opening, while it may still come."""
        self._only_opening = False
        """The output so far is the start of that, and not of an answer."""
        self._reasoning = b"" if marks.is_open else None
        """The end of the reasoning so far, while it lasts."""

    @property
    def in_reasoning(self) -> bool:
        return self._reasoning is not None

    @property
    def complete(self) -> bool:
        """Nothing more can be added."""
        return self._in_answer and self._matcher.is_stopped()

    @property
    def may_end(self) -> bool:
        return self._in_answer and self._matcher.is_accepting()

    @property
    def _in_answer(self) -> bool:
        return not (self.in_reasoning or self._only_opening or self._lead)

    def copy(self) -> "Constraint":
        duplicate = copy.copy(self)
        duplicate._matcher = self._matcher.deep_copy()
        duplicate._answer = list(self._answer)
        duplicate._lead = list(self._lead)
        return duplicate

    def advance(self, token: int) -> Mask:
        """Moves past a token, and says what may follow it."""
        started = time.thread_time()
        if self.in_reasoning:
            self._reason(token)
        elif self._opener:
            self._open_or_answer(token)
        else:
            self._consume(token)
        mask = self.mask()
        self._seconds_left += BUDGET_SECONDS_PER_TOKEN
        self._spend(time.thread_time() - started)
        return mask

    def check(self) -> None:
        """Once the answer has ended."""
        problem = self._grammar.check(self._answer_bytes().decode(errors="replace"))
        if problem:
            raise _failure(f"The output does not fit its schema: {brief(problem)}")

    def may_cut(self, end: str) -> bool:
        """Whether a stop string may take this end off the answer, which must still fit a schema."""
        if not self._in_answer:
            return False
        if not self._grammar.has_schema:
            return True
        started = time.thread_time()
        kept = self._answer_bytes().removesuffix(end.encode())
        # The check goes first, since it refuses unfinished JSON far more cheaply.
        fits = self._grammar.check(kept.decode(errors="replace")) is None and self._accepts(kept)
        self._spend(time.thread_time() - started)
        return fits

    def _accepts(self, answer: bytes) -> bool:
        matcher = self._grammar.matcher(self._level)
        tokens = self._grammar.tokenizer.tokenize_bytes(answer)
        return all(self._feed(matcher, token) for token in tokens) and matcher.is_accepting()

    def _spend(self, seconds: float) -> None:
        self.recent_seconds += (seconds - self.recent_seconds) / 4
        self._seconds_left -= seconds
        if self._seconds_left < 0:
            raise _failure(
                f"The grammar has used up its {BUDGET_SECONDS:g} s plus "
                f"{BUDGET_SECONDS_PER_TOKEN * 1000:g} ms a token. Make it less ambiguous."
            )

    def mask(self) -> Mask:
        if self.in_reasoning:
            ends = [end for end in self._grammar.tokenizer.eos_tokens if end < self._vocab_size]
            return ~mask_of(ends, self._vocab_size)
        if self._only_opening:
            return mask_of(self._opener[:1], self._vocab_size)
        if self._lead:
            return mask_of(self._opener[:1] + self._lead[:1], self._vocab_size)
        bits = self._matcher.compute_bitmask()
        # Having given up, llguidance allows only an end token, as if the answer were whole.
        while self._matcher.is_error():
            self._loosen()
            bits = self._matcher.compute_bitmask()
        mask = np.frombuffer(bits, np.uint8)[: ceil_div(self._vocab_size, 8)]
        return mask | mask_of(self._opener[:1], self._vocab_size) if self._opener else mask

    def _loosen(self) -> None:
        problem = self._matcher.get_error()
        self._level += 1
        try:
            self._matcher = self._grammar.matcher(self._level)
        except ValueError:
            cause = f"The output could not be held to its grammar: {brief(problem)}"
            raise _failure(cause) from None
        for token in self._answer:
            self._feed(self._matcher, token)

    def _consume(self, token: int) -> None:
        if self._lead:
            del self._lead[0]
        else:
            self._answer.append(token)
            self._feed(self._matcher, token)

    def _feed(self, matcher: llguidance.LLMatcher, token: int) -> bool:
        if self.recent_seconds < _LONG_SECONDS:
            return matcher.consume_token(token)
        # Only this slower call releases the interpreter.
        if not hasattr(_this_thread, "executor"):
            _this_thread.executor = llguidance.LLExecutor(1)
        return _this_thread.executor.consume_token_par([(matcher, token)])[0]

    def _open_or_answer(self, token: int) -> None:
        """An answer may begin as the opening does. If it can hold all of it, it is the answer."""
        if self._only_opening:
            answers = False
        elif self._lead:
            answers = token == self._lead[0]
        else:
            answers = self._matcher.validate_tokens([token]) == 1
        opens = token == self._opener[0]
        self._opener = self._opener[1:] if opens else []
        self._only_opening = opens and not answers
        if not self._only_opening:
            self._consume(token)
        elif not self._opener:
            self._only_opening = False
            self._reasoning = b""
            self._answer = []
            self._matcher = self._grammar.matcher(self._level)

    def _reason(self, token: int) -> None:
        assert self._reasoning is not None
        text = self._reasoning + self._tokenizer.token_bytes(token)
        closing = self._marks.closing.encode()
        ends = [closing, *(mark.encode() for mark in self._interruptions)]
        found = [(text.find(end), end) for end in ends if end in text]
        if not found:
            self._reasoning = text[-max(map(len, ends)) :]
            return
        start, end = min(found)
        self._reasoning = None
        self._lead = self._ids(self._marks.next_message + self._answer_opening)
        begun = text[start:]
        if end == closing:
            begun = begun.removeprefix(closing).lstrip()
        for each in self._grammar.tokenizer.tokenize_bytes(begun):
            self._consume(each)

    def _answer_bytes(self) -> bytes:
        ends = self._grammar.tokenizer.eos_tokens
        return b"".join(self._tokenizer.token_bytes(t) for t in self._answer if t not in ends)

    def _ids(self, text: str) -> list[int]:
        return self._tokenizer.encode_mark(text) if text else []


def _reasoning_marks(params: SamplingParams) -> ReasoningMarks:
    asked, rules = params.structured_outputs, params.answer_rules
    if asked and asked.reasoning_end:
        opening = asked.reasoning_start or ""
        return ReasoningMarks(opening=opening, closing=asked.reasoning_end, is_open=not opening)
    if rules and rules.reasoning and rules.grammar_waits:
        return rules.reasoning
    return ReasoningMarks(opening="", closing="", is_open=False)


def _failure(cause: str) -> RequestError:
    return RequestError(cause, "structured_outputs")
