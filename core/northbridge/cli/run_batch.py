"""`northbridge run-batch`: a file of requests through the server's own routes, with no socket."""

import argparse
import asyncio
import contextlib
import dataclasses
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import httpx
from tqdm import tqdm

from northbridge.cli import batch_files, flags
from northbridge.cli.batch_files import Line
from northbridge.cli.parser import UsageError
from northbridge.errors import EngineError
from northbridge.server.settings import ServerConfig

if TYPE_CHECKING:
    from northbridge.engine.engine import Engine

logger = logging.getLogger(__name__)

_REQUESTS_PER_SEAT = 2
_RETRY_SECONDS = 0.2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-i", "--input-file", required=True, metavar="FILE", help="One request on each line.")
    add("-o", "--output-file", required=True, metavar="FILE", help="A rerun resumes this file.")
    flags.add_serve_flags(parser)
    parser.usage = "%(prog)s -i FILE -o FILE --model MODEL [flags]"


def run(args: argparse.Namespace) -> int:
    engine_config, server_config = flags.configs(flags.given_settings(args))
    for name in (args.input_file, args.output_file):
        if name.startswith(("http://", "https://")):
            raise UsageError(f"{name} is a URL.", "run-batch reads and writes only local files.")
    lines = batch_files.read_requests(args.input_file, engine_config.model)
    path = Path(args.output_file).expanduser()
    answered = batch_files.resume(path, lines)
    left = [line for line in lines if line.id not in answered]
    if answered:
        logger.info("%d of %d requests are in %s already.", len(answered), len(lines), path)

    with path.open("ab") as output, contextlib.ExitStack() as cleanup:
        engine = None
        if any(line.problem is None for line in left):
            from northbridge.engine.engine import Engine
            from northbridge.pooled import check_pooling_template

            engine = cleanup.enter_context(contextlib.closing(Engine(engine_config)))
            check_pooling_template(engine)
        bar = tqdm(total=len(lines), initial=len(answered), desc="Answering", unit="request")
        results = _Results(output, cleanup.enter_context(bar))
        for line in left:
            if line.problem:
                results.add_unsent(line)
        if engine:
            good = [line for line in left if line.problem is None]
            asyncio.run(_answer_all(engine, server_config, good, results))
            if engine.fatal:
                raise EngineError(engine.fatal, "Run the same command again to resume.")
    if results.failures:
        count, first = len(results.failures), results.failures[min(results.failures)]
        logger.warning("%d of %d requests failed. The first: %s", count, len(lines), first)
    return 1 if len(results.failures) == len(lines) else 0


class _Results:
    """Writes each as it comes, so that a run which is killed loses only those in flight."""

    def __init__(self, output: BinaryIO, bar: tqdm) -> None:
        self.failures: dict[int, str] = {}
        """By line number."""
        self._output = output
        self._bar = bar

    def add_unsent(self, line: Line) -> None:
        self._add(line, None, "invalid_line", line.problem)

    def add_reply(self, line: Line, reply: httpx.Response) -> None:
        body = reply.json()
        response = {"status_code": reply.status_code, "request_id": line.id, "body": body}
        if reply.is_success:
            self._add(line, response)
        else:
            self._add(line, response, body["error"]["type"], body["error"]["message"])

    def _add(
        self, line: Line, response: dict | None, code: str = "", problem: str | None = None
    ) -> None:
        error = None
        if problem:
            self.failures[line.number] = f"Line {line.number}: {problem}"
            error = {"code": code, "message": self.failures[line.number]}
            self._bar.set_postfix_str(f"{len(self.failures)} failed", refresh=False)
        self._output.write(batch_files.result(line, response, error))
        self._output.flush()
        self._bar.update()


async def _answer_all(
    engine: "Engine", config: ServerConfig, lines: Sequence[Line], results: _Results
) -> None:
    from northbridge.server.app import create_app
    from northbridge.server.intake import Intake
    from northbridge.server.service import Service
    from northbridge.server.status import Status

    async def answer(client: httpx.AsyncClient, lines: Iterator[Line]) -> None:
        for line in lines:
            reply = await client.post(line.url, content=line.body)
            while reply.status_code == httpx.codes.TOO_MANY_REQUESTS:
                await asyncio.sleep(_RETRY_SECONDS)
                reply = await client.post(line.url, content=line.body)
            if engine.fatal and not reply.is_success:
                return
            results.add_reply(line, reply)

    config = dataclasses.replace(config, api_key=())
    at_once = _REQUESTS_PER_SEAT * engine.seats
    with contextlib.closing(Intake(config.max_body_bytes)) as intake:
        app = create_app(Status(config), Service(engine, config, at_once), intake)
        transport = httpx.ASGITransport(app)
        async with httpx.AsyncClient(transport=transport, base_url="http://batch") as client:
            unsent = iter(lines)
            await asyncio.gather(*(answer(client, unsent) for _ in range(at_once)))
