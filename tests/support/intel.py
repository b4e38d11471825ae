"""Intel's real libraries for `make test-vendors`, each set in a folder that is built on first use.

A set is laid over the current environment, so Northbridge and its dependencies are installed once.
"""

import json
import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

ROOT = Path(__file__).parents[2]
_SETS = {
    "oneccl": ["oneccl==2022.1.2"],
    # It has libfabric 1.21, which fails on a killed run's shared memory.
    "old-libfabric": ["--no-deps", "impi-rt==2021.14.2"],
    "ipex": ["torch==2.8.0", "intel-extension-for-pytorch==2.8.0"],
    "triton-xpu": ["triton-xpu==3.3.0b1", "intel-sycl-rt==2026.2.1", "setuptools"],
}


def prefix(name):
    folder, wanted = ROOT / f".venv-{name}", " ".join(_SETS[name])
    stamp = folder / "installed"
    if not stamp.exists() or stamp.read_text() != wanted:
        venv.create(folder, symlinks=True)
        pip = [sys.executable, "-m", "pip", "--python", folder / "bin" / "python"]
        subprocess.run([*pip, "install", "--quiet", "--no-compile", *_SETS[name]], check=True)
        stamp.write_text(wanted)
    return folder


def variables(name=None, **more):
    """For a process that imports from this set first, and can import the tests' modules."""
    folders = [sysconfig.get_path("purelib", "venv", {"base": prefix(name)})] if name else []
    folders += filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])
    return os.environ | {"PYTHONPATH": os.pathsep.join(folders), **more}


def conformance(environment, folder, *flags):
    """Runs the suite, requires that it passes, and gives each case's status by id."""
    report = folder / "report.json"
    command = [sys.executable, "-m", "northbridge_conformance", "--json", report, *flags]
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    return {case["id"]: case["status"] for case in json.loads(report.read_text())["cases"]}
