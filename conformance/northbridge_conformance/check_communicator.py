"""Checks of communicators, each rank in a fresh process as in a deployment."""

import contextlib
import hashlib
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from multiprocessing.connection import Connection
from typing import Any

import torch
from torch import Tensor
from torch.distributed import FileStore, PrefixStore

from northbridge.backend import (
    Communicator,
    CommunicatorSpec,
    Rendezvous,
    TensorLayout,
    torch_dtype,
)
from northbridge.registry import installed
from northbridge_conformance.bench import Bench
from northbridge_conformance.buffers import Buffers, as_bytes
from northbridge_conformance.cases import Case, Declined, Mismatch, require
from northbridge_conformance.processes import Child, Lost
from northbridge_conformance.target import Target
from northbridge_conformance.tolerance import Expected, noise

_PATIENCE_SECONDS = 120
_DEADLINE_SECONDS = 2
"""The timeout that a communicator is given where a peer will fail it."""
_GRACE_SECONDS = 20


def communicator_cases(target: Target, name: str) -> Iterator[Case]:
    scenes: dict[str, tuple[Callable[..., None], int]] = {
        f"{ranks}-ranks": (check_calls, ranks) for ranks in (2, 3, 4)
    }
    scenes |= {"peer-dies": (check_death, 2), "peer-never-comes": (check_absence, 2)}
    if not target.has_room_for(2):
        scenes["1-rank"] = (check_calls, 1)
    for label, (check, ranks) in scenes.items():
        spec = CommunicatorSpec(ranks=ranks)
        yield Case(
            "communicator", name, label, check, spec, {"name": name, "spec": spec}, alone=True
        )


def check_calls(bench: Bench, name: str, spec: CommunicatorSpec) -> None:
    with _ranks(bench, name, spec, "calls", spec.ranks) as ranks:
        digests = _answers(ranks)
    require(len(set(digests)) == 1, "all_reduce gave different bits on different ranks")
    bench.features |= {"opens", "collectives"} if spec.ranks > 1 else {"opens"}


def check_death(bench: Bench, name: str, spec: CommunicatorSpec) -> None:
    with _ranks(bench, name, spec, "death", spec.ranks) as (survivor, victim):
        _answers([survivor, victim])
        victim.stop()
        survivor.send(None)
        _require_failure(survivor, "all_reduce", "after its peer died")
    bench.features.add("peer-death")


def check_absence(bench: Bench, name: str, spec: CommunicatorSpec) -> None:
    with _ranks(bench, name, spec, "absence", 1) as (lonely,):
        [started] = _answers([lonely])
        outcome = _require_failure(lonely, "opening and a first all_reduce", "with no peer")
    # Failing for another reason, such as a library that does not load, shows nothing.
    waited = time.time() - started
    require(waited > _DEADLINE_SECONDS / 2, f"it did not wait for its peer: {outcome}")


@contextlib.contextmanager
def _ranks(
    bench: Bench, name: str, spec: CommunicatorSpec, scene: str, started: int
) -> Iterator[list[Child]]:
    communicator = _find(bench.target, name)
    missing = sorted(communicator.libraries - bench.hardware.libraries)
    if reasons := [f"needs {m}" for m in missing] or list(communicator.check(spec, bench.hardware)):
        raise Declined("; ".join(reasons))
    if not bench.target.has_room_for(spec.ranks):
        raise Declined(f"not run: it needs {spec.ranks} cards")
    with contextlib.ExitStack() as cleanup:
        folder, children = cleanup.enter_context(tempfile.TemporaryDirectory()), []
        environment = {**bench.target.environment(), **communicator.environment}
        for rank in range(started):
            children.append(child := Child(serve_rank, environment))
            cleanup.callback(child.stop)
            child.send((bench.target, bench.case_id, name, spec, rank, folder, scene))
        yield children


def _answers(ranks: Sequence[Child]) -> list[Any]:
    """Raises the first failure to arrive, which the others' are most likely to follow from."""
    with ThreadPoolExecutor(len(ranks)) as pool:
        waits = [pool.submit(child.receive, _PATIENCE_SECONDS) for child in ranks]
        for wait in as_completed(waits):
            outcome = wait.exception() or wait.result()
            if isinstance(outcome, Exception):
                for child in ranks:
                    child.process.kill()
                raise Mismatch(f"rank {waits.index(wait)}: {outcome}")
        return [wait.result() for wait in waits]


def _require_failure(rank: Child, what: str, when: str) -> Exception:
    try:
        outcome = rank.receive(_DEADLINE_SECONDS + _GRACE_SECONDS)
    except Lost as lost:
        late = f"{what} still waited {_GRACE_SECONDS} seconds past its timeout, {when}"
        require(rank.process.poll() is not None, late)
        return lost
    require(isinstance(outcome, Exception), f"{what} returned a result {when}")
    return outcome


def _find(target: Target, name: str) -> type[Communicator]:
    return next(c for c in installed().communicators(target.device) if c.name == name)


def serve_rank(connection: Connection) -> None:
    target, case_id, name, spec, rank, folder, scene = connection.recv()
    try:
        device = target.open()
        bench = Bench(target, device, device.activate(rank, spec.ranks), case_id)
        store = FileStore(f"{folder}/store", -1)

        def open_group(group: str, opening: float, waiting: float) -> Communicator:
            own = PrefixStore(group, store)
            meeting = Rendezvous(rank=rank, store=own, open_timeout=opening, timeout=waiting)
            return _find(target, name)(spec, meeting, bench.torch_device)

        def add_ones(group: Communicator) -> None:
            group.all_reduce(torch.ones(8, device=bench.torch_device)).cpu()

        with torch.inference_mode():
            if scene == "absence":
                connection.send(time.time())
                add_ones(open_group("a", _DEADLINE_SECONDS, _DEADLINE_SECONDS))
            elif scene == "death":
                group = open_group("a", _PATIENCE_SECONDS, _DEADLINE_SECONDS)
                store.set(f"open/{rank}", "")
                store.wait([f"open/{peer}" for peer in range(spec.ranks)])
                add_ones(group)
                connection.send(None)
                connection.recv()
                add_ones(group)
            else:
                groups = [open_group(g, _PATIENCE_SECONDS, _PATIENCE_SECONDS) for g in "ab"]
                digest = _Calls(bench, groups).run()
                store.set(f"done/{rank}", "")
                store.wait([f"done/{peer}" for peer in range(spec.ranks)])
                for group in groups:
                    group.close()
                connection.send(digest)
                return
        connection.send(None)
    except Mismatch as problem:
        connection.send(problem)
    except Exception:
        connection.send(Mismatch(traceback.format_exc(limit=-6).rstrip()))
    connection.recv()  # Leaving now would make the other ranks fail too, and hide the cause.


class _Calls:
    """One rank's part. Every rank draws all ranks' inputs, so each knows the right answers."""

    def __init__(self, bench: Bench, groups: Sequence[Communicator]) -> None:
        self.bench, self.groups, self.group = bench, groups, groups[0]
        self.rank, self.ranks = self.group.rank, self.group.spec.ranks
        self.buffers, self.digest = Buffers(bench.torch_device), hashlib.sha256()

    def run(self) -> str:
        for dtype in (*self.bench.hardware.dtypes, "int32", "int64"):
            self.reduce(dtype, [(1,), (3, 7), (5, 4099)])
            self.gather(dtype, (3,), [1 + 5 * rank for rank in range(self.ranks)])
            self.pass_around(dtype, [(1,), (6, 333)])
        dtype = self.bench.hardware.dtypes[0]
        self.reduce(dtype, [(1 + turn % 4, 96) for turn in range(60)])
        # Larger than a fixed staging buffer is likely to be.
        self.reduce("float32", [(1100, 4099)])
        self.pass_around("float32", [(1100, 4099)])
        self.gather("float32", (37,), [50_021 - 9 * rank for rank in range(self.ranks)])
        for empty in range(self.ranks if self.ranks > 1 else 0):
            self.gather(dtype, (2, 3), [4 * (rank != empty) for rank in range(self.ranks)])
        self.gather(dtype, (), [8] * self.ranks)
        if self.group.capturable and self.bench.device.captures:
            self.replay()
        self.buffers.verify()
        return self.digest.hexdigest()

    def draw(self, dtype: str, *shape: int) -> Tensor:
        # Integers too large for a float of the same width to hold exactly.
        size = {"int32": 2**27, "int64": 2**58}.get(dtype)
        if size:
            return torch.randint(-size, size, shape, generator=self.bench.generator).to(
                torch_dtype(dtype)
            )
        return self.bench.normal(*shape).to(torch_dtype(dtype))

    def writable(self, values: Tensor) -> Tensor:
        return self.buffers.allocate("a tensor", TensorLayout.of(values)).copy_(values)

    def reduce(self, dtype: str, shapes: Sequence[tuple[int, ...]]) -> None:
        """Results are read only after the last call, and the ranks take turns at being late."""
        inputs, results = [self.draw(dtype, self.ranks, *shape) for shape in shapes], []
        for turn, parts in enumerate(inputs):
            time.sleep(0.003 * (turn % (self.ranks + 2) == self.rank))
            group = self.groups[turn % 3 == 2]
            results.append(group.all_reduce(self.writable(parts[self.rank])))
        for parts, result in zip(inputs, results, strict=True):
            self.check_sum(dtype, parts, result)

    def check_sum(self, dtype: str, parts: Tensor, result: Tensor) -> None:
        what = f"all_reduce of {dtype} {list(parts.shape[1:])}"
        got = self.on_host(what, result, parts[0])
        self.digest.update(as_bytes(got.contiguous()).numpy().tobytes())
        if parts.is_floating_point():
            expected = Expected(parts.double().sum(0)[None], parts.double().norm(dim=0)[None])
            self.bench.compare(what, got[None], expected, 2 * noise(dtype, set()))
        else:
            require(got.equal(parts.sum(0).to(got.dtype)), f"{what} is not the sum")

    def gather(self, dtype: str, leading: tuple[int, ...], widths: list[int]) -> None:
        whole = self.draw(dtype, *leading, sum(widths))
        own = whole.split(widths, -1)[self.rank].contiguous()
        part = self.buffers.place("part", own) if own.numel() else own.to(self.bench.torch_device)
        what = f"all_gather of {dtype} parts {widths} wide"
        got = self.on_host(what, self.group.all_gather(part, widths), whole)
        require(got.equal(whole), f"{what} is not the parts in the order of their ranks")

    def pass_around(self, dtype: str, shapes: Sequence[tuple[int, ...]]) -> None:
        """Each rank in turn sends to the next, and at once reuses what it sent."""
        for sender in range(self.ranks if self.ranks > 1 else 0):
            receiver = (sender + 1) % self.ranks
            for message in [self.draw(dtype, *shape) for shape in shapes]:
                if self.rank == sender:
                    self.group.send(tensor := self.writable(message), receiver)
                    tensor.zero_()
                elif self.rank == receiver:
                    self.group.receive(tensor := self.writable(torch.zeros_like(message)), sender)
                    what = f"{dtype} {list(message.shape)} from rank {sender}"
                    require(tensor.cpu().equal(message), f"it did not receive the {what}")

    def replay(self) -> None:
        x, widths = self.writable(torch.zeros(4, 96)), [96] * self.ranks
        replay = self.bench.capture(
            lambda: (self.group.all_reduce(x.clone()), self.group.all_gather(x, widths))
        )
        for _ in range(3):
            parts = self.draw("float32", self.ranks, 4, 96)
            x.copy_(parts[self.rank])
            total, joined = replay()
            self.check_sum("float32", parts, total)
            require(
                joined.cpu().equal(torch.cat(list(parts), -1)), "a replayed all_gather is wrong"
            )

    def on_host(self, what: str, result: Tensor, like: Tensor) -> Tensor:
        found = (result.device.type, result.dtype, list(result.shape))
        wanted = (self.bench.torch_device.type, like.dtype, list(like.shape))
        require(found == wanted, f"{what} gave {found}, not {wanted}")
        return result.cpu()
