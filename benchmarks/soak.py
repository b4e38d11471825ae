"""A bounded soak: many clients, mixed and bad requests and disconnects, on too small a cache.

    python benchmarks/soak.py [MODEL] [--clients 256] [--requests 5000] [more flags for serve]

Exits with 1 unless every good request was answered in full, every bad one got a 4xx, sequences
were preempted, every page came back, and memory stayed flat after the first two fifths.
"""

import argparse
import asyncio
import contextlib
import json
import random
import socket
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

SMALL_CACHE = "--max-model-len 512 --block-size 16 --num-gpu-blocks-override 64"
ALLOWED_GROWTH = 0.03
WORDS = ["the", "tide", "turns", "north", "of", "a", "bridge", "at", "dawn", "é", "🌊"]
SCHEMA = {"type": "object", "properties": {"high": {"type": "boolean"}}, "required": ["high"]}
SCHEMA["additionalProperties"] = False
BAD_BODIES = [
    b'{"prompt": "a", "temperature": NaN}',
    b'{"prompt": [99999999]}',
    b'{"prompt": "\\ud800"}',
    b'{"prompt": "\xff"}',
    b'{"prompt": ""}',
    b'{"prompt": "a", "structured_outputs": {"regex": "("}}',
    b'{"prompt": "' + b"long " * 60_000 + b'"}',
    b"[" * 5000,
]


class Job:
    """One request, made from its number alone. Each kind raises if its answer is wrong."""

    def __init__(self, client: httpx.AsyncClient, number: int) -> None:
        self.client = client
        self.rng = random.Random(number)
        self.text = " ".join(self.rng.choices(WORDS, k=self.rng.randint(2, 24)))
        self.messages = [{"role": "user", "content": self.text}]
        self.tokens = self.rng.randint(1, 24)
        self.exact = {"max_tokens": self.tokens, "ignore_eos": True}

    async def post(self, path: str, **body: Any) -> Any:
        return (await self.client.post(path, json=body)).raise_for_status().json()

    async def events(self, path: str, **body: Any) -> list[Any]:
        reply = (await self.client.post(path, json=body | {"stream": True})).raise_for_status()
        return [json.loads(line[6:]) for line in reply.text.split("\n") if line[:7] == "data: {"]

    async def completion(self) -> None:
        n = self.rng.choice([1, 1, 3])
        extra = self.rng.choice([{}, {"logprobs": 2}, {"logprobs": 1, "echo": True}])
        reply = await self.post("/v1/completions", prompt=self.text, n=n, **self.exact, **extra)
        expect(reply["usage"]["completion_tokens"], n * self.tokens)

    async def chat_stream(self) -> None:
        usage = {"include_usage": True}
        *_, last = await self.events(
            "/v1/chat/completions", messages=self.messages, stream_options=usage, **self.exact
        )
        expect(last["usage"]["completion_tokens"], self.tokens)

    async def anthropic_stream(self) -> None:
        *_, delta, _ = await self.events("/v1/messages", messages=self.messages, **self.exact)
        expect(delta["usage"]["output_tokens"], self.tokens)

    async def response(self) -> None:
        length = {"max_output_tokens": self.tokens, "ignore_eos": True}
        reply = await self.post("/v1/responses", input=self.text, **length)
        expect(reply["usage"]["output_tokens"], self.tokens)

    async def structured(self) -> None:
        held = {"json": SCHEMA, "disable_any_whitespace": True}
        reply = await self.post(
            "/v1/completions", prompt=self.text, max_tokens=40, structured_outputs=held
        )
        expect(type(json.loads(reply["choices"][0]["text"])["high"]), bool)

    async def tool_call(self) -> None:
        tool = {"type": "function", "function": {"name": "moon"}}
        reply = await self.post(
            "/v1/chat/completions", messages=self.messages, tools=[tool], tool_choice=tool
        )
        expect(reply["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"], "{}")

    async def bad(self) -> None:
        reply = await self.client.post("/v1/completions", content=self.rng.choice(BAD_BODIES))
        expect((reply.status_code, list(reply.json())), (400, ["error"]))

    async def leave_midway(self) -> None:
        body = {"prompt": self.text, "max_tokens": 300, "ignore_eos": True, "stream": True}
        async with self.client.stream("POST", "/v1/completions", json=body) as reply:
            await anext(reply.raise_for_status().aiter_bytes())

    async def leave_waiting(self) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self.rng.uniform(0.001, 0.5)):
                await self.post("/v1/completions", prompt=self.text, max_tokens=300)


MIX = {
    Job.completion: 25,
    Job.chat_stream: 25,
    Job.anthropic_stream: 8,
    Job.response: 8,
    Job.structured: 6,
    Job.tool_call: 3,
    Job.bad: 12,
    Job.leave_midway: 7,
    Job.leave_waiting: 6,
}


def expect(found: Any, wanted: Any) -> None:
    if found != wanted:
        raise ValueError(f"{found!r}, not {wanted!r}")


def memory_mib(pid: int) -> float:
    server = psutil.Process(pid)
    return sum(p.memory_info().rss for p in (server, *server.children(recursive=True))) / 2**20


def metrics(url: str) -> dict[str, float]:
    families = text_string_to_metric_families(httpx.get(f"{url}/metrics", trust_env=False).text)
    return {s.name.removeprefix("northbridge:"): s.value for f in families for s in f.samples}


async def load(url: str, pid: int, clients: int, requests: int) -> dict[str, Any]:
    numbers = iter(range(requests))
    done: Counter[str] = Counter()
    failures: Counter[str] = Counter()
    memory: list[int] = []

    async def client() -> None:
        # Plain HTTP: loading certificates for each client would only cost seconds.
        options: dict[str, Any] = {"timeout": 900, "trust_env": False, "verify": False}
        async with httpx.AsyncClient(base_url=url, **options) as http:
            for number in numbers:
                job = Job(http, number)
                [kind] = job.rng.choices(list(MIX), list(MIX.values()))
                try:
                    await kind(job)
                except Exception as error:
                    failures[f"{kind.__name__}: {error!r}"[:200]] += 1
                done[kind.__name__] += 1
                if done.total() % max(requests // 10, 1) == 0:
                    memory.append(round(memory_mib(pid)))
                    print(f"{done.total()} requests, {memory[-1]} MiB", file=sys.stderr)

    await asyncio.gather(*(client() for _ in range(clients)))
    return {"requests": done, "failures": failures, "memory_mib": memory}


@contextlib.contextmanager
def serve(model: str, flags: list[str]) -> Iterator[tuple[str, int]]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    command = [sys.executable, "-m", "northbridge", "serve", model, "--port", str(port)]
    command += ["--disable-uvicorn-access-log", *SMALL_CACHE.split(), *flags]
    with subprocess.Popen(command, stdout=sys.stderr) as server:
        try:
            while server.poll() is None:
                try:
                    metrics(url)
                    break
                except httpx.TransportError:
                    time.sleep(0.5)
            else:
                raise SystemExit("The server did not start.")
            yield url, server.pid
        finally:
            server.terminate()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--clients", type=int, default=256)
    parser.add_argument("--requests", type=int, default=5000)
    args, flags = parser.parse_known_args()

    with serve(args.model, flags) as (url, pid):
        start = time.monotonic()
        report = asyncio.run(load(url, pid, args.clients, args.requests))
        report["seconds"] = round(time.monotonic() - start)
        time.sleep(2)  # The last disconnects take a step to free their pages.
        after = metrics(url)
    busy = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
    memory = report["memory_mib"]
    report["preemptions"] = int(after["num_preemptions_total"])
    report["memory_growth"] = round(max(memory[4:]) / max(memory[:4]) - 1, 4)
    report["checks"] = {
        "all_answered": not report["failures"],
        "cache_was_too_small": report["preemptions"] > 0,
        "pages_came_back": not any(after[name] for name in busy),
        "no_restart": after["worker_restarts_total"] == 0,
        "memory_flat": report["memory_growth"] <= ALLOWED_GROWTH,
    }
    print(json.dumps(report, indent=2))
    return 0 if all(report["checks"].values()) else 1


if __name__ == "__main__":
    sys.exit(main())
