"""Small random twins of the five deployments, and the check that each generates the right tokens.

A twin keeps its model's heads and their sizes, kinds of layer, format, tensor names, number of
ranks, and its widths' remainders. It has few layers, a narrow residual and a short window.
"""

import json
import shutil
from dataclasses import dataclass, field
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.tiny import random_tokens, randomize, reference_logprobs, write_tokenizer

CONFIGS = Path(__file__).parents[1] / "data" / "deployments"
PROMPT = random_tokens(29, seed=5)
"""Longer than a twin's window, and than its steps."""

_SMALL = {
    "hidden_size": 128,
    "vocab_size": 512,
    "num_hidden_layers": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_GEMMA = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 18}
_SHORT = {"max_model_len": 96, "max_num_batched_tokens": 16, "max_num_seqs": 4}


@dataclass(frozen=True)
class Deployment:
    name: str
    card: str
    flags: dict
    """The engine's flags, as typed."""
    sizes: dict = field(repr=False)
    """What the twin's config changes."""

    @property
    def folder(self):
        """Holds the full-size config.json."""
        return CONFIGS / self.name


DEPLOYMENTS = {
    1: Deployment(
        "phi-4",
        "a10g",
        {"gpu_memory_utilization": 0.9, "max_model_len": 16000, "tensor_parallel_size": 4},
        {"head_dim": 128, "intermediate_size": 512, "num_hidden_layers": 4},
    ),
    2: Deployment(
        "gemma-4-26B-A4B-it-NVFP4",
        "rtx-pro-4000",
        {"max_model_len": 190000, "max_num_batched_tokens": 4096}
        | {"tensor_parallel_size": 2, "gpu_memory_utilization": 0.95},
        _GEMMA | {"intermediate_size": 320, "num_experts": 4, "top_k_experts": 3},
    ),
    3: Deployment(
        "GLM-4-32B-0414",
        "h100-80gb",
        {"max_model_len": 32768, "tensor_parallel_size": 2, "gpu_memory_utilization": 0.8},
        {"intermediate_size": 256},
    ),
    4: Deployment(
        "Qwen2.5-Coder-7B-Instruct",
        "arc-a770",
        {"block_size": 8, "gpu_memory_utilization": 0.95, "dtype": "float16"}
        | {"enforce_eager": True, "load_in_low_bit": "fp8", "tensor_parallel_size": 4}
        | {"max_model_len": 8192, "max_num_batched_tokens": 8192, "max_num_seqs": 256},
        {"head_dim": 128, "intermediate_size": 512},
    ),
    5: Deployment(
        "gemma-4-12B-it",
        "a40",
        {"kv_cache_dtype": "int4_per_token_head"},
        _GEMMA | {"intermediate_size": 128},
    ),
}


def twin(number, folder):
    """Writes a twin, and gives its path and the engine's keyword arguments.

    These name no device: add `device=...`, or `hardware=DEPLOYMENTS[number].card, emulate=True`.
    Number 4 ran on Ray, which `distributed_executor_backend="ray"` adds.
    """
    deployment = DEPLOYMENTS[number]
    path, dense = Path(folder, f"twin-{number}"), Path(folder, f"twin-{number}-oracle")
    full = json.loads((deployment.folder / "config.json").read_text())
    text = full.get("text_config", full) | _SMALL | deployment.sizes
    fields = {k: v for k, v in text.items() if k not in ("model_type", "dtype", "torch_dtype")}
    config = transformers.AutoConfig.for_model(text["model_type"], **json.loads(json.dumps(fields)))
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    randomize(model, seed=number)
    for name, tensor in model.state_dict().items():
        if "q_norm" in name or "k_norm" in name:
            tensor *= 0.5  # These heads are large, and Gemma 4 does not scale its scores.
        tensor.copy_(_held_exactly(name, tensor, "load_in_low_bit" in deployment.flags))
    transformers.utils.logging.disable_progress_bar()
    model.save_pretrained(dense)
    write_tokenizer(dense)

    if "quantization_config" in full:
        from tests.support.quantized import write_compressed

        ignore = full["quantization_config"]["ignore"]
        dequantized = write_compressed(dense, path, "NVFP4", ignore=ignore)
        shutil.copytree(dequantized, dense, dirs_exist_ok=True)
        tensors = load_file(path / "model.safetensors")
    else:
        shutil.copytree(dense, path, dirs_exist_ok=True)
        tensors = {n: t.bfloat16() for n, t in load_file(path / "model.safetensors").items()}
    if "text_config" in full:
        tensors = {n.replace("model.", "model.language_model.", 1): t for n, t in tensors.items()}
        tensors["model.embed_vision.embedding_projection.weight"] = torch.zeros(128, 8)
        text = full | {"text_config": text, "eos_token_id": _SMALL["eos_token_id"]}
    save_file(tensors, path / "model.safetensors", {"format": "pt"})
    (path / "config.json").write_text(json.dumps(text, indent=2))
    return path, deployment.flags | _SHORT


def oracle(path):
    """The folder from which transformers loads a twin's exact values, dense and in float32."""
    return Path(f"{path}-oracle")


def tolerance(path, flags):
    """For one log-probability: a few times the error on the reference, and far below a bug's."""
    if "int4" in flags.get("kv_cache_dtype", ""):
        return 0.6
    return {"float32": 0.002, "float16": 0.02}.get(flags.get("dtype"), 0.15)


def assert_right(path, flags, prompt, tokens, logprobs):
    """Takes greedy tokens and the log-probability of each. Only a near tie may go either way."""
    assert len(tokens) == len(logprobs) > 0
    expected = reference_logprobs(oracle(path), [*prompt, *tokens])[len(prompt) - 1 : -1]
    of_tokens = expected[range(len(tokens)), list(tokens)]
    limit = tolerance(path, flags)
    error = (of_tokens - torch.tensor(logprobs)).abs().max()
    assert error <= limit, f"log-probabilities are off by {error:.4f}"
    assert (expected.amax(-1) - of_tokens).max() <= limit, "a token is not the likeliest"


def run_twin(number, folder, new_tokens=4, **changes):
    """Generates with the whole engine, checks the result, and gives the Plan that it followed."""
    from northbridge import LLM, SamplingParams

    path, flags = twin(number, folder)
    flags |= changes
    params = SamplingParams(temperature=0, max_tokens=new_tokens, logprobs=0, ignore_eos=True)
    with LLM(str(path), **flags) as llm:
        (result,) = llm.generate([PROMPT], params, use_tqdm=False)
        plan = llm.engine.plan
    output = result.outputs[0]
    pairs = zip(output.token_ids, output.logprobs, strict=True)
    assert_right(path, flags, PROMPT, output.token_ids, [at[token].logprob for token, at in pairs])
    return plan


def _held_exactly(name, tensor, low_bit):
    """The nearest values that the checkpoint, and quantizing it on load, keep unchanged."""
    if not low_bit or tensor.ndim != 2 or "embed" in name:
        return tensor.bfloat16()
    # With a row's largest element on the largest code, its scale is this power of two.
    limit = 127 if "lm_head" in name else torch.finfo(torch.float8_e5m2).max
    scale = torch.exp2(torch.log2(tensor.abs().amax(1, keepdim=True) / limit).round())
    codes = (tensor / scale).clamp(-limit, limit)
    codes[:, 0] = limit * codes[:, 0].sign()
    return scale * (codes.round() if limit == 127 else codes.to(torch.float8_e5m2).float())
