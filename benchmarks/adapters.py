"""A batch that is spread over four adapters, beside the same batch on a server without LoRA.

    python benchmarks/adapters.py [--model NAME] [--weights int8] [--rank 16] [--rounds 5]

The adapters are random, and are on every projection. The aim is 0.85 of the base model's rate.
"""

import argparse
import random
import statistics
import tempfile
import time
from pathlib import Path

import peft
import transformers

from northbridge import LLM, LoRARequest, SamplingParams
from northbridge.cli.workloads import WORKLOADS

ADAPTERS = 4
LOAD = WORKLOADS["batch"]


def write_adapters(model: str, rank: int, folder: Path) -> list[LoRARequest]:
    base = transformers.AutoModelForCausalLM.from_pretrained(model)
    requests = []
    for number in range(ADAPTERS):
        config = peft.LoraConfig(r=rank, target_modules="all-linear", init_lora_weights=False)
        adapted = peft.get_peft_model(base, config)
        adapted.save_pretrained(folder / str(number))
        base = adapted.unload()
        requests.append(LoRARequest(str(number), number + 1, str(folder / str(number))))
    return requests


def rate(llm: LLM, adapters: list[LoRARequest] | None) -> float:
    """Output tokens a second. The prompts are new, so that no cache can answer them."""
    ids = range(llm.engine.plan.vocab_size)
    prompts = [random.choices(ids, k=LOAD.prompt_tokens) for _ in range(LOAD.clients)]
    params = SamplingParams(temperature=0, max_tokens=LOAD.output_tokens, ignore_eos=True)
    each = adapters and [adapters[client % ADAPTERS] for client in range(LOAD.clients)]
    started = time.perf_counter()
    llm.generate(prompts, params, lora_request=each, use_tqdm=False)
    return LOAD.clients * LOAD.output_tokens / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--weights", choices=["int8", "int4"])
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    settings = {"quantization": args.weights, "max_model_len": 256}
    with (
        tempfile.TemporaryDirectory() as folder,
        LLM(args.model, **settings) as plain,
        LLM(args.model, enable_lora=True, max_lora_rank=args.rank, **settings) as with_lora,
    ):
        adapters = write_adapters(args.model, args.rank, Path(folder))
        contenders = {
            "without --enable-lora": (plain, None),
            "with it, on the base": (with_lora, None),
            f"over {ADAPTERS} adapters": (with_lora, adapters),
        }
        rates = {name: [] for name in contenders}
        for _ in range(1 + args.rounds):
            for name, contender in contenders.items():
                rates[name].append(rate(*contender))

    # The first round reads the adapters and records the steps.
    base = next(iter(rates.values()))[1:]
    for name, (_, *own) in rates.items():
        ratios = [ours / theirs for ours, theirs in zip(own, base, strict=True)]
        print(
            f"{name:22} {statistics.median(own):6.1f} tokens a second, "
            f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        )


if __name__ == "__main__":
    main()
