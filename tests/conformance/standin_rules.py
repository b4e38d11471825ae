"""The stand-in's rules. test_standin.py runs these in a process of their own, because a device
cannot be taken out of torch again."""

import contextlib

import pytest
import torch

from northbridge.backend import Hardware, StandInDevice

MIB = 1 << 20
CARD = Hardware(device="small", card="small", memory_bytes=64 * MIB, max_allocation_bytes=40 * MIB)
DEVICE = StandInDevice(CARD)


@pytest.fixture(params=[contextlib.nullcontext, torch.inference_mode])
def x(request):
    with request.param():
        yield torch.arange(12.0, device=DEVICE.activate(0, 1)).view(3, 4)


def test_numbers_are_real_and_views_share_them(x):
    x[1:, ::2].mul_(-1)
    want = torch.arange(12.0).view(3, 4)
    want[1:, ::2] *= -1
    assert x.device.type != "cpu"
    assert (x @ x.T).cpu().equal(want @ want.T)
    assert DEVICE.backing(x.T).equal(want.T)
    assert torch.tensor([[1, 2]], device=x.device).squeeze_(0).tolist() == [1, 2]


@pytest.mark.parametrize(
    "mix",
    [
        lambda x: x + torch.ones(4),
        lambda x: torch.ones(3, 4).add_(x),
        lambda x: torch.cat([x, torch.ones(1, 4)]),
        lambda x: x[torch.tensor([0, 1])],
        lambda x: torch.nn.functional.linear(x, torch.ones(2, 4)),
        lambda x: x.numpy(),
        lambda x: x.double(),
        lambda x: DEVICE.backing(torch.ones(1)),
    ],
)
def test_what_a_card_would_refuse_raises(x, mix):
    with pytest.raises(RuntimeError):
        mix(x)


def test_memory_is_counted_and_limited(x):
    before = DEVICE.memory().used
    view = torch.empty(30 * MIB, dtype=torch.uint8, device=x.device)[:5]
    assert DEVICE.memory().used == before + 30 * MIB
    with pytest.raises(torch.OutOfMemoryError, match="out of memory"):
        x.new_empty(36 * MIB, dtype=torch.uint8)
    del view
    with pytest.raises(torch.OutOfMemoryError, match="at once"):
        x.new_empty(41 * MIB, dtype=torch.uint8)
    report = DEVICE.memory()
    assert (report.used, report.peak) == (before, before + 30 * MIB)
    assert DEVICE.memory().peak == before


def test_empty_tensors_hold_nan(x):
    assert torch.empty_like(x).isnan().all()


def test_a_replay_repeats_ops_and_launches_but_no_python(x):
    result, factors = torch.zeros_like(x), [2]

    def step():
        scaled = torch.zeros_like(x).add_(x * factors[0])
        host = DEVICE.backing(scaled)
        DEVICE.launch(lambda: host.neg_())
        result.copy_(scaled + 1)

    replay = DEVICE.capture(step)
    factors[0] = 100
    for value in (5, 7):
        x.fill_(value)
        replay()
        assert result.unique().tolist() == [1 - 2 * value]


@pytest.mark.parametrize(
    "read",
    [
        lambda x: x.sum().item(),
        lambda x: x.cpu(),
        lambda x: x.tolist(),
        lambda x: bool(x[0, 0]),
        lambda x: x.nonzero(),
        lambda x: x[x > 3],
        lambda x: x.unique(),
        lambda x: x.long().flatten().bincount(),
        lambda x: x.repeat_interleave(x[:, 0].long(), dim=0),
        lambda x: torch.ones(3, 4).copy_(x),
        lambda x: torch.tensor([1, 2], device=x.device),
        lambda x: DEVICE.synchronize(),
    ],
)
def test_the_host_may_not_take_part_in_a_capture(x, read):
    with pytest.raises(RuntimeError, match="being captured"):
        DEVICE.capture(lambda: read(x))
    read(x)
