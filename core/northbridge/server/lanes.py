"""Threads that keep slow work off the event loop."""

import asyncio
import contextvars
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")


class Lane:
    """Its jobs queue behind each other only."""

    def __init__(self, name: str, *, threads: int, bodies: int) -> None:
        self._threads = ThreadPoolExecutor(threads, name)
        self.turn = asyncio.Semaphore(bodies)
        """Held while a request is in a form that can be many times its body's size."""

    async def run(self, job: Callable[..., T], *arguments: Any) -> T:
        in_context = contextvars.copy_context().run  # So that its log lines have the request's id.
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._threads, in_context, job, *arguments)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
