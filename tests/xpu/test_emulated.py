"""The A770's own kernel choices and launch code, run by Triton's interpreter."""

import pytest

from northbridge.config import EngineConfig
from northbridge.planning.planner import make_plan
from northbridge.registry import installed
from tests.support import intel
from tests.support.twins import DEPLOYMENTS, run_twin

EMULATED = ("--hardware", "arc-a770", "--emulate")


def test_prefills_that_take_several_tiles(tmp_path):
    weights = ("int4-act-order-zeros", "nvfp4", "fp8_e5m2")
    cases = [f"linear/triton_onednn/{name}" for name in (*weights, "int4-g128-zeros-unaligned")]
    experts = ("dense-down", "nvfp4-token-counts", "mxfp4-clamp-bias", "ungated-weighs-inputs")
    cases += [f"moe/triton_onednn/{name}" for name in experts]
    attention = ("window-32", "soft-cap", "cache-int4_per_token_head", "both-ways-long-window")
    cases += [f"attention/triton_sdpa/{name}" for name in attention]
    cases += [f"encoder_attention/sdpa/{name}" for name in ("heads-6-on-2", "long-and-many")]
    environment = intel.variables(NORTHBRIDGE_PLUGINS="tests.xpu.small_tiles")
    results = intel.conformance(environment, tmp_path, *EMULATED, *(f"-k{id}" for id in cases))
    assert results == dict.fromkeys(cases, "passed")


@pytest.mark.vendors
@pytest.mark.timeout(3600)
def test_deployment_4s_twin_generates_the_right_tokens_over_real_oneccl(tmp_path, monkeypatch):
    monkeypatch.setenv("CCL_ROOT", str(intel.prefix("oneccl")))
    # The prompt must come in one step, or it would be short enough for the decode kernels.
    changes = {"hardware": "arc-a770", "emulate": True, "max_num_batched_tokens": 32}
    plan = run_twin(4, tmp_path, distributed_executor_backend="ray", **changes)
    flags = DEPLOYMENTS[4].flags | {"hardware": "arc-a770", "load_format": "dummy"}
    full = make_plan(EngineConfig(model=str(DEPLOYMENTS[4].folder), **flags), installed())
    ours, theirs = ({(i, name) for i, _, name in each.specs()} for each in (plan, full))
    assert ours == theirs and plan.communicator == "oneccl_host"


@pytest.mark.vendors
@pytest.mark.timeout(3600)
def test_conformance_passes_with_the_communicator_cases_on_real_oneccl(tmp_path):
    environment = intel.variables(CCL_ROOT=str(intel.prefix("oneccl")))
    results = intel.conformance(environment, tmp_path, *EMULATED, "--skip=/reference/", "--jobs=2")
    on_oneccl = [status for id, status in results.items() if "/oneccl_host" in id]
    assert on_oneccl == ["passed"] * 10
