import contextlib
import json

import pytest

from northbridge.config import EngineConfig
from northbridge.engine.engine import Engine
from northbridge.server import limits
from tests.support.serving import USER, serving
from tests.support.tiny import tiny_model

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
VALID = {CHAT: {"messages": USER, "max_tokens": 1}, TEXT: {"prompt": "a", "max_tokens": 1}}
IMAGE = {"type": "image_url", "image_url": {"url": "http://example.invalid/a.png"}}


def nested(depth, key="items"):
    value = {}
    for _ in range(depth - 1):
        value = {key: value}
    return value


def tool(name="f", **parameters):
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def called(arguments):
    call = {"function": {"name": "f", "arguments": arguments}}
    return [{"role": "assistant", "tool_calls": [call]}]


def schema(value):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": value}}}


BAD = [
    (TEXT, {"prompt": None}, "prompt"),
    (TEXT, {"prompt": ""}, "prompt"),
    (TEXT, {"prompt": []}, "prompt"),
    (TEXT, {"prompt": [[1], []]}, "prompt"),
    (TEXT, {"prompt": [1, 331]}, "prompt"),
    (TEXT, {"prompt": [-1]}, "prompt"),
    (TEXT, {"prompt": [10**30]}, "prompt"),
    (TEXT, {"prompt": [1, 2, "a"]}, "prompt[2]"),
    (TEXT, {"prompt": "a\ud83c"}, "prompt"),
    (TEXT, {"prompt": [5] * 2049}, "prompt"),
    (TEXT, {"prompt": ["a"] * 17, "n": limits.CHOICES}, "prompt"),
    (TEXT, {"prompt": [[5] * 2000] * 200, "echo": True, "logprobs": 20}, "logprobs"),
    (TEXT, {"max_tokens": 2048}, "max_tokens"),
    (TEXT, {"max_tokens": -1}, "max_tokens"),
    (TEXT, {"max_tokens": 10**400}, "max_tokens"),
    (TEXT, {"min_tokens": 2}, "min_tokens"),
    (TEXT, {"temperature": float("nan")}, "temperature"),
    (TEXT, {"temperature": "inf"}, "temperature"),
    (TEXT, {"temperature": 10**400}, "temperature"),
    (TEXT, {"temperature": -1}, "temperature"),
    (TEXT, {"top_p": 2}, "top_p"),
    (TEXT, {"seed": 2**64}, "seed"),
    (TEXT, {"n": 0}, "n"),
    (TEXT, {"n": limits.CHOICES + 1}, "n"),
    (TEXT, {"logprobs": 21}, "logprobs"),
    (TEXT, {"logprobs": 21, "echo": True}, "logprobs"),
    (TEXT, {"logit_bias": {"999": 1}}, "logit_bias"),
    (TEXT, {"logit_bias": {"a": 1}}, "logit_bias.a"),
    (TEXT, {"logit_bias": {"5": float("inf")}}, "logit_bias.5"),
    (TEXT, {"stop": ["a"] * (limits.STOP_STRINGS + 1)}, "stop"),
    (TEXT, {"stop": "a" * (limits.STOP_STRING_LENGTH + 1)}, "stop"),
    (TEXT, {"stop_token_ids": [10**20]}, "stop_token_ids"),
    (TEXT, {"suffix": "b"}, "suffix"),
    (TEXT, {"best_of": 3}, "best_of"),
    (TEXT, {"guided_json": {"type": "object"}}, "guided_json"),
    (TEXT, {"use_beam_search": True}, "use_beam_search"),
    (TEXT, {"novelty": nested(limits.NESTING)}, "novelty"),
    (TEXT, {"structured_outputs": {"regex": "("}}, "structured_outputs"),
    (TEXT, {"structured_outputs": {"json": "{"}}, "structured_outputs.json"),
    (TEXT, {"structured_outputs": {"regex": "a", "choice": ["a"]}}, "structured_outputs"),
    (TEXT, {"structured_outputs": {"regex": "a" * limits.GRAMMAR_LENGTH}}, "structured_outputs"),
    (TEXT, schema({"$ref": "http://example.invalid/a.json"}), "response_format"),
    (TEXT, schema(nested(limits.SCHEMA_DEPTH + 1)), "response_format.json_schema.schema"),
    (CHAT, {"messages": []}, "messages"),
    (CHAT, {"messages": ["a"]}, "messages[0]"),
    (CHAT, {"messages": [{"content": "a"}]}, "messages[0].role"),
    (CHAT, {"messages": [{"role": "user", "content": 1}]}, "messages[0].content"),
    (CHAT, {"messages": [{"role": "user", "content": "\udc00"}]}, "messages[0].content"),
    (CHAT, {"messages": [{"role": "user", "content": [IMAGE]}]}, "messages[0].content[0]"),
    (CHAT, {"messages": USER * (limits.MESSAGES + 1)}, "messages"),
    (CHAT, {"messages": USER * 500}, "messages"),
    (CHAT, {"messages": called(7)}, "messages[0].tool_calls[0].function.arguments"),
    (CHAT, {"max_completion_tokens": 9999}, "max_completion_tokens"),
    (CHAT, {"thinking_token_budget": -2}, "thinking_token_budget"),
    ("/v1/completions", {"thinking_token_budget": 9}, "thinking_token_budget"),
    (CHAT, {"top_logprobs": 2}, "top_logprobs"),
    (CHAT, {"top_logprobs": 21, "logprobs": True}, "top_logprobs"),
    (CHAT, {"chat_template": "{{ 1 }}"}, "chat_template"),
    (CHAT, {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs"),
    (CHAT, {"chat_template_kwargs": {"tools": []}}, "chat_template_kwargs"),
    (CHAT, {"tool_choice": "required"}, "tool_choice"),
    (CHAT, {"tools": [tool()], "tool_choice": {"function": {"name": "g"}}}, "tool_choice"),
    (CHAT, {"tools": [tool(), tool()]}, "tools"),
    (CHAT, {"tools": [tool(required=1)], "tool_choice": "required"}, "tools"),
    (CHAT, {"tools": [{"type": "function"}]}, "tools[0].function"),
    ("/detokenize", {"tokens": [2**40]}, "tokens"),
    ("/tokenize", {}, "prompt"),
    ("/tokenize", {"messages": [{"content": "a"}]}, "messages[0].role"),
    ("/invocations", {"messages": None}, "prompt"),
    ("/invocations", {"messages": ["a"], "prompt": "a"}, "messages[0]"),
]


@pytest.mark.parametrize(("path", "change", "field"), BAD)
def test_a_short_400_names_the_field(server, path, change, field):
    reply = server.http.post(path, content=json.dumps(VALID.get(path, {}) | change))
    error = reply.json()["error"]
    assert (reply.status_code, error["param"]) == (400, field), error
    assert field in error["message"] and len(reply.content) < 800


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        pytest.param(b"", 400, "not valid JSON", id="empty"),
        pytest.param(b"[]", 400, "JSON object", id="list"),
        pytest.param(b'{"prompt": "\xff"}', 400, "UTF-8", id="bytes"),
        pytest.param(b'{"\\ud800": 1}', 400, "surrogate", id="key"),
        pytest.param(b"[" * 100_000, 400, "nested", id="deep"),
        pytest.param(b'{"seed": ' + b"9" * 10_000 + b"}", 400, "digits", id="long number"),
        pytest.param(b"[" + b"0," * limits.JSON_VALUES, 413, "commas", id="many values"),
        pytest.param(b"[" + b"{}," * limits.JSON_CONTAINERS + b"{}]", 413, "objects", id="objects"),
        pytest.param(b"[" + b"[]," * limits.JSON_CONTAINERS + b"0]", 413, "lists", id="lists"),
        pytest.param(
            json.dumps(dict.fromkeys(range(limits.JSON_KEYS + 1))), 413, "keys", id="keys"
        ),
    ],
)
def test_bodies_that_are_not_requests(server, body, status, words):
    reply = server.http.post(TEXT, content=body)
    assert reply.status_code == status and words in reply.json()["error"]["message"]


@pytest.mark.parametrize(
    "change",
    [
        {"temperature": 1e-300},
        {"temperature": 1e6, "top_k": 2**62, "top_p": 1e-300, "seed": -1},
        {"logit_bias": {"5": 1e300, "6": -1e300}, "logprobs": 20},
        {"prompt": [330], "echo": True, "logprobs": 1},
        {"prompt": "\x00\ufffe", "stop": ""},
        {"n": limits.CHOICES, "stop": ["a" * limits.STOP_STRING_LENGTH] * limits.STOP_STRINGS},
        {"novelty": nested(limits.NESTING - 1), "best_of": 1, "suffix": "", "priority": 0},
    ],
)
def test_odd_but_allowed_values_get_an_answer(server, change):
    assert server.post(TEXT, **VALID[TEXT] | change)["usage"]["completion_tokens"] >= 1


def test_unknown_routes_answer_in_json(server):
    reply = server.http.post("/v1/load_lora_adapter", json={})
    assert reply.status_code == 404 and "--allow-runtime-lora" in reply.json()["error"]["message"]
    reply = server.http.get(CHAT)
    assert (reply.status_code, reply.headers["allow"]) == (405, "POST") and reply.json()["error"]
    assert server.http.put("/ping").headers["allow"] == "GET, HEAD, POST"


def test_a_model_that_pools_says_so_before_it_misses_its_chat_template(tmp_path):
    folder = tiny_model("llama", tmp_path)
    (folder / "chat_template.jinja").unlink()
    config = EngineConfig(model=str(folder), dtype="float32", runner="pooling")
    body = {"messages": USER, "prompt": "a", "input": "a", "max_tokens": 1}
    with contextlib.closing(Engine(config)) as engine, serving(engine) as server:
        for path in (CHAT, "/v1/completions", "/v1/responses", "/v1/messages", "/invocations"):
            reply = server.http.post(path, json=body)
            assert reply.status_code == 400 and "generates no text" in reply.text
        assert server.http.get("/overview").json()["phase"] == "ready"
