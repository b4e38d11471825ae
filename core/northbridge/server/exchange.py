"""What surrounds the handler of every route that runs the model or the tokenizer.

Left alone, FastAPI reads a body of any size before it checks a key, parses it on the event loop
and only if it is labelled as JSON, and lets a handler run on after its client has left.
"""

import asyncio
import contextlib
import dataclasses
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any, TypeVar

from fastapi import Request, Response
from fastapi.routing import APIRoute
from starlette.datastructures import MutableHeaders
from starlette.types import Receive, Scope, Send

from northbridge.engine.prompt import Prompt
from northbridge.server import limits
from northbridge.server.access import require_key
from northbridge.server.answer import Answer
from northbridge.server.chatting import ChattingRequest, RenderedChat, image_jobs, render
from northbridge.server.failures import error_response
from northbridge.server.generation import Generation
from northbridge.server.intake import Intake
from northbridge.server.service import Service
from northbridge.server.status import Status
from northbridge.server.validation import ModelRequest, parse_body
from northbridge.server.visit import current_visit

R = TypeVar("R", bound=ModelRequest)
C = TypeVar("C", bound=ChattingRequest)
T = TypeVar("T")

_QUICK_BODY_BYTES = 4096
"""Parsed on the event loop, which costs less than handing it to a thread."""


class Exchange(Request):
    """A request whose body has arrived, with the lane that its slow work runs in."""

    def __init__(self, request: Request, body: bytes) -> None:
        super().__init__(request.scope, request.receive)
        self._service: Service = self.app.state.service
        self._intake: Intake = self.app.state.intake
        self._received = body
        self._parsed: dict[str, Any] = {}
        self.lane = self._intake.lane(large=len(body) > limits.SMALL_BODY_BYTES)
        self.turn = contextlib.AsyncExitStack()
        """Holds its turn in the lane, which it gives up before it waits for anything else."""

    async def parse(self) -> None:
        """Comes before `json`, since FastAPI would replace an error there with its own."""
        if len(self._received) <= _QUICK_BODY_BYTES:
            self._parsed = parse_body(self._received)
        else:
            self._parsed = await self.lane.run(parse_body, self._received)
        MutableHeaders(scope=self.scope)["content-type"] = "application/json"

    async def body(self) -> bytes:
        return self._received

    async def json(self) -> Any:
        return self._parsed

    async def run(self, job: Callable[[Service, R], T], request: R) -> T:
        """Checks the request, and then runs `job` off the event loop."""
        request.refuse_unsupported()
        current_visit().model = self._service.check_model(request.model)
        return await self.lane.run(job, self._service, request)

    async def generate(self, protocol: Callable[[Service, R], Generation], request: R) -> Answer:
        self._service.engine.require_generator()
        return Answer(await self.run(protocol, request), self._intake)

    async def run_chat(self, job: Callable[[Service, C, RenderedChat], T], request: C) -> T:
        """As `run`, for a job that needs the conversation rendered and its images read."""

        def begin(service: Service, request: C) -> T | RenderedChat:
            """Without images, one visit to a thread does it all."""
            chat = render(service, request.to_conversation())
            return chat if chat.images else job(service, request, chat)

        begun = await self.run(begin, request)
        if not isinstance(begun, RenderedChat):
            return begun
        chat = dataclasses.replace(begun, prompt=await self._read_images(begun))
        return await self.lane.run(job, self._service, request, chat)

    async def chat(
        self, protocol: Callable[[Service, C, RenderedChat], Generation], request: C
    ) -> Answer:
        self._service.engine.require_generator()
        return Answer(await self.run_chat(protocol, request), self._intake)

    async def run_apart(self, chore: Callable[[], T]) -> T:
        """For work that may take minutes."""
        await self.turn.aclose()
        return await self._intake.chores.run(chore)

    async def _read_images(self, chat: RenderedChat) -> Prompt:
        await self.turn.aclose()
        until_answered: contextlib.AsyncExitStack = self.state.until_answered
        reading = self._intake.images.prompt(*image_jobs(self._service, chat))
        return await until_answered.enter_async_context(reading)


class ModelRoute(APIRoute):
    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Lasts until the reply's last byte, so the request counts as load until then."""
        if scope["method"] != "POST":
            await super().handle(scope, receive, send)  # Refuses the method.
            return
        request = Request(scope, receive)
        status: Status = request.app.state.status
        service: Service = request.app.state.service
        intake: Intake = request.app.state.intake
        try:
            await require_key(request)
            if status.draining:
                raise status.unavailable("draining")
            with service.count_load():
                async with (
                    intake.body(request) as body,
                    contextlib.AsyncExitStack() as until_answered,
                    _until_client_leaves(receive),
                ):
                    request.state.body = body
                    request.state.until_answered = until_answered
                    await super().handle(scope, receive, send)
        except Exception as error:
            await error_response(request, error)(scope, receive, send)
        finally:
            request.state.body = None  # An idle connection keeps its last request's scope.

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        validate_and_call = super().get_route_handler()

        async def handler(request: Request) -> Response:
            exchange = Exchange(request, request.state.body)
            async with exchange.turn:
                await exchange.turn.enter_async_context(exchange.lane.turn)
                await exchange.parse()
                return await validate_and_call(exchange)

        return handler


@contextlib.asynccontextmanager
async def _until_client_leaves(receive: Receive) -> AsyncIterator[None]:
    """Cancels the block, quietly, if the client disconnects. The body must have been read."""
    deadline = asyncio.timeout(None)

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        deadline.reschedule(0)

    watcher = asyncio.create_task(watch())
    try:
        async with deadline:
            yield
    except TimeoutError:
        if not deadline.expired():
            raise
    finally:
        watcher.cancel()
