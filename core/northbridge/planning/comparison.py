"""`plan --compare`: the fewest of each card that hold a model, and a bound on their speed."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from northbridge.backend import Hardware, LinearSpec, MoESpec
from northbridge.config import EngineConfig
from northbridge.errors import Refusal
from northbridge.modeling.parts import KernelChoice
from northbridge.planning.attempt import Attempts
from northbridge.planning.devices import DeviceChoice, named_cards
from northbridge.planning.flags import flag_problems
from northbridge.planning.plan import Plan, RankPlan
from northbridge.planning.planner import prepare_attempts
from northbridge.planning.problems import Unplannable
from northbridge.planning.summary import table
from northbridge.registry import Registry

_CARDS_IN_A_MACHINE = 8
_COUNTS = (*range(1, _CARDS_IN_A_MACHINE + 1), 16, 24, 32)
_AS_GIVEN = "as given"


@dataclass(frozen=True)
class Fit:
    tensor_parallel_size: int
    pipeline_parallel_size: int
    tokens_per_second_bound: int | None


@dataclass(frozen=True)
class Comparison:
    model: str
    context: int
    sequences: int
    cards: dict[str, dict[str, Fit | str]]
    """By card and then by kind of weights. Where nothing fits, it has the reason."""


def compare_cards(config: EngineConfig, registry: Registry) -> Comparison:
    if config.tensor_parallel_size * config.pipeline_parallel_size > 1:
        raise Refusal(["--compare finds the number of ranks. Leave out the parallel sizes."])
    cards = _candidates(config, registry)
    attempts = prepare_attempts(replace(config, hardware=None), registry, hardware=cards[:1])
    if problems := list(flag_problems(config, attempts.outline, None)):
        raise Refusal([problem.text for problem in problems])
    context = config.max_model_len or attempts.outline.usual_context
    configs = {_AS_GIVEN: replace(config, max_model_len=context)}
    stored_quantized = attempts.outline.model_config.get("quantization_config")
    if not (stored_quantized or config.quantization or config.load_in_low_bit):
        configs |= {q: replace(configs[_AS_GIVEN], quantization=q) for q in ("fp8", "int4")}
    fits = {}
    for card in cards:
        attempts.devices = DeviceChoice(registry.devices[card.device], (card,), unlimited=True)
        fits[card.card] = {name: _fewest(attempts, each) for name, each in configs.items()}
    return Comparison(attempts.source.name, context, config.max_num_seqs or 1, fits)


def summarize_comparison(comparison: Comparison) -> str:
    kinds = list(next(iter(comparison.cards.values())))
    rows = [["card", *(heading for kind in kinds for heading in (kind, "bound"))]]
    reasons: defaultdict[str, list[str]] = defaultdict(list)
    for card, fits in comparison.cards.items():
        rows.append([card, *(cell for fit in fits.values() for cell in _cells(fit))])
        for fit in fits.values():
            if isinstance(fit, str):
                reasons[fit].append(card)
    sequences = f"{comparison.sequences} x {comparison.context:,} tokens"
    return "\n".join(
        [
            f"{comparison.model}: the fewest cards that hold {sequences}",
            "",
            *table(rows),
            "",
            "A count is --tensor-parallel-size, times --pipeline-parallel-size if there are two.",
            "A bound is not a measurement. It is the tokens a second that those sequences would",
            "decode together if reading the weights and multiplying by them were all the work.",
            *(f"No {', '.join(dict.fromkeys(cards))}: {why}" for why, cards in reasons.items()),
        ]
    )


def _cells(fit: Fit | str) -> tuple[str, str]:
    if isinstance(fit, str):
        return "no", ""
    count = str(fit.tensor_parallel_size)
    if fit.pipeline_parallel_size > 1:
        count += f" x {fit.pipeline_parallel_size}"
    bound = fit.tokens_per_second_bound
    return count, "unknown" if bound is None else f"{bound:,}"


def _candidates(config: EngineConfig, registry: Registry) -> Sequence[Hardware]:
    if config.hardware:
        return list(dict.fromkeys(named_cards(config, registry)))
    devices = [each for each in registry.devices.values() if config.device in ("auto", each.name)]
    cards = [card for device in devices for card in device.cards.values()]
    if not cards:
        raise Refusal([f"--device {config.device} has no known cards to compare. Leave it out."])
    return cards


def _fewest(attempts: Attempts, config: EngineConfig) -> Fit | str:
    sequences, least = config.max_num_seqs or 1, 1
    usable = attempts.devices.hardware[0].memory_bytes * config.gpu_memory_utilization
    too_few = f"{_COUNTS[-1]} cards are not enough."
    for across, stages in _layouts():
        if across * stages < least:
            continue
        plan: Plan | None
        try:
            plan = attempts.plan(
                replace(config, tensor_parallel_size=across, pipeline_parallel_size=stages)
            )
            if plan.concurrency(plan.max_model_len) >= sequences:
                return Fit(across, stages, _speed_bound(plan, sequences))
        except Unplannable as error:
            if across * stages == 1 and not error.problems[0].of_memory:
                return error.problems[0].text
            if error.problems[0].fix == {"pipeline_parallel_size": 1}:
                too_few = f"It fits on no single machine. {error.problems[0].text}"
            plan = error.closest
        if plan and across * stages == 1:
            least = math.floor(_bytes_needed(plan, sequences) / usable)
    return too_few


def _layouts() -> Iterator[tuple[int, int]]:
    """Tensor and pipeline sizes. Stages come second: they are slower, but repeat no cache."""
    for count in _COUNTS:
        for across in range(min(count, _CARDS_IN_A_MACHINE), 0, -1):
            if count % across == 0:
                yield across, count // across


def _bytes_needed(plan: Plan, sequences: int) -> int:
    (rank,) = plan.ranks
    pages = [pool.pages_for(plan.max_model_len, plan.page_size, 1) for pool in plan.pools]
    cache = sum(count * size for count, size in zip(pages, rank.page_bytes, strict=True))
    return rank.weight_bytes + sequences * (cache + rank.slot_bytes)


def _speed_bound(plan: Plan, sequences: int) -> int | None:
    card = plan.ranks[0].hardware
    if not (card.bytes_per_second and card.flops):
        return None
    # A stage's first rank has the largest share. One token passes the stages in turn.
    firsts = [rank for rank in plan.ranks if rank.tensor_rank == 0]
    one_token = sum(_step_seconds(rank, 1) for rank in firsts)
    slowest_stage = max(_step_seconds(rank, sequences) for rank in firsts)
    return math.ceil(sequences / max(one_token, slowest_stage))


def _step_seconds(rank: RankPlan, tokens: int) -> float:
    card, seconds = rank.hardware, 0.0
    assert card.bytes_per_second and card.flops
    for record in rank.blueprint.decoder.records:
        for choice in record.of_type(KernelChoice):
            read, operations = _work(choice, tokens)
            seconds += record.copies * max(read / card.bytes_per_second, operations / card.flops)
    return seconds


def _work(choice: KernelChoice, tokens: int) -> tuple[float, float]:
    """The bytes read and the 16-bit operations, if tokens choose their experts at random."""
    spec, held = choice.spec, sum(layout.bytes for layout in choice.weights)
    if isinstance(spec, LinearSpec):
        values, chance = spec.inputs * spec.outputs, 1.0
    elif isinstance(spec, MoESpec):
        values = spec.experts * sum(rows * columns for _, rows, columns in spec.matrices().values())
        chance = spec.top_k / (spec.experts + spec.absent_experts)
    else:
        return 0, 0
    speedup = {None: 1, "int8": 2, "fp8": 2, "fp4": 4}[spec.input_rounding]
    return held * (1 - (1 - chance) ** tokens), 2 * values * chance * tokens / speedup
