"""Runs cases in processes of their own, so that a crash or a hang costs one case."""

import gc
import itertools
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any

import torch

from northbridge.backend import Device, Hardware, Kernel, reasons_against
from northbridge.registry import installed
from northbridge_conformance.bench import Bench
from northbridge_conformance.cases import Case, Declined, Mismatch, Result, describe
from northbridge_conformance.kernel_cases import CHECKS
from northbridge_conformance.processes import Child, Lost
from northbridge_conformance.target import Target

_START_SECONDS = 300
_TRACEBACK_CHARACTERS = 3000


def variants(case: Case) -> Iterator[Any]:
    for changes in itertools.product(*([{}, *group] for group in case.alternatives)):
        yield replace(case.spec, **{name: v for change in changes for name, v in change.items()})


def accepted_spec(kernel: type[Kernel[Any]], case: Case, hardware: Hardware) -> Any:
    for spec in variants(case):
        if not reasons_against(kernel, spec, hardware):
            return spec
    raise Declined("; ".join(reasons_against(kernel, case.spec, hardware)))


class Runner:
    def __init__(self, target: Target, timeout: float, on_result: Callable[[Result], None]) -> None:
        self.target, self.timeout, self.on_result = target, timeout, on_result
        self._lock = threading.Lock()
        self._children: set[Child] = set()
        self._stopping = False
        self._start_failure = ""

    def run(self, cases: Sequence[Case], jobs: int) -> None:
        """Cases marked `alone` share one process, and timed ones wait until the card is idle."""
        alone = deque(case for case in cases if case.alone and not case.timed)
        shared = deque(case for case in cases if not case.alone and not case.timed)
        queues = [[shared, alone]] if jobs == 1 else [[alone, shared], *[[shared]] * (jobs - 1)]
        self._drain(queues)
        self._drain([[deque(case for case in cases if case.timed)]])

    def _drain(self, queues: list[list[deque[Case]]]) -> None:
        with ThreadPoolExecutor(len(queues)) as pool:
            try:
                for job in [pool.submit(self._work, own, len(queues)) for own in queues]:
                    job.result()
            except BaseException:
                self._stopping = True
                for child in list(self._children):
                    child.process.kill()
                raise

    def _work(self, queues: list[deque[Case]], jobs: int) -> None:
        child = None
        try:
            while case := self._next(queues):
                started, spec = time.monotonic(), describe(case.spec) if case.spec else ""
                try:
                    child = child or self._start(jobs)
                    child.send(case)
                    while isinstance(answer := child.receive(self.timeout), str):
                        spec = answer
                    result, usable = answer
                except Lost as lost:
                    result, usable = Result(case.id, "failed", detail=str(lost).strip()), False
                    result.seconds = round(time.monotonic() - started, 3)
                result.spec = spec
                if not usable and child is not None:
                    child = self._stop(child)
                with self._lock:
                    if not self._stopping:
                        self.on_result(result)
        finally:
            if child is not None:
                self._stop(child)

    def _next(self, queues: list[deque[Case]]) -> Case | None:
        with self._lock:
            return next((q.popleft() for q in queues if q and not self._stopping), None)

    def _start(self, jobs: int) -> Child:
        if self._start_failure:
            raise Lost(self._start_failure)
        child = Child(serve_cases, self.target.environment())
        self._children.add(child)
        try:
            child.send((self.target, jobs))
            child.receive(_START_SECONDS)
        except Lost as lost:
            self._stop(child)
            self._start_failure = "not run: the device could not be activated"
            raise Lost(f"the device could not be activated: {lost}") from None
        return child

    def _stop(self, child: Child) -> Any:
        self._children.discard(child)
        child.stop()


def serve_cases(connection: Connection) -> None:
    target, jobs = connection.recv()
    device = target.open()
    torch_device = device.activate(0, 1)
    torch.set_num_threads(max(1, torch.get_num_threads() // jobs))
    gc.freeze()
    connection.send(None)
    while True:
        case = connection.recv()
        bench, started = Bench(target, device, torch_device, case.id), time.monotonic()
        result = _run_case(bench, case, connection.send)
        result.seconds = round(time.monotonic() - started, 3)
        gc.collect()
        # Only a fresh process is sure to give a card's memory back.
        large = case.alone and case.interface in CHECKS and result.status != "declined"
        hoards = large and not (bench.hardware.uses_host_memory or bench.hardware.emulated)
        healthy = result.status != "failed" or _still_works(device, torch_device)
        connection.send((result, healthy and not hoards and not bench.capturing))


def _run_case(bench: Bench, case: Case, announce: Callable[[str], None]) -> Result:
    try:
        arguments = []
        kernels = installed().kernels(bench.target.device, case.interface)
        if kernel := next((k for k in kernels if k.name == case.subject), None):
            spec = accepted_spec(kernel, case, bench.hardware)
            announce(describe(spec))
            bench.features |= spec.features()
            arguments = [kernel, spec]
        with torch.inference_mode():
            case.check(bench, *arguments, **case.options)
    except Declined as reason:
        return Result(case.id, "declined", detail=str(reason))
    except Mismatch as problem:
        return Result(case.id, "failed", detail=str(problem))
    except Exception:
        trace = traceback.format_exc()[-_TRACEBACK_CHARACTERS:].rstrip()
        return Result(case.id, "failed", detail=f"it accepted the case and then raised\n{trace}")
    result = Result(case.id, "passed", features=sorted(bench.features), timings=bench.timings)
    result.margin = round(bench.margin, 3)
    return result


def _still_works(device: Device, torch_device: torch.device) -> bool:
    """Some errors, such as an illegal address, stick to the process that caused them."""
    try:
        device.synchronize()
        return torch.ones(4, device=torch_device).sum().item() == 4
    except Exception:
        return False
