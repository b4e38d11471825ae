"""Every vision family through the engine, against transformers' model and its processor."""

import contextlib
import itertools
import os
import shutil
import signal
from unittest import mock

import pytest
import torch
from huggingface_hub import snapshot_download
from PIL import Image, ImageDraw
from safetensors.torch import load_file, save_file

from northbridge.engine.defaults import Defaults
from northbridge.engine.engine import Engine
from northbridge.engine.progress import gather
from northbridge.engine.scheduling import optional_inputs
from northbridge.engine.text.loading import load_tokenizer
from tests.support import workers
from tests.support.direct import plan_for
from tests.support.threads import ThreadWorkers
from tests.support.tiny import random_tokens
from tests.support.vision import (
    VISION_FAMILIES,
    random_image,
    reference_image_logprobs,
    reference_inputs,
)

IMAGES = [random_image(61, 23), random_image(40, 90), random_image(9, 9)]
SCORED = workers.greedy(4, logprobs=0, prompt_logprobs=0)
PLAIN = workers.greedy(4, logprobs=0)


def text_for(family):
    mark = VISION_FAMILIES[family].mark
    return f"Hello there!{mark} and the river{mark}{mark} where a bridge crosses in the north."


def small_steps(family):
    """Steps cut every image that may be cut, and hold only one of those that may not."""
    tokens = {"gemma3": 19, "gemma4": 72, "gemma4_moe": 72, "gemma4_unified": 72}.get(family, 13)
    return {"max_num_batched_tokens": tokens, "max_num_seqs": 3, "block_size": 4}


def start(engine, text, images, params):
    prompt = engine.images.prompt(text, images, len(images))
    return prompt, engine.start(engine.prepare([prompt], params))


def finish(stream):
    return gather(stream, 1, use_tqdm=False)[0]


def error(folder, text, images, prompt, delta, **options):
    """The largest difference from transformers among the log-probabilities that the delta has."""
    assert delta.finish_reason == "length", delta.stop_reason
    inputs = reference_inputs(folder, text, images, **options)
    assert list(prompt.ids) == inputs["input_ids"][0].tolist()
    tokens = [*prompt.ids, *delta.token_ids]
    theirs = reference_image_logprobs(folder, inputs, delta.token_ids)
    theirs = theirs[range(len(tokens) - 1), tokens[1:]]
    ours = [score.logprob for score in [*(delta.prompt_logprobs or ())[1:], *delta.logprobs]]
    return float((torch.tensor(ours) - theirs[-len(ours) :]).abs().max())


def check(engine, folder, text, images, params=SCORED, **options):
    prompt, stream = start(engine, text, images, params)
    delta = finish(stream)
    assert error(folder, text, images, prompt, delta, **options) < workers.TOLERANCE
    return prompt, delta


def on_threads(folder, **flags):
    plan = plan_for(folder, **{"dtype": "float32"} | flags)
    assert plan.images, plan.why_no_images
    tokenizer = load_tokenizer(plan.source, plan.config)
    engine = Engine.on([ThreadWorkers(plan)], tokenizer, Defaults({}, frozenset()))
    return contextlib.closing(engine)


def check_prompts_and_the_cache(engine, folder, text):
    prompt, _ = check(engine, folder, text, IMAGES)
    _, again = check(engine, folder, text, IMAGES, PLAIN)
    assert again.cached_tokens > prompt.pictures[-1].span.start

    other, changed = check(engine, folder, text, [*IMAGES[:2], random_image(9, 9, seed=1)], PLAIN)
    assert other.ids == prompt.ids
    pairs = zip(prompt.pictures, other.pictures, strict=True)
    first_changed = next(ours for ours, theirs in pairs if ours.digest != theirs.digest)
    assert changed.cached_tokens <= first_changed.span.start


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_a_family_sees_what_transformers_sees(seeing, family):
    with on_threads(seeing(family), tensor_parallel_size=2, **small_steps(family)) as engine:
        assert not engine.plan.notices
        check_prompts_and_the_cache(engine, seeing(family), text_for(family))


def vendors_but(quick, cases):
    return [
        pytest.param(*case, marks=() if case in quick else pytest.mark.vendors) for case in cases
    ]


@pytest.mark.parametrize(
    "family, across, stages",
    vendors_but(
        [("qwen3_vl", 1, 2)],
        [
            *((family, 2, 1) for family in VISION_FAMILIES),
            *((family, 1, 2) for family in ("qwen3_vl", "gemma3", "gemma4_unified")),
        ],
    ),
)
def test_images_survive_a_killed_worker_on_the_cpus_kernels(seeing, family, across, stages):
    folder, text = seeing(family), text_for(family)
    flags = {"tensor_parallel_size": across, "pipeline_parallel_size": stages}
    with workers.start(folder, device="cpu", **flags, **small_steps(family)) as llm:
        engine, steps = llm.engine, itertools.count()
        assert engine.plan.capture
        workers.assert_holds_what_was_planned(llm)
        collect = engine._executor.collect

        def collect_or_kill():
            # By now the worker holds features that the rest of the prompt needs.
            if next(steps) == 2:
                os.kill(workers.worker_pids(llm)[0], signal.SIGKILL)
            return collect()

        with mock.patch.object(engine._executor, "collect", collect_or_kill):
            check_prompts_and_the_cache(engine, folder, text)
        assert engine.stats().restarts == 1


def test_requests_with_and_without_images_share_steps(seeing):
    folder, mark = seeing("qwen3_vl"), VISION_FAMILIES["qwen3_vl"].mark
    texts = [f"{mark} Hello there!", f"The weather in the north {mark}"]
    with on_threads(folder, max_num_batched_tokens=29, max_num_seqs=3) as engine:
        plain = random_tokens(9)
        prompts = [
            engine.images.prompt(text, [each], 1) for text, each in zip(texts, IMAGES, strict=False)
        ]
        deltas = gather(engine.start(engine.prepare([*prompts, plain], SCORED)), 3, use_tqdm=False)
    for index, prompt in enumerate(prompts):
        found = error(folder, texts[index], [IMAGES[index]], prompt, deltas[index])
        assert found < workers.TOLERANCE
    inputs = {"input_ids": torch.tensor([plain]), "attention_mask": None}
    theirs = reference_image_logprobs(folder, inputs, deltas[2].token_ids)[len(plain) - 1 : -1]
    ours = torch.tensor([score.logprob for score in deltas[2].logprobs])
    assert (ours - theirs[range(len(ours)), deltas[2].token_ids]).abs().max() < workers.TOLERANCE


def no_tokens_ahead(chunks, tokens):
    return [0] * tokens


def one_axis(chunks, positions):
    return [list(positions)] * 3


@pytest.mark.parametrize(
    "family, name, instead",
    vendors_but(
        [("gemma4", "_ahead", no_tokens_ahead), ("qwen3_5", "_axis_positions", one_axis)],
        [
            *((f, "_ahead", no_tokens_ahead) for f in ("gemma3", "gemma4", "gemma4_unified")),
            *((f, "_axis_positions", one_axis) for f in ("qwen2_5_vl", "qwen3_vl", "qwen3_5")),
        ],
    ),
)
def test_the_comparison_notices_a_missing_mechanism(seeing, monkeypatch, family, name, instead):
    folder, text = seeing(family), text_for(family)
    monkeypatch.setattr(optional_inputs, name, instead)
    with on_threads(folder) as engine:
        prompt, stream = start(engine, text, IMAGES, SCORED)
        assert error(folder, text, IMAGES, prompt, finish(stream)) > 10 * workers.TOLERANCE


@pytest.mark.parametrize(
    "family, across", vendors_but([("gemma4_small", 4)], [(f, 4) for f in VISION_FAMILIES])
)
def test_ranks_may_outnumber_the_towers_heads(seeing, family, across):
    with on_threads(seeing(family), tensor_parallel_size=across) as engine:
        check(engine, seeing(family), VISION_FAMILIES[family].mark, IMAGES[:1])


@pytest.mark.parametrize(
    "family, settings, pictures",
    [
        ("gemma3", {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 16}, 8),
        ("idefics3", {"do_image_splitting": False}, 3),
        ("qwen2_5_vl", {"min_pixels": 640, "max_pixels": 640}, 3),
    ],
)
def test_the_processors_settings_can_be_overridden(seeing, family, settings, pictures):
    folder = seeing(family)
    with on_threads(folder, mm_processor_kwargs=settings) as engine:
        prompt, _ = check(engine, folder, text_for(family), IMAGES, **settings)
    assert len(prompt.pictures) == pictures


@pytest.mark.vendors
@pytest.mark.parametrize("dtype, limit", [("bfloat16", 0.4), ("float16", 0.08)])
@pytest.mark.parametrize("family", [name for name in VISION_FAMILIES if "moe" not in name])
def test_a_family_stays_close_in_sixteen_bits(seeing, family, dtype, limit):
    folder, text = seeing(family), text_for(family)
    with on_threads(folder, dtype=dtype, device="cpu") as engine:
        prompt, stream = start(engine, text, IMAGES, SCORED)
        assert error(folder, text, IMAGES, prompt, finish(stream)) < limit


@pytest.mark.vendors
@pytest.mark.parametrize(
    "family, card", [("gemma3", "h100-80gb"), ("qwen2_5_vl", "mi300x"), ("qwen3_vl", "arc-b580")]
)
def test_a_tower_runs_emulated_on_a_card_of_each_vendor(seeing, family, card):
    settings = {"device": "auto", "hardware": card, "emulate": True, "max_model_len": 48}
    with workers.start(seeing(family), max_num_seqs=1, **settings) as llm:
        assert ("encoder_attention", "reference") not in {
            (i, k) for i, _, k in llm.engine.plan.specs()
        }
        check(llm.engine, seeing(family), VISION_FAMILIES[family].mark, IMAGES[:1])


def with_model_before(name):
    """As transformers names the tensors in memory, and saves them on request."""
    name = name.removeprefix("model.").replace("language_model.model.", "language_model.")
    name = name.replace("vision_tower.vision_model.", "vision_tower.")
    name = name.replace("embed_vision.", "embed_vision.multimodal_embedder.")
    name = name.replace("vision_embedder.", "embed_vision.")
    if name.startswith(("layers.", "embed_tokens.", "norm.")):
        name = f"language_model.{name}"
    return "lm_head.weight" if "lm_head" in name else f"model.{name}"


def as_gemma3_is_published(name):
    name = name.replace("vision_tower.vision_model.", "vision_tower.")
    return name.replace("vision_tower.", "vision_tower.vision_model.")


@pytest.mark.parametrize(
    "family, respell",
    [
        *((f, with_model_before) for f in ("gemma3", "qwen2_5_vl", "mistral3", "gemma4_unified")),
        ("gemma3", as_gemma3_is_published),
    ],
)
def test_tensors_may_have_their_other_names(seeing, tmp_path, family, respell):
    folder, text = shutil.copytree(seeing(family), tmp_path / "model"), VISION_FAMILIES[family].mark
    tensors = load_file(folder / "model.safetensors")
    respelled = {respell(name): tensor for name, tensor in tensors.items()}
    assert respelled.keys() != tensors.keys()
    save_file(respelled, folder / "model.safetensors")
    with on_threads(folder) as engine:
        prompt, stream = start(engine, text, IMAGES[:1], SCORED)
        assert error(seeing(family), text, IMAGES[:1], prompt, finish(stream)) < workers.TOLERANCE


@pytest.mark.vendors
def test_real_smolvlm_matches_transformers():
    files = ["*.json", "model.safetensors"]
    folder = snapshot_download("HuggingFaceTB/SmolVLM-256M-Instruct", allow_patterns=files)
    image = Image.new("RGB", (640, 150), "white")
    ImageDraw.Draw(image).ellipse((250, 10, 380, 140), fill="red")
    text = "<|im_start|>User:<image>What shape and colour is this?<end_of_utterance>\nAssistant:"
    params = workers.greedy(10, logprobs=0, prompt_logprobs=0)
    with workers.start(folder, device="cpu", max_model_len=512, max_num_batched_tokens=100) as llm:
        assert not llm.engine.plan.notices
        prompt, stream = start(llm.engine, text, [image], params)
        delta = finish(stream)
    assert "red" in delta.text and "circle" in delta.text
    assert error(folder, text, [image], prompt, delta) < 0.01
