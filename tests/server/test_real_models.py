"""Real models through real clients."""

import json
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import torch
import transformers
from PIL import Image, ImageDraw

from tests.support.histories import data_url, image_bytes
from tests.support.serving import Served

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SEEING = "HuggingFaceTB/SmolVLM-256M-Instruct"

WEATHER = {
    "type": "function",
    "function": {
        "name": "get_current_weather",
        "description": "Get the current weather in a city",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string", "description": "The name of the city"}},
            "required": ["city"],
        },
    },
}


def test_granite_calls_a_tool_and_uses_its_result(tmp_path):
    with Served(tmp_path / "log", GRANITE, "--max-model-len", 1024) as served:
        create = served.ready().openai.chat.completions.create
        assert "Tool-call parser: granite." in served.output
        messages = [{"role": "user", "content": "What is the weather in Boston right now?"}]
        fields = {"model": GRANITE, "tools": [WEATHER], "temperature": 0, "max_tokens": 60}
        [choice] = create(messages=messages, **fields).choices
        assert choice.finish_reason == "tool_calls", choice.message.content
        [call] = choice.message.tool_calls
        assert call.function.name == "get_current_weather"
        assert json.loads(call.function.arguments) == {"city": "Boston"}

        result = json.dumps({"temperature_celsius": 17, "sky": "cloudy"})
        messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": result}]
        chunks = [chunk.choices[0] for chunk in create(messages=messages, **fields, stream=True)]
        answer = "".join(chunk.delta.content or "" for chunk in chunks)
        assert "17" in answer and chunks[-1].finish_reason != "tool_calls", answer


def drawing(shape, colour):
    image = Image.new("RGB", (480, 480), "white")
    getattr(ImageDraw.Draw(image), shape)((90, 90, 390, 390), fill=colour)
    return image


@pytest.mark.parametrize(
    "settings",
    [{"do_image_splitting": False}, pytest.param({}, marks=pytest.mark.vendors)],
    ids=["one tile", "17 tiles"],
)
def test_smolvlm_sees_what_transformers_sees(tmp_path, settings):
    images = {"red": drawing("ellipse", "red"), "blue": drawing("rectangle", "blue")}
    question = {"type": "text", "text": "What colour is the shape?"}
    flags = ["--dtype", "float32", "--max-model-len", 2048]
    flags += ["--mm-processor-kwargs", json.dumps(settings)]
    fields = {"model": SEEING, "temperature": 0, "max_tokens": 8, "logprobs": True}
    fields |= {"top_logprobs": 5, "extra_body": {"return_token_ids": True}}
    fields["extra_body"]["return_tokens_as_token_ids"] = True
    replies = {}
    with Served(tmp_path / "log", SEEING, *flags) as served:
        create = served.ready().openai.chat.completions.create
        for colour, image in images.items():
            part = {"type": "image_url", "image_url": {"url": data_url(image_bytes(image))}}
            messages = [{"role": "user", "content": [part, question]}]
            replies[colour] = create(messages=messages, **fields)

    processor = transformers.AutoProcessor.from_pretrained(SEEING, **settings)
    model = transformers.AutoModelForImageTextToText.from_pretrained(SEEING, dtype=torch.float32)
    messages = [{"role": "user", "content": [{"type": "image"}, question]}]
    prompt = processor.apply_chat_template(messages, add_generation_prompt=True)
    for colour, reply in replies.items():
        [choice] = reply.choices
        assert [name for name in images if name in choice.message.content.lower()] == [colour]
        inputs = processor(text=prompt, images=[images[colour]], return_tensors="pt")
        assert reply.prompt_token_ids == inputs["input_ids"][0].tolist()
        ids = torch.tensor([reply.prompt_token_ids + choice.token_ids[:-1]])
        pixels = {name: inputs[name] for name in ("pixel_values", "pixel_attention_mask")}
        with torch.no_grad():
            rows = model(ids, **pixels).logits[0, -len(choice.token_ids) :].log_softmax(-1)
        errors = []
        for row, token in zip(rows, choice.logprobs.content, strict=True):
            for top in token.top_logprobs:
                errors.append(abs(top.logprob - row[int(top.token.removeprefix("token_id:"))]))
        print(f"{choice.message.content!r} is within {max(errors):.5f}")
        assert max(errors) < 0.01


QUESTIONS = [
    ("The capital of France is", ["Paris", "Rome", "Madrid"]),
    ("Water freezes into", ["ice", "steam", "sand"]),
    ("The opposite of hot is", ["cold", "warm", "loud"]),
    ("Bees make", ["honey", "milk", "a great deal of paper"]),
    ("Seven times eight is", ["56", "54", "64"]),
    ("The largest planet is", ["Jupiter", "Mars", "the Earth"]),
    ("The capital of Australia is", ["Canberra", "Sydney", "Melbourne"]),
    ("A café serves", ["crème brûlée", "coffee beans", "tyres"]),
    ("The number of legs on a spider is", ["eight", "six", "four"]),
    ("High tide is caused by the", ["moon", "wind", "rain"]),
]
TASKS = {
    "choices": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    },
    "answers": {
        "output_type": "generate_until",
        "doc_to_target": " {{choices[0]}}",
        "generation_kwargs": {"until": [".", ",", "\n"], "max_gen_toks": 6, "do_sample": False},
        "metric_list": [{"metric": "exact_match"}],
    },
}


@pytest.fixture
def lm_eval_python(tmp_path):
    """$NORTHBRIDGE_LM_EVAL_PYTHON, or a throwaway environment that borrows this one's torch."""
    if given := os.environ.get("NORTHBRIDGE_LM_EVAL_PYTHON"):
        return given
    home = tmp_path / "environment"
    subprocess.run([sys.executable, "-m", "venv", home], check=True)
    [packages] = home.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    python = home / "bin" / "python"
    install = [python, "-m", "pip", "install", "-q", "lm-eval[api]", "accelerate", "transformers"]
    subprocess.run(install, check=True)
    return python


@pytest.mark.vendors
@pytest.mark.timeout(1800)
def test_lm_eval_scores_us_as_it_scores_transformers(lm_eval_python, tmp_path):
    rows = [json.dumps({"text": text, "choices": choices}) for text, choices in QUESTIONS]
    data = tmp_path / "questions.jsonl"
    data.write_text("\n".join(rows))
    tasks = tmp_path / "tasks"
    tasks.mkdir()
    for name, task in TASKS.items():
        source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}}
        common = {"task": name, "test_split": "test", "doc_to_text": "text"}
        (tasks / f"{name}.yaml").write_text(json.dumps(source | common | task))

    def evaluate(backend, arguments):
        out = tmp_path / backend
        command = [lm_eval_python, "-m", "lm_eval", "--model", backend, "--model_args", arguments]
        command += ["--tasks", ",".join(TASKS), "--include_path", tasks, "--device", "cpu"]
        command += ["--batch_size", "4", "--log_samples", "--output_path", out]
        cache = {"HF_DATASETS_CACHE": str(tmp_path / "cache")}
        subprocess.run(command, check=True, env=os.environ | cache)

        def read(pattern):
            return Path.read_text(next(out.glob(f"**/{pattern}")))

        def responses(task):
            lines = read(f"samples_{task}_*").splitlines()
            return [response for line in lines for [response] in json.loads(line)["resps"]]

        return json.loads(read("results_*"))["results"], responses("choices"), responses("answers")

    with Served(tmp_path / "log", SMALL, "--dtype", "float32", "--max-model-len", 512) as served:
        address = f"{served.ready().url}/v1/completions"
        ours = evaluate("local-completions", f"model={SMALL},base_url={address},max_length=512")
    theirs = evaluate("hf", f"pretrained={SMALL},dtype=float32")

    assert ours[0] == theirs[0]
    assert [greedy for _, greedy in ours[1]] == [greedy for _, greedy in theirs[1]]
    errors = [abs(float(a) - float(b)) for (a, _), (b, _) in zip(ours[1], theirs[1], strict=True)]
    print(f"{ours[0]}\nLargest difference in log-likelihood: {max(errors):.1e}")
    assert len(errors) == 3 * len(QUESTIONS) and max(errors) < 2e-3
    assert ours[2] == theirs[2]
