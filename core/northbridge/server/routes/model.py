"""The routes that run the model or the tokenizer. All of them want the key."""

from typing import Annotated, Any

from fastapi import APIRouter, Body

from northbridge.server.answer import Answer
from northbridge.server.exchange import Exchange, ModelRoute
from northbridge.server.failures import AnthropicError, OpenAIError, described_errors
from northbridge.server.protocols import anthropic, tokens
from northbridge.server.protocols.anthropic import MessageGeneration
from northbridge.server.protocols.anthropic_reply import Message, TokenCount
from northbridge.server.protocols.anthropic_request import CountTokensRequest, MessagesRequest
from northbridge.server.protocols.chat import ChatGeneration
from northbridge.server.protocols.chat_reply import ChatCompletion
from northbridge.server.protocols.chat_request import ChatRequest
from northbridge.server.protocols.completions import (
    Completion,
    CompletionGeneration,
    CompletionRequest,
)
from northbridge.server.protocols.responses import ResponseGeneration, blaming_input
from northbridge.server.protocols.responses_reply import Response
from northbridge.server.protocols.responses_request import ResponsesRequest
from northbridge.server.protocols.tokens import (
    DetokenizeRequest,
    Text,
    TokenizeChatRequest,
    TokenizeRequest,
    Tokens,
)
from northbridge.server.validation import by_messages

router = APIRouter(route_class=ModelRoute)

_STREAMS: dict[int | str, dict[str, Any]] = {200: {"content": {"text/event-stream": {}}}}
_OPENAI = described_errors(OpenAIError)
_ANTHROPIC = described_errors(AnthropicError)

Invocation = Annotated[
    ChatRequest | CompletionRequest, by_messages(ChatRequest, CompletionRequest), Body()
]
Tokenizable = Annotated[
    TokenizeChatRequest | TokenizeRequest, by_messages(TokenizeChatRequest, TokenizeRequest), Body()
]


@router.post("/v1/chat/completions", response_model=ChatCompletion, responses=_OPENAI | _STREAMS)
async def chat(body: ChatRequest, exchange: Exchange) -> Answer:
    return await exchange.chat(ChatGeneration, body)


@router.post("/v1/completions", response_model=Completion, responses=_OPENAI | _STREAMS)
async def complete_text(body: CompletionRequest, exchange: Exchange) -> Answer:
    return await exchange.generate(CompletionGeneration, body)


@router.post("/v1/responses", response_model=Response, responses=_OPENAI | _STREAMS)
async def respond(body: ResponsesRequest, exchange: Exchange) -> Answer:
    with blaming_input():
        return await exchange.chat(ResponseGeneration, body)


@router.post("/v1/messages", response_model=Message, responses=_ANTHROPIC | _STREAMS)
async def create_message(body: MessagesRequest, exchange: Exchange) -> Answer:
    """Chat, in Anthropic's protocol."""
    return await exchange.chat(MessageGeneration, body)


@router.post("/v1/messages/count_tokens", responses=_ANTHROPIC)
async def count_tokens(body: CountTokensRequest, exchange: Exchange) -> TokenCount:
    return await exchange.run_chat(anthropic.count_tokens, body)


@router.post(
    "/invocations", response_model=ChatCompletion | Completion, responses=_OPENAI | _STREAMS
)
async def invoke(body: Invocation, exchange: Exchange) -> Answer:
    """For SageMaker: chat if the body has messages, and else a completion."""
    if isinstance(body, ChatRequest):
        return await exchange.chat(ChatGeneration, body)
    return await exchange.generate(CompletionGeneration, body)


@router.post("/tokenize", responses=_OPENAI)
async def tokenize(body: Tokenizable, exchange: Exchange) -> Tokens:
    if isinstance(body, TokenizeChatRequest):
        return await exchange.run_chat(tokens.tokenize_chat, body)
    return await exchange.run(tokens.tokenize, body)


@router.post("/detokenize", responses=_OPENAI)
async def detokenize(body: DetokenizeRequest, exchange: Exchange) -> Text:
    return await exchange.run(tokens.detokenize, body)
