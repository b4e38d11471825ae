"""Turns one sequence's tokens into deltas, and decides when it ends."""

from northbridge.engine.detokenizer import Detokenizer
from northbridge.engine.sequence import Sequence
from northbridge.engine.stats import Stats
from northbridge.engine.stream import Delta, EngineError, Stream, TokenScore
from northbridge.engine.tokenizer import Tokenizer
from northbridge.errors import RequestError


class Choice:
    def __init__(
        self, sequence: Sequence, stream: Stream, index: int, tokenizer: Tokenizer | None
    ) -> None:
        self.sequence = sequence
        self.stream = stream
        self._index = index
        params = sequence.rules.params
        self._text = Detokenizer(tokenizer, params) if tokenizer and params.detokenize else None
        self._first_token_at = self._last_token_at = 0.0

    def accept(self, token: int, score: TokenScore | None) -> Delta:
        sequence, rules = self.sequence, self.sequence.rules
        delta = Delta(self._index, "", [], None, None, sequence.cached_tokens)
        if not sequence.output and sequence.request.prompt_scores:
            delta.prompt_logprobs = list(sequence.request.prompt_scores)
        if not sequence.request.max_tokens:
            delta.logprobs = [] if score else None
            delta.finish_reason = "length"
            return delta
        sequence.append(token)
        delta.token_ids.append(token)
        if score:
            delta.logprobs = [score]

        shown = True
        if token in rules.end_tokens:
            delta.finish_reason = "stop"
            delta.stop_reason = token if token in rules.stop_tokens else None
            shown = rules.params.include_stop_str_in_output
        elif rules.grammar:
            if problem := sequence.constraint.advance(token):
                delta.fail(RequestError(problem, "structured_outputs"))
            elif sequence.constraint.complete:
                delta.finish_reason = "stop"
        if not delta.finish_reason and sequence.known == sequence.max_length:
            delta.finish_reason = "length"

        if text := self._text:
            if shown:
                delta.text = text.add(token, len(sequence.output) > rules.params.min_tokens)
            if text.stop_string and not delta.error:
                delta.finish_reason, delta.stop_reason = "stop", text.stop_string
            elif delta.finish_reason:
                delta.text += text.flush()
        return delta

    def fail(self, problem: str) -> Delta:
        return Delta(self._index, "", [], cached_tokens=self.sequence.cached_tokens).fail(
            EngineError(problem)
        )

    def record_token(self, stats: Stats, now: float) -> None:
        if self._first_token_at:
            stats.inter_token_latency_seconds.observe(now - self._last_token_at)
        else:
            self._first_token_at = now
            stats.time_to_first_token_seconds.observe(now - self.sequence.arrived_at)
            stats.prompt_tokens += self.sequence.prompt_length
        stats.generation_tokens += bool(self.sequence.output)
        self._last_token_at = now

    def record_end(self, stats: Stats, reason: str) -> None:
        stats.finished[reason] += 1
        if reason not in ("stop", "length"):
            return
        sequence, first, last = self.sequence, self._first_token_at, self._last_token_at
        stats.e2e_request_latency_seconds.observe(last - sequence.arrived_at)
        stats.request_queue_time_seconds.observe(sequence.admitted_at - sequence.arrived_at)
        stats.request_inference_time_seconds.observe(last - sequence.admitted_at)
        stats.request_prefill_time_seconds.observe(first - sequence.admitted_at)
        stats.request_decode_time_seconds.observe(last - first)
        stats.request_prompt_tokens.observe(sequence.prompt_length)
        stats.request_generation_tokens.observe(len(sequence.output))
        if (gaps := len(sequence.output) - 1) > 0:
            stats.request_time_per_output_token_seconds.observe((last - first) / gaps)
