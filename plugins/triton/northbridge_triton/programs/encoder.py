"""Flash attention within segments, with no mask and no cache. Scores are kept in base 2."""

import triton
import triton.language as tl


@triton.jit
def _owner(starts: tl.tensor, segments: int, tile: tl.tensor, BLOCK_M: tl.constexpr) -> tl.tensor:
    """The segment that has this tile. Segment s has those from `starts[s] // BLOCK_M + s` on.

    That leaves each segment at most one tile to spare, and needs no list from the host.
    """
    low = 0
    high = segments
    while high - low > 1:
        middle = (low + high) // 2
        is_later = tl.load(starts + middle) // BLOCK_M + middle > tile
        low = tl.where(is_later, low, middle)
        high = tl.where(is_later, middle, high)
    return low


@triton.jit
def _rows(
    head: tl.tensor, tokens: tl.tensor, stride: tl.tensor, ALIGNMENT: tl.constexpr
) -> tl.tensor:
    # Triton notices only multiples of 16, and would read heads of 72 a value at a time.
    return head + tokens.to(tl.int64)[:, None] * (stride // ALIGNMENT * ALIGNMENT)


@triton.jit
def _load(rows: tl.tensor, live: tl.tensor, columns: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    return tl.load(rows + columns, live[:, None] & (columns < SIZE), 0.0)


@triton.jit(do_not_specialize=["segments"], do_not_specialize_on_alignment=["starts"])
def attend_in_segments(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    starts: tl.tensor,
    segments: int,
    q_token_stride: int,
    q_head_stride: int,
    k_token_stride: int,
    k_head_stride: int,
    v_token_stride: int,
    v_head_stride: int,
    SCALE: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_REST: tl.constexpr,
) -> None:
    """A program takes a tile of one head's queries. ALIGNMENT divides every stride.

    A head's columns after the first BLOCK_D, if BLOCK_REST is not 0, are a second tile.
    """
    DTYPE: tl.constexpr = q.dtype.element_ty
    FACTOR: tl.constexpr = SCALE * 1.4426950408889634
    tile = tl.program_id(0)
    segment = _owner(starts, segments, tile, BLOCK_M)
    start = tl.load(starts + segment)
    end = tl.load(starts + segment + 1)
    first_query = start + (tile - start // BLOCK_M - segment) * BLOCK_M
    if first_query >= end:
        return

    head = tl.program_id(1).to(tl.int64)
    q += head * (q_head_stride // ALIGNMENT * ALIGNMENT)
    k += head // GROUP * (k_head_stride // ALIGNMENT * ALIGNMENT)
    v += head // GROUP * (v_head_stride // ALIGNMENT * ALIGNMENT)
    tokens = first_query + tl.arange(0, BLOCK_M)
    live = tokens < end
    columns = tl.arange(0, BLOCK_D)[None, :]
    q_rows = _rows(q, tokens, q_token_stride, ALIGNMENT)
    queries = _load(q_rows, live, columns, SIZE)
    total = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    if BLOCK_REST > 0:
        rest = BLOCK_D + tl.arange(0, BLOCK_REST)[None, :]
        queries_rest = _load(q_rows, live, rest, SIZE)
        total_rest = tl.zeros((BLOCK_M, BLOCK_REST), tl.float32)

    highest = tl.full((BLOCK_M,), -1e30, tl.float32)
    weight = tl.zeros((BLOCK_M,), tl.float32)
    for first_key in range(start, end, BLOCK_N):
        at = first_key + tl.arange(0, BLOCK_N)
        held = at < end
        k_rows = _rows(k, at, k_token_stride, ALIGNMENT)
        v_rows = _rows(v, at, v_token_stride, ALIGNMENT)
        keys = tl.trans(_load(k_rows, held, columns, SIZE))
        scores = tl.dot(queries, keys, input_precision="ieee")
        if BLOCK_REST > 0:
            keys_rest = tl.trans(_load(k_rows, held, rest, SIZE))
            scores = tl.dot(queries_rest, keys_rest, scores, input_precision="ieee")
        scores = tl.where(held[None, :], scores * FACTOR, -float("inf"))
        new_highest = tl.maximum(highest, tl.max(scores, 1))
        shares = tl.exp2(scores - new_highest[:, None])
        decay = tl.exp2(highest - new_highest)
        weight = weight * decay + tl.sum(shares, 1)
        highest = new_highest
        rounded = shares.to(DTYPE)
        values = _load(v_rows, held, columns, SIZE)
        total = tl.dot(rounded, values, total * decay[:, None], input_precision="ieee")
        if BLOCK_REST > 0:
            values_rest = _load(v_rows, held, rest, SIZE)
            total_rest *= decay[:, None]
            total_rest = tl.dot(rounded, values_rest, total_rest, input_precision="ieee")

    factors = (1.0 / weight)[:, None]
    out += (tokens.to(tl.int64) * HEADS + head)[:, None] * SIZE
    tl.store(out + columns, (total * factors).to(DTYPE), live[:, None] & (columns < SIZE))
    if BLOCK_REST > 0:
        tl.store(out + rest, (total_rest * factors).to(DTYPE), live[:, None] & (rest < SIZE))
