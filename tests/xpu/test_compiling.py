"""The Triton programs, compiled to SPIR-V by Intel's Triton and built for the card by ocloc."""

import json
import subprocess
import sys

import pytest

from northbridge_xpu.cards import CARDS
from tests.support import intel, system

pytestmark = [pytest.mark.vendors, pytest.mark.timeout(3600)]

A770_SCRATCH_BYTES = 256 << 10
SPILLING = {"latent_attention", "indexer"}
"""As docs/xpu.md says."""
GEMMS = {"matmul", "attend", "attend_in_segments", "project_down", "project_up"}
A770_PROGRAMS = {"matmul_without_dots", "expand_weights", "expand_cache"}


@pytest.mark.parametrize("card", CARDS)
def test_every_program_builds_and_fits(card, tmp_path):
    system.require("ocloc", "Level Zero's headers")
    prefix, output = intel.prefix("triton-xpu"), tmp_path / "built.json"
    environment = intel.variables(
        "triton-xpu",
        LD_LIBRARY_PATH=str(prefix / "lib"),
        LD_PRELOAD="libstdc++.so.6",
        TRITON_CACHE_DIR=str(prefix / "cache"),
    )
    command = [sys.executable, "-m", "tests.xpu.build_kernels", card, output]
    subprocess.run(command, env=environment, check=True)
    built = json.loads(output.read_text())
    names = {record["program"] for record in built}
    assert names >= {"matmul", "merge", "write", "norm", "rotary", "sort_by_expert", "route"}
    assert names >= {"attend_without_dots", "project_down", "project_up"}
    assert names >= (A770_PROGRAMS if card == "arc-a770" else {"attend", "attend_in_segments"})
    assert card == "arc-a770" or not names & A770_PROGRAMS
    for record in built:
        assert "error" not in record, record
        assert record["shared_bytes"] <= CARDS[card].shared_memory_bytes, record
        if card != "arc-a770" and record["program"] in GEMMS:
            assert record["matrix_units"], record
    battlemage = CARDS["arc-b580"].arch
    recent = battlemage in subprocess.getoutput("ocloc compile --help")
    if recent or CARDS[card].arch != battlemage:
        assert max(record["scratch_bytes"] for record in built) <= A770_SCRATCH_BYTES
    if not recent and card != "arc-a770":
        # Debian 12's is from 2022. It cannot build for the B580, and spills on the Max 1550.
        pytest.skip("It fits, but spills are unchecked: put an ocloc that knows the B580 on PATH.")
    decodes = [
        record for record in built if record["decode"] and record["interface"] not in SPILLING
    ]
    assert decodes and [record for record in decodes if record["scratch_bytes"]] == []
