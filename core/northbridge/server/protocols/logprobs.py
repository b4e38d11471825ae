"""Log-probabilities as OpenAI's and vLLM's replies spell them."""

import codecs
from collections.abc import Sequence
from typing import Any

from northbridge.engine.stream import TokenScore
from northbridge.server.service import Service

_LOWEST = -9999.0
"""Stands for -inf, which JSON lacks."""


def _finite(logprob: float) -> float:
    return logprob if logprob > _LOWEST else _LOWEST


class ScoreWriter:
    def __init__(self, service: Service, as_ids: bool | None = None) -> None:
        self._tokenizer = service.engine.tokenizer
        self._as_ids = service.config.return_tokens_as_token_ids if as_ids is None else as_ids

    def chat(self, scores: Sequence[TokenScore]) -> list[dict[str, Any]]:
        def entry(token: int, logprob: float) -> dict[str, Any]:
            raw = list(self.spelling(token))
            return {"token": self._name(token), "logprob": _finite(logprob), "bytes": raw}

        return [
            entry(score.token_id, score.logprob)
            | {"top_logprobs": [entry(*other) for other in score.top]}
            for score in scores
        ]

    def completion(
        self, tokens: Sequence[int], scores: Sequence[TokenScore | None], offsets: list[int]
    ) -> dict[str, Any]:
        def likeliest(score: TokenScore) -> dict[str, float]:
            named: dict[str, float] = {}
            for token, logprob in (*score.top, (score.token_id, score.logprob)):
                named.setdefault(self._name(token), _finite(logprob))
            return named

        return {
            "tokens": [self._name(token) for token in tokens],
            "token_logprobs": [score and _finite(score.logprob) for score in scores],
            "top_logprobs": [score and likeliest(score) for score in scores],
            "text_offset": offsets,
        }

    def prompt(self, scores: Sequence[TokenScore | None]) -> list[dict[int, Any] | None]:
        def entry(token: int, logprob: float, rank: int) -> dict[str, Any]:
            return {"logprob": _finite(logprob), "rank": rank, "decoded_token": self._name(token)}

        return [
            None
            if score is None
            else {score.token_id: entry(score.token_id, score.logprob, score.rank)}
            | {token: entry(token, p, rank) for rank, (token, p) in enumerate(score.top, 1)}
            for score in scores
        ]

    def spelling(self, token: int) -> bytes:
        return self._tokenizer.token_bytes(token) if self._tokenizer else b""

    def _name(self, token: int) -> str:
        if self._as_ids or not (raw := self.spelling(token)):
            return f"token_id:{token}"
        try:
            return raw.decode()
        except UnicodeDecodeError:  # Part of a character, spelled as OpenAI does.
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)


class TextOffsets:
    """Where in the text each token starts, in characters."""

    def __init__(self, writer: ScoreWriter, start: int) -> None:
        self._writer = writer
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._at = start

    def advance(self, tokens: Sequence[int]) -> list[int]:
        offsets = []
        for token in tokens:
            offsets.append(self._at)
            self._at += len(self._decoder.decode(self._writer.spelling(token)))
        return offsets
