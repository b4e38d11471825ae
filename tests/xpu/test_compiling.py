"""The Triton programs, compiled to SPIR-V by Intel's Triton and built for the card by ocloc."""

import json
import shutil
import subprocess
import sys

import pytest

from northbridge_xpu.cards import CARDS
from tests.support import intel

pytestmark = [pytest.mark.vendors, pytest.mark.timeout(3600)]

A770_SCRATCH_BYTES = 256 << 10


@pytest.mark.parametrize("card", ["arc-a770", "max-1550"])
def test_every_program_builds_and_fits(card, tmp_path):
    assert shutil.which("ocloc"), "On Debian: apt install intel-opencl-icd libze-dev"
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
    assert names >= {"matmul", "attend", "merge", "write", "norm", "rotary", "sort_by_expert"}
    assert (names >= {"expand_weights", "expand_cache"}) == (card == "arc-a770")
    for record in built:
        assert "error" not in record, record
        assert record["shared_bytes"] <= CARDS[card].shared_memory_bytes, record
        assert record["scratch_bytes"] <= A770_SCRATCH_BYTES, record
        if card != "arc-a770" and record["program"] in ("matmul", "attend"):
            assert record["matrix_units"], record
