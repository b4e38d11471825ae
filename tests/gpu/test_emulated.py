"""The GPU plugins' own kernel choices and launch code, run by Triton's interpreter."""

import pytest

from northbridge.config import EngineConfig
from northbridge.planning.planner import make_plan
from northbridge.registry import installed
from tests.support.twins import DEPLOYMENTS, run_twin


def kernel_names(plan):
    return {(interface, name) for interface, _, name in plan.specs()}


@pytest.mark.parametrize(
    "number", [*(pytest.param(n, marks=pytest.mark.vendors) for n in (1, 2, 3)), 5]
)
def test_a_twin_generates_the_right_tokens_on_its_card(number, tmp_path):
    deployment = DEPLOYMENTS[number]
    plan = run_twin(number, tmp_path, hardware=deployment.card, emulate=True)
    full = EngineConfig(model=str(deployment.folder), hardware=deployment.card, **deployment.flags)
    assert kernel_names(plan) == kernel_names(make_plan(full, installed()))
