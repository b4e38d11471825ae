"""Turns one sequence's tokens into deltas, and decides when it ends."""

from dataclasses import replace
from itertools import groupby
from operator import attrgetter

import numpy as np
from numpy.typing import NDArray

from northbridge.engine.sequence import Sequence
from northbridge.engine.stats import Stats
from northbridge.engine.stream import Delta, Stream, TokenScore
from northbridge.engine.text.detokenizer import Detokenizer
from northbridge.engine.text.masks import mask_of
from northbridge.engine.text.tokenizer import Tokenizer
from northbridge.errors import EngineError


class Choice:
    """One of a request's `n` outputs, as its reader sees it."""

    def __init__(
        self, sequence: Sequence, stream: Stream, index: int, tokenizer: Tokenizer | None
    ) -> None:
        self.sequence = sequence
        self.stream = stream
        self._index = index
        params = sequence.rules.params
        self._detokenizer = None
        if tokenizer and params.detokenize:
            self._detokenizer = Detokenizer(tokenizer, params)
        self._end_tokens = sequence.rules.end_tokens
        self._min_length = sequence.prompt_length + params.min_tokens
        self._reasoning = self._detokenizer and self._detokenizer.reasoning
        self._closing: list[int] = []
        """What is still to be forced of the reasoning's closing."""
        self.first_token_at = self.last_token_at = 0.0

        self.constraint = None
        if sequence.rules.grammar:
            self.constraint = sequence.rules.grammar.copy()
            if self._detokenizer:
                self._detokenizer.may_cut = self.constraint.may_cut
        if sequence.rules.reasoning_closing:
            self._hold_to_budget()

    def begin(self, token: int, score: TokenScore | None) -> Delta:
        """Adds the token to the sequence. Unless that ends it, `finish` comes next."""
        sequence = self.sequence
        scores = [score] if score else None
        delta = Delta(self._index, "", [token], scores, None, sequence.cached_tokens)
        if sequence.known == sequence.prompt_length:
            if sequence.request.prompt_scores:
                delta.prompt_logprobs = list(sequence.request.prompt_scores)
            if not sequence.request.max_tokens:
                logprobs: list[TokenScore] | None = [] if score else None
                return replace(delta, token_ids=[], logprobs=logprobs, finish_reason="length")
        sequence.append(token)
        return delta

    def finish(self, delta: Delta) -> None:
        """With a grammar this runs on another thread, and may raise RequestError."""
        sequence, detokenizer, constraint = self.sequence, self._detokenizer, self.constraint
        token = delta.token_ids[0]
        shown = True
        if token in self._end_tokens and (constraint is None or constraint.may_end):
            delta.finish_reason = "stop"
            delta.stop_reason = token if token in sequence.rules.stop_tokens else None
            shown = sequence.rules.params.include_stop_str_in_output
        elif constraint:
            sequence.mask = constraint.advance(token)
            if constraint.complete:
                delta.finish_reason = "stop"
        if not delta.finish_reason and sequence.known == sequence.max_length:
            delta.finish_reason = "length"

        if detokenizer:
            if shown:
                delta.text = detokenizer.add(token, sequence.known > self._min_length)
            if detokenizer.stop_string:
                delta.finish_reason, delta.stop_reason = "stop", detokenizer.stop_string
            elif delta.finish_reason:
                delta.text += detokenizer.flush()
        if self._reasoning:
            delta.reasoning_tokens = self._reasoning.tokens
            if sequence.rules.reasoning_closing:
                self._hold_to_budget()
        if constraint and delta.finish_reason == "stop" and not isinstance(delta.stop_reason, str):
            constraint.check()

    def _hold_to_budget(self) -> None:
        """Forces the closing of reasoning that has used up its tokens."""
        sequence, rules, reasoning = self.sequence, self.sequence.rules, self._reasoning
        budget = rules.params.thinking_token_budget
        assert reasoning and budget is not None
        if self.constraint:
            is_free = self.constraint.in_reasoning
        else:
            is_free = True
            sequence.mask = rules.first_mask
            if reasoning.place == "answer" and not rules.reads_output:
                sequence.watched_from = sequence.max_length + 1
        if reasoning.held and not self._closing:  # The model may be closing it by itself.
            budget += len(rules.reasoning_closing)
        if reasoning.place != "reasoning" or not is_free:
            self._closing = []
        elif reasoning.tokens >= budget:
            self._closing = self._closing or list(rules.reasoning_closing)
            sequence.mask = mask_of([self._closing.pop(0)], rules.vocab_size)

    def end_with(self, pooled: NDArray[np.float32]) -> Delta:
        delta = Delta(self._index, "", [], cached_tokens=self.sequence.cached_tokens)
        if not np.isfinite(pooled).all():
            cause = "The model's result for this text is not finite."
            return delta.fail(EngineError(cause, "Serve it with --dtype float32 or bfloat16."))
        delta.pooled, delta.finish_reason = pooled, "stop"
        return delta

    def fail(self, problem: str) -> Delta:
        delta = Delta(self._index, "", [], cached_tokens=self.sequence.cached_tokens)
        return delta.fail(EngineError(problem))

    def record_end(self, stats: Stats, reason: str) -> None:
        stats.finished[reason] += 1
        if reason not in ("stop", "length"):
            return
        sequence, first, last = self.sequence, self.first_token_at, self.last_token_at
        stats.e2e_request_latency_seconds.observe(last - sequence.arrived_at)
        stats.request_queue_time_seconds.observe(sequence.admitted_at - sequence.arrived_at)
        stats.request_inference_time_seconds.observe(last - sequence.admitted_at)
        stats.request_prefill_time_seconds.observe(first - sequence.admitted_at)
        stats.request_decode_time_seconds.observe(last - first)
        stats.request_prompt_tokens.observe(sequence.prompt_length)
        stats.request_generation_tokens.observe(sequence.generated)
        stats.request_num_preemptions.observe(sequence.preemptions)
        stats.request_params_n.observe(sequence.rules.params.n)
        stats.request_params_max_tokens.observe(sequence.request.max_tokens)
        computed = sequence.prompt_length - sequence.cached_tokens
        stats.request_prefill_kv_computed_tokens.observe(computed)
        if sequence.generated > 1:
            gaps = sequence.generated - 1
            stats.request_time_per_output_token_seconds.observe((last - first) / gaps)


def record_tokens(choices: list[Choice], stats: Stats, now: float) -> None:
    """Counts a step's tokens, in groups: most choices have waited since the same earlier step."""
    for since, alike in groupby(choices, attrgetter("last_token_at")):
        group = list(alike)
        if since:
            stats.inter_token_latency_seconds.observe(now - since, len(group))
            stats.generation_tokens += len(group)
            continue
        for choice in group:
            sequence = choice.sequence
            choice.first_token_at = now
            if not choice.stream.first_token_at:
                choice.stream.admitted_at, choice.stream.first_token_at = sequence.admitted_at, now
            stats.time_to_first_token_seconds.observe(now - sequence.arrived_at)
            stats.prompt_tokens += sequence.prompt_length
            if sequence.request.max_tokens:
                stats.generation_tokens += 1
    for choice in choices:
        choice.last_token_at = now
