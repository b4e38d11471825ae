"""The time to an image's first token, beside transformers' at the same dtype.

    python benchmarks/images.py [MODEL] [--dtype bfloat16] [--rounds 5] [--mm-processor-kwargs JSON]

Each round makes a new JPEG, so no cache has seen it. Both sides decode it, preprocess it and pick
one token. They take turns, and swap places each round.
"""

import argparse
import io
import json
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

from northbridge import LLM, SamplingParams

QUESTION = {"type": "text", "text": "What is in this picture?"}
SIZE = (1024, 768)
TARGET = 1.0

Side = Callable[[Image.Image], tuple[list[int], int]]
"""Gives the prompt's tokens and the answer's first."""


def photo(seed: int) -> bytes:
    blobs = np.random.default_rng(seed).integers(0, 256, (24, 32, 3), np.uint8)
    file = io.BytesIO()
    Image.fromarray(blobs).resize(SIZE).save(file, "JPEG", quality=90)
    return file.getvalue()


def northbridge_side(llm: LLM) -> Side:
    params = SamplingParams(temperature=0, max_tokens=1)

    def first_token(image: Image.Image) -> tuple[list[int], int]:
        content = [{"type": "image_pil", "image_pil": image}, QUESTION]
        [result] = llm.chat([{"role": "user", "content": content}], params, use_tqdm=False)
        return result.prompt_token_ids, result.outputs[0].token_ids[0]

    return first_token


def transformers_side(name: str, dtype: str, settings: dict[str, Any]) -> Side:
    processor = transformers.AutoProcessor.from_pretrained(name, **settings)
    model = transformers.AutoModelForImageTextToText.from_pretrained(
        name, dtype=getattr(torch, dtype)
    )

    def first_token(image: Image.Image) -> tuple[list[int], int]:
        messages = [{"role": "user", "content": [{"type": "image"}, QUESTION]}]
        prompt = processor.apply_chat_template(messages, add_generation_prompt=True)
        inputs = processor(text=prompt, images=[image], return_tensors="pt").to(model.dtype)
        *ids, token = model.generate(**inputs, max_new_tokens=1, do_sample=False)[0].tolist()
        return ids, token

    return first_token


def compare(sides: dict[str, Side], rounds: int) -> dict[str, list[float]]:
    """Each side's seconds. A first round warms them up, and is left out."""
    seconds: dict[str, list[float]] = {name: [] for name in sides}
    order, agreeing = list(sides), 0
    for seed in range(rounds + 1):
        data, answers = photo(seed), []
        for name in order:
            start = time.perf_counter()
            answers.append(sides[name](Image.open(io.BytesIO(data))))
            seconds[name].append(time.perf_counter() - start)
        (prompt, token), (other_prompt, other_token) = answers
        if prompt != other_prompt:
            sys.exit("The two sides made different prompts, so their times cannot be compared.")
        agreeing += token == other_token
        order.reverse()
    print(f"Prompts of {len(prompt)} tokens. {agreeing} of {rounds + 1} first tokens agree.")
    return {name: times[1:] for name, times in seconds.items()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--mm-processor-kwargs", type=json.loads, default={}, metavar="JSON")
    args = parser.parse_args()

    settings = args.mm_processor_kwargs
    sizes = {"max_model_len": 4096, "max_num_seqs": 4}
    with LLM(
        args.model, device="cpu", dtype=args.dtype, mm_processor_kwargs=settings, **sizes
    ) as llm:
        theirs = transformers_side(args.model, args.dtype, settings)
        seconds = compare(
            {"Northbridge": northbridge_side(llm), "transformers": theirs}, args.rounds
        )
    for name, times in seconds.items():
        print(f"{name}: {statistics.median(times):.2f} s ({min(times):.2f} to {max(times):.2f})")
    ratio = statistics.median(seconds["Northbridge"]) / statistics.median(seconds["transformers"])
    print(f"Northbridge over transformers, {args.dtype}: {ratio:.2f} (target: {TARGET} or less)")
    return 0 if ratio <= TARGET else 1


if __name__ == "__main__":
    sys.exit(main())
