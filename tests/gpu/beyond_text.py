"""Whole models with images, pooling and adapters against transformers. Each gives its plan."""

import numpy as np
import torch

from northbridge import LLM, LoRARequest
from tests.pooling import checkpoints
from tests.support import vision
from tests.support.adapters import logprobs_of, write_adapter
from tests.support.tiny import random_tokens, reference_model, tiny_model
from tests.support.workers import TOLERANCE, greedy

_SMALL = {"dtype": "float32", "max_model_len": 128, "max_num_seqs": 3}


def _generated_logprobs(output):
    pairs = zip(output.logprobs, output.token_ids, strict=True)
    return torch.tensor([table[token].logprob for table, token in pairs])


def images(folder, **settings):
    """Gemma 3 has a tower, and sees each image both ways."""
    vision.tiny_vision_model("gemma3", folder)
    text = f"Look:{vision.VISION_FAMILIES['gemma3'].mark} what is that?"
    image = vision.random_image(61, 23)
    prompt = {"prompt": text, "multi_modal_data": {"image": image}}
    with LLM(str(folder), max_num_batched_tokens=32, **_SMALL, **settings) as llm:
        output = llm.generate([prompt], greedy(3, logprobs=0), use_tqdm=False)[0].outputs[0]
        plan = llm.engine.plan
    inputs = vision.reference_inputs(folder, text, [image])
    rows = vision.reference_image_logprobs(folder, inputs, output.token_ids)[-4:-1]
    assert (_generated_logprobs(output) - rows[range(3), output.token_ids]).abs().max() < TOLERANCE
    assert any(getattr(spec, "both_ways", False) for _, spec, _ in plan.specs())
    return plan


def embeddings(folder, **settings):
    checkpoints.tiny_encoder(folder)
    checkpoints.write_modules(folder, checkpoints.pooling_by("mean_tokens"), checkpoints.NORMALIZE)
    with LLM(str(folder), **_SMALL, **settings) as llm:
        results, plan = llm.embed(checkpoints.TEXTS, use_tqdm=False), llm.engine.plan
    expected = checkpoints.embeddings(folder, lambda states: states.mean(0))
    np.testing.assert_allclose([r.outputs.embedding for r in results], expected, atol=1e-4)
    return plan


def adapters(folder, **settings):
    """Two adapters and the base share each step."""
    base, prompt = tiny_model("llama", folder / "base"), random_tokens(9)
    requests, models = [None], [reference_model(base)]
    for rank in (3, 8):
        path, merged = write_adapter(base, folder / f"rank-{rank}", seed=rank, r=rank)
        requests.append(LoRARequest(path.name, rank, str(path)))
        models.append(merged)
    limits = {"max_loras": 2, "max_num_batched_tokens": 32}
    with LLM(str(base), enable_lora=True, **limits, **_SMALL, **settings) as llm:
        params, plan = greedy(3, logprobs=0), llm.engine.plan
        results = llm.generate([prompt] * 3, params, lora_request=requests, use_tqdm=False)
    for result, model in zip(results, models, strict=True):
        output = result.outputs[0]
        expected = logprobs_of(model, [*prompt, *output.token_ids])[-3:]
        assert (_generated_logprobs(output) - expected).abs().max() < TOLERANCE
    return plan


CHECKS = [images, embeddings, adapters]
