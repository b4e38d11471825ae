"""Real servers for tests: on a thread over a shared engine, or as `northbridge serve`."""

import contextlib
import re
import subprocess
import sys
import threading
import time

import anthropic
import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

from northbridge.server.http import HttpServer
from northbridge.server.listener import listen, reserve, url
from northbridge.server.settings import ServerConfig

MODEL = "org/tiny"
USER = [{"role": "user", "content": "Hello there!"}]
POOLING_ROUTES = ("/v1/embeddings", "/score", "/v1/score", "/rerank", "/v1/rerank", "/v2/rerank")
TIDE_SCHEMA = {
    "type": "object",
    "properties": {"port": {"$ref": "#/$defs/port"}, "days": {"enum": [1, 2, 3]}},
    "required": ["port", "days"],
    "additionalProperties": False,
    "$defs": {"port": {"enum": ["Brest", "Cádiz"]}},
}
TIDE_CALL = '<tool_call>\n{"name": "tide", "arguments": {"port": "Brest", "days": 2}}\n</tool_call>'
MOON_CALL = '<tool_call>\n{"name": "moon"}\n</tool_call>'


def says(text):
    """Request fields that make the random model write exactly `text`."""
    return {"structured_outputs": {"choice": [text]}}


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return result


class Clients:
    def __init__(self, address):
        self.url = address
        self.http = httpx.Client(base_url=address, timeout=120, trust_env=False)
        options = {"api_key": "unused", "max_retries": 0, "timeout": 120}
        # The client's type for a streamed completion lacks the null finish_reason of the protocol.
        self.completions = openai.OpenAI(base_url=f"{address}/v1", **options).completions
        # Strict: a reply that does not fit the client's own types is an error.
        options["_strict_response_validation"] = True
        self.openai = openai.OpenAI(base_url=f"{address}/v1", **options)
        self.anthropic = anthropic.Anthropic(base_url=address, **options)

    def post(self, path, **body):
        reply = self.http.post(path, json=body)
        assert reply.status_code == 200, reply.text
        return reply.json()

    def prompt(self, **body):
        """The text that the model is given for a chat request."""
        chat = self.post("/v1/chat/completions", max_tokens=1, return_token_ids=True, **body)
        return self.post("/detokenize", tokens=chat["prompt_token_ids"])["prompt"]

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        [value] = [
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == f"northbridge:{name}" and labels.items() <= sample.labels.items()
        ]
        return value


@contextlib.contextmanager
def serving(engine, **settings):
    config = ServerConfig(**{"port": 0, "served_model_name": (MODEL, "alias"), **settings})
    server = HttpServer(config)
    if engine:
        server.attach(engine)
    with reserve(config) as listener:
        listen(listener)
        clients = Clients(url(listener, config))
        clients.http_server = server
        thread = threading.Thread(target=server.run, args=(listener,), daemon=True)
        thread.start()
        try:
            yield clients
        finally:
            server.stop()
            thread.join(60)


class Served:
    """`northbridge serve` as a process, with its output in `log`."""

    def __init__(self, log, *arguments, **options):
        self._log = log
        command = [sys.executable, "-m", "northbridge", "serve", "--port", "0"]
        with open(log, "w") as output:
            self.process = subprocess.Popen(
                [*command, *map(str, arguments)], stdout=output, stderr=subprocess.STDOUT, **options
            )

    @property
    def output(self):
        return self._log.read_text()

    def ready(self, line=r"Serving .* on (http[^\s\"]+)"):
        def address():
            assert self.process.poll() is None, self.output
            return re.search(line, self.output)

        return Clients(wait_until(address, 500)[1])

    def listening(self):
        return self.ready(r"Listening on (http\S+)\. ")

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self.process.wait()
