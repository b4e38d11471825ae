import json

import openai
import pytest

from tests.support.serving import MODEL, says, wait_until
from tests.support.tiny import random_tokens, reference_logprobs

# The client marks this route as old.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

GREEDY = {"model": MODEL, "temperature": 0}


def chunks(server, **body):
    with server.http.stream("POST", "/v1/completions", json=body | {"stream": True}) as reply:
        assert reply.headers["content-type"].startswith("text/event-stream")
        *events, done = [line.removeprefix("data: ") for line in reply.iter_lines() if line]
    assert done == "[DONE]"
    return [json.loads(event) for event in events]


def test_greedy_text_and_scores_are_transformers(server, model, tokenizer):
    prompt = random_tokens(20)
    extra = {"return_token_ids": True, "ignore_eos": True}
    reply = server.openai.completions.create(prompt=prompt, logprobs=2, extra_body=extra, **GREEDY)
    [choice] = reply.choices
    expected = reference_logprobs(model, prompt + choice.token_ids)[19:-1]
    assert choice.token_ids == expected.argmax(-1).tolist()
    assert choice.text == tokenizer.decode(choice.token_ids, skip_special_tokens=True)
    assert choice.logprobs.token_logprobs == pytest.approx(expected.amax(-1).tolist(), abs=2e-3)
    tops = [value for top in choice.logprobs.top_logprobs for value in top.values()]
    assert tops == pytest.approx(expected.topk(2).values.flatten().tolist(), abs=2e-3)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (20, 16)
    assert choice.finish_reason == "length"


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_the_prompt_as_lm_eval_asks(server, model, tokenizer, max_tokens):
    prompts = [random_tokens(300, seed=1), random_tokens(7, seed=2)]
    body = {"prompt": prompts, "echo": True, "logprobs": 1, "max_tokens": max_tokens, "seed": 1234}
    reply = server.post("/v1/completions", **body, **GREEDY)
    for prompt, choice in zip(prompts, reply["choices"], strict=True):
        expected = reference_logprobs(model, prompt)
        first, *scores = choice["logprobs"]["token_logprobs"][: len(prompt)]
        assert first is None
        wanted = [expected[i, token].item() for i, token in enumerate(prompt[1:])]
        assert scores == pytest.approx(wanted, abs=2e-3)
        best = [max(top.values()) for top in choice["logprobs"]["top_logprobs"][1 : len(prompt)]]
        assert best == pytest.approx(expected.amax(-1)[:-1].tolist(), abs=2e-3)
        assert {len(v) for v in choice["logprobs"].values()} == {len(prompt) + max_tokens}
        assert choice["text"].startswith(tokenizer.decode(prompt))
    assert reply["usage"]["completion_tokens"] == 2 * max_tokens


def test_offsets_point_at_their_tokens(server):
    body = {"prompt": "the 🌊 north", "echo": True, "logprobs": 0, **says(" é river")}
    [choice] = server.post("/v1/completions", **body)["choices"]
    assert choice["text"] == "the 🌊 north é river"
    places = zip(choice["logprobs"]["tokens"], choice["logprobs"]["text_offset"], strict=True)
    whole = [(token, at) for token, at in places if not token.startswith(("bytes:", "<|"))]
    assert len(whole) > 3 and all(choice["text"].startswith(token, at) for token, at in whole)


def test_prompt_logprobs_in_vllms_shape(server, model):
    prompt = random_tokens(5)
    [choice] = server.post("/v1/completions", prompt=prompt, prompt_logprobs=1)["choices"]
    row = reference_logprobs(model, prompt)[0]
    assert choice["prompt_logprobs"][0] is None
    own = choice["prompt_logprobs"][1][str(prompt[1])]
    assert own["logprob"] == pytest.approx(row[prompt[1]].item(), abs=2e-3)
    assert own["rank"] == (row >= row[prompt[1]]).sum()
    assert choice["prompt_logprobs"][1][str(row.argmax().item())]["rank"] == 1


def test_a_stream_of_several_prompts_and_choices_equals_the_plain_reply(server):
    body = {"prompt": ["the river", "Hello"], "n": 2, "seed": 5, "echo": True, "logprobs": 1}
    plain = server.post("/v1/completions", **body)
    *events, last = chunks(server, **body, stream_options={"include_usage": True})
    assert len({choice["text"] for choice in plain["choices"]}) == 4
    for choice in plain["choices"]:
        own = [c for event in events for c in event["choices"] if c["index"] == choice["index"]]
        assert choice["text"].startswith(body["prompt"][choice["index"] // 2])
        assert "".join(c["text"] for c in own) == choice["text"]
        for key in ("tokens", "text_offset"):
            assert [item for c in own for item in c["logprobs"][key]] == choice["logprobs"][key]
        assert [c["finish_reason"] for c in own if c["finish_reason"]] == [choice["finish_reason"]]
    assert (last["choices"], last["usage"]) == ([], plain["usage"])


def test_a_stream_leaks_no_part_of_a_stop_string_or_character(server):
    body = {"prompt": "a", "max_tokens": 99, "stop": "STOP", **says("🌊 ST é STOP more")}
    choices = [event["choices"][0] for event in chunks(server, **body)]
    assert "".join(choice["text"] for choice in choices) == "🌊 ST é "
    assert (choices[-1]["finish_reason"], choices[-1]["stop_reason"]) == ("stop", "STOP")


def test_usage_reports_cached_tokens_unless_salted(server):
    body = {"prompt": random_tokens(300, seed=9), "max_tokens": 1}
    cached = [
        server.post("/v1/completions", **body, **more)["usage"]["prompt_tokens_details"]
        for more in ({}, {}, {"cache_salt": "other"})
    ]
    assert [usage["cached_tokens"] >= 128 for usage in cached] == [False, True, False]


@pytest.mark.parametrize("side", ["left", "right"])
def test_truncating_a_huge_prompt(server, tokenizer, side):
    text = " ".join(map(str, range(40_000)))
    body = {"truncate_prompt_tokens": 50, "truncation_side": side, "return_token_ids": True}
    [choice] = server.post("/v1/completions", prompt=text, max_tokens=1, **body)["choices"]
    ids = tokenizer.encode(text)
    assert choice["prompt_token_ids"] == (ids[-50:] if side == "left" else ids[:50])


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_frees_its_pages(server, connect, stream):
    aborted = server.metric("request_success_total", finished_reason="abort")
    body = {"prompt": "a", "max_tokens": 2000, "n": 16, "ignore_eos": True, "stream": stream}
    with connect(server, "/v1/completions", body):
        wait_until(lambda: server.metric("kv_cache_usage_perc") > 0)
        assert server.http.get("/load").json() == {"server_load": 1}
    wait_until(lambda: server.metric("kv_cache_usage_perc") == 0)
    assert server.metric("request_success_total", finished_reason="abort") > aborted
    wait_until(lambda: server.http.get("/load").json() == {"server_load": 0})


def test_models(server):
    assert [card.id for card in server.openai.models.list()] == [MODEL, "alias"]
    assert server.openai.models.retrieve(MODEL).max_model_len == 2048
    assert server.openai.completions.create(model="alias", prompt="a").model == MODEL
    with pytest.raises(openai.NotFoundError, match=MODEL):
        server.openai.models.retrieve("other")
    with pytest.raises(openai.NotFoundError, match="does not exist"):
        server.openai.completions.create(model="other", prompt="a")


def test_tokenize_and_detokenize(server, tokenizer):
    text = "the river 🌊"
    reply = server.post("/tokenize", prompt=text, return_token_strs=True)
    assert (reply["tokens"], reply["token_strs"]) == (
        tokenizer.encode(text),
        tokenizer.tokenize(text),
    )
    assert server.post("/detokenize", tokens=reply["tokens"]) == {"prompt": text}
    messages = [{"role": "user", "content": text}]
    expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert server.post("/tokenize", messages=messages)["tokens"] == expected


def test_status_routes_and_metrics(server):
    assert server.http.get("/version").json()["version"][0].isdigit()
    for method, path in (("GET", "/health"), ("GET", "/ping"), ("POST", "/ping"), ("GET", "/docs")):
        assert server.http.request(method, path).status_code == 200
    names = ("prompt_tokens_total", "generation_tokens_total", "time_to_first_token_seconds_count")
    before = [server.metric(name, model_name=MODEL) for name in names]
    reply = server.post("/invocations", prompt=[5, 6, 7], max_tokens=4, ignore_eos=True)
    assert reply["object"] == "text_completion"
    assert [server.metric(name) - was for name, was in zip(names, before, strict=True)] == [3, 4, 1]
