"""The compiled library: finding it, choosing its instruction set, and calling it."""

import ctypes
import functools
import os
import struct
from collections.abc import Sequence
from enum import IntEnum
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from northbridge.backend import NorthbridgeError

LIBRARY = "the compiled CPU kernels"
"""Its name in `Hardware.libraries`."""
INSTRUCTION_SET_VARIABLE = "NORTHBRIDGE_CPU_ISA"
INSTRUCTION_SETS = ("avx512_bf16", "avx512_vnni", "avx512", "avx2", "portable")

# These three follow the enums of csrc/calls.h and csrc/library.cpp.
NUMBERS = {
    "float32": 0,
    "float16": 1,
    "bfloat16": 2,
    "fp8_e4m3": 3,
    "fp8_e5m2": 4,
    "int8": 5,
    "int4": 6,
    "fp4_e2m1": 7,
    "e8m0": 8,
    "int32": 9,
    "int64": 10,
}
ACTIVATIONS = {"silu": 0, "gelu": 1, "gelu_tanh": 2, "relu2": 3}


class Op(IntEnum):
    LINEAR = 0
    MOE = 1
    ATTENTION = 2
    NORM = 3
    ROTARY = 4
    ACTIVATION = 5
    JOIN = 6
    ALL_REDUCE = 7
    ALL_GATHER = 8
    SEND = 9
    RECEIVE = 10
    ROWS = 11
    ROUTING = 12
    ARGMAX = 13
    CONVOLUTION = 14
    DELTA_NET = 15
    STATE_SPACE = 16
    LATENT_ATTENTION = 17
    INDEXER = 18
    ENCODER_ATTENTION = 19
    ADAPTERS = 20


class LibraryMissing(NorthbridgeError):
    pass


class Recorder(Protocol):
    def add_call(self, call: bytes) -> None: ...
    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor: ...


recorder: Recorder | None = None
"""Set while a step is being captured."""


@functools.cache
def _opened() -> ctypes.CDLL:
    folder = Path(__file__).parent
    remedy = "Install a C++17 compiler (g++ or clang++), then reinstall Northbridge."
    paths = [folder / f"_kernels{suffix}" for suffix in EXTENSION_SUFFIXES]
    path = next((path for path in paths if path.exists()), None)
    if path is None:
        note = folder / "_build_failure.txt"
        why = f": {note.read_text().strip()}" if note.exists() else ""
        raise LibraryMissing(f"The CPU kernels were not compiled at install{why}.", remedy)
    try:
        opened = ctypes.CDLL(str(path))
    except OSError as error:
        raise LibraryMissing(f"The compiled CPU kernels do not load: {error}.", remedy) from None
    opened.nb_run.restype = ctypes.c_char_p
    opened.nb_run.argtypes = [ctypes.c_char_p, ctypes.c_int64]
    opened.nb_set_threads.argtypes = [ctypes.c_int64]
    return opened


def available_instruction_sets() -> list[str]:
    """Those that this processor has and the library was built for, best first."""
    return [name for name in INSTRUCTION_SETS if _opened().nb_has_instruction_set(name.encode())]


def instruction_set() -> str:
    available = available_instruction_sets()
    name = os.environ.get(INSTRUCTION_SET_VARIABLE) or available[0]
    if name not in available:
        raise NorthbridgeError(
            f"{INSTRUCTION_SET_VARIABLE} is {name!r}, which this machine cannot run.",
            f"Unset it, or set it to one of: {', '.join(available)}.",
        )
    return name


@functools.cache
def library() -> ctypes.CDLL:
    _opened().nb_use_instruction_set(instruction_set().encode())
    return _opened()


def configure(threads: int) -> None:
    """Takes the instruction set from the environment again, and sets the number of threads."""
    library.cache_clear()
    library().nb_set_threads(threads)


def run(calls: bytes) -> None:
    if failure := library().nb_run(calls, len(calls)):
        raise RuntimeError(failure.decode())


def call(op: Op, *words: int) -> None:
    """Makes one of the calls of csrc/calls.h, given its fields in order."""
    packed = struct.pack(f"{2 + len(words)}q", op, len(words), *words)
    run(packed)
    if recorder is not None:
        recorder.add_call(packed)


def empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Room for a call's result."""
    if recorder is not None:
        return recorder.empty(shape, dtype)
    return torch.empty(size=shape, dtype=dtype)  # Torch parses the keyword more quickly.


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def heads(tensor: Tensor) -> tuple[int, int, int]:
    """The words that locate [tokens, heads, size]."""
    token_stride, head_stride, _ = tensor.stride()
    return tensor.data_ptr(), token_stride, head_stride


def double(value: float) -> int:
    """The word that holds a floating-point field."""
    return struct.unpack("q", struct.pack("d", value))[0]
