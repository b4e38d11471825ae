"""The shortcuts for streamed tokens, against the long ways round."""

import json
import re
import socket

import pytest

from northbridge.engine.stream import Delta
from northbridge.server.chatting import render
from northbridge.server.protocols.chat import ChatGeneration
from northbridge.server.protocols.chat_request import ChatRequest
from northbridge.server.protocols.completions import CompletionGeneration, CompletionRequest
from northbridge.server.service import Service
from northbridge.server.settings import ServerConfig
from tests.support.serving import USER, says

WORDS = 'A "quoted" 100%s\\ tide at Cádiz.'


def chat_generation(service, request):
    return ChatGeneration(service, request, render(service, request.to_conversation()))


@pytest.mark.parametrize(
    ("protocol", "shape", "body"),
    [
        (CompletionGeneration, CompletionRequest, {"prompt": "a"}),
        (chat_generation, ChatRequest, {"messages": USER}),
    ],
)
def test_a_chunk_of_text_is_what_the_encoder_would_write(engine, protocol, shape, body):
    service, written = Service(engine, ServerConfig(), most_requests=8), []
    for short_cut in (True, False):
        generation = protocol(service, shape(**body, stream=True, n=2, request_id='"the text'))
        assert generation.only_text
        generation.only_text = short_cut
        deltas = [Delta(1, "a", [5]), Delta(1, WORDS, [6]), Delta(1, "", [7]), Delta(0, "b", [8])]
        deltas.append(Delta(1, "c", [9], finish_reason="length"))
        written.append(re.sub(r'"created":\d+', "", "".join(map(generation.events, deltas))))
    assert written[0] == written[1] and json.dumps(WORDS) in written[0]


def test_a_connection_carries_whole_replies_after_a_stream(server):
    body = {"prompt": "a", "max_tokens": 99} | says(WORDS)
    assert server.http.post("/v1/completions", json=body | {"stream": True}).text.endswith("]\n\n")
    assert server.post("/v1/completions", **body)["choices"][0]["text"] == WORDS


def test_a_stream_to_an_old_client_is_not_chunked(server):
    body = json.dumps({"prompt": "a", "max_tokens": 3, "stream": True})
    with socket.create_connection(("127.0.0.1", server.http.base_url.port), 120) as connection:
        head = f"POST /v1/completions HTTP/1.0\r\nContent-Length: {len(body)}\r\n\r\n"
        connection.sendall((head + body).encode())
        reply = connection.makefile("rb").read().partition(b"\r\n\r\n")[2]
    assert reply.startswith(b"data: {") and reply.endswith(b"data: [DONE]\n\n")
