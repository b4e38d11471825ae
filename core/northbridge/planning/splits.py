"""How heads, widths and layers are shared out: in whole units, not in equal parts."""


def split(total: int, ranks: int, unit: int = 1) -> list[range]:
    """Consecutive parts that start on a multiple of `unit`, larger first. Some may be empty."""
    each, extra = divmod(-(-total // unit), ranks)
    edges = [min(total, unit * (rank * each + min(rank, extra))) for rank in range(ranks + 1)]
    return [range(edges[rank], edges[rank + 1]) for rank in range(ranks)]


def split_heads(heads: int, kv_heads: int, ranks: int) -> list[tuple[range, range]]:
    """Each rank's query and KV heads. Where ranks outnumber KV heads, several share one."""
    group = heads // kv_heads
    if ranks <= kv_heads:
        return [(range(kv.start * group, kv.stop * group), kv) for kv in split(kv_heads, ranks)]
    return [
        (range(kv * group + part.start, kv * group + part.stop), range(kv, kv + 1))
        for kv, sharers in enumerate(split(ranks, kv_heads))
        for part in split(group, len(sharers))
    ]


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
