"""Finding Intel cards, and saying why there are none."""

import os
import warnings
from pathlib import Path

import torch

from northbridge.backend import Hardware, Probe
from northbridge_triton import TorchGpu, triton_problem
from northbridge_xpu.cards import CARDS, describe

_INSTALL = "pip install --force-reinstall torch --index-url https://download.pytorch.org/whl/xpu"


class Xpu(TorchGpu):
    name = "xpu"
    torch_name = "xpu"
    cards = CARDS
    visible_devices_variable = "ZE_AFFINITY_MASK"

    def probe(self) -> Probe:
        if not torch.xpu._is_compiled():
            return Probe(
                problem=f"torch {torch.__version__} was built without XPU.",
                remedy=f"Install an XPU build: {_INSTALL}",
            )
        return Probe(problem="No Intel GPU driver was found.", remedy="Install it.")
