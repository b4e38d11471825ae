"""Images at both doors, on one tiny model with a vision tower."""

import base64
import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from northbridge import LLM, SamplingParams, TextPrompt
from northbridge.chat.media import decoding, fetching, reading
from northbridge.engine.stream import Stream
from northbridge.errors import RequestError
from northbridge.server import limits
from tests.support.histories import data_url, image_bytes
from tests.support.serving import MODEL, USER, serving, wait_until
from tests.support.vision import (
    random_image,
    reference_image_logprobs,
    reference_inputs,
    tiny_vision_model,
)

CHAT = "/v1/chat/completions"
WIDE, TALL = random_image(60, 30), random_image(30, 60)
WIDE_URL, TALL_URL = data_url(image_bytes(WIDE)), data_url(image_bytes(TALL))
GREEDY = SamplingParams(temperature=0, max_tokens=4, logprobs=0)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_vision_model("idefics3", tmp_path_factory.mktemp("idefics3"))


@pytest.fixture(scope="module")
def llm(folder):
    images = {"limit_mm_per_prompt": {"image": 2}, "allowed_media_domains": ["127.0.0.1"]}
    with LLM(folder, dtype="float32", max_model_len=512, max_num_seqs=8, **images) as llm:
        yield llm


@pytest.fixture(scope="module")
def seeing(llm):
    with serving(llm.engine, enable_log_requests=True) as clients:
        yield clients


def text(words):
    return {"type": "text", "text": words}


def by_url(url):
    return {"type": "image_url", "image_url": {"url": url, "detail": "auto"}}


def asking(*parts):
    return [{"role": "user", "content": list(parts)}]


def test_llm_gives_transformers_answer_however_the_images_come(llm, folder, image_host):
    messages = asking({"type": "image_pil", "image_pil": WIDE}, text("or"), by_url(TALL_URL))
    template = asking({"type": "image"}, text("or"), {"type": "image"})
    prompt = llm.get_tokenizer().apply_chat_template(
        template, add_generation_prompt=True, tokenize=False
    )
    linked = asking(by_url(image_host.add(image_bytes(WIDE))), text("or"), by_url(TALL_URL))
    inputs = reference_inputs(folder, prompt, [WIDE, TALL])
    for result in llm.chat([messages, linked], GREEDY):
        assert result.prompt == prompt
        assert result.prompt_token_ids == inputs["input_ids"][0].tolist()
        [output] = result.outputs
        rows = reference_image_logprobs(folder, inputs, output.token_ids)[-5:-1]
        assert output.cumulative_logprob == pytest.approx(rows.amax(-1).sum().item(), abs=2e-3)

    one, listed = llm.generate(
        [
            TextPrompt(prompt="<image>It is", multi_modal_data={"image": WIDE.convert("RGBA")}),
            {"prompt": "<image>It is", "multi_modal_data": {"image": [WIDE]}},
        ],
        GREEDY,
    )
    assert one.outputs[0].cumulative_logprob == pytest.approx(listed.outputs[0].cumulative_logprob)
    assert len(one.prompt_token_ids) > 27


@pytest.mark.parametrize(
    ("prompt", "words"),
    [
        ({"prompt": "No mark", "multi_modal_data": {"image": WIDE}}, "once for each image"),
        ({"prompt": "<image>" * 3, "multi_modal_data": {"image": [WIDE] * 3}}, "at most 2"),
        ({"prompt": "a", "multi_modal_data": {"video": []}}, "'video', but only images"),
        ({"prompt": "a", "multi_modal_data": WIDE}, "must be a dict"),
        ({"prompt_token_ids": [5], "multi_modal_data": {"image": WIDE}}, "must be a text"),
    ],
)
def test_llm_refuses_a_bad_prompt(llm, prompt, words):
    with pytest.raises(RequestError, match=f"index 1: .*{words}"):
        llm.generate(["Good", prompt])


def test_every_protocol_shows_the_model_the_same_images_in_results_too(llm, seeing, image_host):
    tall_link = image_host.add(image_bytes(TALL))
    call = {"id": "c1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    messages = [
        *asking(text("Like this?"), by_url(WIDE_URL)),
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": [text("Seen:"), by_url(tall_link)]},
    ]
    [offline] = llm.chat(messages, GREEDY)
    tokens, answer = offline.prompt_token_ids, offline.outputs[0]
    before, between, after = offline.prompt.split("<image>")
    assert before.endswith("Like this?") and between.endswith("Seen:") and after

    fields = {"model": MODEL, "temperature": 0}
    chat = seeing.openai.chat.completions.create(
        messages=messages, max_tokens=4, logprobs=True, **fields
    )
    scores = [token.logprob for token in chat.choices[0].logprobs.content]
    assert sum(scores) == pytest.approx(answer.cumulative_logprob, abs=1e-4)
    assert seeing.post("/tokenize", messages=messages)["tokens"] == tokens

    # The prefix cache keys on an image's content, so a hit shows that the images were the same.
    cached = chat.usage.prompt_tokens_details.cached_tokens
    assert cached > len(tokens) - llm.engine.plan.page_size - 1

    def responses_parts(words, url):
        return [{"type": "input_text", "text": words}, {"type": "input_image", "image_url": url}]

    items = [
        {"role": "user", "content": responses_parts("Like this?", WIDE_URL)},
        {"type": "function_call", "call_id": "c1", "name": "look", "arguments": "{}"},
        {
            "type": "function_call_output",
            "call_id": "c1",
            "output": responses_parts("Seen:", tall_link),
        },
    ]
    response = seeing.openai.responses.create(input=items, max_output_tokens=4, **fields)
    assert response.output_text == chat.choices[0].message.content
    assert response.usage.input_tokens_details.cached_tokens == cached

    encoded = base64.b64encode(image_bytes(WIDE)).decode()
    inline = {"type": "base64", "media_type": "image/png", "data": encoded}
    result = [text("Seen:"), {"type": "image", "source": {"type": "url", "url": tall_link}}]
    use = {"type": "tool_use", "id": "c1", "name": "look", "input": {}}
    blocks = [
        *asking(text("Like this?"), {"type": "image", "source": inline}),
        {"role": "assistant", "content": [use]},
        *asking({"type": "tool_result", "tool_use_id": "c1", "content": result}),
    ]
    client, greedy = seeing.anthropic.messages, {"temperature": 0}
    with client.stream(model=MODEL, messages=blocks, max_tokens=4, extra_body=greedy) as stream:
        message = stream.get_final_message()
    assert message.content[0].text == chat.choices[0].message.content
    assert message.usage.cache_read_input_tokens == cached
    assert client.count_tokens(model=MODEL, messages=blocks).input_tokens == len(tokens)


CUT_URL = data_url(image_bytes(TALL)[:-100])


@pytest.mark.parametrize(
    ("path", "body", "field", "words"),
    [
        (CHAT, {"messages": asking(by_url(CUT_URL))}, "messages[0].content[0]", "damaged"),
        (CHAT, {"messages": asking(*[by_url(CUT_URL)] * 3)}, "messages", "at most 2 images"),
        (CHAT, {"messages": asking({"type": "image_url"})}, "messages[0].content[0]", "data URL"),
        (CHAT, {"messages": asking(text("<image>"), by_url(WIDE_URL))}, "messages", "once for"),
        (CHAT, {"messages": asking(text("a " * 600), by_url(WIDE_URL))}, "messages", "context"),
        (
            CHAT,
            {"messages": asking(by_url(WIDE_URL)), "truncate_prompt_tokens": 9},
            "truncate_prompt_tokens",
            "has images",
        ),
        (
            "/v1/responses",
            {"input": asking({"type": "input_image", "file_id": "file-1"})},
            "input[0].content[0]",
            "file ids",
        ),
        (
            "/v1/responses",
            {"input": asking({"type": "input_file"})},
            "input[0].content[0]",
            "'input_file'",
        ),
    ],
)
def test_a_bad_image_is_a_400_that_names_it(seeing, path, body, field, words):
    reply = seeing.http.post(path, json=body)
    error = reply.json()["error"]
    assert (reply.status_code, error["param"]) == (400, field) and words in error["message"]


def test_a_host_that_is_not_listed_is_not_asked(seeing, image_host):
    url = image_host.add(image_bytes(WIDE)).replace("127.0.0.1", "localhost")
    reply = seeing.http.post(CHAT, json={"messages": asking(by_url(url))})
    assert reply.status_code == 400 and "--allowed-media-domains" in reply.text
    assert not image_host.asked


def test_the_largest_image_fits_in_a_body_and_no_log_line_has_its_data(seeing, caplog):
    caplog.set_level(logging.DEBUG, "northbridge")
    largest = data_url(image_bytes(TALL).ljust(decoding.IMAGE_BYTES, b"\0"))
    seeing.post(CHAT, messages=asking(by_url(largest)), max_tokens=1)
    refused = seeing.http.post(CHAT, json={"messages": asking(by_url(CUT_URL))})
    wait_until(lambda: "damaged" in caplog.text)
    assert "Request: prompt" in caplog.text
    assert CUT_URL[22:42] not in caplog.text + refused.text


def test_a_document_that_holds_an_images_data_is_refused_as_a_file(seeing):
    image = {"type": "image", "source": {"type": "base64", "data": "AAAA"}}
    document = {"type": "document", "source": {"type": "content", "content": [image]}}
    reply = seeing.http.post("/v1/messages/count_tokens", json={"messages": asking(document)})
    assert reply.status_code == 400 and "type 'document'" in reply.text


def in_background(seeing, url, count, **more):
    """Sends so many requests, and gives the futures of their replies."""
    body = {"messages": asking(by_url(url)), "max_tokens": 1, **more}
    threads = ThreadPoolExecutor(count)
    replies = [threads.submit(seeing.http.post, CHAT, json=body) for _ in range(count)]
    threads.shutdown(wait=False)
    return replies


LARGE = {"padding": "a" * limits.SMALL_BODY_BYTES}


def test_slow_decoding_holds_up_no_text_and_its_queue_is_bounded(seeing, monkeypatch):
    go_on = threading.Event()

    def decode(*arguments):
        go_on.wait(60)
        return decoding.decode(*arguments)

    monkeypatch.setattr(reading, "decode", decode)
    monkeypatch.setattr(limits, "IMAGE_REQUESTS", 6)
    replies = in_background(seeing, WIDE_URL, 7, **LARGE)
    wait_until(lambda: any(reply.done() for reply in replies), 30)
    seeing.post(CHAT, messages=USER, max_tokens=1)
    seeing.post(CHAT, messages=USER, max_tokens=1, **LARGE)
    assert sum(reply.done() for reply in replies) == 1
    go_on.set()
    assert sorted(reply.result().status_code for reply in replies) == [200] * 6 + [429]


def test_a_slow_host_holds_up_no_image_that_came_as_data(seeing, image_host):
    go_on = threading.Event()

    class Late:
        def __iter__(self):
            go_on.wait(60)
            yield image_bytes(WIDE)

    replies = in_background(seeing, image_host.add(Late()), limits.IMAGE_DECODES + 1)
    wait_until(lambda: len(image_host.asked) == len(replies))
    seeing.post(CHAT, messages=asking(by_url(TALL_URL)), max_tokens=1)
    assert not any(reply.done() for reply in replies)
    go_on.set()
    assert all(reply.result().status_code == 200 for reply in replies)


def test_images_wait_while_others_pixels_fill_the_budget(llm, seeing, monkeypatch, connect):
    start, started = llm.engine.start, []
    monkeypatch.setattr(limits, "PIXEL_BYTES", 1)

    def hold_the_first(requests, **options):
        """Its stream stays open and empty, as if the engine were busy."""
        started.append(requests)
        return start(requests, **options) if len(started) > 1 else Stream(1, lambda stream: None)

    monkeypatch.setattr(llm.engine, "start", hold_the_first)
    with connect(seeing, CHAT, {"messages": asking(by_url(WIDE_URL))}):
        wait_until(lambda: started)
        [reply] = in_background(seeing, TALL_URL, 1)
        with pytest.raises(TimeoutError):
            reply.result(0.5)
    assert reply.result().status_code == 200


def test_the_page_states_the_limits():
    page = (Path(__file__).parents[2] / "docs/images.md").read_text()
    for size in (decoding.IMAGE_BYTES, fetching.FETCHED_BYTES):
        assert f"{size // 2**20} MiB" in page
    assert f"{decoding.IMAGE_PIXELS:,}" in page and f"{fetching.FETCH_SECONDS} s" in page
