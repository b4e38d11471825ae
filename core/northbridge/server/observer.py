"""Gives each request an id, and then logs, counts and traces how it ended."""

import http
import logging
import string
import time
from collections.abc import Awaitable
from typing import Any
from urllib.parse import quote

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from northbridge.server.status import Status
from northbridge.server.tracing import Tracer
from northbridge.server.visit import CURRENT, Visit

logger = logging.getLogger(__name__)

CLIENT_LEFT = 499
"""nginx's status for a request whose client left before the reply began."""
_POLLED = {"/health", "/live", "/ping", "/load", "/metrics", "/overview"}
_LONGEST_TEXT = 200


class Observer:
    """The outermost layer of the server. `app` may be replaced while it runs."""

    def __init__(self, app: ASGIApp, status: Status, tracer: Tracer | None) -> None:
        self.app = app
        self._status = status
        self._tracer = tracer
        config = status.config
        chatty = config.uvicorn_log_level in ("info", "debug", "trace")
        self._logs_every_request = chatty and not config.disable_uvicorn_access_log

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        given_id = headers.get("x-request-id")
        visit = Visit(_plain(given_id.encode("latin-1"))) if given_id else Visit()

        # Not a coroutine, which would cost each streamed token another frame.
        def send_with_id(message: Message) -> Awaitable[None]:
            if message["type"] == "http.response.start":
                visit.status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", visit.id.encode())]
            return send(message)

        reset = CURRENT.set(visit)
        try:
            await self.app(scope, receive, send_with_id)
        finally:
            self._record(scope, headers, visit)
            CURRENT.reset(reset)

    def _record(self, scope: Scope, headers: Headers, visit: Visit) -> None:
        # Labels come from a fixed set, or any client could make series without end.
        route = getattr(scope.get("route"), "path", "none")
        method = scope["method"] if scope["method"] in http.HTTPMethod.__members__ else "OTHER"
        status = visit.status or CLIENT_LEFT
        self._status.replies[route, method, status] += 1
        if self._tracer and method == "POST" and route not in _POLLED:
            self._tracer.record(visit, route, status, headers)

        if route in _POLLED and status in (200, 503):
            level = logging.DEBUG
        elif visit.failure or 400 <= status < CLIENT_LEFT:
            level = logging.ERROR if status >= 500 else logging.WARNING
        else:
            level = logging.INFO if self._logs_every_request else logging.DEBUG
        if logger.isEnabledFor(level):
            _log(level, scope, visit, method, status)


def _log(level: int, scope: Scope, visit: Visit, method: str, status: int) -> None:
    client = scope["client"][0] if scope.get("client") else "local"
    path = _plain(scope["raw_path"])
    seconds = round(time.monotonic() - visit.started_at, 3)
    fields: dict[str, Any] = {"client": client, "method": method, "path": path}
    fields |= {"status": status, "seconds": seconds}
    line = f"{client} {method} {path} {status} in {seconds} s"
    if outcome := visit.outcome:
        fields |= {"prompt_tokens": outcome.prompt_tokens, "output_tokens": outcome.output_tokens}
        line += f", {outcome.prompt_tokens} prompt and {outcome.output_tokens} output tokens"
    if visit.failure:
        fields["reason"] = visit.failure
        line += ": " + " ".join(visit.failure.split())
    logger.log(level, "%s", line, extra={"fields": fields})


def _plain(text: bytes) -> str:
    """A client's bytes, fit for a header and a log."""
    return quote(text[:_LONGEST_TEXT], safe=string.punctuation + " ")
