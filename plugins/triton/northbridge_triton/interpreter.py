"""Triton's interpreter, mended where it is silently wrong about bfloat16 and fp8.

It holds them as integers and then computes on those, and it truncates conversions.
"""

import functools
import os
import sys
from collections.abc import Callable
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from northbridge.backend import NorthbridgeError


def _rounded(values: Any) -> Any:
    single = torch.from_numpy(np.array(values, dtype=np.float32))
    return single.bfloat16().view(torch.uint16).numpy()


@functools.cache
def start_interpreter() -> None:
    """Makes this process interpret Triton programs. It must not have imported Triton before."""
    if "triton" in sys.modules and os.environ.get("TRITON_INTERPRET") != "1":
        raise NorthbridgeError(
            "Triton was imported before emulation began.", "Set TRITON_INTERPRET=1 and start again."
        )
    os.environ["TRITON_INTERPRET"] = "1"
    try:
        import triton.language as tl
        from triton.runtime import interpreter
        from triton.runtime.interpreter import InterpreterBuilder, TensorHandle
    except ImportError as error:
        raise NorthbridgeError(f"--emulate needs Triton: {error}.", "pip install triton") from error

    held_as_bits = {
        "bf16": torch.bfloat16,
        "fp8e4nv": torch.float8_e4m3fn,
        "fp8e4b8": torch.float8_e4m3fnuz,
    }

    def widen(handle: Any) -> Any:
        dtype = held_as_bits.get(handle.dtype.scalar.name)
        if dtype is None:
            return handle
        values = torch.from_numpy(np.array(handle.data)).view(dtype).float()
        return TensorHandle(values.numpy(), tl.float32)

    def narrow(handle: Any) -> Any:
        return TensorHandle(_rounded(handle.data), tl.bfloat16)

    def binary_op(original: Callable[..., Any], builder: Any, a: Any, b: Any, op: Any) -> Any:
        result = original(builder, widen(a), widen(b), op)
        return narrow(result) if a.dtype.scalar == tl.bfloat16 else result

    def create_dot(original: Callable[..., Any], builder: Any, a: Any, b: Any, *rest: Any) -> Any:
        return original(builder, widen(a), widen(b), *rest)

    def cast_impl(original: Callable[..., Any], builder: Any, source: Any, to: Any) -> Any:
        return (
            narrow(widen(source))
            if to.scalar == tl.bfloat16
            else original(builder, widen(source), to)
        )

    def mend(replacement: Callable[..., Any]) -> None:
        original = getattr(InterpreterBuilder, replacement.__name__)
        setattr(InterpreterBuilder, replacement.__name__, lambda *a: replacement(original, *a))

    for replacement in (binary_op, create_dot, cast_impl):
        mend(replacement)
    InterpreterBuilder.create_fp_to_fp = lambda self, source, to, _: self.cast_impl(source, to)
    InterpreterBuilder.get_bf16 = lambda _, value: TensorHandle(_rounded([value]), tl.bfloat16)

    # Before Triton 3.9 the interpreter has no name for fnuz.
    fnuz = tl.float8e4b8
    fnuz.to_ir = lambda builder: fnuz
    # Triton redoes integer arithmetic to check for overflow, and then ignores the result.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)

    # Triton rebinds its whole language at every nested call, which doubles the time taken.
    rebind, rebound = interpreter._patch_lang, set()

    def rebind_once(function: Callable[..., Any]) -> SimpleNamespace:
        if function.__module__ not in rebound:
            rebound.add(function.__module__)
            rebind(function)
        return SimpleNamespace(restore=lambda: None)

    interpreter._patch_lang = rebind_once
