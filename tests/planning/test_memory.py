"""Budgets, pools, and refusals whose offers really plan."""

import json
import pickle
import random
import shlex

import pytest

from northbridge.errors import Refusal
from northbridge.planning.memory import Measurement, settle
from tests.support.direct import plan_for
from tests.support.toy_cards import GIB, card, device, registry
from tests.support.twins import DEPLOYMENTS

PHI4, GEMMA_MOE, GLM, QWEN, GEMMA = (each.folder for each in DEPLOYMENTS.values())
TOY = registry(
    device(
        card(),
        card("toy-8", 8 * GIB),
        card("toy-80", 80 * GIB),
        card("small-pieces", 80 * GIB, max_allocation_bytes=GIB // 2),
        card("shared", 80 * GIB, uses_host_memory=True),
    )
)


def plan(model, hardware="toy-24", **flags):
    return plan_for(model, TOY, hardware=hardware, **flags)


def total(rank):
    return rank.weight_bytes + rank.kv_bytes + rank.activation_bytes


def as_flags(offer):
    changes = {}
    for part in offer.split(", "):
        words = shlex.split(part)
        pairs = [(words[1], "null")] if words[0] == "no" else zip(*[iter(words)] * 2, strict=True)
        for flag, value in pairs:
            is_text = value[0].isalpha() and value != "null"
            changes[flag[2:].replace("-", "_")] = value if is_text else json.loads(value)
    return changes


@pytest.mark.parametrize(
    "model, billions", [(PHI4, 14.66), (GLM, 32.57), (QWEN, 7.62), (GEMMA, 11.91)]
)
def test_weights_come_to_the_published_parameter_counts(model, billions):
    (rank,) = plan(model, "toy-80", language_model_only=True).ranks
    assert rank.weight_bytes / 2e9 == pytest.approx(billions, abs=0.01)


def test_layers_of_different_kinds_share_the_budget():
    made = plan(GEMMA, "toy-80", kv_cache_dtype="int4_per_token_head")
    (rank,) = made.ranks
    assert [pool.window for pool in made.pools] == [None, 1024]
    assert rank.page_bytes == (8 * 520 * 16, 40 * 2112 * 16)
    assert 0 <= 0.9 * 80 * GIB - total(rank) < sum(rank.page_bytes)
    assert made.concurrency(made.max_model_len) > 1 and made.concurrency(2048) > 256


def test_the_smallest_card_sets_the_pages():
    made = plan(QWEN, "toy-80,toy-24", tensor_parallel_size=2)
    assert made.pools == plan(QWEN, tensor_parallel_size=2).pools


def test_ranks_in_host_memory_share_it():
    assert plan(PHI4, "shared", tensor_parallel_size=4, dtype="float32").max_model_len == 16384
    with pytest.raises(Refusal, match="The ranks need"):
        plan(GLM, "shared", tensor_parallel_size=4, dtype="float32")


def test_no_tensor_exceeds_the_largest_allocation():
    with pytest.raises(Refusal, match=r"cannot allocate more than 512\.0 MiB") as caught:
        plan(QWEN, "small-pieces")
    assert "--tensor-parallel-size 3" in caught.value.offers
    made = plan(QWEN, "small-pieces", tensor_parallel_size=4)
    assert made.pools[0].pages * 16 * 128 * 2 == GIB // 2


def test_a_context_that_was_not_asked_for_shrinks():
    made = plan(GEMMA, "toy-80", gpu_memory_utilization=0.38)
    assert made.max_model_len < 262144 and f"to {made.max_model_len:,} tokens" in made.notices[-1]
    assert made.concurrency(2048) >= 4


def test_the_context_on_offer_is_the_longest_that_fits():
    flags = {"hardware": "toy-80", "gpu_memory_utilization": 0.38}
    with pytest.raises(Refusal) as caught:
        plan(GEMMA, max_model_len=262144, **flags)
    longest = as_flags(caught.value.offers[0])["max_model_len"]
    with pytest.raises(Refusal):
        plan(GEMMA, max_model_len=longest + 1024, **flags)


def test_a_refusal_says_when_nothing_helps():
    with pytest.raises(Refusal, match="No change of flags") as caught:
        plan(GEMMA_MOE, "shared", hf_overrides={"num_experts": 4096})
    assert not caught.value.offers


def test_flags_that_size_the_cache(tiny):
    made = plan(tiny("gemma3"), num_gpu_blocks_override=7)
    assert [pool.pages for pool in made.pools] == [8, 8] and made.max_model_len == 7 * 16
    with pytest.raises(Refusal, match="needs 8 pages, and --num-gpu-blocks-override allows 7"):
        plan(tiny("gemma3"), num_gpu_blocks_override=7, max_model_len=113)
    (rank,) = plan(QWEN, kv_cache_memory_bytes=3 * GIB).ranks
    assert 0 <= 3 * GIB - rank.kv_bytes < rank.page_bytes[0]


def test_a_refusal_lists_every_problem():
    with pytest.raises(Refusal) as caught:
        plan(PHI4, max_model_len=99999, pipeline_parallel_size=41, quantization="awq")
    assert len(caught.value.problems) == 3
    with pytest.raises(Refusal) as caught:
        plan(PHI4, max_model_len=99999, attention_backend="none")
    said = str(caught.value)
    assert "16384 tokens" in said and "does not exist" in said and "weights 27.3 GiB" in said
    with pytest.raises(Refusal) as caught:
        plan(PHI4, "toy-99", tensor_parallel_size=41)
    assert len(caught.value.problems) == 2


@pytest.mark.parametrize("seed", range(24))
def test_a_plan_fits_and_so_does_every_offer(seed):
    rng = random.Random(seed)
    model = rng.choice([PHI4, GEMMA_MOE, GLM, QWEN, GEMMA])
    flags = {
        "hardware": rng.choice(["toy-8", "toy-24"]),
        "max_model_len": rng.choice([None, 16000, 250000]),
        "tensor_parallel_size": rng.choice([1, 1, 2, 3]),
        "pipeline_parallel_size": rng.choice([1, 1, 2]),
        "kv_cache_dtype": rng.choice(["auto", "fp8"]),
        "gpu_memory_utilization": rng.choice([0.7, 0.9]),
    }
    try:
        plans = [plan(model, **flags)]
    except Refusal as refusal:
        assert refusal.offers and len(str(refusal).splitlines()) <= 25
        plans = [plan(model, **flags | as_flags(offer)) for offer in refusal.offers]
        assert not any("shrinks" in notice for made in plans for notice in made.notices)
    for made in plans:
        share = made.config.gpu_memory_utilization
        assert all(total(rank) <= share * rank.hardware.memory_bytes for rank in made.ranks)
        longest = made.max_model_len, made.page_size, made.max_num_batched_tokens
        assert all(pool.pages > pool.pages_for(*longest) for pool in made.pools)


def test_rehearsal_settles_the_pages():
    made = plan(QWEN)
    (rank,) = made.ranks
    assert settle(made, [Measurement(23 * GIB, 1)]) == made
    (settled,) = settle(made, [Measurement(23 * GIB, rank.activation_bytes + GIB)]).ranks
    assert settled.kv_bytes == pytest.approx(rank.kv_bytes - GIB, abs=rank.page_bytes[0])

    crowded = [Measurement(rank.weight_bytes + rank.activation_bytes + GIB, 1)]
    shrunk = settle(made, crowded)
    assert total(shrunk.ranks[0]) < crowded[0].free_bytes and "free now" in shrunk.notices[-1]
    with pytest.raises(Refusal, match=f"--max-model-len {shrunk.max_model_len}"):
        settle(plan(QWEN, max_model_len=32768), crowded)
    with pytest.raises(Refusal, match="free now"):
        settle(made, [Measurement(GIB, 1)])


def test_a_plan_is_data():
    made = plan(GEMMA_MOE, tensor_parallel_size=2)
    assert pickle.loads(pickle.dumps(made)) == made
    data = json.loads(made.to_json())
    assert data["max_model_len"] == made.max_model_len
    for rank, described in zip(made.ranks, data["ranks"], strict=True):
        sizes = [described[f"{kind}_bytes"] for kind in ("weight", "kv", "activation")]
        assert sum(sizes) == total(rank)
        parts = described["blueprint"]["stacks"][-1]["kinds"][0]["parts"]
        assert [part["kernel"] for part in parts if part.get("interface") == "moe"] == ["reference"]
