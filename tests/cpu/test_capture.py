import gc
from dataclasses import replace

import pytest
import torch

from northbridge.backend import (
    AdapterSpec,
    AdapterWeights,
    Encoding,
    GatedActivationSpec,
    LinearSpec,
    RoutingSpec,
    random_weight,
    torch_dtype,
)
from northbridge.reference.adapters import ReferenceAdapter
from northbridge.reference.routing import ReferenceRouting
from northbridge_cpu import native
from northbridge_cpu.adapters import CpuAdapter
from northbridge_cpu.device import CpuDevice
from northbridge_cpu.linear import CpuLinear
from northbridge_cpu.ops import CpuGatedActivation
from northbridge_cpu.routing import CpuRouting

DEVICE = CpuDevice()
ON = (DEVICE.probe().hardware[0], torch.device("cpu"))


class NoTorchOps(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, *_):
        raise AssertionError(f"{function} ran")


def mlp():
    linear = CpuLinear(LinearSpec(dtype="float32", inputs=48, outputs=96, encoding=Encoding()), *ON)
    linear.load(random_weight(Encoding(), 96, 48, "float32"), None)
    gating = CpuGatedActivation(
        GatedActivationSpec(dtype="float32", width=48, activation="silu"), *ON
    )
    return lambda x: gating.run(*linear.run(x).chunk(2, -1))


def with_torch_ops(x, layer):
    early = layer(x)
    for _ in range(3):
        best, places = layer(x).topk(3)
        x = layer(x * best.softmax(1)[:, :1] + torch.tensor(0.5))
        x = layer(x.add_(places.sum(-1, keepdim=True), alpha=0.01).T.contiguous().T.contiguous())
    return x + early


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_replays_of_several_sizes_follow_their_inputs(mode):
    torch.manual_seed(0)
    with mode():
        layer, x, out = mlp(), torch.zeros(8, 48), torch.zeros(8, 48)
        replays = {
            rows: DEVICE.capture(lambda n=rows: out[:n].copy_(with_torch_ops(x[:n], layer)))
            for rows in (8, 3, 4)
        }
        gc.collect()
        for rows in (3, 8, 4, 3):
            want = with_torch_ops(x.normal_()[:rows], layer)
            replays[rows]()
            assert out[:rows].equal(want)


def test_consecutive_kernels_replay_as_one_call_on_a_few_buffers(monkeypatch):
    layer, x, addresses, calls = mlp(), torch.ones(2, 48), set(), []

    def step():
        hidden = x
        for _ in range(20):
            hidden = layer(hidden)
            addresses.add(hidden.data_ptr())

    run = native.run
    monkeypatch.setattr(native, "run", lambda packed: calls.append(run(packed)))
    replay = DEVICE.capture(step)
    calls.clear()
    replay()
    assert len(calls) == 1
    assert len(addresses) <= 3


def test_captures_share_the_memory_of_large_torch_results():
    x, out, addresses = torch.zeros(40, 4096), torch.zeros(40, 4096), set()

    def step(rows):
        scaled = x[:rows] * 2
        addresses.add(scaled.data_ptr())
        out[:rows].copy_(scaled.tanh() + scaled)

    replays = {rows: DEVICE.capture(lambda n=rows: step(n)) for rows in range(33, 41)}
    assert len(addresses) <= 3
    for rows, replay in replays.items():
        want = x.normal_()[:rows] * 2
        replay()
        assert out[:rows].equal(want.tanh() + want)


@pytest.mark.parametrize("read", [lambda x: x.sum().item(), lambda x: x[x > 0], torch.nonzero])
def test_a_step_that_depends_on_its_data_is_refused(read):
    with pytest.raises(RuntimeError, match="depends on the data"):
        DEVICE.capture(lambda: read(torch.ones(3)))
    assert native.recorder is None


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize(("experts", "top_k"), [(3, 3), (32, 8), (61, 2), (128, 2), (512, 10)])
def test_a_router_replays_without_torch_and_breaks_ties_alike(dtype, experts, top_k):
    torch.manual_seed(experts)
    scores, results = torch.zeros(5, experts, dtype=torch_dtype(dtype)), []

    def route(kernel):
        spec = RoutingSpec(dtype=dtype, experts=experts, top_k=top_k)
        renormalized = replace(spec, renormalize=True)
        return [*kernel(spec, *ON).run(scores), *kernel(renormalized, *ON).run(scores)]

    with torch.inference_mode():
        replay = DEVICE.capture(lambda: results.extend(route(CpuRouting)))
    for _ in range(20):
        scores.normal_(std=2).round_()
        scores[0, 1] = torch.nan
        with NoTorchOps():
            replay()
        for got, want in zip(results, route(ReferenceRouting), strict=True):
            torch.testing.assert_close(got, want, rtol=1e-6, atol=0, equal_nan=True)


def test_adapters_replay_without_torch_and_follow_their_slots():
    torch.manual_seed(0)
    spec = AdapterSpec(dtype="float32", inputs=48, outputs=(48,), rank=8, slots=3)
    weights = AdapterWeights(
        torch.zeros(3, 1, 8, 48), torch.zeros(3, 8, 48), torch.zeros(3, 1, dtype=torch.int32)
    )
    layer, kernel = mlp(), CpuAdapter(spec, *ON)
    x, slots, results = torch.zeros(6, 48), torch.full((6,), -1, dtype=torch.int32), []

    def step():
        results.append(layer(x))
        kernel.run(x, results[0], weights, kernel.prepare(slots))

    replay = DEVICE.capture(step)
    for slot, rank in enumerate((3, 8, 5)):
        weights.down[slot, :, :rank].normal_()
        weights.up[slot, :rank].normal_()
        weights.ranks[slot] = rank
        slots.random_(-1, 3)[0] = slot
        want = layer(x.normal_())
        ReferenceAdapter(spec, *ON).run(x, want, weights, slots)
        with NoTorchOps():
            replay()
        torch.testing.assert_close(results[0], want, rtol=1e-4, atol=1e-4)
