"""The served model, as the protocols see it."""

import contextlib
import functools
import time
from collections.abc import Iterator, Sequence

from northbridge.chat.model import ChatModel
from northbridge.engine.adapters import Adapter
from northbridge.engine.engine import Engine
from northbridge.engine.request import tokens_to_keep
from northbridge.engine.text.tokenizer import encode_within
from northbridge.errors import NorthbridgeError, RequestError
from northbridge.server import limits
from northbridge.server.failures import HttpError
from northbridge.server.sampling import SamplingRequest
from northbridge.server.settings import ServerConfig, served_names


class Service:
    def __init__(self, engine: Engine, config: ServerConfig, most_requests: int) -> None:
        """`most_requests` is how many there are connections for."""
        self.engine = engine
        self.config = config
        self.names = served_names(engine.config, config)
        self.name = self.names[0]
        self.context = engine.plan.max_model_len
        self.tokenized_limit = max(self.context, limits.TOKENIZED_TOKENS)
        self.started = int(time.time())
        self.load = 0
        """POST requests in flight."""
        self._most_load = min(most_requests, config.max_num_queued_reqs + engine.seats)

    @functools.cached_property
    def chat(self) -> ChatModel:
        tokenizer = self.engine.require_tokenizer().hf
        try:
            return ChatModel(
                tokenizer,
                self.engine.config.chat_template,
                tool_call_parser=self.config.tool_call_parser,
                reasoning_parser=self.config.reasoning_parser,
                default_variables=self.config.default_chat_template_kwargs,
                images=self.engine.images,
            )
        except RequestError as error:
            raise NorthbridgeError(error.cause, "Change --default-chat-template-kwargs.") from None

    def check_model(self, name: str | None) -> str:
        """Gives the name that the reply carries."""
        adapter = self.adapter(name)
        return adapter.name if adapter else self.name

    def adapter(self, name: str | None) -> Adapter | None:
        """The one that a request's `model` names, or None for the model itself."""
        if not name or name in self.names:
            return None
        adapter = self.engine.adapters.find(name)
        if adapter is None:
            served = ", ".join([*self.names, *(each.name for each in self.engine.adapters.all())])
            message = f"The model {name[:100]!r} does not exist. This server has: {served}."
            raise HttpError(404, message, "model", "model_not_found")
        return adapter

    @contextlib.contextmanager
    def count_load(self) -> Iterator[None]:
        """The engine bounds its queue. This bounds the requests that have yet to reach it."""
        if self.load >= self._most_load:
            raise HttpError(429, "The server is full. Try again shortly.", code="queue_full")
        self.load += 1
        try:
            yield
        finally:
            self.load -= 1

    def prompt_ids(
        self,
        prompt: str | Sequence[int],
        request: SamplingRequest,
        field: str,
        *,
        max_tokens: int | None,
        add_special_tokens: bool,
    ) -> list[int]:
        """Tokenized, and truncated if the request says so."""
        keep = request.truncate_prompt_tokens
        cut = None
        if keep is not None:
            cut = request.truncation_side or "left"
            keep = tokens_to_keep(keep, max_tokens, self.context)
        if isinstance(prompt, str):
            prompt = encode_within(
                self.engine.require_tokenizer(),
                prompt,
                keep or self.context,
                field,
                add_special_tokens=add_special_tokens,
                cut=cut,
            )
        if keep:
            prompt = prompt[-keep:] if cut == "left" else prompt[:keep]
        return list(prompt)

    def tokenize(self, text: str, field: str, *, add_special_tokens: bool) -> list[int]:
        """For counting, which is useful beyond the context too."""
        return encode_within(
            self.engine.require_tokenizer(),
            text,
            self.tokenized_limit,
            field,
            add_special_tokens=add_special_tokens,
        )

    def default_max_tokens(self, prompt_length: int, usual: int | None = None) -> int | None:
        """Nobody asked for it, so it gives way to the context."""
        default = usual or self.engine.default_sampling.get("max_tokens")
        if not default:
            return default
        return max(min(default, self.context - prompt_length), 1)
