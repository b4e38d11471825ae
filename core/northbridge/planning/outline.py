"""What a model is like whatever it runs on, learnt by building it once with no weights."""

import contextlib
import traceback
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from northbridge.checkpoint.pooling import read_pooling
from northbridge.checkpoint.scheme import Scheme
from northbridge.checkpoint.source import ModelSource
from northbridge.config import EngineConfig
from northbridge.errors import NorthbridgeError, Refusal
from northbridge.modeling import Family, Rope
from northbridge.modeling.config import LARGEST_SIZE
from northbridge.modeling.family import stacks_of
from northbridge.modeling.fields import find_family, make_family, review
from northbridge.modeling.parts import PagedPart, Part
from northbridge.modeling.shares import HeadShares
from northbridge.planning.speculation import make_head
from northbridge.planning.stacks import SurveyedStack
from northbridge.registry import Registry


@dataclass(frozen=True, kw_only=True)
class Outline:
    model_config: Mapping[str, Any]
    """config.json, with any overrides."""
    image_processor: Mapping[str, Any] | None = None
    family: Family
    max_positions: int
    fewest_heads: int | None
    """The query heads of the layer that has the fewest, if any has attention."""
    windows: frozenset[int | None]
    long_prompt_threshold: int | None
    stored_dtype: str | None
    unknown_fields: tuple[str, ...] = ()

    @property
    def usual_context(self) -> int:
        pooling = self.family.pooling
        if pooling and pooling.max_length:
            return min(pooling.max_length, self.max_positions)
        return self.max_positions


def read_outline(
    source: ModelSource,
    raw: Mapping[str, Any],
    config: EngineConfig,
    registry: Registry,
    image_processor: Mapping[str, Any] | None = None,
) -> Outline:
    """Raises a Refusal that names everything in config.json that cannot be honoured."""
    family_class = find_family(raw, registry.families)
    pooling = read_pooling(
        source,
        config,
        raw,
        is_encoder=family_class.is_encoder,
        generators=family_class.architectures,
    )
    problems: list[str] = []
    files = "config.json" if image_processor is None else "config.json or the image processor"
    with _noting_config_errors(family_class.name, problems, files):
        family = make_family(family_class, raw, pooling, image_processor)
        refused, unknown_fields = review(raw, family)
        problems += refused
        stated_positions = family.config.size("max_position_embeddings")
        parts = _all_parts(family, config, registry)
    if problems:
        raise Refusal(problems)
    outline = _outline(raw, family, parts, stated_positions)
    return replace(outline, image_processor=image_processor, unknown_fields=tuple(unknown_fields))


def read_head_outline(
    method: str, raw: Mapping[str, Any], target: Outline, config: EngineConfig, registry: Registry
) -> Outline:
    """The same for a draft head, which runs for as long as its target does."""
    problems: list[str] = []
    with _noting_config_errors(method, problems):
        head = make_head(method, raw, target.family)
        if raw is not target.model_config:
            problems += review(raw, head)[0]
        parts = _all_parts(head, config, registry)
    if problems:
        raise Refusal(problems)
    return _outline(raw, head, parts, target.max_positions)


def _outline(
    raw: Mapping[str, Any], family: Family, parts: list[Part], stated_positions: int
) -> Outline:
    ropes = [part for part in parts if isinstance(part, Rope)]
    reach = min((rope.reach for rope in ropes), default=0)
    heads = [part.query.total for part in parts if isinstance(part, HeadShares)]
    return Outline(
        model_config=raw,
        family=family,
        max_positions=max(stated_positions, min(reach, LARGEST_SIZE)),
        fewest_heads=min(heads, default=None),
        windows=frozenset(part.window for part in parts if isinstance(part, PagedPart)),
        long_prompt_threshold=next((rope.long_after for rope in ropes if rope.long_after), None),
        stored_dtype=family.config["dtype"] or family.config["torch_dtype"] or raw.get("dtype"),
    )


def _all_parts(family: Family, config: EngineConfig, registry: Registry) -> list[Part]:
    plain = Scheme({}, EngineConfig(model=config.model), formats=(), headers=None)
    parts: list[Part] = []
    for name, stack in stacks_of(family).items():
        parts += SurveyedStack(name, stack, plain, registry, multimodal=False).parts
    return parts


@contextlib.contextmanager
def _noting_config_errors(
    family: str, problems: list[str], files: str = "config.json"
) -> Iterator[None]:
    try:
        yield
    except NorthbridgeError as error:
        problems.append(f"In {files}, {error.cause}.")
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        # A family's own code may trip over a field that no reader checks.
        place = traceback.extract_tb(error.__traceback__)[-1]
        problems.append(
            f"config.json is not a valid {family} config, or that family has a bug: {error!r} "
            f"at {place.filename}:{place.lineno}."
        )
