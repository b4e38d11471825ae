"""schemathesis makes requests from our own description, valid and not, and checks the replies."""

import os

import hypothesis
import pytest
import schemathesis
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import (
    content_type_conformance,
    response_schema_conformance,
    status_code_conformance,
)

from tests.support.serving import POOLING_ROUTES, TIDE_SCHEMA, USER, serving

CHECKS = [
    not_a_server_error,
    status_code_conformance,
    content_type_conformance,
    response_schema_conformance,
]
EXAMPLES = int(os.environ.get("NORTHBRIDGE_FUZZ_EXAMPLES", "4"))
TOOL = {"name": "tide", "parameters": TIDE_SCHEMA}
CHAT = {"messages": USER, "max_tokens": 2}
VALID = {
    "/v1/chat/completions": CHAT | {"logprobs": True, "tools": [{"function": TOOL}]},
    "/v1/completions": {"prompt": "a", "max_tokens": 2, "echo": True, "logprobs": 1},
    "/v1/responses": {"input": "a", "max_output_tokens": 2},
    "/v1/messages": CHAT,
    "/v1/messages/count_tokens": CHAT,
    "/invocations": CHAT,
    "/tokenize": {"prompt": "a"},
    "/detokenize": {"tokens": [5]},
}
LENGTHS = {"model", "max_tokens", "max_completion_tokens", "max_output_tokens"}


@pytest.fixture(scope="module")
def description(server):
    return schemathesis.openapi.from_url(f"{server.url}/openapi.json")


def test_every_route_is_described(description, server):
    description.validate()
    posts = {path for path, item in description.raw_schema["paths"].items() if "post" in item}
    assert posts == {*VALID, *POOLING_ROUTES, "/ping", "/reset_prefix_cache"}
    for path, item in description.raw_schema["paths"].items():
        if "get" in item:
            parameters = {"model": "alias"} if "{model}" in path else None
            case = description[path]["GET"].Case(path_parameters=parameters)
            assert case.call_and_validate(checks=CHECKS).status_code == 200


def test_replies_and_keys_are_described(engine, description):
    def operation(document, path):
        return document["paths"][path]["post"]

    chat = operation(description.raw_schema, "/v1/chat/completions")
    content = chat["responses"]["200"]["content"]
    assert content["application/json"]["schema"]["$ref"].endswith("/ChatCompletion")
    assert "text/event-stream" in content and "security" not in chat
    assert chat["responses"].keys() == {"200", "4XX", "503"}
    with serving(engine, api_key=("key",)) as server:
        keyed = server.http.get("/openapi.json").json()
    assert operation(keyed, "/tokenize")["security"] == [{"bearer": []}, {"header": []}]
    assert "security" not in operation(keyed, "/ping")


@pytest.mark.parametrize("mode", schemathesis.GenerationMode)
@pytest.mark.parametrize("path", VALID)
def test_generated_requests(description, path, mode):
    operation = description[path]["POST"]
    assert operation.Case(body=VALID[path]).call_and_validate(checks=CHECKS).status_code == 200

    @hypothesis.seed(0)
    @hypothesis.settings(
        max_examples=EXAMPLES,
        deadline=None,
        database=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(operation.as_strategy(generation_mode=mode))
    def check(case):
        if not isinstance(case.body, dict):
            case.call_and_validate(checks=CHECKS)
            return
        short = {key: value for key, value in VALID[path].items() if key in LENGTHS}
        generated = {key: value for key, value in case.body.items() if key not in LENGTHS}
        # A whole random body seldom gets past its first field, so each is also tried alone.
        alone = [VALID[path] | {key: value} for key, value in generated.items()]
        for body in (generated | short, *alone):
            operation.Case(body=body).call_and_validate(checks=CHECKS)

    check()
