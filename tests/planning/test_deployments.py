"""The five deployments plan at full size on their cards, and their twins generate."""

import functools

import pytest

from northbridge.modeling.shares import HeadShares
from northbridge.planning.summary import summarize
from tests.support.direct import Ranks, assert_holds_what_was_planned, plan_for
from tests.support.tiny import reference_logprobs
from tests.support.twins import DEPLOYMENTS, PROMPT, oracle, run_twin, twin

HEAVY = ("attention", "linear", "moe")


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    return functools.cache(lambda number: twin(number, tmp_path_factory.mktemp("twin")))


def full_plan(number, **changes):
    deployment = DEPLOYMENTS[number]
    return plan_for(deployment.folder, hardware=deployment.card, **deployment.flags | changes)


@pytest.mark.parametrize("number", DEPLOYMENTS)
def test_it_plans_at_full_size_with_no_heavy_layer_on_the_reference(number):
    plan = full_plan(number)
    assert plan.max_model_len == DEPLOYMENTS[number].flags.get("max_model_len", 262144)
    assert not [spec for kind, spec, name in plan.specs() if kind in HEAVY and name == "reference"]
    lines = summarize(plan).splitlines()
    assert len(lines) <= 30 and sum("[#" in line for line in lines) == len(plan.ranks)


def test_phi4_splits_by_kv_heads_or_by_layers():
    heads = [rank.blueprint.of_type(HeadShares)[0] for rank in full_plan(1).ranks]
    assert [len(shares.kv.held) for shares in heads] == [3, 3, 2, 2]
    stages = full_plan(1, tensor_parallel_size=1, pipeline_parallel_size=4).ranks
    assert [rank.blueprint.decoder.layers[0] for rank in stages] == [0, 10, 20, 30]


@pytest.mark.parametrize("number", DEPLOYMENTS)
def test_a_twin_selects_the_kernels_of_the_full_plan(twins, number):
    def selection(plan):
        kinds = ("heads", "kv_heads", "head_size", "encoding", "down_encoding", "input_rounding")
        return {
            (interface, name, spec.dtype, *(getattr(spec, kind, None) for kind in kinds))
            for interface, spec, name in plan.specs()
        }

    path, flags = twins(number)
    small = plan_for(path, hardware=DEPLOYMENTS[number].card, **flags)
    # A twin has no vision tower.
    assert selection(small) == selection(full_plan(number, language_model_only=True))


@pytest.mark.parametrize("number", DEPLOYMENTS)
def test_a_twin_matches_transformers_in_float32(twins, number):
    path, flags = twins(number)
    ranks = Ranks(plan_for(path, **flags | {"dtype": "float32", "kv_cache_dtype": "auto"}))
    assert (ranks.logprobs(PROMPT) - reference_logprobs(oracle(path), PROMPT)).abs().max() < 2e-4
    assert_holds_what_was_planned(ranks)


@pytest.mark.parametrize("number", [1, 2, 3, pytest.param(4, marks=pytest.mark.vendors), 5])
def test_a_twin_generates_the_right_tokens(tmp_path, number):
    plan = run_twin(number, tmp_path, new_tokens=8)
    assert len(plan.ranks) == DEPLOYMENTS[number].flags.get("tensor_parallel_size", 1)
