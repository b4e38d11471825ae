"""The routes."""

import functools
from collections.abc import Callable, Sequence
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from northbridge.server import metrics
from northbridge.server.endpoint import Exchange, Prepare, check_key, error_response
from northbridge.server.failures import HttpError, anthropic_error, openai_error
from northbridge.server.generation import Generation, json_response, new_id
from northbridge.server.intake import Intake
from northbridge.server.openapi import Description
from northbridge.server.protocols import anthropic, chat, completions, responses, tokens
from northbridge.server.protocols.anthropic_request import CountTokensRequest, MessagesRequest
from northbridge.server.protocols.responses_request import ResponsesRequest
from northbridge.server.service import Service
from northbridge.server.validation import Shape

_ANTHROPIC = "/v1/messages"
_UNSUPPORTED = {
    "/v1/embeddings": "Embeddings are not supported.",
    "/v1/load_lora_adapter": "LoRA is not supported.",
    "/v1/responses/": "This server stores no responses.",
}


def create_app(service: Service, intake: Intake) -> FastAPI:
    config = service.config
    app = FastAPI(
        title="Northbridge",
        openapi_url=None if config.disable_fastapi_docs else "/openapi.json",
        redoc_url=None,
    )
    routes = _Routes(app, service, intake)
    _add_model_routes(routes)
    _add_status_routes(routes, service)
    app.openapi = functools.cache(routes.description.document)  # type: ignore[method-assign]
    app.add_exception_handler(HttpError, _refuse)
    app.add_exception_handler(HTTPException, _no_route)
    app.add_middleware(
        CORSMiddleware,
        allow_origins=config.allowed_origins,
        allow_methods=config.allowed_methods,
        allow_headers=config.allowed_headers,
        allow_credentials=config.allow_credentials,
    )
    if config.enable_request_id_headers:
        app.add_middleware(_RequestIds)
    return app


class _Routes:
    def __init__(self, app: FastAPI, service: Service, intake: Intake) -> None:
        self._app = app
        self._service = service
        self._intake = intake
        self.description = Description(version("northbridge"), keyed=bool(service.config.api_key))

    def post(
        self,
        path: str,
        summary: str,
        prepare: Prepare,
        requests: Sequence[type[Shape]],
        replies: Sequence[str],
    ) -> None:
        """A route that runs the model or the tokenizer, and so always wants the key."""
        is_anthropic = path.startswith(_ANTHROPIC)
        shape = anthropic_error if is_anthropic else openai_error

        async def endpoint(request: Request) -> Response:
            return Exchange(self._service, self._intake, prepare, shape)

        self._app.add_route(path, endpoint, ["POST"])
        error = "AnthropicError" if is_anthropic else "OpenAIError"
        self.description.add(
            "POST", path, summary, replies, requests=requests, error=error, guarded=True
        )

    def get(
        self,
        path: str,
        summary: str,
        answer: Callable[..., dict[str, Any] | Response],
        reply: str | None,
        *,
        guarded: bool = False,
        methods: Sequence[str] = ("GET",),
    ) -> None:
        async def endpoint(request: Request) -> Response:
            if guarded:
                check_key(request.headers, self._service.config.api_key)
            content = answer(**request.path_params)
            return content if isinstance(content, Response) else json_response(content)

        # Model names have slashes.
        self._app.add_route(path.replace("{model}", "{model:path}"), endpoint, list(methods))
        for method in methods:
            self.description.add(method, path, summary, [reply] if reply else [], guarded=guarded)


def _add_model_routes(routes: _Routes) -> None:
    def invoke(service: Service, body: dict[str, Any]) -> Generation:
        is_chat = body.get("messages") is not None
        return chat.prepare(service, body) if is_chat else completions.prepare(service, body)

    post = routes.post
    chatting, completing = chat.ChatRequest, completions.CompletionRequest
    post("/v1/chat/completions", "Chat", chat.prepare, [chatting], ["ChatCompletion"])
    post("/v1/completions", "Complete text", completions.prepare, [completing], ["Completion"])
    post("/v1/responses", "Respond", responses.prepare, [ResponsesRequest], ["Response"])
    post(_ANTHROPIC, "Chat, as Anthropic", anthropic.prepare, [MessagesRequest], ["Message"])
    post(
        f"{_ANTHROPIC}/count_tokens",
        "Count a conversation's tokens",
        anthropic.count_tokens,
        [CountTokensRequest],
        ["TokenCount"],
    )
    post(
        "/invocations",
        "Chat or complete, for SageMaker",
        invoke,
        [chatting, completing],
        ["ChatCompletion", "Completion"],
    )
    tokenizing = (tokens.TokenizeRequest, tokens.TokenizeChatRequest)
    post("/tokenize", "Text or messages to tokens", tokens.tokenize, tokenizing, ["Tokens"])
    post("/detokenize", "Tokens to text", tokens.detokenize, [tokens.DetokenizeRequest], ["Text"])


def _add_status_routes(routes: _Routes, service: Service) -> None:
    def card(model: str) -> dict[str, Any]:
        service.check_model(model)
        return {
            "id": model or service.name,
            "object": "model",
            "created": service.started,
            "owned_by": "northbridge",
            "root": service.engine.config.model,
            "parent": None,
            "max_model_len": service.context,
        }

    def models() -> dict[str, Any]:
        return {"object": "list", "data": [card(name) for name in service.names]}

    def health() -> dict[str, Any]:
        if failure := service.engine.fatal or service.engine.failure:
            # This route takes no key, and a failure may quote paths and code.
            raise HttpError(503, "The workers failed." if service.config.api_key else failure)
        return {"status": "ok"}

    collected = metrics.Metrics(service)
    release = {"version": version("northbridge")}

    def scrape() -> Response:
        return Response(collected.text(), media_type=metrics.CONTENT_TYPE)

    get = routes.get
    get("/v1/models", "List the model's names", models, "ModelList", guarded=True)
    get("/v1/models/{model}", "Describe the model", card, "Model", guarded=True)
    get("/health", "200 while the workers are well", health, "Health")
    get("/ping", "/health, for SageMaker", health, "Health", methods=("GET", "POST"))
    get("/load", "Requests in flight", lambda: {"server_load": service.load}, "Load")
    get("/version", "The server's version", lambda: release, "Version")
    get("/metrics", "Prometheus metrics", scrape, None)


async def _refuse(request: Request, error: Exception) -> Response:
    assert isinstance(error, HttpError)
    return error_response(error, openai_error)


async def _no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    path = request.scope["path"].removeprefix(request.scope.get("root_path", ""))
    reasons = (reason for start, reason in _UNSUPPORTED.items() if path.startswith(start))
    message = next(reasons, f"There is no {request.method} {path[:100]} here.")
    shape = anthropic_error if path.startswith(_ANTHROPIC) else openai_error
    content = shape(HttpError(error.status_code, message))
    return json_response(content, error.status_code, error.headers)


class _RequestIds:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                request_id = Headers(scope=scope).get("x-request-id") or new_id("")
                header = (b"x-request-id", request_id.encode("latin-1"))
                message["headers"] = [*message["headers"], header]
            await send(message)

        await self._app(scope, receive, send_with_id)
