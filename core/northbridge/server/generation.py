"""A request that is ready for the engine, and what each protocol must write for it."""

import dataclasses
import logging
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from northbridge.engine.params import SamplingParams
from northbridge.engine.prompt import Prompt
from northbridge.engine.stream import Delta, Stream
from northbridge.errors import RequestError
from northbridge.server import limits
from northbridge.server.failures import HttpError
from northbridge.server.sampling import SamplingRequest
from northbridge.server.service import Service

logger = logging.getLogger(__name__)


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex


class Generation(ABC):
    def __init__(
        self,
        service: Service,
        request: SamplingRequest,
        prompts: Sequence[Prompt | list[int]],
        params: SamplingParams,
        field_names: Mapping[str, str],
    ) -> None:
        """`field_names` has the request's names for what the engine's errors may blame."""
        self.service = service
        self._inputs = [Prompt.of(prompt) for prompt in prompts]
        self.prompts = [list(prompt.ids) for prompt in self._inputs]
        self._adapter = service.adapter(request.model)
        self.model_name = self._adapter.name if self._adapter else service.name
        self.params = params
        self._field_names = field_names
        self.streaming = bool(request.stream)
        self._cache_salt = request.cache_salt
        self._priority = request.priority or 0
        self.created = int(time.time())
        self.prompt_tokens = sum(map(len, prompts))
        self.output_tokens = 0
        self._cached = [0] * len(prompts)
        self._reasoning_tokens: dict[int, int] = {}
        self._check_size()
        self._limit_output()
        if service.config.enable_log_requests:
            self._log()

    @property
    def cached_tokens(self) -> int:
        return sum(self._cached)

    @property
    def reasoning_tokens(self) -> int:
        return sum(self._reasoning_tokens.values())

    async def submit(self) -> Stream:
        return await self.service.engine.submit(
            self._inputs,
            self.params,
            max_waiting=self.service.config.max_num_queued_reqs,
            cache_salt=self._cache_salt,
            priority=self._priority,
            adapter=self._adapter,
        )

    def count(self, delta: Delta) -> None:
        self.output_tokens += len(delta.token_ids)
        if delta.reasoning_tokens or self._reasoning_tokens:
            self._reasoning_tokens[delta.index] = delta.reasoning_tokens
        # The other choices find in the cache what the first one computed.
        if delta.cached_tokens and delta.index % self.params.n == 0:
            prompt = delta.index // self.params.n
            self._cached[prompt] = max(self._cached[prompt], delta.cached_tokens)

    def blame(self, error: RequestError) -> RequestError:
        """The engine's error, with this protocol's name for the field at fault."""
        error.field = self._field_names.get(error.field or "", error.field)
        return error

    @abstractmethod
    def whole(self, choices: Sequence[Delta]) -> Mapping[str, Any]:
        """The reply, from one merged delta for each choice."""

    @abstractmethod
    def events(self, delta: Delta) -> str:
        """Server-sent events, or nothing while the text is held back."""

    @abstractmethod
    def closing_events(self) -> str: ...

    @abstractmethod
    def error_events(self, error: HttpError) -> str: ...

    def _check_size(self) -> None:
        tokens = self.prompt_tokens * self.params.n
        if tokens > limits.PROMPT_TOKENS and self.params.n > 1:
            raise RequestError(f"n times the prompts' tokens is over {limits.PROMPT_TOKENS}.", "n")
        top = self.params.prompt_logprobs
        if top is not None and tokens * (top + 1) > limits.PROMPT_SCORES:
            field = self._field_names.get("prompt_logprobs", "prompt_logprobs")
            raise RequestError(
                f"{field} asks for over {limits.PROMPT_SCORES} log-probabilities of prompts.", field
            )

    def _limit_output(self) -> None:
        """An answer is held until it has been sent, and a client may be slow to read it."""
        sequences = len(self.prompts) * self.params.n
        if self.params.logprobs is None:
            limit, each_token = limits.OUTPUT_TOKENS, 1
            kind, remedy = "tokens", "Lower max_tokens or n."
        else:
            limit, each_token = limits.OUTPUT_SCORES, self.params.logprobs + 1
            kind, remedy = "log-probabilities", "Lower max_tokens, n or logprobs."
        most = max(1, limit // (sequences * each_token))
        if most >= self.service.context - min(map(len, self.prompts)):
            return
        if self.params.max_tokens is None:
            self.params = dataclasses.replace(self.params, max_tokens=most)
        elif self.params.max_tokens > most:
            cause = f"The reply could hold over {limit} {kind}: max_tokens may be {most} here."
            raise self.blame(RequestError(f"{cause} {remedy}", "max_tokens"))

    def _log(self) -> None:
        tokenizer = self.service.engine.tokenizer
        longest = self.service.config.max_log_len
        for ids in self.prompts:
            known = [token for token in ids if 0 <= token < self.service.engine.plan.vocab_size]
            shown = tokenizer.decode(known) if tokenizer else str(ids)
            logger.info("Request: prompt %r, %s", shown[:longest], self.params)
