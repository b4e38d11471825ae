"""The pooling routes refuse, count and abort as the others do."""

import json
import socket
import threading
from unittest import mock

import pytest

from northbridge.cli.main import main
from northbridge.engine.text.tokenizer import Tokenizer
from tests.support.serving import USER, serving, wait_until

EMBED, SCORE, RERANK = "/v1/embeddings", "/v1/score", "/v1/rerank"
LONG = "word " * 600


def refusal(server, path, body, status=400):
    reply = server.http.post(path, json=body)
    assert reply.status_code == status, reply.text
    return reply.json()["error"]


@pytest.mark.parametrize(
    ("body", "field", "words"),
    [
        ({}, "input", "is required"),
        ({"input": []}, "input", "from 1 to 2048"),
        ({"input": ["a"] * 2049}, "input", "from 1 to 2048"),
        ({"input": [[]]}, "input", "special tokens"),
        ({"input": [[]], "add_special_tokens": False}, "input", "empty"),
        ({"input": [101, -1, 102]}, "input", "from 0 to 30521"),
        ({"input": [101, 2**70, 102]}, "input", "from 0 to 30521"),
        ({"input": 1.5}, "input", "should be"),
        ({"input": ["a", LONG]}, "input", "index 1: This model's maximum context length is 256"),
        ({"messages": USER}, "messages", "as input"),
        ({"input": "a", "dimensions": 385}, "dimensions", "from 1 to 384"),
        ({"input": "a", "dimensions": 0}, "dimensions", "from 1 to 384"),
        ({"input": "a", "encoding_format": "bytes"}, "encoding_format", "base64"),
        ({"input": "a", "truncate_prompt_tokens": 257}, "truncate_prompt_tokens", "1 to 256"),
        ({"input": "a", "truncate_prompt_tokens": 2}, "truncate_prompt_tokens", "at least 3"),
        ({"input": "a", "priority": 1}, "priority", "--scheduling-policy"),
    ],
)
def test_a_bad_embedding_request_is_told_why(embedder, body, field, words):
    error = refusal(embedder, EMBED, body)
    assert error["param"] == field and words in error["message"]


@pytest.mark.parametrize(
    ("path", "body", "field", "words"),
    [
        (EMBED, {"input": "a"}, "model", "It scores pairs"),
        ("/v1/completions", {"prompt": "a"}, "model", "generates no text"),
        ("/v1/chat/completions", {"messages": USER}, "model", "generates no text"),
        (SCORE, {"text_1": "a"}, "documents", "exactly one of"),
        (SCORE, {"queries": "a", "text_1": "a", "items": "b"}, "queries", "exactly one of"),
        (SCORE, {"text_1": ["a", "b"], "text_2": "c"}, "text_2", "2 queries and 1 documents"),
        (RERANK, {"query": "a", "documents": []}, "documents", "from 1 to 2048"),
        (RERANK, {"query": "a", "documents": [LONG]}, "documents", "truncate_prompt_tokens"),
        (RERANK, {"query": "a", "documents": ["b"], "top_n": -1}, "top_n", "0"),
        (RERANK, {"query": "a", "documents": ["b"], "instruction": "c"}, "instruction", "template"),
    ],
)
def test_a_bad_request_to_a_reranker_is_told_why(reranker, path, body, field, words):
    error = refusal(reranker, path, body)
    assert error["param"] == field and words in error["message"]


def test_ids_with_no_special_tokens_are_taken_when_asked_for(embedder):
    bare = {"add_special_tokens": False}
    from_ids = embedder.post(EMBED, input=[7592, 2088], **bare)
    assert from_ids["data"] == embedder.post(EMBED, input="hello world", **bare)["data"]
    assert from_ids["usage"]["prompt_tokens"] == 2


@pytest.mark.parametrize("texts", [[LONG * 2000], [LONG] * 2000])
def test_over_long_input_is_refused_off_the_loop_with_little_of_it_read(embedder, texts):
    read, encode = [], Tokenizer.encode_each

    def watched(self, texts, add_special_tokens):
        assert threading.current_thread().name.startswith("northbridge-large-request")
        read.extend(map(len, texts))
        return encode(self, texts, add_special_tokens)

    with mock.patch.object(Tokenizer, "encode_each", watched):
        assert refusal(embedder, EMBED, {"input": texts})["code"] == "context_length_exceeded"
    assert 0 < sum(read) < 100_000


def test_a_query_is_tokenized_once_for_all_its_documents(reranker):
    body = {"query": LONG * 10, "documents": list("abcdefghij"), "truncate_prompt_tokens": 8}
    with mock.patch.object(
        Tokenizer, "encode_each", autospec=True, side_effect=Tokenizer.encode_each
    ) as encode:
        reranker.post(RERANK, **body)
    assert sum(body["query"] in call.args[1] for call in encode.call_args_list) == 1


def test_the_tokens_of_a_request_are_limited(reranker, monkeypatch):
    monkeypatch.setattr("northbridge.server.limits.PROMPT_TOKENS", 100)
    error = refusal(reranker, RERANK, {"query": "word " * 40, "documents": ["a"] * 3})
    assert "over 100 tokens together" in error["message"]


def test_the_key_the_models_name_and_the_description(embedder):
    with serving(embedder.llm.engine, api_key=("secret",)) as server:
        for path in (EMBED, SCORE, "/score", RERANK, "/rerank", "/v2/rerank"):
            refusal(server, path, {}, 401)
    assert refusal(embedder, EMBED, {"input": "a", "model": "other"}, 404)["param"] == "model"
    described = embedder.http.get("/openapi.json").json()["paths"][EMBED]["post"]["responses"]
    assert described["200"]["content"]["application/json"]["schema"]["$ref"].endswith("Embeddings")


def test_tokens_are_counted_and_a_client_that_leaves_ends_its_work(embedder):
    def counted():
        return embedder.metric("prompt_tokens_total")

    before = counted()
    before += embedder.post(EMBED, input=["a b", "c"])["usage"]["prompt_tokens"]
    wait_until(lambda: counted() == before)

    body = json.dumps({"input": ["word " * 250] * 2000}).encode()
    head = f"POST {EMBED} HTTP/1.1\r\nHost: a\r\nContent-Length: {len(body)}\r\n\r\n"
    with socket.create_connection(("127.0.0.1", embedder.http.base_url.port)) as connection:
        connection.sendall(head.encode() + body)
        wait_until(lambda: embedder.metric("num_requests_waiting"))
        assert embedder.http.get("/load").json()["server_load"] == 1
    wait_until(lambda: not embedder.metric("num_requests_waiting"))
    wait_until(lambda: not embedder.metric("num_requests_running"))
    assert counted() - before < 250 * 1000


def test_run_batch_gives_the_servers_replies(embedder, tmp_path, monkeypatch):
    engine = embedder.llm.engine
    monkeypatch.setattr(engine, "close", lambda: None)
    monkeypatch.setattr("northbridge.engine.engine.Engine", lambda config: engine)
    bodies = {
        EMBED: {"input": "a river"},
        SCORE: {"text_1": "a river", "text_2": "a bridge"},
        RERANK: {"query": "a river", "documents": ["a bank", "a stream"]},
    }
    lines = [
        json.dumps({"custom_id": url, "url": url, "body": body}) for url, body in bodies.items()
    ]
    (tmp_path / "in").write_text("\n".join(lines))
    files = ["-i", f"{tmp_path}/in", "-o", f"{tmp_path}/out"]
    assert main(["run-batch", *files, "--model", embedder.model]) == 0
    results = map(json.loads, (tmp_path / "out").read_text().splitlines())
    replies = {result["custom_id"]: result["response"]["body"] for result in results}
    served = {url: embedder.post(url, **body)["data"][0] for url, body in list(bodies.items())[:2]}
    vector = replies[EMBED]["data"][0]["embedding"]
    assert vector == pytest.approx(served[EMBED]["embedding"], abs=1e-5)
    assert replies[SCORE]["data"][0] == pytest.approx(served[SCORE], abs=1e-5)
    assert [result["index"] for result in replies[RERANK]["results"]] == [1, 0]
