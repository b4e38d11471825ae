"""Gathers the cases for a device, runs them and applies the rules that span cases."""

import shlex
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

from northbridge.backend import Kernel, NorthbridgeError
from northbridge.registry import installed
from northbridge_conformance.cases import Case, Declined, Result
from northbridge_conformance.kernel_cases import kernel_cases
from northbridge_conformance.perf import perf_cases
from northbridge_conformance.report import Report
from northbridge_conformance.runner import Runner, accepted_spec
from northbridge_conformance.target import Target, find_target

_REFERENCE_DEVICE = "reference"


def run(
    device: str | None = None,
    *,
    hardware: str | None = None,
    emulate: bool = False,
    only: Sequence[str] = (),
    skip: Sequence[str] = (),
    seed: int = 0,
    jobs: int = 1,
    timeout: float = 300,
    perf: bool = False,
    model_flags: Sequence[str] = (),
    on_result: Callable[[Result, int], None] | None = None,
) -> Report:
    """Runs the suite. The arguments are the flags of `northbridge conformance`.

    `only` is `-k`, and `model_flags` is `--model MODEL` with serve's flags. `on_result` gets each
    result as it comes, and the number of cases.
    """
    if jobs < 1 or timeout <= 0:
        raise NorthbridgeError("--jobs and --timeout must be positive.")
    started, target = time.monotonic(), find_target(device, hardware, emulate, seed)
    everything = collect(target, perf, model_flags)
    cases = _select(everything, only, skip)
    results: dict[str, Result] = {}

    def record(result: Result, pattern: str = "") -> None:
        if result.status == "failed":
            flags = [*target.flags(), "-k", pattern or result.id]
            flags += ["--perf"] * ("/perf-" in result.id)
            flags += model_flags if "/planned-" in result.id else []
            result.rerun = shlex.join(["northbridge", "conformance", *flags])
        results[result.id] = result
        if on_result:
            on_result(result, len(cases))

    Runner(target, timeout, record).run(cases, jobs)
    report = Report(target, filters=(*only, *(f"not {pattern}" for pattern in skip)))
    for case in cases:
        result = results[case.id]
        counts = result.status == "failed" or not case.fallback
        (report.cases if counts else report.fallback_cases).append(result)
    for kernel in installed().kernels(target.device):
        own = [c for c in everything if (c.interface, c.subject) == (kernel.interface, kernel.name)]
        declined = all(c.id in results and results[c.id].status == "declined" for c in own)
        if declined and _is_available(kernel, own, target):
            prefix = f"{kernel.interface}/{kernel.name}/"
            problem = "it is available but declined every case, so nothing shows that it works"
            report.cases.append(Result(f"{prefix}passes-a-case", "failed", detail=problem))
            record(report.cases[-1], prefix)
    report.seconds = time.monotonic() - started
    return report


def collect(target: Target, perf: bool = False, model_flags: Sequence[str] = ()) -> list[Case]:
    shared = kernel_cases(target.hardware, target.seed)
    if perf:
        shared += perf_cases(target.hardware)
    cases = []
    for kernel in sorted(installed().kernels(target.device), key=lambda k: k.interface):
        fallback = is_fallback(kernel, target)
        cases += [
            replace(case, subject=kernel.name, fallback=fallback)
            for case in shared
            if case.interface == kernel.interface and not (fallback and case.timed)
        ]
    return cases


def is_fallback(subject: type, target: Target) -> bool:
    return target.device != _REFERENCE_DEVICE and subject.__module__.startswith("northbridge.")


def _select(cases: list[Case], only: Sequence[str], skip: Sequence[str]) -> list[Case]:
    ids = [case.id for case in cases]

    def matching(pattern: str) -> Iterable[str]:
        return [pattern] if pattern in ids else [i for i in ids if fnmatchcase(i, f"*{pattern}*")]

    chosen = {i for pattern in only for i in matching(pattern)} if only else set(ids)
    chosen -= {i for pattern in skip for i in matching(pattern)}
    unmatched = [pattern for pattern in only if not matching(pattern)]
    if unmatched or not chosen:
        raise NorthbridgeError(
            f"No case matches {unmatched[0]!r}." if unmatched else "--skip leaves no case.",
            "A pattern is a part of INTERFACE/NAME/CASE, and may hold *. --list shows the cases.",
        )
    return [case for case in cases if case.id in chosen]


def _is_available(kernel: type[Kernel[Any]], cases: list[Case], target: Target) -> bool:
    """A kernel is not if a library is missing, or if it is meant for the device's other cards."""
    if kernel.libraries - target.hardware.libraries:
        return False
    for card in installed().devices[target.device].cards.values():
        for case in cases:
            try:
                accepted_spec(kernel, case, replace(card, libraries=target.hardware.libraries))
            except Declined:
                continue
            return False
    return True
