import contextlib
import http.server
import importlib.util
import json
import socket
import threading

import pytest
import transformers
from tokenizers import AddedToken

from northbridge.config import EngineConfig
from northbridge.engine.engine import Engine
from tests.support.tiny import tiny_model, write_tokenizer

# A GPU machine may have only what the engine needs, and runs none of these.
collect_ignore_glob = [] if importlib.util.find_spec("fastapi") else ["test_*.py"]

# ChatML with tools, their calls, and reasoning that the prompt may open.
TEMPLATE = """\
{% if tools %}<|im_start|>tools
{{ tools | map(attribute='function') | list | tojson }}<|im_end|>
{% endif %}
{% for message in messages %}<|im_start|>{{ message.role }}
{% if message.reasoning %}<think>{{ message.reasoning }}</think>{% endif %}
{{ message.content }}{% for call in message.tool_calls %}\
<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant
{% if enable_thinking %}<think>{% endif %}{% endif %}"""


@pytest.fixture(scope="package")
def model(tmp_path_factory):
    folder = tiny_model("llama", tmp_path_factory.mktemp("served"), max_position_embeddings=2048)
    special = [AddedToken(t, special=True) for t in ("<|channel>", "<channel|>", "<|tool_call|>")]
    write_tokenizer(folder, [*special, "[TOOL_CALLS]"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="package")
def tokenizer(model):
    return transformers.AutoTokenizer.from_pretrained(model)


@pytest.fixture(scope="package")
def engine(model):
    engine = Engine(EngineConfig(model=str(model), dtype="float32", max_num_seqs=8, seed=0))
    yield engine
    engine.close()


@pytest.fixture(scope="package")
def server(engine):
    from tests.support.serving import serving

    with serving(engine) as clients:
        yield clients


@pytest.fixture
def connect():
    """Sends a request on a socket of its own, and leaves the reading to the test."""

    def send(server, path, body, length=None):
        payload = body if isinstance(body, bytes) else json.dumps(body).encode()
        connection = socket.socket()
        connection.settimeout(120)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.connect(("127.0.0.1", server.http.base_url.port))
        head = (
            f"POST {path} HTTP/1.1\r\nHost: a\r\nContent-Length: {length or len(payload)}\r\n\r\n"
        )
        connection.sendall(head.encode() + payload)
        return connection

    return send


class ImageHost(http.server.ThreadingHTTPServer):
    """A web server on this machine, which is 127.0.0.1 by one name and localhost by another."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), ImageHandler)
        self.pages = {}
        self.asked = []

    def add(self, body=b"", status=200, **headers):
        """Gives the page's URL. `body` may be an iterable, which is sent a piece at a time."""
        path = f"/{len(self.pages)}?signature=secret"
        self.pages[path] = (status, headers, [body] if isinstance(body, bytes) else body)
        return f"http://127.0.0.1:{self.server_port}{path}"


class ImageHandler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        status, headers, pieces = self.server.pages[self.path]
        with contextlib.suppress(ConnectionError):
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name.replace("_", "-"), value)
            self.end_headers()
            for piece in pieces:
                self.wfile.write(piece)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def image_host(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with ImageHost() as host:
        threading.Thread(target=host.serve_forever, args=(0.01,), daemon=True).start()
        yield host
        host.shutdown()
