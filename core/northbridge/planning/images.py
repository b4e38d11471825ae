"""Plans a model with its vision tower, or finds why it must do without."""

from dataclasses import replace

from northbridge.checkpoint.image_processor import read_image_processor
from northbridge.config import EngineConfig
from northbridge.errors import NorthbridgeError, Refusal
from northbridge.planning.attempt import Attempts
from northbridge.planning.inventory import take_inventory
from northbridge.planning.outline import read_outline
from northbridge.planning.plan import Plan
from northbridge.planning.problems import Unplannable, one_line


class NoTower(Exception):
    """Its text says why."""


def wants_tower(attempts: Attempts, config: EngineConfig) -> bool:
    outline = attempts.outline
    has_one = isinstance(outline.model_config.get("vision_config"), dict)
    return has_one and config.image_limit > 0 and not outline.family.pooling


def plan_with_tower(attempts: Attempts, config: EngineConfig) -> Plan:
    """`attempts` are those for text alone. Raises NoTower."""
    try:
        settings = read_image_processor(attempts.source)
        outline = read_outline(
            attempts.source,
            attempts.outline.model_config,
            config,
            attempts.registry,
            (settings or {}) | config.mm_processor_kwargs,
        )
        if outline.family.tower is None:
            raise NoTower(f"The vision tower of {outline.family.name} models is not supported.")
        if settings is None and attempts.headers is not None:
            # Defaults would do for random weights, but could give real ones the wrong colours.
            raise NoTower("The files have no preprocessor_config.json to say how images are read.")
        plan = replace(attempts, outline=outline).plan(config)
    except Refusal as refusal:
        raise NoTower(" ".join(refusal.problems)) from None
    except NorthbridgeError as error:
        raise NoTower(one_line(error)) from None
    except Unplannable as error:
        texts = " ".join(problem.text for problem in error.problems)
        raise NoTower(f"With the vision tower: {texts}") from None
    flaws, _ = take_inventory(plan)
    if flaws:
        raise NoTower(
            f"The files lack the vision tower that config.json describes. {flaws[0].text}"
        )
    return plan


def text_only(plan: Plan, reason: str) -> Plan:
    notice = f"Only text is served. {reason} --language-model-only asks for that outright."
    return replace(plan, why_no_images=reason, remarks=(*plan.remarks, notice))
