"""Shares out what the weights leave among the page pools, and finds the context that fits."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass, replace

from northbridge.errors import Refusal
from northbridge.planning.plan import Plan, RankPlan
from northbridge.planning.problems import Problem, Unplannable, flag, size

# Pools grow together, each by what sequences of this length take of it.
_TYPICAL_LENGTH = 8192
# A cache in host memory competes with everything else on the machine, so by default it stops here.
_HOST_CACHE_SHARE = 0.25
_EMULATED_CACHE_BYTES = 1 << 26
# Left free on a card for captured steps, compiled code and the allocator's fragments.
_RESERVE_SHARE = 0.02
_SHORTEST_USEFUL_CONTEXT = 256
SHRINKS = "The context shrinks"


@dataclass(frozen=True)
class Measurement:
    """What rehearsal found on one rank."""

    free_bytes: int
    """What the rank could allocate if it held nothing of the rehearsal."""
    peak_bytes: int
    """The largest step's peak, above weights and cache."""


@dataclass(frozen=True)
class _Budget:
    """One memory, which ranks on a machine's CPU share."""

    ranks: tuple[RankPlan, ...]
    usable: int
    limited_by: str
    cache: int
    """What the cache may take."""
    preferred: int
    """What it takes, unless one sequence needs most of that."""

    def cost(self, pages: Sequence[int]) -> int:
        return sum(_cache_bytes(rank, pages) for rank in self.ranks)


def settle(plan: Plan, measurements: Sequence[Measurement]) -> Plan:
    """The plan with its page counts set by what each rank measured."""
    ranks = tuple(
        replace(rank, activation_bytes=max(rank.activation_bytes, measured.peak_bytes))
        for rank, measured in zip(plan.ranks, measurements, strict=True)
    )
    plan = replace(plan, ranks=ranks)
    free = [measured.free_bytes for measured in measurements]
    try:
        return fit(plan, free)
    except Unplannable as error:
        (problem,) = error.problems
        offers = [flag(name, value) for name, value in problem.fix.items()]
        advice = "" if offers else " Free some memory, quantize, or use more ranks."
        raise Refusal([problem.text + advice], offers) from None


def fit(plan: Plan, free: Sequence[int] | None = None) -> Plan:
    """Fills in pages and cache bytes. A context that the user did not choose shrinks to fit."""
    budgets = _budgets(plan, free)
    wanted = plan.max_model_len
    longest = _longest_context(plan, budgets)
    if longest < wanted:
        problem = _shortage(plan, budgets)
        too_short = longest < min(wanted, _SHORTEST_USEFUL_CONTEXT) and not _cache_is_given(plan)
        if longest == 0 or too_short:
            raise Unplannable(Problem(problem, of_memory=True), draft=plan)
        if plan.pools[1:] and not plan.config.max_model_len and not _cache_is_given(plan):
            # Filling the memory with one sequence would leave no second one a window's pages.
            spared = [replace(budget, cache=budget.cache * 3 // 4) for budget in budgets]
            longest = max(_longest_context(plan, spared), longest // 2)
        longest -= longest % 1024 if longest > 4096 else 0
        if plan.config.max_model_len:
            raise Unplannable(Problem(problem, {"max_model_len": longest}, True), draft=plan)
        notice = f"{SHRINKS} to {longest:,} tokens. {problem}"
        kept = [old for old in plan.notices if not old.startswith(SHRINKS)]
        plan = replace(plan, max_model_len=longest, notices=(*kept, notice))
    pages = _grown(plan, budgets)
    return replace(
        plan,
        pools=tuple(replace(p, pages=n) for p, n in zip(plan.pools, pages, strict=True)),
        ranks=tuple(replace(rank, kv_bytes=_cache_bytes(rank, pages)) for rank in plan.ranks),
    )


def _cache_is_given(plan: Plan) -> bool:
    return bool(plan.config.num_gpu_blocks_override or plan.config.kv_cache_memory_bytes)


def _cache_bytes(rank: RankPlan, pages: Sequence[int]) -> int:
    return sum(count * each for count, each in zip(pages, rank.page_bytes, strict=True))


def _budgets(plan: Plan, free: Sequence[int] | None) -> list[_Budget]:
    sharing: dict[object, list[RankPlan]] = {}
    for rank in plan.ranks:
        memory = rank.machine if rank.hardware.uses_host_memory else rank.rank
        sharing.setdefault(memory, []).append(rank)
    config, budgets = plan.config, []
    for ranks in sharing.values():
        hardware = ranks[0].hardware
        total = hardware.memory_bytes
        usable, limited_by = total, f"the {size(total)} of the {hardware.card}"
        if not config.kv_cache_memory_bytes:
            usable = int(total * config.gpu_memory_utilization)
            limited_by = f"{config.gpu_memory_utilization:g} of {limited_by}"
        if free is not None:
            found = min(free[rank.rank] for rank in ranks) - int(total * _RESERVE_SHARE)
            if found < usable:
                usable, limited_by = max(0, found), f"what is free now on the {hardware.card}"
        cache = usable - sum(rank.weight_bytes + rank.activation_bytes for rank in ranks)
        preferred = cache
        if hardware.emulated and not _cache_is_given(plan):
            preferred = min(cache, _EMULATED_CACHE_BYTES)
        elif hardware.uses_host_memory and not _cache_is_given(plan):
            preferred = min(cache, int(total * _HOST_CACHE_SHARE))
        budgets.append(_Budget(tuple(ranks), usable, limited_by, cache, preferred))
    return budgets


def _least_pages(plan: Plan, length: int) -> list[int]:
    """For one sequence, which always has to fit."""
    step = plan.max_num_batched_tokens
    return [1 + pool.pages_for(length, plan.page_size, step) for pool in plan.pools]


def _page_limits(plan: Plan) -> list[int]:
    """What flags and the largest allocation allow each pool, whatever memory there is."""
    override = plan.config.num_gpu_blocks_override
    limits = [override + 1 if override else 1 << 31] * len(plan.pools)
    for rank in plan.ranks:
        for layer in rank.blueprint.layers if rank.hardware.max_allocation_bytes else ():
            largest = max(layout.bytes for layout in layer.attention.choice.tensors)
            most = (rank.hardware.max_allocation_bytes or 0) // largest
            limits[layer.attention.pool] = min(limits[layer.attention.pool], most)
    return limits


def _within_flag(plan: Plan, pages: Sequence[int]) -> bool:
    allowed = plan.config.kv_cache_memory_bytes
    return not allowed or all(_cache_bytes(rank, pages) <= allowed for rank in plan.ranks)


def _needed_pages(plan: Plan, length: int) -> list[int]:
    override = plan.config.num_gpu_blocks_override
    return [max(pages, (override or 0) + 1) for pages in _least_pages(plan, length)]


def _holds(plan: Plan, budgets: Sequence[_Budget], length: int) -> bool:
    pages = _needed_pages(plan, length)
    return (
        all(count <= limit for count, limit in zip(pages, _page_limits(plan), strict=True))
        and _within_flag(plan, pages)
        and all(budget.cost(pages) <= budget.cache for budget in budgets)
    )


def _longest_context(plan: Plan, budgets: Sequence[_Budget]) -> int:
    lengths = range(1, plan.max_model_len + 1)
    return bisect.bisect(lengths, False, key=lambda length: not _holds(plan, budgets, length))


def _grown(plan: Plan, budgets: Sequence[_Budget]) -> list[int]:
    """The most pages that fit, up to what full sequences and as much again of prefixes can use."""
    least = _needed_pages(plan, plan.max_model_len)
    whole = plan.max_num_seqs * -(-plan.max_model_len // plan.page_size)
    useful = 1 + whole * (2 if plan.config.enable_prefix_caching else 1)
    most = [limit if _cache_is_given(plan) else min(limit, useful) for limit in _page_limits(plan)]
    typical = min(plan.max_model_len, _TYPICAL_LENGTH)
    shares = [pool.pages_for(typical, plan.page_size, 1) for pool in plan.pools]
    rooms = [min(b.cache, max(b.preferred, b.cost(least) * 5 // 4)) for b in budgets]

    def pages(extra: int) -> list[int]:
        return [
            max(low, min(high, low + extra * share // max(shares)))
            for low, high, share in zip(least, most, shares, strict=True)
        ]

    def overflows(extra: int) -> bool:
        over = any(b.cost(pages(extra)) > room for b, room in zip(budgets, rooms, strict=True))
        return over or not _within_flag(plan, pages(extra))

    return pages(bisect.bisect(range(1, 1 << 48), False, key=overflows))


def _shortage(plan: Plan, budgets: Sequence[_Budget]) -> str:
    config, length = plan.config, plan.max_model_len
    pages = _needed_pages(plan, length)
    budget = min(budgets, key=lambda budget: budget.cache - budget.cost(pages))
    if budget.cost(pages) > budget.cache:
        weights = sum(rank.weight_bytes for rank in budget.ranks)
        activations = sum(rank.activation_bytes for rank in budget.ranks)
        who = "The ranks need" if budget.ranks[1:] else f"Rank {budget.ranks[0].rank} needs"
        tokens = (max(pages) - 1) * plan.page_size if config.num_gpu_blocks_override else length
        return (
            f"{who} {size(weights + activations + budget.cost(pages))} (weights {size(weights)}, "
            f"cache for {tokens:,} tokens {size(budget.cost(pages))}, activations "
            f"{size(activations)}), and may use {size(budget.usable)}: {budget.limited_by}."
        )
    need = f"A context of {length:,} tokens needs"
    if not _within_flag(plan, pages):
        cost = max(_cache_bytes(rank, pages) for rank in plan.ranks)
        allowed = size(config.kv_cache_memory_bytes or 0)
        return f"{need} {size(cost)} of cache, and --kv-cache-memory-bytes allows {allowed}."
    if (override := config.num_gpu_blocks_override) and max(pages) > override + 1:
        return f"{need} {max(pages) - 1} pages, and --num-gpu-blocks-override allows {override}."
    return f"{need} a cache tensor larger than the card's largest allocation."
