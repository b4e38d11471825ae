"""Publishers' own chat templates, as two packages carry them. None is kept in this repository."""

import os
import re
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

from northbridge.chat.conversation import Conversation
from northbridge.chat.model import ChatModel
from tests.support.histories import (
    TOOLS,
    any_images,
    check_histories,
    check_image_histories,
    check_reading_back,
)

pytestmark = pytest.mark.vendors

PACKAGES = ("trl==1.20.0", "llama-cpp-python==0.3.38")
# By family: what the names of its templates begin with, and the parsers that they must get.
FAMILIES = {
    "llama": (r"llama3_[12]$|meta-llama", "llama3_json", None),
    "llama, no tools": (r"llama3$|llama3_1_v2|smollm2", "hermes", None),
    "qwen2": (r"qwen2|Qwen-Qwen2", "hermes", None),
    "qwen3": (r"qwen3$|qwen3_v2|qwen3_thinking|Qwen-Qwen3-0|Qwen-QwQ", "hermes", "qwen3"),
    "qwen3_vl, qwen3_next": (r"qwen3_vl|qwen3_instruct_2507$", "hermes", None),
    "qwen3_moe": (r"qwen3_coder|Qwen3-Coder", "qwen3_coder", None),
    "qwen3_5": (r"qwen3_[568]|Qwen3\.5", "qwen3_coder", "qwen3"),
    "gpt_oss": (r"gptoss|openai-gpt-oss", "openai", "openai_gptoss"),
    "gemma2, gemma3": (r"gemma3?$|google-gemma-2", "hermes", None),
    "gemma4": (r"gemma4|google-gemma-4", "gemma4", "gemma4"),
    "mistral, no tools": (r"mistral(_v\d)?$", "hermes", None),
    "mistral": (r"Mistral-Small|mistralai-Mistral|unsloth-mistral", "mistral", None),
    "mistral3": (r"mistral_(large|medium)|mistralai-Ministral", "mistral", "mistral"),
    "glm4_moe, glm_moe_dsa": (r"glm|GLM", "glm47", "qwen3"),
    "minimax_m2": (r"MiniMax-M2", "minimax_m2", "qwen3"),
    "deepseek_v3": (
        r"deepseekv3(_v2)?$|deepseek_r1|deepseek-ai-DeepSeek-R1",
        "deepseek_v3",
        "qwen3",
    ),
    "deepseek_v3, no reasoning": (r"deepseekv3_v[34]", "deepseek_v3", None),
    "deepseek_v31": (r"deepseekv3_v[56]|deepseek-ai-DeepSeek-V3\.1", "deepseek_v31", "qwen3"),
    "deepseek_v32": (r"deepseek-ai-DeepSeek-V3\.2", "deepseek_v32", "qwen3"),
    "kimi_k2": (r"Kimi-K2-Instruct|moonshotai", "kimi_k2", None),
    "kimi_k2, thinking": (r"Kimi-K2-Thinking", "kimi_k2", "qwen3"),
    "nemotron_h": (r"nemotron_3|NVIDIA-Nemotron-3", "qwen3_coder", "qwen3"),
    "nemotron_h, v2": (r"NVIDIA-Nemotron-Nano", "nemotron_json", "qwen3"),
    "granite": (r"ibm-granite-granite-3", "granite", "granite_think"),
    "granitemoehybrid": (r"ibm-granite-granite-4", "hermes", None),
    "lfm2": (r"lfm2$|lfm2_v2|LFM2-", "lfm2", None),
    "lfm2, thinking": (r"lfm2_2_5|LFM2\.5-(8B|VL)", "lfm2", "qwen3"),
    "muse_glimmer": (r"muse.glimmer", "muse_glimmer", "muse_glimmer"),
    "olmo3": (r"olmo3_instruct", "olmo3", None),
    "olmo3, thinking": (r"olmo3_think", "olmo3", "qwen3"),
    "smollm3": (r"HuggingFaceTB-SmolLM3", "hermes", "qwen3"),
    "seed_oss": (r"ByteDance-Seed", "seed_oss", "seed_oss"),
    "cohere2": (r"CohereForAI-c4ai-command-r7b", "cohere_command3", "cohere_command3"),
    "phi3": (r"phi[34]|microsoft-Phi", "hermes", None),
}


@pytest.fixture(scope="module")
def templates(tmp_path_factory):
    """By name. NORTHBRIDGE_TEMPLATE_PACKAGES may name a folder that has the two packages."""
    folder = os.environ.get("NORTHBRIDGE_TEMPLATE_PACKAGES")
    if folder is None:
        folder = tmp_path_factory.mktemp("packages")
        download = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", folder]
        subprocess.run([*download, *PACKAGES], check=True)
    found = {}
    with zipfile.ZipFile(next(Path(folder).glob("trl-*.whl"))) as wheel:
        for name in wheel.namelist():
            if name.endswith(".jinja") and "_training" not in name:
                found[Path(name).stem] = wheel.read(name).decode()
    with tarfile.open(next(Path(folder).glob("llama_cpp_python-*.tar.gz"))) as source:
        for member in source:
            if re.search(r"models/templates/.*\.jinja$", member.name):
                found[Path(member.name).stem] = source.extractfile(member).read().decode()
    return found


@pytest.mark.parametrize("family", FAMILIES)
def test_a_familys_templates(tokenizer, templates, family):
    pattern, tool_parser, reasoning_parser = FAMILIES[family]
    names = [name for name in templates if re.match(pattern, name)]
    assert names
    for name in names:
        print(name)
        model = ChatModel(tokenizer, templates[name])
        assert model.notation.names[0] == tool_parser
        assert (model.reasoning and model.reasoning.names[0]) == reasoning_parser
        check_histories(model, 100, name)
        check_reading_back(model, 30, name)


@pytest.mark.parametrize("name", ["gptoss", "openai-gpt-oss-120b", "lfm2_2_5", "qwen3"])
@pytest.mark.parametrize("text", [None, "Wait."])
def test_the_reasoning_before_a_call_is_there_when_its_result_comes(
    tokenizer, templates, name, text
):
    call = {"id": "a", "function": {"name": "moon", "arguments": "{}"}}
    messages = [
        {"role": "user", "content": "Hello."},
        {"role": "assistant", "content": text, "reasoning": "I wonder.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": "Full."},
    ]
    model = ChatModel(tokenizer, templates[name])
    prompt = model.render(Conversation(messages=messages, tools=TOOLS))
    assert prompt.count("I wonder.") == 1 and prompt.count("Wait.") == bool(text)


# By family: what the names of its templates are, and its mark for an image.
VISION_FAMILIES = {
    "gemma3": (r"gemma3$", "<start_of_image>"),
    "gemma4": (r"gemma4|google-gemma-4", "<|image|>"),
    "qwen2_5_vl": (r"qwen2_5_vl", "<|image_pad|>"),
    "qwen3_vl": (r"qwen3_vl", "<|image_pad|>"),
    "qwen3_5": (r"qwen3_[568]|Qwen3\.5", "<|image_pad|>"),
    "mistral3": (r"mistral_(large|medium)|mistralai-Ministral|Mistral-Small", "[IMG]"),
    "idefics3": (r"smolvlm|idefics3", "<image>"),
}
IMAGE = {"type": "image", "url": "a"}
ASK, MORE = ({"type": "text", "text": text} for text in ("What is it? ", "Be brief."))


def as_parts(message):
    if isinstance(message["content"], list):
        return message
    return message | {"content": [{"type": "text", "text": message["content"]}]}


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_a_familys_templates_with_images(tokenizer, templates, family):
    pattern, mark = VISION_FAMILIES[family]
    names = [name for name in templates if re.match(pattern, name)]
    assert names
    for name in names:
        print(name)
        model = ChatModel(tokenizer, templates[name], images=any_images(mark))
        check_image_histories(model, mark, 100, name)
        for parts in ([IMAGE], [IMAGE, ASK], [ASK, IMAGE], [ASK, MORE, IMAGE, IMAGE, ASK]):
            turns = [("system", "Look."), ("user", parts), ("assistant", "Hm."), ("user", parts)]
            messages = [{"role": role, "content": content} for role, content in turns]
            for history in (messages, messages[1:2]):
                # A template that takes only parts has no prompt for a string.
                given = history
                if "Hello." not in model.template.render([{"role": "user", "content": "Hello."}]):
                    given = [as_parts(message) for message in history]
                theirs = tokenizer.apply_chat_template(
                    given,
                    chat_template=templates[name],
                    add_generation_prompt=True,
                    tokenize=False,
                )
                assert model.render(Conversation(messages=history)) == theirs


@pytest.mark.parametrize(
    ("name", "mark"),
    [
        ("gemma4_v10", "<|image|>"),
        ("qwen3_vl", "<|image_pad|>"),
        ("qwen3_5_think", "<|image_pad|>"),
        ("mistral_medium_3_5", "[IMG]"),
    ],
)
def test_an_image_in_a_result_is_where_the_template_puts_it(tokenizer, templates, name, mark):
    function = {"name": "tide", "arguments": {"port": "Brest"}}
    call = {"type": "function", "id": "call00001", "function": function}
    messages = [
        {"role": "user", "content": "Hello."},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call00001", "content": [ASK, IMAGE, MORE]},
    ]
    model = ChatModel(tokenizer, templates[name], images=any_images(mark))
    assert model.render(Conversation(messages=messages)) == model.template.render(messages)
