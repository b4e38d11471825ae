"""`--model`: a case for each spec of a deployment's plan, put to the kernel that it chose."""

import dataclasses
import json
from collections import Counter
from collections.abc import Iterator
from typing import Any

from northbridge.backend import AttentionSpec, LinearSpec
from northbridge.config import EngineConfig
from northbridge.config.options import flag
from northbridge.planning.planner import make_plan
from northbridge.registry import installed
from northbridge_conformance.cases import Case
from northbridge_conformance.kernel_cases import CHECKS
from northbridge_conformance.target import Target

_SET_BY_THE_TARGET = ("device", "hardware", "emulate", "seed")
_LARGE_ELEMENTS = 1 << 27


def planned_cases(target: Target, config: EngineConfig) -> Iterator[Case]:
    """One card is enough: each rank's specs are run on it in turn."""
    card, small = target.emulated_card, target.hardware.emulated
    config = dataclasses.replace(config, device=target.device, hardware=card, emulate=bool(card))
    ranks = config.tensor_parallel_size * config.pipeline_parallel_size
    cards = None if target.has_room_for(ranks) else [target.hardware] * ranks
    plan = make_plan(config, installed(), hardware=cards)
    counts: Counter[str] = Counter()
    for interface, spec, kernel in plan.specs():
        options: dict[str, Any] = {"gap": 16, "thorough": not small}
        if isinstance(spec, AttentionSpec):
            history = 40 if small else (spec.window or 200) + 100
            options |= {"history": history, "prefill": 9 if small else 70}
        else:
            options["tokens"] = (2,) if small else (1, 17, min(130, plan.max_num_batched_tokens))
        large = interface == "moe" or (
            isinstance(spec, LinearSpec) and spec.inputs * spec.outputs > _LARGE_ELEMENTS
        )
        counts[interface] += 1
        label = f"planned-{counts[interface]}"
        yield Case(interface, kernel, label, CHECKS[interface], spec, options, alone=large)


def as_flags(config: EngineConfig) -> list[str]:
    """A command line that gives this config."""
    flags, defaults = ["--model", config.model], EngineConfig(model=config.model)
    for field in dataclasses.fields(config):
        name, value = field.name, getattr(config, field.name)
        if name in _SET_BY_THE_TARGET or value == getattr(defaults, name):
            continue
        if isinstance(value, bool):
            flags.append(flag(name if value else f"no_{name}"))
        elif isinstance(value, tuple):
            flags += [flag(name), *value]
        else:
            flags += [flag(name), json.dumps(value) if isinstance(value, dict) else str(value)]
    return flags
