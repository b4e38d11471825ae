"""A server's own check reaches the sizes that its plan will serve."""

from dataclasses import replace

import pytest
import torch

from northbridge.backend import (
    AdapterSpec,
    AttentionSpec,
    Buckets,
    EncoderAttentionSpec,
    Hardware,
    HostDevice,
    NorthbridgeError,
)
from northbridge.config import EngineConfig
from northbridge.planning.planner import make_plan
from northbridge.reference.adapters import ReferenceAdapter
from northbridge.reference.attention import ReferenceAttention
from northbridge.reference.encoder import ReferenceEncoderAttention
from northbridge.reference.latent import ReferenceLatentAttention
from northbridge.reference.ops import ReferenceRotary
from northbridge.registry import installed
from northbridge_conformance.rehearsal import Rehearsal
from tests.support.tiny import tiny_model


class RightForSixHeads(ReferenceRotary):
    def run(self, q, k, cos, sin):
        return super().run(q, k, cos, sin if q.shape[1] == 6 else -sin)


class IgnoresTheChosen(ReferenceLatentAttention):
    def run(self, q, q_rotary, latent, k_rotary, chosen, *others):
        first = torch.arange(chosen.shape[1], dtype=chosen.dtype).expand_as(chosen)
        return super().run(q, q_rotary, latent, k_rotary, first, *others)


class WrongInABucketsPrefill(ReferenceAttention):
    def run(self, q, k, v, cache, batch):
        result = super().run(q, k, v, cache, batch)
        if not batch.decodes and batch.query_starts[1] == 1:
            result[0] = 0
        return result


class WrongInALargeImageStep(ReferenceEncoderAttention):
    def run(self, q, k, v, starts, host_starts):
        result = super().run(q, k, v, starts, host_starts)
        result[4096:] = 0
        return result


class ForgetsTheLastSlot(ReferenceAdapter):
    def prepare(self, slots):
        return slots.masked_fill(slots == self.spec.slots - 1, -1)


class StaysCausal(ReferenceAttention):
    def prepare(self, batch):
        return replace(batch, ahead=None)


class WithBuckets(HostDevice):
    name = "bucketed"
    buckets = Buckets(tokens=(16,), sequences=(4,), table_widths=(8,))


@pytest.mark.parametrize(
    ("kernel", "family", "ranks", "changes"),
    [
        (RightForSixHeads, "llama", 2, {}),
        (IgnoresTheChosen, "deepseek_v32", 1, {"top_k": 256}),
        (WrongInABucketsPrefill, "llama", 1, {}),
    ],
)
def test_a_fault_that_needs_the_plans_sizes_is_caught(tmp_path, kernel, family, ranks, changes):
    folder = str(tiny_model(family, tmp_path))
    config = EngineConfig(model=folder, device="reference", tensor_parallel_size=ranks)
    rank = make_plan(config, installed()).ranks[0]
    spec = next(c.spec for c in rank.kernel_choices() if c.interface == kernel.interface)
    spec = replace(spec, **changes)
    rehearsal = Rehearsal(WithBuckets(), rank.hardware, torch.device("cpu"), captures=False)
    rehearsal.check_kernel(kernel.__base__, spec, (1, 16))
    with pytest.raises(NorthbridgeError, match="disagrees with the reference"):
        rehearsal.check_kernel(kernel, spec, (1, 16))


HEADS = {"dtype": "float16", "heads": 1, "kv_heads": 1, "head_size": 16, "scale": 0.25}


@pytest.mark.parametrize(
    ("kernel", "spec", "tokens"),
    [
        (WrongInALargeImageStep, EncoderAttentionSpec(**HEADS), (1, 8192)),
        (StaysCausal, AttentionSpec(page_size=16, both_ways=True, **HEADS), (1, 16)),
        (
            ForgetsTheLastSlot,
            AdapterSpec(dtype="float16", inputs=32, outputs=(16, 8), rank=8, slots=32),
            (1, 5, 37, 260),
        ),
    ],
)
def test_faults_with_images_and_adapters_are_caught(kernel, spec, tokens):
    hardware = Hardware(device="reference", card="host", memory_bytes=1 << 30)
    device = installed().devices["reference"]
    rehearsal = Rehearsal(device, hardware, torch.device("cpu"), captures=False)
    rehearsal.check_kernel(kernel.__base__, spec, tokens)
    with pytest.raises(NorthbridgeError, match="disagrees with the reference"):
        rehearsal.check_kernel(kernel, spec, tokens)
