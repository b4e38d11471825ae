"""Takes request bodies in, so that a large or slow one costs the others nothing."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from fastapi import Request

from northbridge.server import limits
from northbridge.server.failures import HttpError, too_large
from northbridge.server.image_intake import ImageIntake
from northbridge.server.lanes import Lane


class Intake:
    def __init__(self, max_body_bytes: int) -> None:
        self._max_body_bytes = max_body_bytes
        self._large_bytes = 0
        self._small_lane = Lane("northbridge-request", threads=4, bodies=64)
        self._large_lane = Lane("northbridge-large-request", threads=1, bodies=1)
        self.chores = Lane("northbridge-chore", threads=1, bodies=1)
        """For work that may take minutes, such as downloading an adapter."""
        self.images = ImageIntake()

    @contextlib.asynccontextmanager
    async def body(self, request: Request) -> AsyncIterator[bytes]:
        """A large body counts against the shared budget until the block is left."""
        declared = request.headers.get("content-length", "")
        if declared.isdecimal():
            self._check_size(int(declared))
        body = bytearray()
        counted = 0
        try:
            more = True
            while more:
                chunk, more = await _next_chunk(request)
                self._check_size(len(body) + len(chunk))
                body += chunk
                if len(body) > limits.SMALL_BODY_BYTES:
                    self._large_bytes += len(body) - counted
                    counted = len(body)
                    if self._large_bytes > limits.LARGE_BODIES * self._max_body_bytes:
                        raise HttpError(429, "Too many large requests at once. Try again shortly.")
            complete = bytes(body)
            body.clear()
            yield complete
        finally:
            self._large_bytes -= counted

    def lane(self, *, large: bool) -> Lane:
        """Large jobs queue behind each other only."""
        return self._large_lane if large else self._small_lane

    def close(self) -> None:
        self._small_lane.close()
        self._large_lane.close()
        self.chores.close()
        self.images.close()

    def _check_size(self, size: int) -> None:
        if size > self._max_body_bytes:
            raise too_large(
                413, f"The body is over the limit of {self._max_body_bytes} (--max-body-bytes)."
            )


async def _next_chunk(request: Request) -> tuple[bytes, bool]:
    try:
        async with asyncio.timeout(limits.UPLOAD_PAUSE_SECONDS):
            message = await request.receive()
    except TimeoutError:
        raise HttpError(408, "The body stopped arriving.") from None
    if message["type"] != "http.request":
        raise HttpError(400, "The client left before the body was complete.")
    return message.get("body", b""), message.get("more_body", False)
