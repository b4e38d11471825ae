"""A Plan on one screen."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any

from northbridge.backend import AttentionSpec, LinearSpec, MoESpec
from northbridge.models.blueprint import Choice, parts
from northbridge.planning.plan import Plan, RankPlan
from northbridge.planning.problems import size

_BAR = 24
_MOST_RANK_ROWS = 8
_ORDINARY_LENGTH = 2048
_SMALL_OPS = ("norm", "rotary", "gated_activation")


def summarize(plan: Plan) -> str:
    config = plan.config
    cards = groupby(rank.hardware.card for rank in plan.ranks)
    where = ", ".join(f"{len(list(same))} x {card}" for card, same in cards)
    split = f"tensor {config.tensor_parallel_size} x pipeline {config.pipeline_parallel_size}"
    lines = [
        f"{plan.source.name}: {plan.family}, {plan.dtype}, on {plan.device} "
        f"({where}{f'; {split}' if plan.ranks[1:] else ''})",
        "",
        *_table(_rank_rows(plan)),
        "",
        *_table(_kernel_rows(plan)),
        "",
        *_table(_capacity_rows(plan)),
        *(f"Note: {notice}" for notice in plan.notices),
    ]
    return "\n".join(lines)


def _table(rows: Iterable[Sequence[str]]) -> list[str]:
    rows = list(rows)
    widths = [max(len(row[column]) for row in rows) for column in range(len(rows[0]))]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _rank_rows(plan: Plan) -> Iterator[Sequence[str]]:
    yield "rank", "layers", "heads", "KV", "weights #", "cache =", "step +", "memory"
    # Many ranks are shown by runs of those that hold about the same.
    many = len(plan.ranks) > _MOST_RANK_ROWS
    for _, run in groupby(plan.ranks, lambda r: _amounts(r) if many else r.rank):
        ranks = list(run)
        indices = [i for rank in ranks for layer in rank.blueprint.layers for i in layer.indices]
        spans = _span(ranks[0].rank, ranks[-1].rank), _span(min(indices), max(indices))
        yield *spans, *_amounts(ranks[0])


def _amounts(rank: RankPlan) -> tuple[str, ...]:
    attentions = [layer.attention for layer in rank.blueprint.layers]
    used = {"#": rank.weight_bytes, "=": rank.kv_bytes, "+": rank.activation_bytes}
    total = rank.hardware.memory_bytes
    bar, reached = "", 0
    for mark, count in used.items():
        reached += count
        bar += mark * max(1, round(_BAR * reached / total) - len(bar))
    return (
        "/".join(dict.fromkeys(str(len(attention.heads)) for attention in attentions)),
        "/".join(dict.fromkeys(str(len(attention.kv_heads)) for attention in attentions)),
        *map(size, used.values()),
        f"[{bar[:_BAR].ljust(_BAR, '.')}] {size(total)}",
    )


def _span(first: int, last: int) -> str:
    return str(first) if first == last else f"{first}-{last}"


def _kernel_rows(plan: Plan) -> Iterator[Sequence[str]]:
    """Parts of one kind that run alike share a row."""
    rows: dict[tuple[str, str, str], dict[str, str]] = {}
    for choice in parts(tuple(rank.blueprint for rank in plan.ranks), Choice):
        key = choice.interface, _kind(choice), choice.kernel
        rows[key] = dict(choice.passed_over) | rows.get(key, {})
    small = {key: rows.pop(key) for key in list(rows) if key[0] in _SMALL_OPS}
    alike = len({(key[2], tuple(passed.items())) for key, passed in small.items()}) == 1
    ordered = dict(sorted(rows.items()))
    for key, passed in small.items():
        ordered[("small ops", "", key[2]) if alike else key] = passed
    if plan.communicator:
        ordered["communicator", "", plan.communicator] = dict(plan.communicators_passed_over)
    yield "part", "kernel", "passed over"
    for (interface, kind, kernel), passed in ordered.items():
        reasons = [
            f"{', '.join(name for name in passed if passed[name] == reason)}: {reason}"
            for reason in dict.fromkeys(passed.values())
        ]
        if kernel == "reference" and plan.device != "reference" and not reasons:
            reasons = [f"(slow, but {plan.device} has no other)"]
        yield f"{interface} {kind}".strip(), kernel, "".join(reasons[:1])
        yield from (("", "", reason) for reason in reasons[1:])


def _kind(choice: Choice[Any]) -> str:
    spec, details = choice.spec, []
    if isinstance(spec, AttentionSpec):
        details = [f"window {spec.window}" if spec.window else "full", f"head {spec.head_size}"]
    elif isinstance(spec, LinearSpec | MoESpec):
        if isinstance(spec, LinearSpec):
            details = [str(spec.encoding)]
        else:
            details = list(dict.fromkeys(map(str, (spec.gate_up_encoding, spec.down_encoding))))
        if spec.input_rounding or choice.weight_only:
            details.append("weight-only" if choice.weight_only else f"{spec.input_rounding} inputs")
    return ", ".join(details)


def _capacity_rows(plan: Plan) -> Iterator[Sequence[str]]:
    length = plan.max_model_len
    fits = f"{length:,} tokens; the cache holds {plan.concurrency(length):,} of that length"
    if length > _ORDINARY_LENGTH:
        fits += f", or {plan.concurrency(_ORDINARY_LENGTH):,} of {_ORDINARY_LENGTH:,}"
    yield "context", fits
    pools = " and ".join(
        f"{pool.pages:,} {f'window-{pool.window}' if pool.window else 'full'}"
        for pool in plan.pools
    )
    cache_type = plan.ranks[0].blueprint.layers[0].attention.choice.spec.cache_type
    held_as = plan.dtype if cache_type == "auto" else cache_type
    yield "cache", f"{pools} pages of {plan.page_size} tokens, in {held_as}"
    captured = "; decodes are captured" if plan.capture else ""
    limits = f"{plan.max_num_seqs} sequences and {plan.max_num_batched_tokens:,} tokens"
    yield "step", f"up to {limits}{captured}"
