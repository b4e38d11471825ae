"""The outcome of a run, as text and as JSON."""

import platform
import textwrap
from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import Any

import torch

from northbridge.backend import API_VERSION
from northbridge_conformance.cases import Result, Status
from northbridge_conformance.target import Target


@dataclass
class Report:
    target: Target
    cases: list[Result] = field(default_factory=list)
    """The plugin's own cases, and every failure."""
    fallback_cases: list[Result] = field(default_factory=list)
    """What the core's reference passed or declined on this device. It counts for nothing."""
    filters: tuple[str, ...] = ()
    seconds: float = 0.0

    def count(self, status: Status) -> int:
        return sum(result.status == status for result in self.cases)

    @property
    def failures(self) -> list[Result]:
        return [result for result in self.cases if result.status == "failed"]

    def assert_passed(self) -> None:
        if self.failures:
            raise AssertionError("\n".join(map(failure_text, self.failures)))

    def to_json(self) -> dict[str, Any]:
        hardware = self.target.hardware

        def listed(results: list[Result]) -> list[dict[str, Any]]:
            return [{name: v for name, v in asdict(result).items() if v} for result in results]

        return {
            "device": self.target.device,
            "card": hardware.card,
            "arch": hardware.arch,
            "libraries": sorted(hardware.libraries),
            "ran": "emulated" if hardware.emulated else "on hardware",
            "emulated": hardware.emulated,
            "api_version": API_VERSION,
            "torch": str(torch.__version__),
            "python": platform.python_version(),
            "seed": self.target.seed,
            "filters": list(self.filters),
            "seconds": round(self.seconds, 1),
            "passed": self.count("passed"),
            "declined": self.count("declined"),
            "failed": self.count("failed"),
            "cases": listed(self.cases),
            "fallback_cases": listed(self.fallback_cases),
        }

    def summary(self) -> str:
        lines = [f"{'':44}{'passed':>8}{'declined':>10}{'failed':>8}"]
        by_subject: dict[str, list[Result]] = {}
        for result in self.cases:
            by_subject.setdefault(result.id.rpartition("/")[0], []).append(result)
        for subject, results in by_subject.items():
            n = Counter(result.status for result in results)
            lines.append(f"{subject:44}{n['passed']:8}{n['declined']:10}{n['failed']:8}")
            reasons = Counter(r.detail for r in results if r.status == "declined").most_common(3)
            lines += [f"    declined {count}: {reason}" for reason, count in reasons]
        lines += self._timings()
        if passed := sum(result.status == "passed" for result in self.fallback_cases):
            lines.append(
                f"\nThe core's fallbacks passed {passed} cases here, which are not counted."
            )
        how = "EMULATED on the CPU" if self.target.hardware.emulated else "on hardware"
        lines.append(
            f"\n{self.target.device} ({self.target.hardware.card}, {how}): "
            f"{self.count('passed')} passed, {self.count('declined')} declined, "
            f"{self.count('failed')} failed in {self.seconds:.0f} s"
        )
        return "\n".join(lines)

    def _timings(self) -> list[str]:
        lines = []
        for result in self.cases:
            if times := result.timings:
                replayed = f"{times['replayed'] * 1e6:.1f}" if "replayed" in times else "-"
                lines.append(
                    f"{result.id:64}{times['kernel'] * 1e6:11.1f}{replayed:>11}"
                    f"{times['reference'] * 1e6:11.1f}{times['reference'] / times['kernel']:9.2f}x"
                )
        heading = (
            f"\n{'microseconds':64}{'kernel':>11}{'replayed':>11}{'reference':>11}{'speed':>10}"
        )
        return [heading, *lines] if lines else []


def failure_text(result: Result) -> str:
    parts = [result.spec, result.detail, f"rerun: {result.rerun}"]
    return f"FAILED {result.id}\n" + textwrap.indent("\n".join(filter(None, parts)), "    ")
