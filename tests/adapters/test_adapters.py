"""Adapters that `peft` wrote, against transformers on their merged models."""

import contextlib
import os
import signal

import pytest
import torch

from northbridge import LoRARequest
from tests.support import workers
from tests.support.adapters import logprobs_of, write_adapter
from tests.support.direct import plan_for
from tests.support.formats import WRITERS
from tests.support.simulated import gather
from tests.support.threads import engine_on_threads
from tests.support.tiny import random_tokens, reference_model, tiny_model

PROMPT = random_tokens(21)
SETTINGS = {
    "plain": {"r": 8, "lora_alpha": 16},
    "by_module": {
        "rank_pattern": {"q_proj": 2, r"layers\.1\.mlp\.down_proj": 7},
        "alpha_pattern": {r"layers\.0\.self_attn\.v_proj": 20, "v_proj": 3},
    },
    "stabilized": {"r": 5, "use_rslora": True, "target_modules": ["k_proj", "up_proj"]},
    "last_layer": {"r": 1, "target_modules": ["o_proj", "gate_proj"], "layers_to_transform": [1]},
}


def adapters_for(base, folder, settings):
    """Each one's path and merged model, by name. The base is under None."""
    written = {None: (None, reference_model(base))}
    for seed, (name, own) in enumerate(settings.items()):
        written[name] = write_adapter(base, folder / name, seed=seed, **own)
    return written


def start_all(engine, written, tokens):
    requests = []
    for name, (path, _) in written.items():
        adapter = engine.adapters.for_request(name and LoRARequest(name, 1, str(path)))
        requests += engine.prepare([PROMPT], workers.greedy(tokens, logprobs=0), adapter=adapter)
    return engine.start(requests)


def assert_like_merged(stream, written, seconds=60):
    deltas = gather(stream, seconds)
    for delta, (name, (_, merged)) in zip(deltas, written.items(), strict=True):
        assert delta.finish_reason == "length", delta.stop_reason
        ours = torch.tensor([score.logprob for score in delta.logprobs])
        theirs = logprobs_of(merged, PROMPT + delta.token_ids)[len(PROMPT) - 1 :]
        assert (ours - theirs).abs().max() < workers.TOLERANCE, name
        if name:
            base = logprobs_of(written[None][1], PROMPT + delta.token_ids)[len(PROMPT) - 1 :]
            assert (ours - base).abs().max() > 10 * workers.TOLERANCE, name
    return deltas


def test_one_batch_mixes_adapters_on_three_ranks_in_captured_steps_and_after_a_kill(tmp_path):
    base = tiny_model("llama", tmp_path / "base")
    written = adapters_for(base, tmp_path, SETTINGS)
    with workers.start(base, device="cpu", tensor_parallel_size=3, enable_lora=True) as llm:
        engine = llm.engine
        assert engine.plan.capture
        assert {name for kind, _, name in engine.plan.specs() if kind == "adapter"} == {"cpu"}
        workers.assert_holds_what_was_planned(llm)

        deltas = assert_like_merged(start_all(engine, written, 12), written)
        assert [delta.cached_tokens for delta in deltas] == [0] * len(written)
        # Any two that ran one after the other would have taken more steps.
        assert sum(engine.stats().iteration_tokens_total.counts) < 2 * 12

        stream = start_all(engine, written, 200)
        workers.wait_for(lambda: stream.first_token_at)
        os.kill(workers.worker_pids(llm)[1], signal.SIGKILL)
        deltas = assert_like_merged(stream, written)
        assert [delta.cached_tokens for delta in deltas] == [16] * len(written)
        workers.wait_for(lambda: engine.stats().restarts == 1)


@pytest.mark.parametrize("device", ["reference", "cpu"])
def test_more_adapters_than_slots_take_turns(tmp_path, device):
    base = tiny_model("qwen2", tmp_path / "base")
    written = adapters_for(base, tmp_path, SETTINGS)
    settings = {"enable_lora": True, "max_loras": 2, "max_num_batched_tokens": 16}
    plan = plan_for(base, device=device, **settings)
    with contextlib.closing(engine_on_threads(plan)) as engine:
        for _ in range(2):
            assert_like_merged(start_all(engine, written, 8), written)


@pytest.mark.parametrize("format", ["w4a16-asymmetric", "w8a16", "nvfp4-fused", "gptq-act-order"])
def test_an_adapter_runs_on_quantized_weights(tmp_path, format):
    projections = ["q_proj", "v_proj", "qkv_proj", "o_proj"]
    dense_twin = WRITERS[format](tmp_path / "base")
    written = adapters_for(dense_twin, tmp_path, {"tuned": {"target_modules": projections}})
    settings = {"dtype": "float32", "tensor_parallel_size": 2, "enable_lora": True}
    plan = plan_for(tmp_path / "base", device="cpu", **settings)
    with contextlib.closing(engine_on_threads(plan)) as engine:
        assert_like_merged(start_all(engine, written, 4), written)


@pytest.mark.vendors
@pytest.mark.parametrize(
    "settings",
    [
        {"pipeline_parallel_size": 2},
        {"device": "graph"},
        {"device": "auto", "hardware": "h100-80gb", "emulate": True},
        {"device": "auto", "hardware": "arc-a770", "emulate": True},
    ],
    ids=["stages", "buckets", "h100", "a770"],
)
def test_adapters_run_on_stages_buckets_and_emulated_cards(tmp_path, settings):
    base = tiny_model("llama", tmp_path / "base")
    written = adapters_for(base, tmp_path, {"plain": SETTINGS["plain"]})
    with (
        workers.plugin("tests.support.graph_compiler"),
        workers.start(base, enable_lora=True, max_model_len=32, **settings) as llm,
    ):
        assert_like_merged(start_all(llm.engine, written, 3), written, seconds=600)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(
    "family, modules",
    [
        ("phi3", "all-linear"),
        ("gpt2", "all-linear"),
        ("glm4", "all-linear"),
        ("gemma3", "all-linear"),
        ("qwen3_5", "all-linear"),
        ("qwen3_next", ["in_proj_qkvz", "in_proj_ba", "out_proj", "q_proj"]),
        ("qwen3_moe", ["q_proj", "v_proj"]),
        ("deepseek_v3", ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"]),
    ],
)
def test_fused_and_transposed_projections_take_adapters_on_three_ranks(tmp_path, family, modules):
    base = tiny_model(family, tmp_path / "base")
    written = adapters_for(base, tmp_path, {"tuned": {"target_modules": modules}})
    plan = plan_for(base, tensor_parallel_size=3, enable_lora=True)
    with contextlib.closing(engine_on_threads(plan)) as engine:
        assert_like_merged(start_all(engine, written, 4), written)
