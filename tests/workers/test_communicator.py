"""The torch.distributed communicator. Its ranks are threads here, and processes in conformance."""

import os
import random
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
import torch.distributed as dist

from northbridge.backend import CommunicatorSpec, ProcessGroupCommunicator, Rendezvous
from northbridge.reference.communicator import HostGloo
from tests.support.workers import listening_addresses


class VendorLink(ProcessGroupCommunicator):
    """Goes the way of NCCL and oneCCL: torch looks its backend up by name."""

    backend = "vendor"
    imports = ("tests.support.vendor_backend",)
    interface_variables = ("VENDOR_KVS_IFACE",)


def join(kind, store, rank, ranks, open_timeout=60, timeout=60):
    meeting = Rendezvous(rank=rank, store=store, open_timeout=open_timeout, timeout=timeout)
    return kind(CommunicatorSpec(ranks=ranks), meeting, torch.device("cpu"))


def on_ranks(ranks, work):
    with ThreadPoolExecutor(ranks) as pool:
        return list(pool.map(work, range(ranks)))


@pytest.mark.parametrize("seed", range(6))
def test_unequal_parts_and_sums(seed):
    draw, store = random.Random(seed), dist.HashStore()
    ranks, dtype = draw.randint(2, 4), draw.choice([torch.bfloat16, torch.float32, torch.int64])
    widths = [draw.choice([0, 0, 1, 5, 300]) for _ in range(ranks)]
    values = torch.randint(-9, 9, (ranks, 3, 300), generator=torch.manual_seed(seed)).to(dtype)
    parts = [values[rank, :, :width].contiguous() for rank, width in enumerate(widths)]

    def work(rank):
        link = join(HostGloo, store, rank, ranks)
        return link, link.all_reduce(values[rank].clone()), link.all_gather(parts[rank], widths)

    for link, total, gathered in on_ranks(ranks, work):
        assert torch.equal(total, values.sum(0))
        assert torch.equal(gathered, torch.cat(parts, -1))
        link.close()


def test_a_named_backend_gets_groups_of_its_own(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    first, second = (join(VendorLink, dist.HashStore(), 0, 1) for _ in range(2))
    assert os.environ == {"VENDOR_SOCKET_IFNAME": "lo", "VENDOR_KVS_IFACE": "lo"}
    assert not dist.is_initialized()
    first.close()
    assert second.all_reduce(torch.ones(3)).tolist() == [1, 1, 1]
    assert second.all_gather(torch.ones(1, 2), [2]).tolist() == [[1, 1]]
    second.close()


@pytest.mark.parametrize("kind", [HostGloo, VendorLink])
def test_opening_has_a_deadline(kind, monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    with pytest.raises(RuntimeError, match=r"(?i)time"):
        join(kind, dist.HashStore(), 0, 2, open_timeout=0.3)


@pytest.mark.parametrize(("call", "peer"), [("all_reduce", ()), ("receive", (1,))])
def test_a_silent_peer_raises_and_nothing_listens_beyond_loopback(call, peer):
    store = dist.HashStore()
    waiting, silent = on_ranks(2, lambda rank: join(HostGloo, store, rank, 2, timeout=0.3))
    assert listening_addresses([psutil.Process()]) == {"127.0.0.1"}
    with pytest.raises(RuntimeError, match=r"(?i)timed out"):
        getattr(waiting, call)(torch.ones(4), *peer)
    waiting.close()
    silent.close()
