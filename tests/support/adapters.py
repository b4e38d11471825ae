"""Adapters as `peft` writes them, each with the model that it makes when merged."""

import copy
from pathlib import Path

import peft
import torch

from tests.support.tiny import reference_model


@torch.no_grad()
def write_adapter(base, folder, *, seed=0, **settings):
    """Gives the adapter's folder, and transformers' model with it merged in."""
    torch.manual_seed(seed)
    config = peft.LoraConfig(**{"r": 4, "target_modules": "all-linear", **settings})
    model = peft.get_peft_model(copy.deepcopy(reference_model(base)), config)
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.normal_(std=0.1)
    model.save_pretrained(folder)
    return Path(folder), model.merge_and_unload().eval()


@torch.no_grad()
def logprobs_of(model, token_ids):
    """Of each token after the first."""
    ids = torch.tensor(token_ids)
    logprobs = model(ids[None], use_cache=False).logits[0].float().log_softmax(-1)
    return logprobs[range(len(ids) - 1), ids[1:]]
