"""The IPEX kernels on real IPEX 2.8. This is its CPU build, whose XPU kernels are other code."""

import subprocess
import sys
from collections import Counter

import pytest

from tests.support import intel

pytestmark = [pytest.mark.vendors, pytest.mark.timeout(3600)]


def test_conformance_passes_on_the_cpu_build(tmp_path):
    environment = intel.variables("ipex", NORTHBRIDGE_PLUGINS="tests.xpu.ipex_on_cpu")
    results = intel.conformance(environment, tmp_path, "--device=ipex-cpu-build", "-k/ipex/")
    passed = Counter(id.split("/")[0] for id, status in results.items() if status == "passed")
    assert passed["attention"] >= 20 and passed["moe"] >= 10 and passed["linear"] >= 5


def test_the_probe_does_not_take_the_cpu_build_for_a_card():
    code = "from northbridge_xpu.libraries import find_libraries; print(find_libraries())"
    said = subprocess.check_output([sys.executable, "-c", code], env=intel.variables("ipex"))
    assert b"'ipex'" not in said and b"this is its build for CPUs" in said
