"""Perplexity of each on-load weight type and each cache type, against bfloat16 in the same run.

    python benchmarks/perplexity.py [--model MODEL] [--tokens N] [--only NAME...]

The text is chapters 3, 5 and 14 of Mark Twain's The Adventures of Tom Sawyer (1876, public
domain). The Q4_0 row needs the `gguf` package, llama.cpp's own.
"""

import argparse
import json
import logging
import math
import shutil
import statistics
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from northbridge import LLM, SamplingParams
from northbridge.checkpoint.source import resolve
from northbridge.config import EngineConfig

TEXT = Path(__file__).with_name("tom-sawyer.txt")
WINDOW = 1024
CASES: dict[str, dict[str, str]] = {
    "int8": {"quantization": "int8"},
    "fp8_e4m3": {"quantization": "fp8"},
    "fp8_e5m2": {"load_in_low_bit": "fp8_e5m2"},
    "int4": {"quantization": "int4"},
    "Q4_0": {},
    "cache-fp8_e4m3": {"kv_cache_dtype": "fp8_e4m3"},
    "cache-fp8_e5m2": {"kv_cache_dtype": "fp8_e5m2"},
    "cache-int8": {"kv_cache_dtype": "int8_per_token_head"},
    "cache-int4": {"kv_cache_dtype": "int4_per_token_head"},
}


def measure(model: str, tokens: int | None, **settings: Any) -> tuple[list[float], int]:
    """Each token's loss, scored in separate windows, and the bytes of weights held."""
    with LLM(model, dtype="bfloat16", max_model_len=WINDOW + 1, max_num_seqs=4, **settings) as llm:
        ids = llm.get_tokenizer().encode(TEXT.read_text(), add_special_tokens=False, verbose=False)
        ids = ids[:tokens]
        windows = [ids[start : start + WINDOW] for start in range(0, len(ids), WINDOW)]
        params = SamplingParams(max_tokens=1, prompt_logprobs=0)
        losses = [
            -scores[token].logprob
            for result in llm.generate(windows, params, use_tqdm=False)
            for token, scores in zip(result.prompt_token_ids, result.prompt_logprobs, strict=True)
            if scores
        ]
        return losses, sum(rank.weight_bytes for rank in llm.engine.plan.ranks)


def write_q4_0(model: str, folder: Path) -> None:
    """Saves llama.cpp's Q4_0 codes and scales as compressed-tensors, to run on the same kernels.

    llama.cpp keeps the head finer, as Q8_0 where rows do not divide by 256, and its CPU kernels
    round activations to 8 bits as ours do.
    """
    from gguf import GGMLQuantizationType, quants

    source = resolve(EngineConfig(model=model))
    stored = source.tensors()
    head = "lm_head" if "lm_head.weight" in stored else "model.embed_tokens"
    tensors = {}
    for name, tensor in stored.items():
        tensors[name] = values = tensor[()]
        if name != f"{head}.weight" and not name.endswith("_proj.weight"):
            continue
        kind = GGMLQuantizationType["Q8_0" if name.startswith(head) else "Q4_0"]
        blocks = quants.quantize(values.float().numpy(), kind)
        rounded = torch.from_numpy(quants.dequantize(blocks, kind)).unflatten(1, (-1, 32))
        scales = torch.from_numpy(blocks).view(torch.float16).view(*rounded.shape[:2], -1)[..., :1]
        tensors[name] = (rounded / scales).nan_to_num().round().flatten(1).to(torch.int8)
        tensors[f"{name}_scale"] = scales[..., 0].contiguous()

    layers = {
        "targets": ["Linear"],
        "weights": {"num_bits": 4, "group_size": 32},
        "input_activations": {"num_bits": 8, "dynamic": True},
    }
    groups = {"layers": layers, "head": {"targets": [head], "weights": {"group_size": 32}}}
    settings = {
        "quant_method": "compressed-tensors",
        "format": "int-quantized",
        "config_groups": groups,
    }
    shutil.copytree(source.tokenizer_folder(), folder, ignore=shutil.ignore_patterns("model*"))
    config = source.model_config({"quantization_config": settings})
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")


def report(name: str, losses: list[float], size: int, baseline: list[float]) -> None:
    changes = [loss - base for loss, base in zip(losses, baseline, strict=True)]
    change = math.expm1(statistics.fmean(changes))
    error = statistics.stdev(changes) / math.sqrt(len(changes))
    perplexity = math.exp(statistics.fmean(losses))
    row = f"| {name} | {size / 2**20:.1f} | {perplexity:.3f} | {change:+.2%} ± {error:.2%} |"
    print(row, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--tokens", type=int, default=None, help="default: the whole text")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    args = parser.parse_args()
    logging.disable(logging.INFO)

    baseline, size = measure(args.model, args.tokens, device=args.device)
    print("| Type | Weights, MiB | Perplexity | Change |\n|---|---|---|---|")
    report("bfloat16", baseline, size, baseline)
    for name in args.only:
        if name == "Q4_0":
            with tempfile.TemporaryDirectory() as scratch:
                write_q4_0(args.model, folder := Path(scratch, "model"))
                losses, size = measure(str(folder), args.tokens, device=args.device)
        else:
            losses, size = measure(args.model, args.tokens, device=args.device, **CASES[name])
        report(name, losses, size, baseline)


if __name__ == "__main__":
    main()
