"""Embedding throughput over sentence-transformers', on texts of mixed length.

    python benchmarks/embeddings.py [MODEL] [--texts 512] [--rounds 5] [--dtype float32]

sentence-transformers runs with its defaults, so it sorts the texts by length and pads batches of
32. The three take turns, and another goes first each round. The prefix cache is off.
"""

import argparse
import random
import re
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import openai
import torch
from sentence_transformers import SentenceTransformer
from served import serve

from northbridge import LLM

THEIRS = "sentence-transformers"
TARGET = 1.5
SENTENCES_IN_A_TEXT = (1, 1, 1, 2, 2, 3, 5, 8)
"""From questions and titles to passages."""

Embed = Callable[[list[str]], np.ndarray]


def mixed_texts(count: int, seed: int) -> list[str]:
    story = Path(__file__).with_name("tom-sawyer.txt").read_text()
    sentences = re.split(r"(?<=[.!?])\s+", story.strip())
    chance = random.Random(seed)
    texts = []
    for _ in range(count):
        length = chance.choice(SENTENCES_IN_A_TEXT)
        start = chance.randrange(len(sentences) - length)
        texts.append(" ".join(sentences[start : start + length]))
    return texts


def least_cosine(ours: np.ndarray, theirs: np.ndarray) -> float:
    norms = np.linalg.norm(ours, axis=1) * np.linalg.norm(theirs, axis=1)
    return float(((ours * theirs).sum(1) / norms).min())


def compare(runners: dict[str, Embed], count: int, rounds: int) -> None:
    for embed in runners.values():
        embed(mixed_texts(64, seed=rounds))
    names = list(runners)
    rates: dict[str, list[float]] = {name: [] for name in names}
    cosines = dict.fromkeys(names, 1.0)
    for number in range(rounds):
        texts, vectors, first = mixed_texts(count, seed=number), {}, number % len(names)
        for name in names[first:] + names[:first]:
            start = time.perf_counter()
            vectors[name] = runners[name](texts)
            rates[name].append(count / (time.perf_counter() - start))
        for name in names:
            cosines[name] = min(cosines[name], least_cosine(vectors[name], vectors[THEIRS]))

    print(f"| | Texts a second | Over {THEIRS} (target {TARGET}) | Least cosine |")
    print("|---|---|---|---|")
    for name in names:
        ratios = [ours / theirs for ours, theirs in zip(rates[name], rates[THEIRS], strict=True)]
        ratio = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"| {name} | {statistics.median(rates[name]):.0f} | {ratio} | {cosines[name]:.6f} |")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--texts", type=int, default=512, help="In one call, up to 2,048.")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32")
    args = parser.parse_args()

    dtype = getattr(torch, args.dtype)
    theirs = SentenceTransformer(args.model, device="cpu", model_kwargs={"dtype": dtype})
    lengths = theirs.preprocess(mixed_texts(args.texts, seed=0))["attention_mask"].sum(1)
    print(
        f"{args.model} in {args.dtype} on the CPU: {args.texts} texts of {lengths.min()} to "
        f"{lengths.max()} tokens, {lengths.float().mean():.0f} on average."
    )
    with (
        LLM(args.model, dtype=args.dtype, device="cpu", enable_prefix_caching=False) as llm,
        serve(
            args.model, ["--dtype", args.dtype, "--device", "cpu", "--no-enable-prefix-caching"]
        ) as (url, _),
        openai.OpenAI(base_url=f"{url}/v1", api_key="unused") as client,
    ):

        def in_process(texts: list[str]) -> np.ndarray:
            results = llm.embed(texts, use_tqdm=False, truncate_prompt_tokens=-1)
            return np.array([result.outputs.embedding for result in results])

        def over_http(texts: list[str]) -> np.ndarray:
            truncating = {"truncate_prompt_tokens": -1}
            reply = client.embeddings.create(model=args.model, input=texts, extra_body=truncating)
            return np.array([item.embedding for item in reply.data])

        runners = {THEIRS: theirs.encode, "LLM.embed": in_process, "/v1/embeddings": over_http}
        compare(runners, args.texts, args.rounds)
    return 0


if __name__ == "__main__":
    sys.exit(main())
