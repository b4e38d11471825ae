"""Times full-size models on the card that is present, beside transformers, on random weights.

    python benchmarks/gpu_models.py FOLDER [--transformers] [serve's flags]

FOLDER needs only a config.json.
"""

import argparse
import random
import statistics
import time

from northbridge import LLM, SamplingParams
from northbridge.cli.flags import add_engine_flags, engine_config

# Sequences, prompt tokens and output tokens.
WORKLOADS = {
    "decode": (1, 16, 128),
    "prefill": (1, 1024, 1),
    "batch": (16, 64, 64),
    "crowd": (256, 128, 128),
}


def rates(generate, runs):
    """Median tokens a second: of the prompt in prefill, of the output elsewhere."""
    found = {}
    for name, (sequences, prompt, output) in WORKLOADS.items():
        times = []
        for _ in range(runs + 1):
            prompts = [random.choices(range(1000, 30000), k=prompt) for _ in range(sequences)]
            start = time.perf_counter()
            generate(prompts, output)
            times.append(time.perf_counter() - start)
        counted = sequences * (prompt if output == 1 else output)
        found[name] = counted / statistics.median(times[1:])
    return found


def time_northbridge(config, runs):
    start = time.perf_counter()
    with LLM(**vars(config) | {"load_format": "dummy"}) as llm:
        print(f"ready in {time.perf_counter() - start:.0f} s")

        def generate(prompts, count):
            params = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True)
            results = llm.generate(prompts, params, use_tqdm=False)
            assert all(len(result.outputs[0].token_ids) == count for result in results)

        return rates(generate, runs)


def time_transformers(folder, runs):
    import torch
    import transformers

    device = torch.accelerator.current_accelerator()
    with device:
        config = transformers.AutoConfig.from_pretrained(folder).get_text_config()
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()

    def generate(prompts, count):
        ids = torch.tensor(prompts, device=device)
        lengths = {"min_new_tokens": count, "max_new_tokens": count}
        model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **lengths).cpu()

    return rates(generate, runs)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_engine_flags(parser)
    parser.add_argument("--transformers", action="store_true", help="also time its generate")
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    config = engine_config(args)
    ours = time_northbridge(config, args.runs)
    print("tokens/s:", ", ".join(f"{name} {rate:,.0f}" for name, rate in ours.items()))
    if args.transformers:
        theirs = time_transformers(config.model, args.runs)
        print("over transformers:", ", ".join(f"{n} {ours[n] / theirs[n]:.1f}" for n in ours))


if __name__ == "__main__":
    main()
