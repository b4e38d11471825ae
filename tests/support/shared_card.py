"""A test plugin that lets every rank use the first card, so that one card can run split models."""

import os
from dataclasses import replace

from northbridge_triton import GraphGpu

API_VERSION = 1

_probe, _activate = GraphGpu.probe, GraphGpu.activate


def probe(self):
    found = _probe(self)
    return replace(found, hardware=found.hardware[:1] * 8)


def activate(self, local_rank, local_ranks):
    # NCCL refuses two ranks on one card unless it takes them for two machines.
    os.environ["NCCL_HOSTID"] = f"rank-{local_rank}"
    return _activate(self, 0, 1)


GraphGpu.probe, GraphGpu.activate = probe, activate
