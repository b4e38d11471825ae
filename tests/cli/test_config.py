import dataclasses
import os
import pickle
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from northbridge.config import EngineConfig, vllm
from northbridge.config.options import flag
from northbridge.errors import Refusal

FIELDS = [field.name for field in dataclasses.fields(EngineConfig)]


def problems(**kwargs):
    with pytest.raises(Refusal) as refusal:
        EngineConfig.from_kwargs(**{"model": "m", **kwargs})
    return refusal.value.problems


@pytest.mark.parametrize(
    ("name", "loose", "value"),
    [
        ("dtype", "half", "float16"),
        ("dtype", "float", "float32"),
        ("dtype", "BFloat16", "bfloat16"),
        ("max_model_len", "32k", 32_000),
        ("max_model_len", "32K", 32_768),
        ("max_model_len", "32.3k", 32_300),
        ("max_model_len", 4096.0, 4096),
        ("max_model_len", "auto", None),
        ("max_model_len", -1, None),
        ("kv_cache_memory_bytes", "2G", 2 * 2**30),
        ("gpu_memory_utilization", "0.90", 0.9),
        ("gpu_memory_utilization", None, 0.9),
        ("hf_overrides", '{"a": {"b": 1}}', {"a": {"b": 1}}),
        ("enforce_eager", "false", False),
        ("quantization", "None", None),
        ("moe_backend", "auto", None),
        ("model", Path("/models/a b"), "/models/a b"),
        ("exclude_backends", ["a,b", "c"], ("a", "b", "c")),
        ("distributed_executor_backend", "uni", "mp"),
    ],
)
def test_loose_values(name, loose, value):
    assert getattr(EngineConfig.from_kwargs(**{"model": "m", name: loose}), name) == value


def test_torch_dtypes_are_understood():
    import torch

    assert EngineConfig.from_kwargs(model="m", dtype=torch.half).dtype == "float16"


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("gpu_memory_utilization", 90, "at most 1"),
        ("gpu_memory_utilization", "0,9", "such as 0.9"),
        ("gpu_memory_utilization", "nan", "a number"),
        ("tensor_parallel_size", 0, "at least 1"),
        ("tensor_parallel_size", 1.5, "whole number"),
        ("tensor_parallel_size", True, "whole number"),
        ("dtype", "bflot16", "Did you mean bfloat16?"),
        ("hf_overrides", "{'a': 1}", "JSON object"),
        ("trust_remote_code", "maybe", "true or false"),
        ("step_timeout", 0, "above 0"),
    ],
)
def test_a_bad_value_names_its_flag(name, value, words):
    (problem,) = problems(**{name: value})
    assert flag(name) in problem and words in problem


def test_the_plain_constructor_checks_too():
    with pytest.raises(Refusal, match="--pipeline-parallel-size must be at least 1"):
        EngineConfig(model="m", pipeline_parallel_size=0)


@pytest.mark.parametrize(
    ("kwargs", "named"),
    [
        ({"default_mm_loras": {"image": "x"}}, "LoRA"),
        ({"lora_dtype": "float16"}, "LoRA"),
        ({"speculative_model": "small"}, "set up by --speculative-config"),
        ({"task": "embed", "runner": "generate"}, "contradicts"),
        ({"limit_mm_per_prompt": {"images": 1}}, "takes image, video and audio"),
        ({"task": "reward"}, "embeds or scores"),
        ({"enable_prompt_embeds": True}, "prompts are text"),
        ({"enable_eplb": True}, "experts are never moved"),
        ({"data_parallel_rank": 2}, "one server runs all the replicas"),
        ({"logprobs_mode": "processed_logprobs"}, "would change"),
        ({"tokenizer_revision": "v2"}, "one commit"),
        ({"kv_cache_dtype": "float16", "dtype": "float32"}, "must be one of"),
    ],
)
def test_unsupported_features_are_refused_by_name(kwargs, named):
    (problem,) = problems(**kwargs)
    assert named in problem and flag(next(iter(kwargs))) in problem


@pytest.mark.parametrize(
    "given, name, value",
    [
        ({"task": "embed"}, "runner", "pooling"),
        ({"convert": "embed"}, "runner", "pooling"),
        ({"limit_mm_per_prompt": "image=4,video=0"}, "image_limit", 4),
        ({"limit_mm_per_prompt": '{"image": {"count": 2, "width": 9}}'}, "image_limit", 2),
        ({"limit_mm_per_prompt": {"audio": 1}}, "image_limit", 32),
        ({"limit_mm_per_prompt": {"image": 4}, "language_model_only": True}, "image_limit", 0),
    ],
)
def test_vllms_spellings_for_pooling_and_images(given, name, value):
    assert getattr(EngineConfig.from_kwargs(model="m", **given), name) == value


def test_all_meaningless_settings_share_one_notice(caplog):
    harmless = {
        "max_loras": 2,
        "swap_space": 4,
        "nnodes": 1,
        "enable_eplb": False,
        "task": "generate",
    }
    harmless |= {"attention_backend": "FLASH_ATTN", "kv_cache_dtype": "bfloat16"}
    assert EngineConfig.from_kwargs(model="m", **harmless) == EngineConfig(model="m")
    (notice,) = caplog.messages
    assert all(name.replace("_", "-") in notice for name in harmless)


def test_every_problem_is_listed_at_once():
    found = problems(model="", enable_eplb=True, max_modle_len=8, dtype="int3")
    assert len(found) == 4
    assert "--max-modle-len is not a known setting. Did you mean --max-model-len?" in found


def test_older_spellings():
    config = EngineConfig.from_kwargs(
        model="m", rope_scaling='{"factor": 4}', hf_overrides={"a": 1}, worker_use_ray=True
    )
    assert config.hf_overrides == {"a": 1, "rope_scaling": {"factor": 4}}
    assert config.distributed_executor_backend == "ray"


def test_a_token_stays_out_of_the_config(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "older")
    config = EngineConfig.from_kwargs(model="m", hf_token="hf_example")
    assert os.environ["HF_TOKEN"] == "hf_example"
    assert b"hf_example" not in pickle.dumps(config)


def test_no_name_is_in_two_classes():
    names = [name for each in (*vllm.IGNORED, *vllm.REFUSED) for name in each.names] + FIELDS
    assert len(names) == len(set(names))
    assert all(vllm.category_of(name) in vllm.REFUSED for name in vllm.HARMLESS)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from([*FIELDS, *(name for name in vllm.NAMES if name != "hf_token")]),
    st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
        lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner),
        max_leaves=3,
    ),
)
def test_any_value_gives_a_stable_config_or_a_refusal(name, value):
    try:
        config = EngineConfig.from_kwargs(**{"model": "m", name: value})
    except Refusal as refusal:
        own_name = name.replace("device_memory", "gpu_memory").replace("override_pooler", "pooler")
        assert flag(own_name) in str(refusal) or name == "model"
    else:
        assert repr(EngineConfig.from_kwargs(**vars(config))) == repr(config)
