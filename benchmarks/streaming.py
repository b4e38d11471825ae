"""What a streamed token costs the HTTP layer, with each of its shortcuts and without.

    python benchmarks/streaming.py

A stand-in for the engine feeds a real server, and a client in the same process reads it over
loopback. The variants take turns, and each one's quickest round counts, in processor time.
"""

import asyncio
import contextlib
import json
import time
from types import SimpleNamespace
from unittest import mock

import h11
import uvloop

from northbridge.config import EngineConfig
from northbridge.engine.stream import Delta, Stream
from northbridge.server import answer, http, listener
from northbridge.server.protocols.openai import OpenAIGeneration
from northbridge.server.settings import ServerConfig
from northbridge.server.uvicorn_internals import ChunkFramer

TOKENS = 10_000
ROUNDS = 15
BODY = json.dumps({"prompt": [1, 2, 3], "max_tokens": 1, "stream": True})
REQUEST = f"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: {len(BODY)}\r\n\r\n{BODY}"
LAST_CHUNK = b"0\r\n\r\n"

_NEVER = property(lambda generation: False, lambda generation, value: None)
_SAME_TASK = SimpleNamespace(**vars(asyncio) | {"create_task": lambda coroutine: coroutine})
VARIANTS = {
    "with every shortcut": contextlib.nullcontext(),
    "writing all of each chunk's JSON": mock.patch.object(
        OpenAIGeneration, "only_text", _NEVER, create=True
    ),
    "framing through h11": mock.patch.object(ChunkFramer, "send", h11.Connection.send),
    "in the route's own task": mock.patch.object(answer, "asyncio", _SAME_TASK),
}


class ReadyTokens(Stream):
    """Gives one token at each turn of the event loop."""

    sent = 0

    async def __anext__(self) -> Delta:
        if self.sent == TOKENS:
            raise StopAsyncIteration
        self.sent += 1
        await asyncio.sleep(0)
        return Delta(0, " word", [5], finish_reason="length" if self.sent == TOKENS else None)


async def submit(*arguments: object, **keywords: object) -> Stream:
    return ReadyTokens(1, lambda stream: None)


class Reader(asyncio.Protocol):
    finished: asyncio.Future[None]

    def data_received(self, data: bytes) -> None:
        if data.endswith(LAST_CHUNK):
            self.finished.set_result(None)


async def measure() -> dict[str, float]:
    engine = SimpleNamespace(
        tokenizer=None,
        fatal=None,
        submit=submit,
        config=EngineConfig(model="stand-in"),
        adapters=SimpleNamespace(find=lambda name: None),
        require_generator=lambda: None,
        plan=SimpleNamespace(max_model_len=2048),
        seats=8,
        default_sampling={},
    )
    config = ServerConfig(
        host="127.0.0.1", port=0, disable_uvicorn_access_log=True, disable_log_stats=True
    )
    server, socket = http.HttpServer(config), listener.reserve(config)
    server.attach(engine)
    listener.listen(socket)
    serving = asyncio.create_task(server.serve(socket))
    loop = asyncio.get_running_loop()
    transport, reader = await loop.create_connection(Reader, *socket.getsockname())
    quickest = dict.fromkeys(VARIANTS, float("inf"))
    for _ in range(ROUNDS):
        for name, change in VARIANTS.items():
            with change:
                reader.finished, start = loop.create_future(), time.process_time()
                transport.write(REQUEST.encode())
                await reader.finished
                quickest[name] = min(quickest[name], time.process_time() - start)
    transport.close()
    server.stop()
    await serving
    return quickest


if __name__ == "__main__":
    seconds = uvloop.run(measure())
    for name, taken in seconds.items():
        ratio = taken / seconds["with every shortcut"]
        print(f"{name:36}{taken / TOKENS * 1e6:6.1f} µs a token  {ratio:.2f}")
