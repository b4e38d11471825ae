import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch.distributed import FileStore, HashStore

from northbridge.backend import CommunicatorSpec, NorthbridgeError, Rendezvous
from northbridge_cpu.communicator import SharedMemory

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the communicator needs Linux")

PEER = """
import sys, time, torch
from northbridge.backend import CommunicatorSpec, Rendezvous
from northbridge_cpu.communicator import SharedMemory
store = torch.distributed.FileStore(sys.argv[1])
meeting = Rendezvous(rank=0, store=store, open_timeout=300, timeout=300)
group = SharedMemory(CommunicatorSpec(ranks=2), meeting, torch.device("cpu"))
group.all_reduce(torch.ones(4))
time.sleep(300)
"""


def join(rank, ranks, store, timeout=300, open_timeout=300):
    meeting = Rendezvous(rank=rank, store=store, open_timeout=open_timeout, timeout=timeout)
    return SharedMemory(CommunicatorSpec(ranks=ranks), meeting, torch.device("cpu"))


def on_each(items, work):
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(work, items))


def open_group(ranks, timeout=300):
    store = HashStore()
    return on_each(range(ranks), lambda rank: join(rank, ranks, store, timeout))


def our_mappings():
    return [x for x in Path("/proc/self/maps").read_text().splitlines() if "memfd:northbridge" in x]


def test_collectives_and_messages_of_every_size(instruction_set):
    group = open_group(3)
    torch.manual_seed(0)
    for dtype in (torch.bfloat16, torch.float16, torch.float32, torch.int32, torch.int64):
        for rows, widths in [(1, [1, 0, 2]), (7, [33, 5, 0]), (3, [70_001, 9, 50_000])]:
            terms = torch.randint(-40, 40, (3, rows, sum(widths))).to(dtype)

            def exchange(rank, terms=terms, widths=widths):
                total = rank.all_reduce(terms[rank.rank].clone())
                joined = rank.all_gather(terms[0].split(widths, 1)[rank.rank].contiguous(), widths)
                passed = terms[0] if rank.rank == 0 else torch.empty_like(terms[0])
                if rank.rank > 0:
                    rank.receive(passed, rank.rank - 1)
                if rank.rank < 2:
                    rank.send(passed, rank.rank + 1)
                return total, joined, passed

            for total, joined, passed in on_each(group, exchange):
                assert total.equal(terms.sum(0, dtype=dtype))
                assert joined.equal(terms[0]) and passed.equal(terms[0])
    on_each(group, SharedMemory.close)


def test_a_killed_peer_is_noticed_and_leaves_nothing(tmp_path):
    path, before = str(tmp_path / "store"), len(our_mappings())
    with subprocess.Popen([sys.executable, "-c", PEER, path]) as peer:
        try:
            ours = join(1, 2, FileStore(path))
            assert ours.all_reduce(torch.ones(4)).tolist() == [2] * 4
            opened = [os.readlink(file) for file in Path(f"/proc/{peer.pid}/fd").iterdir()]
            assert not any(name.startswith("/dev/shm") for name in opened)
            assert "/dev/shm" not in Path(f"/proc/{peer.pid}/maps").read_text()
            assert len(our_mappings()) == before + 1
        finally:
            peer.kill()
        # Nobody has waited for it yet, so its process id still exists.
        start = time.monotonic()
        with pytest.raises(RuntimeError, match="rank 0 of this group has ended"):
            ours.all_reduce(torch.ones(4))
        assert time.monotonic() - start < 60
    ours.close()
    assert len(our_mappings()) == before


def test_a_silent_peer_times_out_and_the_failure_spreads():
    first, second = open_group(2, timeout=0.2)
    with pytest.raises(RuntimeError, match=r"rank 1 of this group did not answer within 0\.2 s"):
        first.receive(torch.empty(1), 1)
    with pytest.raises(RuntimeError, match="failed earlier"):
        first.all_reduce(torch.ones(1))
    with pytest.raises(RuntimeError, match="rank 0 of this group has ended or closed"):
        second.all_reduce(torch.ones(1))
    on_each([first, second], SharedMemory.close)
    with pytest.raises(RuntimeError, match="is closed"):
        first.all_reduce(torch.ones(1))


def test_a_message_outlives_its_sender():
    first, second = open_group(2)
    first.send(torch.arange(3), 1)
    first.close()
    second.receive(got := torch.empty(3, dtype=torch.int64), 0)
    assert got.tolist() == [0, 1, 2]
    second.close()


def test_opening_has_a_deadline_and_a_stale_address_is_refused():
    store = HashStore()
    with pytest.raises(RuntimeError, match="rank 1 of this group did not answer"):
        join(0, 2, store, open_timeout=0.1)
    with pytest.raises(NorthbridgeError, match="--communicator-backend gloo"):
        join(1, 2, store)
