"""One attempt at a Plan for one config."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import cast, get_args

from northbridge.backend import CacheType, Communicator, CommunicatorSpec, DType, Hardware
from northbridge.checkpoint.source import ModelSource
from northbridge.config import EngineConfig
from northbridge.models.blueprint import Blueprint, Choice, parts
from northbridge.models.shape import ModelShape
from northbridge.models.stored import StoredModel
from northbridge.planning import footprint, memory
from northbridge.planning.devices import DeviceChoice
from northbridge.planning.kernels import Chooser, Excluded
from northbridge.planning.plan import PagePool, Plan, RankPlan
from northbridge.planning.problems import Problem, Unplannable, size
from northbridge.planning.sharding import Settings, Sharder
from northbridge.planning.splits import split
from northbridge.registry import Registry

_PAGE_SIZE = 16
_LARGE_CARD_BYTES = 64 << 30


@dataclass(frozen=True, kw_only=True)
class Situation:
    """What stays the same while other configs are tried."""

    registry: Registry
    source: ModelSource
    shape: ModelShape
    devices: DeviceChoice
    machines: Sequence[str] | None
    excluded: Excluded


def draft(config: EngineConfig, model: StoredModel, situation: Situation) -> Plan:
    """Takes a config with no `flag_problems`. Raises Unplannable."""
    shape, devices = situation.shape, situation.devices
    across, stages = config.tensor_parallel_size, config.pipeline_parallel_size
    count = across * stages
    cards = devices.hardware * count if devices.unlimited else devices.hardware[:count]
    machines = list(situation.machines or [""] * count)[:count]
    notices = [*situation.registry.problems, *devices.notices, *model.scheme.notices]
    dtype = _dtype(config, shape, cards, notices)
    length = config.max_model_len or shape.max_positions
    sequences, tokens = _batch_limits(config, cards, length, notices)
    # A window that no sequence can outgrow is no window.
    windows = [s.window if s.window and s.window < length else None for s in shape.layers]
    cache_type = "fp8_e4m3" if config.kv_cache_dtype == "fp8" else config.kv_cache_dtype
    settings = Settings(
        dtype=dtype,
        cache_type=cast(CacheType, cache_type),
        page_size=config.block_size or _PAGE_SIZE,
        step_tokens=tokens,
        logit_rows=max(sequences, footprint.SCORED_ROWS),
        windows=tuple(sorted(set(windows), key=lambda window: window or 0)),
    )

    device = cards[0].device
    chooser = Chooser(config, situation.registry, device, situation.excluded)
    ranks: list[RankPlan] = []
    for stage, layers in enumerate(split(len(shape.layers), stages)):
        group = cards[stage * across : (stage + 1) * across]
        for place, card in enumerate(group):
            blueprint = Sharder(model, settings, chooser, group, place).blueprint(layers)
            pools = range(len(settings.windows))
            rank = RankPlan(
                rank=len(ranks),
                stage=stage,
                tensor_rank=place,
                machine=machines[len(ranks)],
                hardware=card,
                weight_bytes=footprint.weight_bytes(blueprint),
                kv_bytes=0,
                activation_bytes=footprint.activation_bytes(blueprint, tokens, sequences),
                page_bytes=tuple(footprint.page_bytes(blueprint, pool) for pool in pools),
                blueprint=blueprint,
            )
            ranks.append(rank)
    groups = _groups(ranks)
    communicator, passed_over = chooser.communicator(groups, cards) if groups else (None, ())
    chooser.finish()
    if problems := [*dict.fromkeys(chooser.problems), *_allocation_problems(ranks)]:
        raise Unplannable(*problems)

    capture = devices.device.captures and not config.enforce_eager
    blueprints = tuple(rank.blueprint for rank in ranks)
    if capture and (eager := _uncapturable(blueprints, communicator if across > 1 else None)):
        capture = False
        notices.append(f"Decode steps are not captured, since {eager} cannot be.")
    switches = [layer.rope.long_after for layer in shape.layers if layer.rope]
    plan = Plan(
        config=config,
        source=situation.source,
        scheme=model.scheme,
        family=shape.family.name,
        device=device,
        dtype=dtype,
        vocab_size=shape.vocab_size,
        hidden_size=shape.hidden_size,
        max_model_len=length,
        max_num_seqs=sequences,
        max_num_batched_tokens=tokens,
        long_prompt_threshold=next(filter(None, switches), None),
        page_size=settings.page_size,
        pools=tuple(PagePool(window, 0) for window in settings.windows),
        ranks=tuple(ranks),
        communicator=communicator.name if communicator else None,
        communicators_passed_over=passed_over,
        capture=capture,
        notices=tuple(dict.fromkeys(notices)),
    )
    return memory.fit(plan)


def flag_problems(
    config: EngineConfig, shape: ModelShape | None, devices: DeviceChoice | None
) -> Iterator[Problem]:
    """Flags that the model or the cards rule out, as far as either is known."""
    across, stages = config.tensor_parallel_size, config.pipeline_parallel_size
    heads = min(layer.heads for layer in shape.layers) if shape else across
    layers = len(shape.layers) if shape else stages
    if across > heads:
        text = f"--tensor-parallel-size {across} exceeds the model's {heads} query heads."
        yield Problem(text, {"tensor_parallel_size": heads})
    if stages > layers:
        text = f"--pipeline-parallel-size {stages} exceeds the model's {layers} layers."
        yield Problem(text, {"pipeline_parallel_size": layers})
    if shape and (length := config.max_model_len or 0) > shape.max_positions:
        text = f"--max-model-len {length} is longer than the model's {shape.max_positions} tokens."
        yield Problem(text, {"max_model_len": shape.max_positions})
    if devices is None:
        return
    cards = len(devices.hardware)
    if across * stages > cards and not devices.unlimited:
        variable = "" if config.hardware else devices.device.visible_devices_variable
        text = (
            f"{across * stages} ranks need as many {devices.hardware[0].device} cards, and there "
            f"{'is 1' if cards == 1 else f'are {cards}'}{variable and f' (see {variable})'}."
        )
        fewer = min(across, heads, cards)
        fix = {"tensor_parallel_size": fewer}
        yield Problem(text, fix | {"pipeline_parallel_size": min(stages, layers, cards // fewer)})
    for card in dict.fromkeys(devices.hardware[: across * stages]):
        if config.dtype not in ("auto", *card.dtypes):
            text = f"The {card.card} cannot compute in {config.dtype}."
            yield Problem(text, {"dtype": card.dtypes[0]})


def _dtype(
    config: EngineConfig, shape: ModelShape, cards: Sequence[Hardware], notices: list[str]
) -> DType:
    usable = [dtype for dtype in cards[0].dtypes if all(dtype in card.dtypes for card in cards)]
    if not usable:
        raise Unplannable(Problem("These cards have no dtype in common."))
    risky = shape.family.overflows_float16
    stored = str(shape.stored_dtype).removeprefix("torch.")
    dtype = next((d for d in usable if d in (config.dtype, stored)), None)
    if config.dtype != "auto":
        dtype = config.dtype
    elif dtype is None:
        dtype = next((d for d in usable if not (risky and d == "float16")), usable[0])
        if stored in get_args(DType):
            notices.append(f"The {cards[0].card} has no {stored}, so the model runs in {dtype}.")
    if risky and dtype == "float16":
        notices.append(
            f"{shape.family.name} models can overflow float16, which ruins their output. "
            "Prefer --dtype bfloat16 or float32."
        )
    return dtype


def _batch_limits(
    config: EngineConfig, cards: Sequence[Hardware], length: int, notices: list[str]
) -> tuple[int, int]:
    """The most sequences and tokens in one step."""
    card = min(cards, key=lambda card: card.memory_bytes)
    if card.emulated:
        sequences, tokens = 8, 64
    elif card.uses_host_memory:
        sequences, tokens = 64, 1024
    else:
        sequences, tokens = 256, 8192 if card.memory_bytes >= _LARGE_CARD_BYTES else 2048
    sequences = config.max_num_seqs or sequences
    tokens = config.max_num_batched_tokens or max(sequences, min(tokens, sequences * length))
    if config.max_num_seqs and sequences > tokens:
        notices.append(f"A step of {tokens} tokens holds {tokens} sequences, not {sequences}.")
    return min(sequences, tokens), tokens


def _groups(ranks: Sequence[RankPlan]) -> list[CommunicatorSpec]:
    """Each stage's ranks form a group, and so do those in the same place of every stage."""
    groups: dict[tuple[str, int], list[str]] = {}
    for rank in ranks:
        groups.setdefault(("stage", rank.stage), []).append(rank.machine)
        groups.setdefault(("place", rank.tensor_rank), []).append(rank.machine)
    return [
        CommunicatorSpec(ranks=len(machines), one_machine=len(set(machines)) == 1)
        for machines in groups.values()
        if machines[1:]
    ]


def _allocation_problems(ranks: Sequence[RankPlan]) -> Iterator[Problem]:
    for rank in ranks:
        if limit := rank.hardware.max_allocation_bytes:
            largest = max(layout.bytes for layout, _ in footprint.weights(rank.blueprint))
            if largest > limit:
                yield Problem(
                    f"Rank {rank.rank} has a weight of {size(largest)}, and the "
                    f"{rank.hardware.card} cannot allocate more than {size(limit)} at once.",
                    of_memory=True,
                )
                return


def _uncapturable(
    blueprints: tuple[Blueprint, ...], communicator: type[Communicator] | None
) -> str:
    choices = parts(blueprints, Choice)
    names = [f"the {c.kernel} {c.interface} kernel" for c in choices if not c.capturable]
    if communicator and not communicator.capturable:
        names.append(f"the {communicator.name} communicator")
    return " and ".join(dict.fromkeys(names))
