import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from northbridge.backend import NormSpec, reasons_against
from northbridge_cpu import native
from northbridge_cpu.device import CpuDevice
from northbridge_cpu.ops import CpuNorm

ROOT = Path(__file__).parents[2]


def test_without_a_compiler_the_build_succeeds_and_the_probe_says_why(tmp_path, monkeypatch):
    shutil.copy(ROOT / "setup.py", tmp_path)
    package = tmp_path / "plugins/cpu/northbridge_cpu"
    shutil.copytree(Path(native.__file__).with_name("csrc"), package / "csrc")
    (tmp_path / "setup.cfg").write_text("[options]\npackage_dir =\n    =plugins/cpu\n")
    no_compiler = os.environ | {"CC": "no-such-compiler", "CXX": "no-such-compiler"}
    command = [sys.executable, "setup.py", "-q", "build_ext", "--inplace"]
    subprocess.run(command, cwd=tmp_path, env=no_compiler, check=True)

    monkeypatch.setattr(native, "__file__", str(package / "native.py"))
    monkeypatch.setattr(native, "_opened", native._opened.__wrapped__)
    probe = CpuDevice().probe()
    (notice,), (hardware,) = probe.notices, probe.hardware
    assert "no-such-compiler" in notice and "reference" in notice and "reinstall" in notice
    spec = NormSpec(dtype="float32", width=8, eps=1e-5)
    assert reasons_against(CpuNorm, spec, hardware) == ["needs the compiled CPU kernels"]

    (package / "_kernels.abi3.so").write_text("cut off")
    assert "do not load" in CpuDevice().probe().notices[0]


def test_the_probe_names_the_instruction_set(instruction_set):
    assert CpuDevice().probe().hardware[0].arch == instruction_set


def test_an_unknown_instruction_set_is_refused(monkeypatch):
    monkeypatch.setenv(native.INSTRUCTION_SET_VARIABLE, "mmx")
    probe = CpuDevice().probe()
    assert not probe.hardware and probe.present
    assert "'mmx'" in probe.problem and "portable" in probe.remedy


def test_a_library_from_other_sources_is_noticed():
    with pytest.raises(RuntimeError, match="out of date"):
        native.call(native.Op.NORM, 1, 2, 3)


@pytest.mark.skipif(not shutil.which("ldd"), reason="needs ldd")
def test_the_library_links_neither_torch_nor_python():
    linked = subprocess.check_output(["ldd", native.library()._name], text=True)
    names = [line.split()[0] for line in linked.splitlines()]
    assert any(name.startswith("libc.") for name in names)
    assert not [name for name in names if any(x in name for x in ("torch", "c10", "python", "omp"))]


@pytest.mark.vendors
@pytest.mark.timeout(1800)
def test_conformance_on_every_instruction_set(instruction_set):
    command = [sys.executable, "-m", "northbridge", "conformance", "--device", "cpu", "-k", "/cpu/"]
    subprocess.run(command, check=True)
