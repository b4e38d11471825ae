"""Triton programs that expand packed data into the plain matrices that torch's kernels take."""

import triton
import triton.language as tl

from northbridge_triton.programs.cache import load_rows
from northbridge_triton.programs.words import scale_values, unpack


@triton.jit(do_not_specialize=["matrix", "first", "end"])
def expand_weights(
    out: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    row_scales: tl.tensor,
    group_index: tl.tensor,
    matrix: tl.tensor,
    first: int,
    end: int,
    N: tl.constexpr,
    K: tl.constexpr,
    DATA_WIDTH: tl.constexpr,
    ELEMENT: tl.constexpr,
    BITS: tl.constexpr,
    SCALE_TYPE: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    RUN: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Dequantizes rows `first` to `end` of one matrix of a stack that `repack` made."""
    WORDS: tl.constexpr = BLOCK_K * BITS // 32
    step = tl.program_id(1)
    base = matrix.to(tl.int64)
    n = (first + tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]).to(tl.int64)
    live = n < end
    word = step * WORDS + tl.arange(0, WORDS)[None, :]
    stored = ((base * (DATA_WIDTH // 4) + word // 4) * N + n) * 4 + word % 4
    words = tl.load(data + stored, live & (word < DATA_WIDTH), 0)
    values = unpack(words, ELEMENT, BITS, tl.float16).to(tl.float32)

    runs = step * BLOCK_K + tl.arange(0, BLOCK_K // RUN)[None, :] * RUN
    if group_index is None:
        groups = tl.minimum(runs // GROUP_SIZE, GROUPS - 1)
    else:
        groups = tl.load(group_index + base * K + runs, runs < K, 0)
    at = (base * GROUPS + groups) * N + n
    factors = scale_values(tl.load(scales + at, live, 0), SCALE_TYPE).to(tl.float32)
    if row_scales is not None:
        factors *= tl.load(row_scales + base * N + n, live, 0.0)
    values = tl.reshape(values, (BLOCK_N, BLOCK_K // RUN, RUN))
    if zeros is not None:
        values -= tl.load(zeros + at, live, 0).to(tl.float32)[:, :, None]
    values = tl.reshape(values * factors[:, :, None], (BLOCK_N, BLOCK_K))
    k = step * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
    tl.store(out + (n - first) * K + k, values.to(out.dtype.element_ty), live & (k < K))


@triton.jit(do_not_specialize=["first", "count"], do_not_specialize_on_alignment=["pages"])
def expand_cache(
    out: tl.tensor,
    data: tl.tensor,
    ranges: tl.tensor,
    pages: tl.tensor,
    first: int,
    count: int,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PAGE: tl.constexpr,
    ROW_WIDTH: tl.constexpr,
    ELEMENT: tl.constexpr,
    BITS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """Copies `count` of one sequence's keys or values to [KV heads, count, head size]."""
    head = tl.program_id(1).to(tl.int64)
    index = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    live = index < count
    page = tl.load(pages + (first + index) // PAGE, live, 0).to(tl.int64)
    rows = (page * KV_HEADS + head) * PAGE + (first + index) % PAGE
    DTYPE: tl.constexpr = out.dtype.element_ty
    tile = load_rows(data, ranges, rows, live, ROW_WIDTH, ELEMENT, BITS, BLOCK_D, DTYPE)
    columns = tl.arange(0, BLOCK_D)[None, :]
    out += (head * count + index)[:, None] * SIZE + columns
    tl.store(out, tile, live[:, None] & (columns < SIZE))
