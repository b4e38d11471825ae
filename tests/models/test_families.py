"""Every family against transformers, in prefill and in decode."""

import pytest

from tests.support.direct import Ranks, assert_holds_what_was_planned, plan_for
from tests.support.tiny import FAMILIES, random_tokens, reference_logprobs

TOKENS = random_tokens(41)


def error(folder, tokens=TOKENS, **flags):
    ranks = Ranks(plan_for(folder, dtype="float32", **flags))
    difference = ranks.logprobs(tokens) - reference_logprobs(folder, tokens)
    assert_holds_what_was_planned(ranks)
    return difference.abs().max()


@pytest.mark.parametrize("across, stages", [(1, 1), (4, 2)])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_matches_transformers(tiny, family, across, stages):
    flags = {"tensor_parallel_size": across, "pipeline_parallel_size": stages}
    assert error(tiny(family), **flags) < 2e-4


@pytest.mark.parametrize("family", FAMILIES)
def test_what_transformers_writes_raises_no_notice(tiny, family):
    assert not [notice for notice in plan_for(tiny(family)).notices if "config.json" in notice]
