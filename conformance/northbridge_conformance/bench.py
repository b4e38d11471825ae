"""What a case works with, in the process that runs it."""

import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from northbridge.backend import Device, Kernel, torch_dtype
from northbridge_conformance.buffers import Buffers, GuardedAllocations
from northbridge_conformance.cases import Declined, require
from northbridge_conformance.target import Target
from northbridge_conformance.tolerance import Expected, compare, noise

# Allocators round sizes up, and a real one may hand out a much larger idle block.
_ALLOCATOR_SLACK = {"emulated": 64 << 10, "hardware": 4 << 20}


@dataclass(frozen=True)
class Trial:
    """Host inputs for one run, in the order that `run` takes them, and the exact results."""

    inputs: Mapping[str, Tensor | None]
    expected: Sequence[Expected]
    activations: Sequence[str] = ("x",)
    """The inputs that may be strided."""


@dataclass
class Bench:
    target: Target
    device: Device
    torch_device: torch.device
    case_id: str
    margin: float = 0.0
    timings: dict[str, float] = field(default_factory=dict)
    features: set[str] = field(default_factory=set)
    """What a pass shows to work, for the support table."""
    capturing: bool = False
    """Still set after a failed capture, which may leave the process unusable."""

    def __post_init__(self) -> None:
        self.hardware = self.target.hardware
        self.seed = zlib.crc32(f"{self.target.seed}/{self.case_id}".encode())
        self.generator = torch.Generator().manual_seed(self.seed)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator)

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self.generator)

    def compare(self, what: str, got: Tensor, expected: Expected, allowed: float) -> None:
        self.margin = max(self.margin, compare(what, got.cpu(), expected, allowed))

    def need_memory(self, tensors: Sequence[int], copies: int) -> None:
        """Declines unless tensors of these sizes fit; with no `copies` they stay lazily backed."""
        limit = self.hardware.max_allocation_bytes
        if limit is not None and max(tensors) > limit:
            raise Declined("not run: it needs a larger allocation than this card allows")
        if not (self.hardware.uses_host_memory or self.hardware.emulated):
            copies += 1
        if copies * sum(tensors) > self.device.memory().free // 2:
            raise Declined("not run: it needs more than half of the free memory")

    def run_guarded(
        self, kernel: Kernel[Any], buffers: Buffers, call: Callable[[], Any]
    ) -> tuple[Tensor, ...]:
        """Runs the call and checks all of the contract but the numbers."""
        with GuardedAllocations(buffers):
            results = _as_tuple(call())
        self.device.synchronize()
        buffers.verify()
        for index, result in enumerate(results):
            require(isinstance(result, Tensor), f"it returned {type(result).__name__}")
            dtype = torch_dtype(kernel.spec.dtype)
            require(result.dtype == dtype, f"its result is {result.dtype}, not {dtype}")
            require(
                result.device.type == self.torch_device.type, f"its result is on {result.device}"
            )
            # A norm with no residual hands its input back as the total.
            if buffers.holds_input(result) and (kernel.interface, index) == ("norm", 1):
                continue
            require(not buffers.holds_input(result), "its result is one of its inputs")
            require(result.is_contiguous(), "its result is not contiguous")
        return results

    def check_workspace(
        self, kernel: Kernel[Any], tokens: int, call: Callable[[], Any], earlier: Tensor
    ) -> None:
        """Repeats a call that gave `earlier`, so one-time costs are already paid."""
        self.device.synchronize()
        before = self.device.memory().used
        results = _as_tuple(call())
        self.device.synchronize()
        extra = self.device.memory().peak - before - sum(result.nbytes for result in results)
        require(results[0].data_ptr() != earlier.data_ptr(), "a run overwrote an earlier result")
        if self.hardware.uses_host_memory and not self.hardware.emulated:
            return  # A process's resident size is too coarse to tell.
        stated = kernel.workspace_bytes(kernel.spec, self.hardware, tokens)
        require(
            extra
            <= stated + _ALLOCATOR_SLACK["emulated" if self.hardware.emulated else "hardware"],
            f"a run on {tokens} tokens held {extra} bytes, and workspace_bytes says {stated}",
        )

    def capture(self, call: Callable[[], Any]) -> Callable[[], list[Tensor]]:
        """Captures the call as a worker would. The result replays it and gives its results."""
        outputs = [result.clone() for result in _as_tuple(call())]

        def step() -> None:
            for output, result in zip(outputs, _as_tuple(call()), strict=True):
                output.copy_(result)

        self.device.synchronize()
        self.capturing = True
        replay = self.device.capture(step)
        self.capturing = False
        if self.device.captures:
            self.features.add("capture")

        def run() -> list[Tensor]:
            replay()
            self.device.synchronize()
            return outputs

        return run

    def exercise(
        self,
        kernel: Any,
        trial_for: Callable[[int], Trial],
        *,
        tokens: Sequence[int],
        gap: int = 0,
        thorough: bool = True,
        stages: int = 1,
    ) -> None:
        """Checks a kernel that keeps no state between runs, and rounds `stages` times over."""
        allowed = stages * noise(kernel.spec.dtype, kernel.spec.features())

        def compare_all(what: str, results: Sequence[Tensor], trial: Trial) -> None:
            require(len(results) == len(trial.expected), f"it returned {len(results)} tensors")
            for index, expected in enumerate(trial.expected):
                which = f"result {index}" if len(results) > 1 else "the result"
                self.compare(f"{which} {what}", results[index], expected, allowed)

        def check(count: int) -> None:
            trial, buffers = trial_for(count), Buffers(self.torch_device)
            inputs = [
                t if t is None else buffers.place(name, t, gap * (name in trial.activations))
                for name, t in trial.inputs.items()
            ]

            def call() -> Any:
                return kernel.run(*inputs)

            results = self.run_guarded(kernel, buffers, call)
            compare_all(f"for {count} tokens", results, trial)
            if thorough and count == max(tokens):
                # The small ops' specs have no head count, so each head counts as a token.
                rows = sum(
                    math.prod(r.shape[:-1]) for r in results[: 1 + (kernel.interface == "rotary")]
                )
                self.check_workspace(kernel, rows, call, results[0])
            if thorough and kernel.capturable and count in (tokens[0], tokens[len(tokens) // 2]):
                replay, trial = self.capture(call), trial_for(count)
                for tensor, values in zip(inputs, trial.inputs.values(), strict=True):
                    if tensor is not None and values is not None:
                        buffers.refill(tensor, values)
                compare_all(f"of a replay on {count} new tokens", replay(), trial)
                buffers.verify()

        for count in tokens:
            check(count)


def _as_tuple(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)
