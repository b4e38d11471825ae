"""Which optional libraries work here."""

import functools
import importlib.util
import os
import subprocess
import sys

import torch

from northbridge_triton import triton_problem
from northbridge_xpu.oneccl import library_folder

_IMPORT_SECONDS = 180
_IPEX = "intel_extension_for_pytorch"
_OPTIONAL = {
    "ipex": (_IPEX, f"assert {_IPEX}._C._has_xpu(), 'this is its build for CPUs'"),
    "oneccl-bind-pt": ("oneccl_bindings_for_pytorch", ""),
}


def find_libraries() -> tuple[frozenset[str], tuple[str, ...]]:
    """Those that work, and a notice for each that should and does not."""
    no_triton = triton_problem()
    notices = [no_triton] if no_triton else []
    found = {
        "triton": not no_triton,
        "xccl": torch.distributed.is_xccl_available(),
        "oneccl": library_folder() is not None,
    }
    for library, (module, check) in _OPTIONAL.items():
        if importlib.util.find_spec(module) is None:
            continue
        problem = import_problem(module, check)
        found[library] = not problem
        if problem:
            notices.append(
                f"{library} is installed but unusable, so it is left out ({problem}). "
                f"Install its XPU build for torch {torch.__version__}, or uninstall it."
            )
    return frozenset(name for name, works in found.items() if works), tuple(notices)


@functools.cache
def import_problem(module: str, check: str = "") -> str:
    """Imports it in another process: beside the wrong torch, these exit or crash."""
    command = [sys.executable, "-P", "-c", f"import torch, {module}\n{check}"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    try:
        trial = subprocess.run(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            timeout=_IMPORT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return f"importing it took over {_IMPORT_SECONDS} seconds"
    if trial.returncode == 0:
        return ""
    last_words = trial.stdout.strip().splitlines()[-1:]
    return ": ".join([f"importing it ended with status {trial.returncode}", *last_words])
