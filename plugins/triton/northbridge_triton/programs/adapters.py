"""Low-rank adapters on tokens that are sorted by slot.

A row tile is a slot, and the first and the end of some places in that order. `project_down` leaves
`inner`, float32 [splits, places, projections, padded rank], and `project_up` adds its splits in a
fixed order.
"""

import triton
import triton.language as tl


@triton.jit
def list_row_tiles(
    starts: tl.tensor, row_tiles: tl.tensor, SLOTS: tl.constexpr, BLOCK_M: tl.constexpr
) -> None:
    """A program writes one tile. Those that no slot needs are empty."""
    tile = tl.program_id(0)
    slots = tl.arange(0, triton.next_power_of_2(SLOTS))
    firsts = tl.load(starts + slots, slots < SLOTS, 0)
    ends = tl.load(starts + slots + 1, slots < SLOTS, 0)
    counts = tl.cdiv(ends - firsts, BLOCK_M)
    within = tile - (tl.cumsum(counts, 0) - counts)
    is_owner = (within >= 0) & (within < counts)
    tl.store(row_tiles + 3 * tile, tl.sum(tl.where(is_owner, slots, 0)))
    tl.store(row_tiles + 3 * tile + 1, tl.sum(tl.where(is_owner, firsts + within * BLOCK_M, 0)))
    tl.store(row_tiles + 3 * tile + 2, tl.sum(tl.where(is_owner, ends, 0)))


@triton.jit
def _entry(table: tl.tensor, index: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    at = table + 3 * index
    return tl.load(at), tl.load(at + 1), tl.load(at + 2)


@triton.jit(do_not_specialize=["token_count"], do_not_specialize_on_alignment=["ranks"])
def project_down(
    x: tl.tensor,
    down: tl.tensor,
    ranks: tl.tensor,
    inner: tl.tensor,
    order: tl.tensor,
    row_tiles: tl.tensor,
    token_count: int,
    x_stride: int,
    K: tl.constexpr,
    RANK: tl.constexpr,
    PROJECTIONS: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """A program takes a row tile, some of one projection's rank, and a split of the inputs."""
    RANK_BLOCKS: tl.constexpr = (RANK + BLOCK_R - 1) // BLOCK_R
    slot, first, end = _entry(row_tiles, tl.program_id(0))
    projection = tl.program_id(1) // RANK_BLOCKS
    first_r = tl.program_id(1) % RANK_BLOCKS * BLOCK_R
    rank = tl.load(ranks + slot * PROJECTIONS + projection)
    if (first >= end) | (first_r >= rank):
        return

    split = tl.program_id(2)
    places = first + tl.arange(0, BLOCK_M)
    live = places < end
    r = first_r + tl.arange(0, BLOCK_R)
    x += tl.load(order + places, live, 0).to(tl.int64)[:, None] * x_stride
    down += ((slot * PROJECTIONS + projection).to(tl.int64) * RANK + r)[None, :] * K
    total = tl.zeros((BLOCK_M, BLOCK_R), tl.float32)
    for step in range(split, tl.cdiv(K, BLOCK_K), SPLITS):
        at = step * BLOCK_K + tl.arange(0, BLOCK_K)
        inputs = tl.load(x + at[None, :], live[:, None] & (at < K)[None, :], 0.0)
        weights = tl.load(down + at[:, None], (at < K)[:, None] & (r < rank)[None, :], 0.0)
        total = tl.dot(inputs, weights, total, input_precision="ieee")
    rows = (split * token_count + places).to(tl.int64) * PROJECTIONS + projection
    tl.store(inner + rows[:, None] * (RANK_BLOCKS * BLOCK_R) + r[None, :], total, live[:, None])


@triton.jit(do_not_specialize=["token_count"], do_not_specialize_on_alignment=["ranks"])
def project_up(
    result: tl.tensor,
    up: tl.tensor,
    ranks: tl.tensor,
    inner: tl.tensor,
    order: tl.tensor,
    row_tiles: tl.tensor,
    column_tiles: tl.tensor,
    token_count: int,
    N: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    RANK: tl.constexpr,
    PROJECTIONS: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """A column tile is a projection, and its first and end column in units of ALIGNMENT."""
    DTYPE: tl.constexpr = result.dtype.element_ty
    RANK_BLOCKS: tl.constexpr = (RANK + BLOCK_R - 1) // BLOCK_R
    slot, first, end = _entry(row_tiles, tl.program_id(0))
    projection, first_unit, end_unit = _entry(column_tiles, tl.program_id(1))
    rank = tl.load(ranks + slot * PROJECTIONS + projection)
    if (first >= end) | (rank == 0):
        return

    places = first + tl.arange(0, BLOCK_M)
    live = (places < end)[:, None]
    columns = first_unit * ALIGNMENT + tl.arange(0, BLOCK_N)[None, :]
    held = columns < end_unit * ALIGNMENT
    up += slot.to(tl.int64) * RANK * N
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for block in range(tl.cdiv(rank, BLOCK_R)):
        r = block * BLOCK_R + tl.arange(0, BLOCK_R)
        sums = tl.zeros((BLOCK_M, BLOCK_R), tl.float32)
        for split in tl.static_range(SPLITS):
            rows = (split * token_count + places).to(tl.int64) * PROJECTIONS + projection
            sums += tl.load(inner + rows[:, None] * (RANK_BLOCKS * BLOCK_R) + r[None, :], live, 0.0)
        weights = tl.load(up + r[:, None] * N + columns, (r < rank)[:, None] & held, 0.0)
        total = tl.dot(sums.to(DTYPE), weights, total, input_precision="ieee")
    tokens = tl.load(order + places, places < end, 0).to(tl.int64)
    result += tokens[:, None] * N + columns
    total += tl.load(result, live & held, 0.0).to(tl.float32)
    tl.store(result, total.to(DTYPE), live & held)
