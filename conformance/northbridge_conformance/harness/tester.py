"""What a case works with, in the process that runs it."""

import zlib
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from northbridge.backend import Device, DType, Kernel, torch_dtype
from northbridge_conformance.harness.buffers import Buffers, GuardedAllocations, overlap
from northbridge_conformance.harness.cases import Declined, require
from northbridge_conformance.harness.target import Target
from northbridge_conformance.harness.tolerance import Expected, compare

# Allocators round sizes up, and a real one may hand out a much larger idle block.
_ALLOCATOR_SLACK = 4 << 20
_EMULATED_ALLOCATOR_SLACK = 64 << 10
_RESULTS_KEPT = 6


@dataclass
class Tester:
    """One case's device and random numbers, and the record of what it has shown."""

    target: Target
    device: Device
    torch_device: torch.device
    case_id: str
    rehearsing: bool = False
    """A server is waiting, so checks are brief and leave out what cannot change an answer."""
    may_capture: bool = True
    margin: float = 0.0
    """The largest error so far, as a share of its tolerance."""
    timings: dict[str, float] = field(default_factory=dict)
    features: set[str] = field(default_factory=set)
    """What a pass shows to work, for the support table."""
    capturing: bool = False
    """Still set after a failed capture, which may leave the process unusable."""

    def __post_init__(self) -> None:
        self.hardware = self.target.hardware
        self.seed = zlib.crc32(f"{self.target.seed}/{self.case_id}".encode())
        self.generator = torch.Generator().manual_seed(self.seed)
        self._earlier_results: deque[Tensor] = deque(maxlen=_RESULTS_KEPT)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator)

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self.generator)

    def on_device(self, dtype: DType, *shape: int) -> Tensor:
        """Normal values with no guards around them, for timing."""
        return self.normal(*shape).to(torch_dtype(dtype)).to(self.torch_device)

    def instantiate(self, kernel_class: Any, spec: Any) -> Any:
        return kernel_class(spec, self.hardware, self.torch_device)

    def replays(self, kernel: Kernel[Any]) -> bool:
        return self.may_capture and kernel.capturable

    def compare(self, what: str, got: Tensor, expected: Expected, allowed: float) -> None:
        self.margin = max(self.margin, compare(what, got.cpu(), expected, allowed))

    def need_memory(self, tensors: Sequence[int], copies: int) -> None:
        """Declines unless tensors of these sizes fit; with no `copies` they stay lazily backed."""
        limit = self.hardware.max_allocation_bytes
        if limit is not None and max(tensors) > limit:
            raise Declined("not run: it needs a larger allocation than this card allows")
        if self.target.has_own_memory:
            copies += 1
        if copies * sum(tensors) > self.device.memory().free // 2:
            raise Declined("not run: it needs more than half of the free memory")

    def run_guarded(
        self,
        kernel: Kernel[Any],
        buffers: Buffers,
        call: Callable[[], Any],
        result_dtypes: Sequence[torch.dtype] | None = None,
        returned_input: int | None = None,
    ) -> tuple[Tensor, ...]:
        """Runs the call and checks all of the contract but the numbers.

        Results must be in the spec's dtype, unless `result_dtypes` says otherwise. They must be
        new, except that the one at index `returned_input` may be an input.
        """
        given = buffers.addresses()
        with GuardedAllocations(buffers):
            results = _as_tuple(call())
        self.device.synchronize()
        buffers.verify()
        if result_dtypes is None:
            result_dtypes = [torch_dtype(kernel.spec.dtype)] * len(results)
        require(len(results) == len(result_dtypes), f"it returned {len(results)} tensors")
        for index, (result, dtype) in enumerate(zip(results, result_dtypes, strict=True)):
            require(isinstance(result, Tensor), f"it returned {type(result).__name__}")
            require(result.dtype == dtype, f"its result is {result.dtype}, not {dtype}")
            require(
                result.device.type == self.torch_device.type, f"its result is on {result.device}"
            )
            if index == returned_input and result.data_ptr() in given:
                continue
            require(not buffers.holds_input(result), "its result is one of its inputs")
            require(result.is_contiguous(), "its result is not contiguous")
            self._expect_new(result)
        return results

    def _expect_new(self, result: Tensor) -> None:
        reused = any(overlap(result, earlier) for earlier in self._earlier_results)
        require(not reused, "a run overwrote an earlier result")
        self._earlier_results.append(result)

    def check_workspace(self, kernel: Kernel[Any], tokens: int, call: Callable[[], Any]) -> None:
        """Repeats a call that `run_guarded` made, so one-time costs are already paid."""
        if self.rehearsing:
            return
        self.device.synchronize()
        before = self.device.memory().used
        results = _as_tuple(call())
        self.device.synchronize()
        extra = self.device.memory().peak - before - sum(result.nbytes for result in results)
        if results:  # A kernel that works in place has none.
            self._expect_new(results[0])
        if self.hardware.uses_host_memory and not self.hardware.emulated:
            return  # A process's resident size is too coarse to tell.
        stated = kernel.workspace_bytes(kernel.spec, self.hardware, tokens)
        slack = _EMULATED_ALLOCATOR_SLACK if self.hardware.emulated else _ALLOCATOR_SLACK
        require(
            extra <= stated + slack,
            f"a run on {tokens} tokens held {extra} bytes, and workspace_bytes says {stated}",
        )

    def capture(self, call: Callable[[], Any]) -> Callable[[], list[Tensor]]:
        """Captures the call as a worker would. The result replays it and gives its results."""
        outputs = [result.clone() for result in _as_tuple(call())]

        def call_into_outputs() -> None:
            for output, result in zip(outputs, _as_tuple(call()), strict=True):
                output.copy_(result)

        self.device.synchronize()
        self.capturing = True
        replay = self.device.capture(call_into_outputs)
        self.capturing = False
        if self.device.captures:
            self.features.add("capture")

        def run() -> list[Tensor]:
            replay()
            self.device.synchronize()
            return outputs

        return run


def _as_tuple(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)
