"""Images in a conversation, on small templates that each have a real one's quirk."""

import json

import pytest

from northbridge.chat.conversation import Conversation
from northbridge.chat.model import ChatModel
from northbridge.checkpoint.source import resolve
from northbridge.config import EngineConfig
from northbridge.engine.text.loading import load_tokenizer
from northbridge.errors import RequestError
from tests.support.histories import any_images, check_image_histories
from tests.support.tiny import tiny_model

MARK = "<img>"
PARTS = (
    "{% for part in m.content %}"
    "{% if part.type == 'image' and SHOWN %}(<img>){% else %}{{ part.text }}|{% endif %}"
    "{% endfor %}"
)
EITHER = "{% if m.content is string %}{{ m.content }}{% else %}" + PARTS + "{% endif %}"


def template(content, shown="true", messages="messages"):
    calls = "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>"
    turn = "[{{ m.role }}]" + content.replace("SHOWN", shown) + calls + "{% endfor %}"
    return "{% for m in " + messages + " %}" + turn + "{% endfor %}"


TEMPLATES = {
    "plain": template(EITHER),
    "only parts": template(PARTS),
    "only strings": template("{{ m.content }}"),
    "only a user's images": template(EITHER, "m.role == 'user'"),
    "only the first message's images": template(EITHER, "m == messages[0]"),
    "the first message last": template(EITHER, messages="messages[1:] + messages[:1]"),
}


def text(words):
    return {"type": "text", "text": words}


def image(name):
    return {"type": "image_url", "image_url": {"url": name}}


def write(tokenizer, source, *messages):
    model = ChatModel(tokenizer, source, images=any_images(MARK))
    return model.write(Conversation(messages=messages))


def with_results(*contents):
    calls = [{"id": str(n), "function": {"name": "look"}} for n in range(len(contents))]
    results = [
        {"role": "tool", "tool_call_id": str(n), "content": content}
        for n, content in enumerate(contents)
    ]
    return [{"role": "user", "content": "Hi"}, {"role": "assistant", "tool_calls": calls}, *results]


@pytest.mark.parametrize("name", TEMPLATES)
def test_every_image_reaches_the_prompt_in_its_order(tokenizer, name):
    model = ChatModel(tokenizer, TEMPLATES[name], images=any_images(MARK))
    check_image_histories(model, MARK, 40)


@pytest.mark.parametrize(
    ("name", "prompt"),
    [
        ("plain", "[user]a|b|(<img>)(<img>)c|"),
        ("only parts", "[user]a|b|(<img>)(<img>)c|"),
        ("only strings", "[user]a\nb<img><img>c"),
    ],
)
def test_the_template_gets_the_parts_as_they_were_given(tokenizer, name, prompt):
    parts = [text("a"), text("b"), image("1"), image("2"), text("c")]
    assert write(tokenizer, TEMPLATES[name], {"role": "user", "content": parts}).text == prompt


def test_an_image_that_the_template_would_drop_is_written_as_it_writes_a_users(tokenizer):
    messages = with_results([text("Seen: "), image("1")])
    written = write(tokenizer, TEMPLATES["only a user's images"], *messages)
    assert written.text.endswith("[tool]Seen: |(<img>)")


def test_images_follow_results_that_are_put_in_their_calls_order(tokenizer):
    *asking, first, second = with_results([image("1")], [image("2")])
    written = write(tokenizer, TEMPLATES["plain"], *asking, second, first)
    assert [part.source for part in written.images] == ["1", "2"]
    assert written.images[0].field == "messages[3].content[0]"


def test_an_image_that_cannot_be_shown_is_refused(tokenizer):
    messages = [{"role": "user", "content": [image("1")]}]
    with pytest.raises(RequestError, match=r"messages\[0\].content\[0\] is left out"):
        write(tokenizer, "{{ messages | length }}", *messages)


@pytest.mark.parametrize("kind", ["input_audio", "video_url", "file"])
def test_other_media_are_refused_by_name_but_are_a_note_in_a_result(tokenizer, kind):
    with pytest.raises(RequestError, match=f"type '{kind}'.* no audio, video or files"):
        write(tokenizer, TEMPLATES["plain"], {"role": "user", "content": [{"type": kind}]})
    written = write(tokenizer, TEMPLATES["plain"], *with_results([{"type": kind}]))
    assert written.text.endswith("was left out here: this model reads only text and images.]")


def test_the_processors_template_writes_only_conversations_with_images(tmp_path):
    folder = tiny_model("llama", tmp_path)
    processors = "Seen: " + (folder / "chat_template.jinja").read_text()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": processors}))
    config = EngineConfig(model=str(folder))
    model = ChatModel(load_tokenizer(resolve(config), config).hf, images=any_images(MARK))

    def prompt(content):
        return model.render(Conversation(messages=[{"role": "user", "content": content}]))

    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    assert prompt("Hello").startswith("<|im_start|>user")
    assert prompt([image]).startswith(f"Seen: <|im_start|>user\n{MARK}")
