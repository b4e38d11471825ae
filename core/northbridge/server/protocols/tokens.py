"""vLLM's /tokenize and /detokenize."""

from collections.abc import Mapping
from typing import ClassVar

from pydantic import StrictInt
from typing_extensions import TypedDict

from northbridge.errors import RequestError
from northbridge.server.chatting import RenderedChat, chat_tokens
from northbridge.server.protocols.chat_request import ConversationRequest
from northbridge.server.service import Service
from northbridge.server.validation import Items, ModelRequest


class TokenizeRequest(ModelRequest):
    prompt: str
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None


class TokenizeChatRequest(ConversationRequest):
    return_token_strs: bool | None = None

    unsupported: ClassVar[Mapping[str, str]] = {
        "chat_template": "Start the server with --chat-template."
    }


class DetokenizeRequest(ModelRequest):
    tokens: Items[StrictInt]


class Tokens(TypedDict):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


class Text(TypedDict):
    prompt: str


def tokenize(service: Service, request: TokenizeRequest) -> Tokens:
    special = request.add_special_tokens is not False
    tokens = service.tokenize(request.prompt, "prompt", add_special_tokens=special)
    return _described(service, tokens, request.return_token_strs)


def tokenize_chat(service: Service, request: TokenizeChatRequest, chat: RenderedChat) -> Tokens:
    return _described(service, chat_tokens(service, chat), request.return_token_strs)


def _described(service: Service, tokens: list[int], with_strings: bool | None) -> Tokens:
    token_strs = None
    if with_strings:
        token_strs = service.engine.require_tokenizer().hf.convert_ids_to_tokens(tokens)
    return {
        "count": len(tokens),
        "max_model_len": service.context,
        "tokens": tokens,
        "token_strs": token_strs,
    }


def detokenize(service: Service, request: DetokenizeRequest) -> Text:
    if len(request.tokens) > service.tokenized_limit:
        raise RequestError(f"tokens has over {service.tokenized_limit} ids.", "tokens")
    vocab_size = service.engine.plan.vocab_size
    if not all(0 <= token < vocab_size for token in request.tokens):
        raise RequestError(f"tokens must be ids from 0 to {vocab_size - 1}.", "tokens")
    return {"prompt": service.engine.require_tokenizer().decode(request.tokens)}
