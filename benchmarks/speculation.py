"""Decoding with speculation beside decoding without, on natural prompts, in one run.

    python benchmarks/speculation.py [MODEL] [--draft MODEL] [--loads conversation editing] \
        [--peer NAME 'llama-server ... --port {port}']

The servers take turns on each request. A rate counts from the first token to the last.
"""

import argparse
import contextlib
import json
import shlex
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from serving import WEIGHTS, engine_flags, print_table, server

from northbridge.cli.client import Client

SOURCE = Path(__file__).parent.parent / "core/northbridge"
QUESTIONS = (
    "Why is the sky blue? Explain it to a child.",
    "Suggest a plan for a weekend in Lisbon.",
    "Write a short email that asks my landlord to mend the heating.",
    "What are the pros and cons of working from home?",
    "Tell me a story about a lighthouse keeper.",
    "How does a hash table work?",
    "Give me a simple recipe for lentil soup.",
    "What caused the fall of the Roman Empire?",
)
EDITS = (
    ("modeling/blocks/head.py", "rename soft_cap to logit_limit"),
    ("modeling/mechanisms.py", "rename the function missing_mechanisms to lacking"),
    ("engine/cache/pictures.py", "rename held to kept"),
)


class Load(NamedTuple):
    turns: list[list[str]]
    """The prompts of one turn are sent at once."""
    tokens: int
    temperature: float = 0.0


def edit_prompt(file: str, change: str) -> str:
    code = (SOURCE / file).read_text()
    return f"```python\n{code}```\n\nIn this file, {change}. Reply with the whole new file."


LOADS = {
    "conversation": Load([[question] for question in QUESTIONS], 64),
    "editing": Load([[edit_prompt(*edit)] for edit in EDITS], 160),
    "noise": Load([[question] for question in QUESTIONS[:4]], 64, temperature=5.0),
    "16 streams": Load([[*QUESTIONS, *(f"Be brief. {each}" for each in QUESTIONS)]] * 3, 32),
}


def ask(client: Client, prompt: str, load: Load) -> tuple[int, float, float]:
    """The tokens after the first, and the times of the first and the last."""
    body = {
        "messages": [{"role": "user", "content": prompt}],
        "max_tokens": load.tokens,
        "temperature": load.temperature,
        "seed": 0,
        "stream_options": {"include_usage": True},
    }
    arrivals, tokens = [], 0
    for event in client.stream("/v1/chat/completions", body):
        if event.get("usage"):
            tokens = event["usage"]["completion_tokens"]
        if any(choice["delta"].get("content") for choice in event["choices"]):
            arrivals.append(time.perf_counter())
    return tokens - 1, arrivals[0], arrivals[-1]


def take_turn(client: Client, prompts: list[str], load: Load) -> tuple[int, float]:
    with ThreadPoolExecutor(len(prompts)) as threads:
        answers = threads.map(lambda prompt: ask(client, prompt, load), prompts)
        tokens, firsts, lasts = zip(*answers, strict=True)
    return sum(tokens), max(lasts) - min(firsts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--draft-weights", choices=WEIGHTS[1:], default="int8")
    parser.add_argument("--weights", choices=WEIGHTS, default="bfloat16")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--loads", nargs="+", choices=LOADS, default=list(LOADS))
    parser.add_argument("--peer", nargs=2, action="append", default=[], metavar=("NAME", "COMMAND"))
    args = parser.parse_args()

    plain = [sys.executable, "-m", "northbridge", "serve", "--port", "{port}"]
    plain += [*engine_flags(args.model, args.weights, args.device), "--max-model-len", "1024"]
    plain += ["--max-num-seqs", "16", "--num-gpu-blocks-override", "256"]
    draft = {"model": args.draft, "quantization": args.draft_weights}
    commands = {
        "plain": plain,
        "draft": [*plain, "--speculative-config", json.dumps(draft)],
        "n-grams": [*plain, "--speculative-config", '{"method": "ngram"}'],
    }
    commands |= {name: shlex.split(line) for name, line in args.peer}
    rows = []
    with contextlib.ExitStack() as running:
        clients = {}
        for name, command in commands.items():
            clients[name] = running.enter_context(server(name, args.weights, command, False)).client
            take_turn(clients[name], ["Hello! Who are you?"], Load([], 24))
        for title in args.loads:
            turns = {name: [] for name in clients}
            for prompts in LOADS[title].turns:
                for name, client in clients.items():
                    turns[name].append(take_turn(client, prompts, LOADS[title]))
            rates = [sum(n for n, _ in each) / sum(s for _, s in each) for each in turns.values()]
            rows.append([title, *(f"{rate:.1f} ({rate / rates[0]:.2f})" for rate in rates)])
    print_table(["Tokens a second (over plain)", *commands], rows)


if __name__ == "__main__":
    main()
