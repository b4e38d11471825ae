"""Shares out what the weights leave among the page pools, and finds the context that fits."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass, replace

from northbridge.backend import ceil_div
from northbridge.errors import Refusal
from northbridge.modeling.parts import PagedPart
from northbridge.planning.budgets import Budget, budgets_of, cache_is_given, kv_bytes
from northbridge.planning.plan import Plan, Shrinkage
from northbridge.planning.problems import Problem, Unplannable, flag, size
from northbridge.planning.slots import fit_slots
from northbridge.planning.speculation import largest_page_tensor

# Pools grow together, each by what sequences of this length take of it.
_TYPICAL_LENGTH = 8192
_SHORTEST_USEFUL_CONTEXT = 256


@dataclass(frozen=True)
class Measurement:
    """What rehearsal found on one rank."""

    free_bytes: int
    """What the rank could allocate if it held nothing of the rehearsal."""
    peak_bytes: int
    """The largest step's peak, above weights and cache."""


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
    """Fills in slots, pages and their bytes. A context that the user did not choose may shrink."""
    plan = fit_slots(plan, free)
    budgets = budgets_of(plan, free)
    longest = _longest_context(plan, budgets)
    if longest < plan.max_model_len:
        plan = _shrunk(plan, budgets, longest)
    pages = _grown(plan, budgets)
    return replace(
        plan,
        pools=tuple(replace(p, pages=n) for p, n in zip(plan.pools, pages, strict=True)),
        ranks=tuple(replace(rank, kv_bytes=kv_bytes(rank, pages)) for rank in plan.ranks),
    )


def _shrunk(plan: Plan, budgets: Sequence[Budget], longest: int) -> Plan:
    shortage = _shortage(plan, budgets)
    sized_by_user = cache_is_given(plan)
    too_short = longest < _SHORTEST_USEFUL_CONTEXT and not sized_by_user
    if longest == 0 or too_short:
        raise Unplannable(Problem(shortage, of_memory=True), closest=plan)
    if len(plan.pools) > 1 and not plan.config.max_model_len and not sized_by_user:
        # Filling the memory with one sequence would leave no second one a window's pages.
        spared = [replace(budget, cache=budget.cache * 3 // 4) for budget in budgets]
        longest = max(_longest_context(plan, spared), longest // 2)
    if longest > 4096:
        longest -= longest % 1024
    if plan.config.max_model_len:
        problem = Problem(shortage, {"max_model_len": longest}, of_memory=True)
        raise Unplannable(problem, closest=plan)
    return replace(plan, max_model_len=longest, shrinkage=Shrinkage(longest, shortage))


def _least_pages(plan: Plan, length: int) -> list[int]:
    """For one sequence, which always has to fit."""
    step = plan.max_num_batched_tokens
    return [1 + pool.pages_for(length, plan.page_size, step) for pool in plan.pools]


def _page_limits(plan: Plan) -> list[int]:
    """What flags and the largest allocation allow each pool, whatever memory there is."""
    override = plan.config.num_gpu_blocks_override
    limits = [override + 1 if override else 1 << 31] * len(plan.pools)
    windows = [pool.window for pool in plan.pools]
    for rank in plan.ranks:
        if allocation := rank.hardware.max_allocation_bytes:
            for part in rank.blueprint.of_type(PagedPart):
                pool = windows.index(part.window)
                largest = max(layout.bytes for _, layout in part.page)
                limits[pool] = min(limits[pool], allocation // largest)
            if plan.draft:
                limits[0] = min(limits[0], allocation // largest_page_tensor(plan.draft, rank.rank))
    return limits


def _within_flag(plan: Plan, pages: Sequence[int]) -> bool:
    allowed = plan.config.kv_cache_memory_bytes
    return not allowed or all(kv_bytes(rank, pages) <= allowed for rank in plan.ranks)


def _needed_pages(plan: Plan, length: int) -> list[int]:
    override = plan.config.num_gpu_blocks_override
    return [max(pages, (override or 0) + 1) for pages in _least_pages(plan, length)]


def _holds(plan: Plan, budgets: Sequence[Budget], length: int) -> bool:
    pages = _needed_pages(plan, length)
    return (
        all(count <= limit for count, limit in zip(pages, _page_limits(plan), strict=True))
        and _within_flag(plan, pages)
        and all(budget.cost(pages) <= budget.cache for budget in budgets)
    )


def _longest_context(plan: Plan, budgets: Sequence[Budget]) -> int:
    lengths = range(1, plan.max_model_len + 1)
    return bisect.bisect(lengths, False, key=lambda length: not _holds(plan, budgets, length))


def _grown(plan: Plan, budgets: Sequence[Budget]) -> list[int]:
    """The most pages that fit, up to what full sequences and as much again of prefixes can use."""
    least = _needed_pages(plan, plan.max_model_len)
    whole = plan.max_num_seqs * ceil_div(plan.max_model_len, plan.page_size)
    useful = 1 + whole * (2 if plan.caches_prefixes else 1)
    most = _page_limits(plan)
    if not cache_is_given(plan):
        most = [min(limit, useful) for limit in most]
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


def _shortage(plan: Plan, budgets: Sequence[Budget]) -> str:
    config, length = plan.config, plan.max_model_len
    pages = _needed_pages(plan, length)
    budget = min(budgets, key=lambda budget: budget.cache - budget.cost(pages))
    if budget.cost(pages) > budget.cache:
        return _memory_shortage(plan, budget, pages)
    need = f"A context of {length:,} tokens needs"
    if not _within_flag(plan, pages):
        cost = max(kv_bytes(rank, pages) for rank in plan.ranks)
        allowed = size(config.kv_cache_memory_bytes or 0)
        return f"{need} {size(cost)} of cache, and --kv-cache-memory-bytes allows {allowed}."
    override = config.num_gpu_blocks_override
    if override and max(pages) > override + 1:
        return f"{need} {max(pages) - 1} pages, and --num-gpu-blocks-override allows {override}."
    return f"{need} a cache tensor larger than the card's largest allocation."


def _memory_shortage(plan: Plan, budget: Budget, pages: Sequence[int]) -> str:
    tokens = plan.max_model_len
    if plan.config.num_gpu_blocks_override:
        tokens = (max(pages) - 1) * plan.page_size
    needs = {
        "weights": sum(rank.weight_bytes for rank in budget.ranks),
        f"cache for {tokens:,} tokens": budget.cost(pages),
        "recurrent state": sum(rank.state_bytes for rank in budget.ranks),
        "activations": sum(rank.activation_bytes for rank in budget.ranks),
    }
    listed = ", ".join(f"{name} {size(count)}" for name, count in needs.items() if count)
    who = "The ranks need" if len(budget.ranks) > 1 else f"Rank {budget.ranks[0].rank} needs"
    return (
        f"{who} {size(sum(needs.values()))} ({listed}), and may use {size(budget.usable)}: "
        f"{budget.limited_by}."
    )
