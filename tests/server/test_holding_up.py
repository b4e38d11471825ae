import contextlib
import gc
import json
import logging
import select
import shutil
import socket
import ssl
import subprocess
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from northbridge.engine.text.tokenizer import encode_within
from northbridge.server import limits
from tests.support.serving import MODEL, POOLING_ROUTES, USER, serving, wait_until

TEXT = "/v1/completions"
OPEN_ROUTES = {"/health", "/live", "/ping", "/load", "/version", "/metrics"}


def test_the_key_guards_every_route_that_is_not_a_probe(engine):
    body = {"prompt": "a", "input": "a", "messages": USER, "tokens": [5], "max_tokens": 1}
    body["max_output_tokens"] = 1
    with serving(engine, api_key=("one", "two")) as server:
        paths = server.http.get("/openapi.json").json()["paths"]
        assert "/invocations" in paths
        for path, method in [(route, verb) for route in paths for verb in paths[route]]:
            fields = body | {"prompt": None} if path == "/v1/responses" else body

            def status(headers, path=path, method=method, fields=fields):
                address = path.format(model=MODEL)
                return server.http.request(
                    method, address, json=fields, headers=headers
                ).status_code

            refused = 200 if path in OPEN_ROUTES else 401
            for wrong in (b"Bearer on", b"Bearer ", b"Basic one", b"Bearer \xff"):
                assert status({"authorization": wrong.strip()}) == refused, path
            assert status({}) == refused, path
            let_in = 400 if path in POOLING_ROUTES else 200
            assert status({"authorization": "bearer two"}) == status({"x-api-key": "one"}) == let_in


def test_cors_and_request_ids(engine):
    def preflight(origin):
        headers = {"origin": origin, "access-control-request-method": "POST"}
        return server.http.options(TEXT, headers=headers).headers.get("access-control-allow-origin")

    settings = {"allowed_origins": ("https://a.example",), "enable_request_id_headers": True}
    with serving(engine, api_key=("key",), **settings) as server:
        assert preflight("https://a.example") == "https://a.example"
        assert preflight("https://b.example") is None
        reply = server.http.post(TEXT, headers={"origin": "https://a.example", "x-request-id": "7"})
        assert reply.headers["access-control-allow-origin"] == "https://a.example"
        assert reply.headers["x-request-id"] == "7"


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_tls_with_client_certificates(engine, tmp_path):
    key, certificate = str(tmp_path / "key.pem"), str(tmp_path / "certificate.pem")
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes"
    command += " -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*command.split(), "-keyout", key, "-out", certificate], check=True)
    files = {"ssl_keyfile": key, "ssl_certfile": certificate, "ssl_ca_certs": certificate}
    with serving(engine, **files, ssl_cert_reqs=2) as server:
        trust = ssl.create_default_context(cafile=certificate)
        with pytest.raises(httpx.TransportError):
            httpx.get(f"{server.url}/health", verify=trust, trust_env=False)
        trust.load_cert_chain(certificate, key)
        assert httpx.get(f"{server.url}/health", verify=trust, trust_env=False).status_code == 200


def test_prompts_are_logged_only_on_request(engine, server, caplog):
    logging.getLogger("northbridge").addHandler(caplog.handler)
    try:
        with caplog.at_level(logging.DEBUG, "northbridge"):
            server.post(TEXT, prompt="a secret", max_tokens=1)
            server.http.post(TEXT, json={"prompt": "a secret", "n": 0})
            assert "secret" not in caplog.text
            with serving(engine, enable_log_requests=True, max_log_len=6) as logged:
                logged.post(TEXT, prompt="a secret", max_tokens=1)
            assert "'a secr'" in caplog.text
    finally:
        logging.getLogger("northbridge").removeHandler(caplog.handler)


def test_a_full_queue_gives_429_and_recovers(engine, connect):
    long = {"prompt": "a", "max_tokens": 2000, "ignore_eos": True}
    with serving(engine, max_num_queued_reqs=4) as server:
        with contextlib.ExitStack() as clients:
            for sent in range(1, 13):
                clients.enter_context(connect(server, TEXT, long))
                counts = (min(sent, 8), max(sent - 8, 0))
                wait_until(lambda c=counts: (engine.stats().running, engine.stats().waiting) == c)
            reply = server.http.post(TEXT, json={"prompt": "a", "stream": True})
            assert (reply.status_code, reply.headers["retry-after"]) == (429, "1")
            assert reply.json()["error"]["type"] == "rate_limit_error"
        wait_until(lambda: engine.stats().waiting == 0)
        server.post(TEXT, prompt="a", max_tokens=1)


def test_body_limits(engine, connect):
    largest = 2 * limits.SMALL_BODY_BYTES
    with serving(engine, max_body_bytes=largest) as server:
        with connect(server, TEXT, b"", length=largest + 1) as declared:
            assert declared.recv(12) == b"HTTP/1.1 413"
        assert server.http.post(TEXT, content=iter([b" " * largest, b" "])).status_code == 413

        def large():
            return server.http.post("/tokenize", content=b'{"prompt": "a"}'.ljust(largest))

        with contextlib.ExitStack() as stalled:
            uploads = [
                stalled.enter_context(connect(server, TEXT, b" " * (largest - 1), length=largest))
                for _ in range(limits.LARGE_BODIES + 1)
            ]
            assert select.select(uploads, [], [], 30)[0][0].recv(12) == b"HTTP/1.1 429"
            server.post(TEXT, prompt="a", max_tokens=1)
        wait_until(lambda: large().status_code == 200)


def test_a_wrong_key_is_refused_before_the_body_arrives(engine, connect):
    with (
        serving(engine, api_key=("key",)) as server,
        connect(server, TEXT, b"", length=9) as client,
    ):
        assert client.recv(12) == b"HTTP/1.1 401"


def test_a_body_that_stops_arriving_gets_a_408(server, connect, monkeypatch):
    monkeypatch.setattr(limits, "UPLOAD_PAUSE_SECONDS", 0.05)
    with connect(server, TEXT, b"{", length=9) as client:
        assert client.recv(12) == b"HTTP/1.1 408"


@pytest.mark.parametrize("kind", ["application/x-www-form-urlencoded", "text/plain"])
def test_a_body_is_json_whatever_its_label(server, kind):
    """`curl -d` labels it as a form. Some editors begin a file with a byte-order mark."""
    body = b'\xef\xbb\xbf{"prompt": "a"}'
    reply = server.http.post("/tokenize", content=body, headers={"content-type": kind})
    assert reply.json() == server.post("/tokenize", prompt="a")


@pytest.mark.parametrize(
    ("change", "status"),
    [
        ({}, 200),
        ({"n": 0}, 400),
        ({"seed": float("nan")}, 400),
        ({"top_p": 2}, 400),
        ({"prompt": ""}, 400),
    ],
    ids=["answered", "validating", "parsing", "preparing", "submitting"],
)
def test_a_large_body_is_freed_without_the_garbage_collector(server, connect, change, status):
    size = 2**22
    body = json.dumps({"prompt": "a", "max_tokens": 1, "novelty": "a" * size} | change).encode()
    gc.disable()
    tracemalloc.start()
    try:
        with connect(server, TEXT, body) as client:
            assert client.recv(12) == b"HTTP/1.1 %d" % status
            wait_until(lambda: tracemalloc.get_traced_memory()[0] < size, seconds=5)
    finally:
        tracemalloc.stop()
        gc.enable()


@pytest.mark.parametrize("said", [b"", b"GET /health HTTP/1.1\r\nHost"], ids=["nothing", "a part"])
def test_a_connection_that_sends_no_request_is_closed(server, monkeypatch, said):
    monkeypatch.setattr(limits, "HEADER_SECONDS", 0)
    with socket.create_connection(("127.0.0.1", server.http.base_url.port), 60) as connection:
        connection.sendall(said)
        assert connection.recv(1) == b""


def test_requests_cannot_take_the_connections_that_probes_need(engine, connect):
    with serving(engine, max_connections=4) as server, contextlib.ExitStack() as clients:
        service = server.http_server.status.service
        for _ in range(3):
            clients.enter_context(connect(server, TEXT, b"{", length=9))
        wait_until(lambda: service.load == 3)
        assert server.http.post(TEXT, json={"prompt": "a"}).status_code == 429
        assert httpx.get(f"{server.url}/live", trust_env=False).status_code == 200
        assert len(server.http_server.connections) <= 4


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (TEXT, {"prompt": "a", "logprobs": 20}),
        ("/v1/chat/completions", {"messages": USER, "logprobs": True, "top_logprobs": 20}),
    ],
)
def test_a_reply_too_large_to_hold_is_refused_at_once(server, engine, path, body):
    generated = engine.stats().generation_tokens
    for stream in (False, True):
        reply = server.http.post(path, json=body | {"n": 128, "max_tokens": 2000, "stream": stream})
        assert reply.status_code == 400
        assert "over 2097152 log-probabilities: max_tokens may be 780" in reply.text
    assert engine.stats().generation_tokens == generated


def test_the_limit_on_output_cuts_only_a_length_that_nobody_asked_for(server, monkeypatch):
    monkeypatch.setattr(limits, "OUTPUT_TOKENS", 12)
    body = {"messages": USER, "n": 3, "ignore_eos": True}
    assert server.post("/v1/chat/completions", **body)["usage"]["completion_tokens"] == 12
    reply = server.http.post(TEXT, json={"prompt": ["a", "b"], "n": 3, "max_tokens": 3})
    assert reply.status_code == 400 and "max_tokens may be 2" in reply.text


def test_before_the_model_is_ready_every_route_says_the_phase():
    with serving(None, api_key=("key",)) as server:
        server.http_server.status.enter("downloading")
        assert server.http.get("/live").json()["phase"] == "downloading"
        assert server.metric("server_phase", phase="downloading") == 1
        for route in ("GET /health", "GET /v1/models", f"POST {TEXT}", "POST /v1/messages"):
            reply = server.http.request(*route.split())
            assert (reply.status_code, reply.headers["retry-after"]) == (503, "1")
            assert "downloading" in reply.json()["error"]["message"]


def test_the_prefix_cache_can_be_reset(server):
    def cached():
        usage = server.post(TEXT, prompt=[9] * 40, max_tokens=1)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    cached()
    assert cached() == 32
    assert server.post("/reset_prefix_cache") == {"success": True}
    assert cached() == 0


def test_priority_and_bad_words_reach_the_engine(server):
    reply = server.http.post(TEXT, json={"prompt": "a", "priority": 1})
    assert reply.status_code == 400 and "--scheduling-policy priority" in reply.text
    (x,) = server.post("/tokenize", prompt="x", add_special_tokens=False)["tokens"]
    body = {"prompt": "a", "max_tokens": 6, "logit_bias": {x: 100}}
    assert server.post(TEXT, **body)["choices"][0]["text"] == "xxxxxx"
    assert "xxx" not in server.post(TEXT, **body, bad_words=["xxx"])["choices"][0]["text"]


@pytest.mark.parametrize("bad", ["", "long " * 10**5], ids=["empty", "long"])
def test_an_error_among_many_prompts_says_which(server, bad):
    reply = server.http.post(TEXT, json={"prompt": ["a", bad, "c"]})
    assert reply.json()["error"]["message"].startswith("The prompt at index 1: ")


def test_the_page_holds_no_data_and_a_flag_turns_it_off(engine):
    with serving(engine, api_key=("key",)) as server:
        assert MODEL not in server.http.get("/").raise_for_status().text
        assert server.http.get("/overview").status_code == 401
        assert server.http.get("/overview", headers={"x-api-key": "key"}).json()["model"] == MODEL
    with serving(engine, disable_web_page=True) as server:
        assert server.http.get("/").status_code == server.http.get("/overview").status_code == 404


def test_headers_are_bounded(server):
    with socket.create_connection(("127.0.0.1", server.http.base_url.port), 120) as connection:
        connection.sendall(
            b"GET /health HTTP/1.1\r\nPadding: ".ljust(limits.HEADER_BYTES + 1, b"a")
        )
        assert connection.recv(10) == b"HTTP/1.1 4"


def test_a_reader_that_never_reads_holds_no_pages_and_delays_nobody(server, connect):
    body = {"prompt": [5] * 1500, "echo": True, "logprobs": 20, "n": 8, "stream": True}
    finished = server.metric("request_success_total", finished_reason="length")
    with connect(server, TEXT, body | {"ignore_eos": True}):
        wait_until(
            lambda: server.metric("request_success_total", finished_reason="length") == finished + 8
        )
        assert server.metric("kv_cache_usage_perc") == 0
        server.post(TEXT, prompt="a", max_tokens=1)
        assert server.http.get("/load").json()["server_load"] == 1
    wait_until(lambda: server.http.get("/load").json()["server_load"] == 0)


def test_huge_prompts_wait_only_for_each_other(server, engine, monkeypatch):
    encode, entered, release = engine.tokenizer.encode, threading.Event(), threading.Event()

    def slow_for_huge(text, **options):
        if text.startswith("huge"):
            entered.set()
            release.wait(120)
        return encode(text, **options)

    monkeypatch.setattr(engine.tokenizer, "encode", slow_for_huge)
    body = {"prompt": "huge" * limits.SMALL_BODY_BYTES}
    with ThreadPoolExecutor(6) as pool:
        huge = [pool.submit(server.http.post, TEXT, json=body) for _ in range(6)]
        assert entered.wait(120)
        wait_until(lambda: server.http.get("/load").json()["server_load"] == 6)
        server.post("/v1/chat/completions", messages=USER, max_tokens=1)
        assert not any(reply.done() for reply in huge)
        release.set()
    assert {reply.result().status_code for reply in huge} == {400}


def test_a_huge_prompt_is_refused_without_tokenizing_it_all(engine, monkeypatch):
    encode, lengths = engine.tokenizer.encode, []
    monkeypatch.setattr(
        engine.tokenizer, "encode", lambda text, **o: lengths.append(len(text)) or encode(text, **o)
    )
    with pytest.raises(ValueError, match="maximum context length"):
        encode_within(engine.tokenizer, "ab " * 10**7, 2048, "prompt", add_special_tokens=True)
    assert sum(lengths) < 10**5
    text = "the river " * 10**4
    exact = encode(text)
    assert encode_within(engine.tokenizer, text, len(exact), "a", add_special_tokens=True) == exact
