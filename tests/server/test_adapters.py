"""Choosing, listing and loading adapters at both doors."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from northbridge import LLM, SamplingParams
from northbridge.engine.adapters import Adapters
from northbridge.errors import Refusal, RequestError
from northbridge.lora.request import LoRARequest
from northbridge.server.run import serve
from northbridge.server.settings import ServerConfig
from tests.support.adapters import logprobs_of, write_adapter
from tests.support.serving import MODEL, USER, serving
from tests.support.tiny import random_tokens, reference_model

LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
PROMPT = random_tokens(12)


@pytest.fixture(scope="module")
def written(model, tmp_path_factory):
    """By name: an adapter's folder, and how its merged model scores PROMPT."""
    found = {None: (None, float(logprobs_of(reference_model(model), PROMPT).sum()))}
    for seed, name in enumerate(["sql", "poems"]):
        folder, merged = write_adapter(model, tmp_path_factory.mktemp(name), seed=seed)
        found[name] = (str(folder), float(logprobs_of(merged, PROMPT).sum()))
    return found


@pytest.fixture(scope="module")
def llm(model, written):
    adapters = {"enable_lora": True, "lora_modules": [f"sql={written['sql'][0]}"]}
    with LLM(model, dtype="float32", max_num_seqs=8, **adapters) as llm:
        yield llm


@pytest.fixture(scope="module")
def adapted(llm):
    with serving(llm.engine, allow_runtime_lora_updating=True) as clients:
        yield clients


def score(server, name):
    fields = {"prompt": PROMPT, "max_tokens": 0, "echo": True, "logprobs": 0}
    reply = server.post("/v1/completions", model=name, **fields)
    assert reply["model"] == name
    return pytest.approx(sum(reply["choices"][0]["logprobs"]["token_logprobs"][1:]), abs=0.01)


def test_a_request_picks_its_adapter_on_every_protocol(llm, adapted, written):
    assert score(adapted, "sql") == written["sql"][1]
    assert score(adapted, MODEL) == written[None][1] != score(adapted, "sql")

    greedy = SamplingParams(temperature=0, max_tokens=8)
    results = llm.chat([USER, USER], greedy, lora_request=[LoRARequest("sql", 1), None])
    answers = [result.outputs[0].message["content"] for result in results]
    assert answers[0] != answers[1]
    for name, answer in zip(["sql", MODEL], answers, strict=True):
        fields = {"model": name, "extra_body": {"temperature": 0}}
        create = adapted.openai.chat.completions.create
        chunks = list(create(messages=USER, max_tokens=8, stream=True, **fields))
        assert {chunk.model for chunk in chunks} == {name}
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == answer
        response = adapted.openai.responses.create(input=USER, max_output_tokens=8, **fields)
        assert (response.model, response.output_text) == (name, answer)
        message = adapted.anthropic.messages.create(messages=USER, max_tokens=8, **fields)
        assert (message.model, message.content[0].text) == (name, answer)


def test_llm_takes_one_adapter_or_one_for_each_prompt(llm, written):
    def scores(asked):
        params = SamplingParams(max_tokens=1, prompt_logprobs=0)
        totals = []
        for result in llm.generate([PROMPT] * 2, params, lora_request=asked):
            pairs = zip(result.prompt_logprobs[1:], PROMPT[1:], strict=True)
            totals.append(sum(scored[token].logprob for scored, token in pairs))
        return pytest.approx(totals, abs=0.01)

    poems = LoRARequest("verse", 2, written["poems"][0])
    assert scores(poems) == [written["poems"][1]] * 2
    assert scores([None, poems]) == [written[None][1], written["poems"][1]]
    llm.engine.adapters.unload("verse")
    for bad, words in [([poems], "each of the 2 prompts"), ("sql", "must be a LoRARequest")]:
        with pytest.raises(RequestError, match=words):
            scores(bad)


def test_adapters_are_listed_with_their_parent(adapted, written):
    listed = adapted.http.get("/v1/models").json()["data"]
    assert [(each["id"], each["parent"]) for each in listed] == [
        (MODEL, None),
        ("alias", None),
        ("sql", MODEL),
    ]
    assert listed[-1]["root"] == written["sql"][0]
    assert adapted.http.get("/v1/models/sql").json() == listed[-1]


def test_loading_replacing_and_unloading(adapted, written):
    def send(path, **body):
        reply = adapted.http.post(path, json={"lora_name": "new", **body})
        return reply.status_code, reply.text

    (sql, sql_score), (poems, poems_score) = written["sql"], written["poems"]
    assert send(LOAD, lora_path=poems) == (200, "The adapter 'new' is loaded.")
    assert score(adapted, "new") == poems_score
    for body, words in [
        ({"lora_path": sql}, "already"),
        ({"lora_path": sql, "lora_name": "alias"}, "the model's own name"),
        ({"lora_path": f"{sql}/missing", "load_inplace": True}, "missing"),
        ({}, "lora_path is required"),
    ]:
        status, reply = send(LOAD, **body)
        assert status == 400 and words in reply
    assert score(adapted, "new") == poems_score
    assert send(LOAD, lora_path=sql, load_inplace=True)[0] == 200
    assert score(adapted, "new") == sql_score
    assert [send(UNLOAD)[0], send(UNLOAD)[0]] == [200, 404]
    reply = adapted.http.post("/v1/completions", json={"model": "new", "prompt": "a"})
    assert reply.status_code == 404 and "alias, sql." in reply.text


def test_a_slow_load_holds_up_no_request(adapted, monkeypatch):
    begun, go_on = threading.Event(), threading.Event()

    def load(*arguments, **options):
        begun.set()
        assert go_on.wait(30)

    monkeypatch.setattr(Adapters, "load", load)
    with ThreadPoolExecutor(1) as thread:
        loading = thread.submit(adapted.http.post, LOAD, json={"lora_name": "a", "lora_path": "a"})
        assert begun.wait(30)
        adapted.post("/v1/completions", model="sql", prompt="a", max_tokens=1)
        go_on.set()
        assert loading.result().status_code == 200


def test_updates_need_leave_and_the_key(llm, monkeypatch):
    body = {"lora_name": "none"}
    with serving(llm.engine) as fixed:
        for path in (LOAD, UNLOAD):
            reply = fixed.http.post(path, json=body)
            assert reply.status_code == 404 and "--allow-runtime-lora-updating" in reply.text
    monkeypatch.setenv("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "True")
    with serving(llm.engine, api_key=("key",)) as keyed:
        assert [keyed.http.post(path, json=body).status_code for path in (LOAD, UNLOAD)] == [
            401
        ] * 2
        reply = keyed.http.post(UNLOAD, json=body, headers={"x-api-key": "key"})
        assert "no adapter named 'none'" in reply.text


def test_an_adapter_with_the_models_name_is_refused_at_the_start(llm):
    with pytest.raises(Refusal, match="the model's name 'sql'"):
        serve(llm.engine.config, ServerConfig(served_model_name=("base", "sql")))
