"""Random conversations, and what must hold for them on any chat template."""

import base64
import io
import itertools
import json
import random
from itertools import pairwise
from types import SimpleNamespace

from northbridge.chat.conversation import Conversation, function_tool
from northbridge.chat.notations.writing import write_calls
from northbridge.chat.output import whole_message

TIDE = {
    "type": "object",
    "properties": {
        "port": {"type": "string", "description": "Where it is measured."},
        "days": {"type": "integer"},
        "exact": {"type": "boolean"},
        "unit": {"$ref": "#/$defs/unit"},
        "description": {"anyOf": [{"type": "string"}, {"type": "null"}], "description": "A note."},
        "hours": {"type": "array", "items": {"type": "number"}},
        "place": {
            "type": "object",
            "properties": {"coast": {"type": "string", "description": "Its shore."}},
        },
    },
    "required": ["port"],
    "$defs": {"unit": {"type": "string", "enum": ["metres", "fathoms"]}},
}
TOOLS = [function_tool("tide", "The height of the water.", TIDE), function_tool("moon", None, None)]
TOOL_TEXTS = [
    "The height of the water.",
    "Where it is measured.",
    "A note.",
    "Its shore.",
    "fathoms",
]
AWKWARD = ["</think>", "<|channel|>final<|message|>", "<tool_response>", "{{ x }}", '"', "\n", "é"]


def random_history(rng):
    """Any order of messages that one of the APIs lets through, and the words that are in it."""
    words, messages = [], []
    ids = (f"call_{n}" for n in itertools.count())

    def text():
        words.extend([f"w{len(words)}a", f"w{len(words)}b"])
        middle = rng.choice(AWKWARD) if rng.random() < 0.15 else ""
        return f"{words[-2]} {middle} {words[-1]}"

    def call():
        name, port = "tide", text()
        arguments = json.dumps({"port": port})
        if rng.random() < 0.2:
            arguments = arguments[:-2]  # It was cut off.
        return {"id": next(ids), "function": {"name": name, "arguments": arguments}}

    for _ in range(rng.choice([0, 1, 1, 2, 3])):
        messages.append({"role": rng.choice(["system", "developer"]), "content": text()})
    kinds = ["user", "user", "assistant", "calls", "calls", "calls", "system", "empty", "stray"]
    for kind in [
        rng.choice(["user", "user", "user", *kinds]),
        *rng.choices(kinds, k=rng.randint(0, 6)),
    ]:
        if kind == "empty":
            messages.append({"role": "assistant", "content": rng.choice(["", None])})
        elif kind == "stray":
            messages.append({"role": "tool", "tool_call_id": next(ids), "content": text()})
        elif kind != "calls":
            messages.append({"role": kind, "content": text()})
        else:
            said = text() if rng.random() < 0.5 else None
            calls = [call() for _ in range(rng.randint(1, 3))]
            thought = rng.choice([None, "Hm."])
            messages.append(
                {"role": "assistant", "content": said, "reasoning": thought, "tool_calls": calls}
            )
            answered = len(calls) - (rng.random() < 0.1)
            for each in rng.sample(calls, answered):
                messages.append({"role": "tool", "tool_call_id": each["id"], "content": text()})
    return messages, words


def check_histories(model, count, seed=0):
    rng = random.Random(seed)
    for _ in range(count):
        messages, words = random_history(rng)
        tools = TOOLS if rng.random() < 0.7 else ()
        prompt = model.render(Conversation(messages=messages, tools=tools))
        lost = [word for word in [*words, *(TOOL_TEXTS if tools else ())] if word not in prompt]
        assert not lost and "zq" not in prompt, (lost, messages, prompt)


def image_bytes(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def any_images(mark):
    """For a ChatModel with no engine."""
    return SimpleNamespace(mark=mark, check_count=lambda count, field: None)


def check_image_histories(model, mark, count, seed=0):
    """Each image is named for the word before it, which shows whether their order is right."""
    rng = random.Random(seed)
    for _ in range(count):
        messages, words = random_history(rng)
        names = []
        for message in messages:
            if message["content"] and rng.random() < 0.5:
                first, _, rest = message["content"].partition(" ")
                parts = [{"type": "text", "text": first}, {"type": "image", "url": first}]
                message["content"] = [*parts, {"type": "text", "text": rest}]
                names.append(first)
        tools = TOOLS if rng.random() < 0.7 else ()
        written = model.write(Conversation(messages=messages, tools=tools))
        prompt = written.text
        assert all(word in prompt for word in words) and "zq" not in prompt, (messages, prompt)
        assert prompt.count(mark) == len(names), (messages, prompt)
        assert [image.source for image in written.images] == sorted(names, key=prompt.index)


def random_arguments(rng):
    texts = [
        "Brest",
        "12",
        "true",
        "a b",
        "line\nbreak",
        'say "hi"',
        "it's",
        "<b>é🌊</b>",
        "{x: [1]}",
    ]
    optional = {
        "days": rng.randint(-3, 30),
        "exact": rng.random() < 0.5,
        "unit": "metres",
        "description": rng.choice(["high", None]),
        "hours": [1, 2.5],
        "place": {"coast": rng.choice(texts)},
    }
    return {
        "port": rng.choice(texts),
        **dict(rng.sample(list(optional.items()), rng.randint(0, 4))),
    }


def cut(text, rng):
    ends = sorted(rng.choices(range(len(text) + 1), k=rng.randint(1, len(text) + 1)))
    return [text[a:b] for a, b in pairwise([0, *ends, len(text)])]


def read(parser, chunks):
    """(reasoning, text, [(name, arguments as text)])"""
    *early, last = [chunks] if isinstance(chunks, str) else chunks
    pieces = [piece for chunk in early for piece in parser.feed(chunk)]
    return whole_message(pieces + parser.feed(last, last=True))


def check_reading_back(model, count, seed=0):
    """The model's parser reads the calls in its prompts, however the text is cut."""
    rng = random.Random(seed)
    user = {"role": "user", "content": "Hello."}
    asking = Conversation(messages=[user], tools=TOOLS)
    form = model.answer_form(asking, "")
    for _ in range(count):
        calls = [("tide", random_arguments(rng)), ("moon", {})][: rng.randint(1, 2)]
        made = [
            {"id": f"c{i}", "function": {"name": n, "arguments": a}}
            for i, (n, a) in enumerate(calls)
        ]
        results = [{"role": "tool", "tool_call_id": c["id"], "content": "RESULT"} for c in made]
        messages = [user, {"role": "assistant", "tool_calls": made}, *results]
        prompt = model.render(Conversation(messages=messages, tools=TOOLS))
        # A template that takes one call a turn has a result between the two.
        turns = prompt.rpartition("Hello.")[2].split("RESULT")[:-1]
        found = []
        for turn in turns:
            if model.form.bare:
                start = write_calls(model.form, [{"name": "tide", "arguments": {}}])[:2]
                turn = turn[turn.find(start) :] if start in turn else ""
            whole = read(form.new_parser(), turn)
            assert read(form.new_parser(), cut(turn, rng)) == whole, turn
            found += [(name, json.loads(arguments)) for name, arguments in whole[2]]
        assert found == calls, (found, calls, turns)
