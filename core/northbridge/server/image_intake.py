"""Fetches and decodes images on threads that nothing else needs, within bounds on memory."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from typing import TYPE_CHECKING

from northbridge.server import limits
from northbridge.server.failures import HttpError
from northbridge.server.lanes import Lane

if TYPE_CHECKING:
    from northbridge.engine.prompt import Prompt

Fetch = Callable[[], dict[str, bytes]]
Decode = Callable[[dict[str, bytes]], "Prompt"]


class ImageIntake:
    def __init__(self) -> None:
        fetches, decodes = limits.IMAGE_FETCHES, limits.IMAGE_DECODES
        # Apart, so that a slow host holds up no image that came as data.
        self._fetching = Lane("northbridge-image-fetch", threads=fetches, bodies=fetches)
        self._decoding = Lane("northbridge-image", threads=decodes, bodies=decodes)
        self._waiting = 0
        self._pixel_bytes = 0
        self._freed = asyncio.Event()

    @contextlib.asynccontextmanager
    async def prompt(self, fetch: Fetch | None, decode: Decode) -> AsyncIterator["Prompt"]:
        """Its pixels count against the shared budget until the block is left."""
        if self._waiting >= limits.IMAGE_REQUESTS:
            raise HttpError(429, "Too many images are waiting. Try again shortly.")
        self._waiting += 1
        try:
            prompt = await self._read(fetch, decode)
        finally:
            self._waiting -= 1
        size = _pixel_bytes(prompt)
        self._pixel_bytes += size
        try:
            yield prompt
        finally:
            self._pixel_bytes -= size
            self._freed.set()

    def close(self) -> None:
        self._fetching.close()
        self._decoding.close()

    async def _read(self, fetch: Fetch | None, decode: Decode) -> "Prompt":
        if fetch is None:
            return await self._decode(decode, {})
        async with self._fetching.turn:  # Until the fetched bytes are let go.
            return await self._decode(decode, await self._fetching.run(fetch))

    async def _decode(self, decode: Decode, fetched: dict[str, bytes]) -> "Prompt":
        async with self._decoding.turn:
            while self._pixel_bytes >= limits.PIXEL_BYTES:
                self._freed.clear()
                await self._freed.wait()
            return await self._decoding.run(decode, fetched)


def _pixel_bytes(prompt: "Prompt") -> int:
    size = 0
    for placed in prompt.pictures:
        size += sum(array.nbytes for array in placed.picture.arrays.values())
    return size
