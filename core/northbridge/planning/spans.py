"""The runs of tokens that are computed together: a picture's, or all of an encoder's text."""

from northbridge.planning.outline import Outline
from northbridge.planning.plan import ImagePlan
from northbridge.planning.problems import Problem, Unplannable

_LEAST_CACHED_TOKENS = 8192


def takes_whole_prompts(outline: Outline) -> bool:
    """Only a decoder's last token has seen all the rest, and so can go by a cache."""
    family = outline.family
    return family.pooling is not None and (family.is_encoder or family.pooling.method != "last")


def tokens_together(outline: Outline, context: int) -> int:
    """The most tokens that cannot be shared out between steps."""
    tower = outline.family.tower
    if takes_whole_prompts(outline):
        return context
    if tower and tower.both_ways:
        return min(tower.most_tokens, context)
    return 1


def check_step_holds(outline: Outline, context: int, step_tokens: int) -> None:
    together = tokens_together(outline, context)
    if together <= step_tokens:
        return
    what = "text" if outline.family.pooling else "image"
    text = (
        f"This model takes each {what} whole, with up to {together:,} tokens, and "
        f"--max-num-batched-tokens is {step_tokens:,}."
    )
    raise Unplannable(Problem(text, {"max_model_len": step_tokens}))


def image_plan(outline: Outline, context: int, step_tokens: int) -> ImagePlan | None:
    tower = outline.family.tower
    if tower is None or outline.image_processor is None:
        return None
    most_tokens = min(tower.most_tokens, context)
    return ImagePlan(
        processor=outline.image_processor,
        most_tokens=most_tokens,
        patches_per_token=tower.patches_per_token,
        # A step may leave two prompts in the middle of a picture, and have small ones besides.
        cached_tokens=max(2 * most_tokens + step_tokens, _LEAST_CACHED_TOKENS),
        feature_size=tower.feature_size,
        both_ways=tower.both_ways,
        multi_axis=tower.multi_axis,
    )
