"""Plans a folder of configs, and checks their weights' bytes against transformers' count.

    python benchmarks/catalogue.py FOLDER [--hardware h200]

FOLDER has a subfolder with a config.json for each model. Each is planned on the fewest cards that
hold it. The script fails if an unquantized model's bytes are more than 2% from transformers'.
"""

import argparse
import sys
from pathlib import Path

import torch
import transformers

from northbridge.backend import torch_dtype
from northbridge.config import EngineConfig
from northbridge.errors import Refusal
from northbridge.planning.plan import Plan
from northbridge.planning.planner import make_plan
from northbridge.registry import installed

CARD_COUNTS = (1, 2, 4, 8, 16)
ALLOWED_DIFFERENCE = 0.02


def smallest_plan(folder: Path, hardware: str) -> Plan:
    def plan(cards: int) -> Plan:
        config = EngineConfig(
            model=str(folder),
            hardware=hardware,
            tensor_parallel_size=cards,
            language_model_only=True,
        )
        return make_plan(config, installed())

    for cards in CARD_COUNTS[:-1]:
        try:
            return plan(cards)
        except Refusal:
            continue
    return plan(CARD_COUNTS[-1])


def slow_parts(plan: Plan) -> list[str]:
    choices = [choice for rank in plan.ranks for choice in rank.kernel_choices()]
    slow = [c for c in choices if c.kernel == "reference" and not c.reference_suffices]
    return sorted({choice.interface for choice in slow})


def bytes_by_transformers(folder: Path, dtype: str) -> int:
    """Of the text model's parameters."""
    config = transformers.AutoConfig.from_pretrained(folder)
    text = config.get_text_config()
    with torch.device("meta"):
        decoder = transformers.AutoModel.from_config(text)
    parameters = sum(parameter.numel() for parameter in decoder.parameters())
    if not getattr(config, "tie_word_embeddings", False):
        parameters += text.vocab_size * text.hidden_size
    return parameters * torch_dtype(dtype).itemsize


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--hardware", default="h200")
    args = parser.parse_args()
    folders = sorted(path.parent for path in args.folder.glob("*/config.json"))
    if not folders:
        parser.error(f"no subfolder of {args.folder} has a config.json")
    fast = miscounted = 0
    for folder in folders:
        try:
            plan = smallest_plan(folder, args.hardware)
        except Refusal as refusal:
            print(f"{folder.name}: REFUSED. {refusal.problems[0].partition('. ')[0]}")
            continue
        line = f"{folder.name}: {plan.family} on {len(plan.ranks)} x {args.hardware}"
        if slow := slow_parts(plan):
            line += f", with {' and '.join(slow)} on the REFERENCE"
        else:
            fast += 1
        if plan.scheme.format is None:
            ours = sum(rank.weight_bytes for rank in plan.ranks)
            ratio = ours / bytes_by_transformers(folder, plan.dtype)
            miscounted += abs(ratio - 1) > ALLOWED_DIFFERENCE
            line += f", {ratio:.3f} of transformers' bytes"
        print(line)
    print(f"\n{fast} of {len(folders)} plan on fast kernels, and {miscounted} are miscounted.")
    return 1 if miscounted else 0


if __name__ == "__main__":
    sys.exit(main())
