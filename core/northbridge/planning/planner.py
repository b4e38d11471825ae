"""From flags, config.json, tensor headers and hardware to a Plan, or to a refusal."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from northbridge.backend import Hardware, TensorLayout
from northbridge.checkpoint.scheme import Scheme
from northbridge.checkpoint.source import resolve
from northbridge.config import EngineConfig
from northbridge.errors import NorthbridgeError, Refusal
from northbridge.models.shape import ModelShape, read_shape
from northbridge.models.stored import StoredModel
from northbridge.planning.devices import DeviceChoice, choose_device
from northbridge.planning.draft import Situation, draft, flag_problems
from northbridge.planning.inventory import take_inventory
from northbridge.planning.kernels import Excluded
from northbridge.planning.offers import diagnose
from northbridge.planning.plan import Plan
from northbridge.planning.problems import Problem, Unplannable
from northbridge.registry import Registry

Result = TypeVar("Result")

_MOST_PROBLEMS = 10


def make_plan(
    config: EngineConfig,
    registry: Registry,
    *,
    hardware: Sequence[Hardware] | None = None,
    machines: Sequence[str] | None = None,
    excluded: Excluded | None = None,
) -> Plan:
    """Fetches no weight. `hardware` and `machines` give each rank's, if they are not local."""
    source = resolve(config)
    raw = source.model_config(config.hf_overrides)
    problems: list[str] = []

    def noting(step: Callable[[], Result]) -> Result | None:
        try:
            return step()
        except NorthbridgeError as error:
            problems.extend(error.problems if isinstance(error, Refusal) else [_one_line(error)])
            return None

    shape = noting(lambda: read_shape(raw, registry.families))
    devices = noting(lambda: _devices(config, registry, hardware))
    headers = noting(source.headers) if shape and config.load_format != "dummy" else None
    if shape is None or devices is None:
        noting(lambda: Scheme(raw, config, registry.formats, None))
        problems += [problem.text for problem in flag_problems(config, shape, devices)]
        raise _refusal(problems, [])

    situation = Situation(
        registry=registry,
        source=source,
        shape=shape,
        devices=devices,
        machines=machines,
        excluded=excluded or {},
    )
    attempt = _attempts(raw, headers, situation)
    try:
        plan = attempt(config)
    except Unplannable:
        found, offers = diagnose(
            config,
            attempt,
            more_cards=not devices.hardware[0].uses_host_memory,
            quantizable=not raw.get("quantization_config"),
        )
        flawed = _checkpoint_problems(attempt, config, found)
        problems += [problem.text for problem in flawed]
        # While the files are at fault, no change of flags works.
        raise _refusal([*problems, *(p.text for p in found)], [] if problems else offers) from None
    flawed, notices = take_inventory(plan)
    if problems or flawed:
        raise _refusal([*problems, *(problem.text for problem in flawed)], [])
    return replace(plan, notices=(*plan.notices, *notices, *_model_notices(shape, plan)))


def _devices(
    config: EngineConfig, registry: Registry, hardware: Sequence[Hardware] | None
) -> DeviceChoice:
    if hardware is None or config.hardware:
        return choose_device(config, registry)
    if (name := hardware[0].device) not in registry.devices:
        raise NorthbridgeError(
            f"The workers have the device {name}, and this machine lacks its plugin.",
            "Install the same plugins on every machine.",
        )
    return DeviceChoice(registry.devices[name], tuple(hardware))


def _attempts(
    raw: Mapping[str, Any], headers: Mapping[str, TensorLayout] | None, situation: Situation
) -> Callable[[EngineConfig], Plan]:
    @functools.cache
    def stored(quantization: str | None, low_bit: Any) -> StoredModel:
        flags = EngineConfig(
            model=situation.source.name, quantization=quantization, load_in_low_bit=low_bit
        )
        try:
            scheme = Scheme(raw, flags, situation.registry.formats, headers)
            return StoredModel(situation.shape, scheme)
        except NorthbridgeError as error:
            fix = {"load_in_low_bit": None} if low_bit else {"quantization": None}
            raise Unplannable(Problem(_one_line(error), fix)) from None

    def attempt(config: EngineConfig) -> Plan:
        problems = list(flag_problems(config, situation.shape, situation.devices))
        try:
            model = stored(config.quantization, config.load_in_low_bit)
        except Unplannable as error:
            problems += error.problems
        if problems:
            raise Unplannable(*problems)
        return draft(config, model, situation)

    return attempt


def _checkpoint_problems(
    attempt: Callable[[EngineConfig], Plan], config: EngineConfig, found: Sequence[Problem]
) -> list[Problem]:
    """Takes the inventory of a refused config, by whatever plan comes closest."""
    fixes = {name: value for problem in found for name, value in problem.fix.items()}
    try:
        return take_inventory(attempt(replace(config, **fixes)))[0]
    except Unplannable as error:
        return take_inventory(error.draft)[0] if error.draft else []


def _model_notices(shape: ModelShape, plan: Plan) -> list[str]:
    notices = []
    if shape.unknown_fields:
        names = ", ".join(shape.unknown_fields)
        notices.append(f"config.json has fields that {plan.family} models do not read: {names}.")
    if plan.long_prompt_threshold and plan.max_model_len > plan.long_prompt_threshold:
        notices.append(
            f"Prompts of over {plan.long_prompt_threshold:,} tokens use the long-context rotary. "
            "A shorter prompt keeps the short one, however long its output grows."
        )
    return notices


def _one_line(error: NorthbridgeError) -> str:
    return " ".join(str(error).split())


def _refusal(problems: Sequence[str], offers: Sequence[str]) -> Refusal:
    shown = list(dict.fromkeys(problems))
    if len(shown) > _MOST_PROBLEMS:
        shown[_MOST_PROBLEMS - 1 :] = [" ".join(shown[_MOST_PROBLEMS - 1 :])]
    return Refusal(shown, offers)
