import anthropic
import jsonschema
import pytest

from tests.support.serving import MODEL, MOON_CALL, TIDE_CALL, TIDE_SCHEMA, USER, says

TOOLS = [
    {"name": "tide", "input_schema": TIDE_SCHEMA},
    {"name": "moon", "input_schema": {"type": "object"}},
]


def create(server, **fields):
    """The plain reply, which the stream has to agree with."""

    def summary(message):
        kept = {"type", "text", "thinking", "name", "input"}
        blocks = [block.model_dump(include=kept) for block in message.content]
        return blocks, message.stop_reason, message.stop_sequence

    fields = {"model": MODEL, "messages": USER, "max_tokens": 400, **fields}
    fields["extra_body"] = {"temperature": 0, **fields.get("extra_body", {})}
    plain = server.anthropic.messages.create(**fields)
    with server.anthropic.messages.stream(**fields) as stream:
        assert summary(stream.get_final_message()) == summary(plain)
    return plain


def prompt_tokens(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens


def test_it_answers_and_counts_as_chat_does(server):
    messages = [{"role": "system", "content": "Be brief."}, *USER]
    chat = server.post("/v1/chat/completions", messages=messages, temperature=0, max_tokens=8)
    system = [{"type": "text", "text": "Be brief."}]
    message = create(server, system=system, max_tokens=8)
    assert message.content[0].text == chat["choices"][0]["message"]["content"]
    assert (message.stop_reason, message.usage.output_tokens) == ("max_tokens", 8)
    count = server.anthropic.messages.count_tokens(model=MODEL, system=system, messages=USER)
    assert count.input_tokens == prompt_tokens(message) == chat["usage"]["prompt_tokens"]


def test_stop_reasons(server):
    assert create(server, extra_body=says("a b")).stop_reason == "end_turn"
    either = {"structured_outputs": {"choice": ["a", "a b c"]}}
    stopped = create(server, stop_sequences=[" b"], extra_body=either | {"logit_bias": {2: -100}})
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", " b")
    assert stopped.content[0].text == "a"
    long = [{"role": "user", "content": "7" * 2030}]
    full = create(server, messages=long, extra_body={"ignore_eos": True})
    assert full.stop_reason == "model_context_window_exceeded"


def test_thinking_text_and_calls_and_their_follow_up(server):
    text = f"<think>Hm.</think>One moment.{TIDE_CALL}{MOON_CALL}"
    message = create(server, tools=TOOLS, extra_body=says(text))
    thought, said, tide, moon = message.content
    assert (thought.thinking, said.text, message.stop_reason) == ("Hm.", "One moment.", "tool_use")
    assert (tide.name, tide.input, moon.input) == ("tide", {"port": "Brest", "days": 2}, {})

    result = {"type": "tool_result", "tool_use_id": tide.id, "content": "high"}
    messages = [
        {"role": "assistant", "content": message.content[:3]},
        {"role": "user", "content": [result, {"type": "text", "text": "So?"}]},
        {"role": "assistant", "content": "Well"},
    ]
    prompt = (
        "<|im_start|>assistant\n<think>Hm.</think>One moment.<tool_call>"
        '{"name": "tide", "arguments": {"port": "Brest", "days": 2}}</tool_call><|im_end|>\n'
        "<|im_start|>tool\nhigh<|im_end|>\n<|im_start|>user\nSo?<|im_end|>\n"
        "<|im_start|>assistant\nWell"
    )
    follow_up = create(server, messages=messages, max_tokens=1)
    assert prompt_tokens(follow_up) == server.post("/tokenize", prompt=prompt)["count"]


def test_a_named_tool_fits_its_schema(server):
    [call] = create(server, tools=TOOLS, tool_choice={"type": "tool", "name": "tide"}).content
    jsonschema.validate(call.input, TIDE_SCHEMA)


def test_errors_have_anthropics_shape(server):
    image = {"type": "image", "source": {"type": "url", "url": "http://example.invalid/a.png"}}
    with pytest.raises(anthropic.BadRequestError, match="takes no images") as refusal:
        create(server, messages=[{"role": "user", "content": [image]}])
    assert anthropic.types.ErrorResponse(**refusal.value.body).error.type == "invalid_request_error"
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        server.anthropic.messages.count_tokens(model="other", messages=USER)
    assert server.http.post("/v1/messages", json={"messages": USER}).json() == {
        "type": "error",
        "error": {"type": "invalid_request_error", "message": "max_tokens is required."},
    }
