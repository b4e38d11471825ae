"""What every POST route does: read, prepare off the event loop, answer, and notice who left."""

import asyncio
import hashlib
import hmac
from collections.abc import Callable, Sequence
from typing import Any

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from northbridge.server import limits
from northbridge.server.failures import ErrorShape, HttpError, http_error
from northbridge.server.generation import (
    Generation,
    json_response,
    stream_answer,
    submit,
    whole_answer,
)
from northbridge.server.intake import Intake
from northbridge.server.service import Service
from northbridge.server.validation import parse_body

Prepare = Callable[[Service, dict[str, Any]], Generation | dict[str, Any]]
"""Blocks. Returns what to generate, or at once the reply."""


def check_key(headers: Headers, keys: Sequence[str]) -> None:
    if not keys:
        return
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    offered = [bearer.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
    # Digests have one length, and every pair is compared, so the time taken tells nothing.
    matches = [
        hmac.compare_digest(_digest(token.encode("latin-1")), _digest(key.encode()))
        for token in offered
        for key in keys
    ]
    if not any(matches):
        raise HttpError(401, "The API key is missing or wrong.", code="invalid_api_key")


def _digest(secret: bytes) -> bytes:
    return hashlib.sha256(secret).digest()


def error_response(error: HttpError, shape: ErrorShape) -> Response:
    return json_response(shape(error), error.status, error.headers)


class Exchange(Response):
    """Answers while it is being sent, since only then can it see the client leave."""

    def __init__(
        self, service: Service, intake: Intake, prepare: Prepare, error_shape: ErrorShape
    ) -> None:
        super().__init__()
        self._service = service
        self._intake = intake
        self._prepare = prepare
        self._error_shape = error_shape

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        self._service.load += 1
        try:
            check_key(request.headers, self._service.config.api_key)
            self._service.check_load()
            async with self._intake.body(request) as body:
                answer = asyncio.create_task(self._answer(body, send))
                departure = asyncio.create_task(_departure(receive))
                try:
                    await asyncio.wait([answer, departure], return_when=asyncio.FIRST_COMPLETED)
                    response = answer.result() if answer.done() else None
                finally:
                    answer.cancel()
                    departure.cancel()
        except Exception as error:
            response = self._refusal(error)
        finally:
            self._service.load -= 1
        if response:
            await response(scope, receive, send)

    async def _answer(self, body: bytearray, send: Send) -> Response | None:
        """None once it has streamed the answer itself."""

        def prepare() -> Generation | Response:
            try:
                prepared = self._prepare(self._service, parse_body(body))
            except Exception as error:
                return self._refusal(error)
            return prepared if isinstance(prepared, Generation) else json_response(prepared)

        prepared = await self._intake.work(prepare, large=len(body) > limits.SMALL_BODY_BYTES)
        if isinstance(prepared, Response):
            return prepared
        try:
            with await submit(prepared) as stream:
                if not prepared.streaming:
                    return await whole_answer(prepared, stream, self._intake)
                await stream_answer(prepared, stream, self._intake, send)
        except Exception as error:
            return self._refusal(prepared.blame(error))
        return None

    def _refusal(self, error: Exception) -> Response:
        """Made where the error is caught. One that crosses a future is part of a cycle, which
        would keep the whole body until the next full collection."""
        return error_response(http_error(error), self._error_shape)


async def _departure(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
