"""A broken plugin is reported and skipped, and takes no other down."""

import subprocess
import sys

import pytest

from northbridge.registry import Registry

REFERENCE = ("reference", "northbridge.reference")
HEADER = "from northbridge.backend import *\nAPI_VERSION = 1\n"
DEVICE = """
class Mine(HostDevice):
    name = {!r}
@hookimpl
def register_devices():
    return [Mine()]
"""
BROKEN = {
    "import": ("import a_missing_vendor_library", "a_missing_vendor_library"),
    "exit": ("raise SystemExit('no licence')", "no licence"),
    "version": ("API_VERSION = 99", "API_VERSION is 99"),
    "no_version": ("", "API_VERSION is None"),
    "misspelt_hook": (HEADER + "@hookimpl\ndef register_kernel(): return []", "register_kernel"),
    "hook_raises": (
        HEADER + DEVICE.format("mine") + "@hookimpl\ndef register_kernels(): return 1 / 0",
        "ZeroDivisionError",
    ),
    "class_for_instance": (
        HEADER + DEVICE.format("mine").replace("[Mine()]", "[Mine]"),
        "instances of Device",
    ),
    "taken_name": (HEADER + DEVICE.format("reference"), "already registered by reference"),
}


@pytest.mark.parametrize("fault", BROKEN)
def test_a_broken_plugin_is_reported_and_skipped(fault, tmp_path, monkeypatch):
    source, cause = BROKEN[fault]
    (tmp_path / f"broken_{fault}.py").write_text(source)
    (tmp_path / "sound_plugin.py").write_text(HEADER + DEVICE.format("sound"))
    monkeypatch.syspath_prepend(tmp_path)
    registry = Registry([REFERENCE, ("broken", f"broken_{fault}"), ("sound", "sound_plugin")])
    assert list(registry.devices) == ["reference", "sound"]
    (problem,) = registry.problems
    assert "broken" in problem and cause in problem


def test_registering_our_plugins_imports_no_vendor_library():
    program = (
        "import sys; from northbridge.registry import installed; registry = installed();"
        "print(registry.problems, sorted(registry.devices), [name for name in sys.modules if"
        " name.partition('.')[0] in ('triton', 'intel_extension_for_pytorch', 'fastapi')])"
    )
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert printed.strip() == "[] ['cpu', 'cuda', 'reference', 'rocm', 'xpu'] []"
