"""How many slots of recurrent state there are, and so how many sequences may run at once."""

from collections.abc import Sequence
from dataclasses import replace

from northbridge.modeling.parts import RecurrentPart
from northbridge.planning.budgets import budgets_of
from northbridge.planning.plan import Plan
from northbridge.planning.problems import Problem, Unplannable, size

_STATE_SHARE = 0.5
"""Of the cache's memory, unless --max-num-seqs asks for more. The rest is for pages."""
_SLOTS_PER_SEQUENCE = 3
"""Its own, and snapshots of its prompt and of its answer for the prefix cache."""
_SLOTS_FOR_SHARED_TEXT = 8
"""For snapshots within prompts, such as at the end of a system prompt."""


def fit_slots(plan: Plan, free: Sequence[int] | None) -> Plan:
    """A number of sequences that the user did not choose shrinks to fit."""
    if not any(rank.slot_bytes for rank in plan.ranks):
        return plan
    allocatable = _allocatable_slots(plan)
    affordable, possible = allocatable, allocatable
    for budget in budgets_of(_with_slots(plan, 0), free):
        if slot_bytes := sum(rank.slot_bytes for rank in budget.ranks):
            affordable = min(affordable, int(budget.preferred * _STATE_SHARE) // slot_bytes)
            possible = min(possible, budget.cache // slot_bytes)
    # Slot 0 belongs to no sequence.
    affordable, possible = max(1, affordable - 1), possible - 1
    sequences = plan.max_num_seqs
    if not plan.config.max_num_seqs:
        sequences = min(sequences, affordable)
    elif 1 <= possible < sequences:
        each = size(max(rank.slot_bytes for rank in plan.ranks))
        text = (
            f"--max-num-seqs {sequences} needs recurrent state of {each} for each sequence, and "
            f"there is room for {possible}."
        )
        problem = Problem(text, {"max_num_seqs": affordable}, of_memory=True)
        raise Unplannable(problem, closest=plan)
    useful = sequences
    if plan.caches_prefixes:
        useful = sequences * _SLOTS_PER_SEQUENCE + _SLOTS_FOR_SHARED_TEXT
    least = sequences
    if plan.speculation:  # A sequence's state is copied while its guesses are verified.
        least, useful = sequences + 1, useful + sequences
    slots = 1 + max(least, min(affordable, useful))
    return replace(_with_slots(plan, slots), max_num_seqs=sequences)


def _with_slots(plan: Plan, slots: int) -> Plan:
    ranks = tuple(replace(rank, state_bytes=slots * rank.slot_bytes) for rank in plan.ranks)
    return replace(plan, state_slots=slots, ranks=ranks)


def _allocatable_slots(plan: Plan) -> int:
    """What each card's largest allocation allows, whatever memory there is."""
    most = 1 << 31
    for rank in plan.ranks:
        if limit := rank.hardware.max_allocation_bytes:
            for part in rank.blueprint.of_type(RecurrentPart):
                for _, layout in part.slot:
                    most = min(most, limit // max(1, layout.bytes))
    return most
