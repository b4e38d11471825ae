"""The host's limits, read from made-up /proc and /sys trees."""

import os
import sys

import pytest
import torch

from northbridge.backend import NorthbridgeError, host
from northbridge_cpu.device import CpuDevice

MIB = 1 << 20


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Sixteen threads on eight cores. Returns a call that writes more files."""

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(str(text).replace("ROOT", str(tmp_path)) + "\n")

    write({f"cpu{n}/topology/thread_siblings_list": f"{n % 8},{n % 8 + 8}" for n in range(16)})
    monkeypatch.setattr(host, "_PROCESS", tmp_path)
    monkeypatch.setattr(host, "_CPUS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    return write


def limits():
    device = CpuDevice()
    (hardware,), memory = device.probe().hardware, device.memory()
    assert hardware.memory_bytes == memory.total
    return hardware.compute_units, memory.total // MIB, memory.free // MIB


def test_affinity_counts_physical_cores(machine, monkeypatch):
    assert limits()[0] == 8
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 8, 3})
    assert limits()[0] == 2


def test_cgroup_v2_takes_the_tightest_ancestor(machine):
    machine(
        {
            "cgroup": "0::/pod/app",
            "mountinfo": "30 25 0:26 / ROOT/unified rw shared:4 - cgroup2 cgroup2 rw,nsdelegate",
            "unified/pod/cpu.max": "350000 100000",
            "unified/pod/app/cpu.max": "max 100000",
            "unified/pod/memory.max": 200 * MIB,
            "unified/pod/memory.current": 150 * MIB,
            "unified/pod/memory.stat": f"anon 1\nactive_file {10 * MIB}\ninactive_file {20 * MIB}",
            "unified/pod/app/memory.max": "max",
        }
    )
    assert limits() == (3, 200, 80)


def test_cgroup_v1_in_a_container_that_sees_only_its_own_group(machine):
    machine(
        {
            "cgroup": "5:cpu,cpuacct:/docker/abc\n4:memory:/docker/abc\n0::/",
            "mountinfo": "31 25 0:27 /docker/abc ROOT/c rw - cgroup cgroup rw,cpu,cpuacct\n"
            "32 25 0:28 /docker/abc ROOT/m rw - cgroup cgroup rw,memory",
            "c/cpu.cfs_quota_us": 50000,
            "c/cpu.cfs_period_us": 100000,
            "m/memory.limit_in_bytes": 100 * MIB,
            "m/memory.usage_in_bytes": 70 * MIB,
            "m/memory.stat": f"total_inactive_file {5 * MIB}",
        }
    )
    assert limits() == (1, 100, 35)
    machine({"c/cpu.cfs_quota_us": -1, "m/memory.limit_in_bytes": 2**63 - 4096})
    cores, total, _ = limits()
    assert cores == 8 and 100 < total < 2**30


def test_ranks_share_the_cores_unless_told_otherwise(machine, monkeypatch):
    asked = []
    monkeypatch.setattr(torch, "set_num_threads", asked.append)
    device = host.HostDevice()
    for ranks in (1, 3, 20):
        device.activate(0, ranks)
    monkeypatch.setenv("OMP_NUM_THREADS", "5")
    device.activate(0, 2)
    assert asked == [8, 2, 1, 5]
    monkeypatch.setenv("OMP_NUM_THREADS", "all")
    with pytest.raises(NorthbridgeError, match="OMP_NUM_THREADS is 'all'"):
        device.activate(0, 1)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux records a peak")
def test_the_peak_sees_a_temporary_and_then_starts_anew():
    device = CpuDevice()
    before = device.memory()
    torch.ones(200 * MIB, dtype=torch.uint8)
    after, later = device.memory(), device.memory()
    assert after.peak > before.used + 150 * MIB
    assert later.peak < before.used + 50 * MIB
