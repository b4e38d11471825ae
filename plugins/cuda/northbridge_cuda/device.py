"""Finding NVIDIA cards, and saying why there are none."""

import os
import warnings
from pathlib import Path

import torch

from northbridge.backend import Probe
from northbridge_cuda.cards import CARDS, describe
from northbridge_triton import GraphGpu, pci_cards, triton_problem

_NVIDIA = 0x10DE
_OLDEST_FOR_TRITON = 80


class Cuda(GraphGpu):
    name = "cuda"
    cards = CARDS
    visible_devices_variable = "CUDA_VISIBLE_DEVICES"

    def probe(self) -> Probe:
        has_driver = Path("/dev/nvidiactl").exists()
        present = has_driver or pci_cards(_NVIDIA) > 0
        if torch.version.cuda is None:
            return Probe(
                problem=f"torch {torch.__version__} was built without CUDA.",
                remedy="Install a CUDA build: pip uninstall -y torch && pip install torch",
                present=present,
            )
        with warnings.catch_warnings(record=True) as complaints:
            warnings.simplefilter("always")
            usable = torch.cuda.is_available()
        if usable:
            return self._found()
        visible = os.environ.get(self.visible_devices_variable)
        if has_driver and visible is not None and not complaints:
            return Probe(
                problem=f"{self.visible_devices_variable}={visible!r} hides every card.",
                remedy=f"Unset {self.visible_devices_variable}, or list cards that exist.",
            )
        return Probe(
            problem=str(complaints[0].message) if complaints else "No NVIDIA driver was found.",
            remedy=f"Install a driver for CUDA {torch.version.cuda} and check it with nvidia-smi. "
            "A container also needs --gpus all.",
            present=present,
        )

    def _found(self) -> Probe:
        cards = [torch.cuda.get_device_properties(i) for i in range(torch.cuda.device_count())]
        capabilities = [card.major * 10 + card.minor for card in cards]
        no_triton = triton_problem()
        if min(capabilities) < _OLDEST_FOR_TRITON:
            no_triton = f"The Triton kernels need sm80 or later, and this is sm{min(capabilities)}."
        found = {"triton": not no_triton, "nccl": torch.distributed.is_nccl_available()}
        libraries = frozenset(name for name, works in found.items() if works)
        hardware = tuple(
            describe(
                card.name, capability, card.total_memory, card.multi_processor_count, libraries
            )
            for card, capability in zip(cards, capabilities, strict=True)
        )
        return Probe(hardware, notices=(no_triton,) if no_triton else ())
