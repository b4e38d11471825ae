"""Published checkpoints against transformers, in float32."""

import pytest
import torch
import transformers

from tests.support.direct import Ranks, plan_for

TEXT = "The bridge over the river was built in 1887, and it still carries the railway north to the"


@pytest.mark.parametrize(
    "name", ["openai-community/gpt2", "ibm-granite/granite-3.1-1b-a400m-instruct"]
)
def test_a_real_model_matches_transformers(name):
    tokens = transformers.AutoTokenizer.from_pretrained(name)(TEXT).input_ids
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    with torch.no_grad():
        expected = model(torch.tensor([tokens])).logits[0].log_softmax(-1)
    del model
    plan = plan_for(name, dtype="float32", max_model_len=64)
    error = float((Ranks(plan).logprobs(tokens, decodes=2) - expected).abs().max())
    assert error < 0.002 and not [notice for notice in plan.notices if "config.json" in notice]
