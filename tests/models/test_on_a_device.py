"""On a strict device, every family keeps its tensors there and stays within its planned memory."""

import pytest

from northbridge.backend import StandInDevice
from tests.support import toy_cards
from tests.support.direct import Ranks, assert_holds_what_was_planned, plan_for
from tests.support.tiny import FAMILIES, random_tokens, tiny_model

DEVICE = StandInDevice(toy_cards.card())
REGISTRY = toy_cards.registry(DEVICE)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_gives_the_hosts_result(tiny, family):
    flags = {"kv_cache_dtype": "int8_per_token_head", "quantization": "int8"}
    plan, tokens = plan_for(tiny(family), REGISTRY, device="toy", **flags), random_tokens(8)
    ranks = Ranks(plan, REGISTRY, device=DEVICE.activate(0, 1))
    on_host = Ranks(plan, REGISTRY).logprobs(tokens, decodes=1)
    assert (ranks.logprobs(tokens, decodes=1) - on_host).abs().median() < 1e-3
    assert_holds_what_was_planned(ranks)


@pytest.mark.parametrize("family", ["llama", "gemma4_moe"])
def test_the_planned_activations_bound_a_full_step(tmp_path, family):
    folder = tiny_model(family, tmp_path, intermediate_size=4096)
    flags = {"max_num_batched_tokens": 400, "max_num_seqs": 1, "dtype": "bfloat16"}
    plan = plan_for(folder, REGISTRY, device="toy", **flags)
    ranks = Ranks(plan, REGISTRY, tokens=400, device=DEVICE.activate(0, 1))
    before = DEVICE.memory().used
    ranks.step(random_tokens(400), 0, 400)
    assert 0.4 < (DEVICE.memory().peak - before) / plan.ranks[0].activation_bytes <= 1
