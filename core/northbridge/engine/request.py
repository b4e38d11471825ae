"""Requests checked against the model, with all that can be worked out before they are queued."""

import hashlib
from array import array
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from northbridge.engine.adapters import Adapter
from northbridge.engine.bad_words import BadWords
from northbridge.engine.params import SamplingParams
from northbridge.engine.prompt import PlacedPicture, Prompt
from northbridge.engine.stream import TokenScore
from northbridge.engine.text.masks import mask_of
from northbridge.errors import ContextOverflow, RequestError
from northbridge.planning.plan import Plan

if TYPE_CHECKING:
    from northbridge.engine.text.constraint import Constraint

Bias = tuple[NDArray[np.int64], NDArray[np.float32]]

_COLDEST = 1e-5
_STRONGEST_BIAS = 1e6
# Finite, so that a mask which allows only an end token still has something to pick.
_BANNED = -1e30


class SamplingRules:
    """SamplingParams, in the form that each step needs."""

    def __init__(
        self,
        params: SamplingParams,
        plan: Plan,
        end_tokens: Set[int],
        grammar: "Constraint | None",
        bad_words: BadWords | None = None,
        reasoning_closing: Sequence[int] = (),
    ) -> None:
        """`reasoning_closing` is forced when the thinking budget runs out."""
        self.vocab_size = vocab = plan.vocab_size
        for name in ("logit_bias", "stop_token_ids", "allowed_token_ids"):
            token_array(list(getattr(params, name) or ()), vocab, name)
        most = vocab if plan.config.max_logprobs < 0 else min(vocab, plan.config.max_logprobs)
        for name in ("logprobs", "prompt_logprobs"):
            if (getattr(params, name) or 0) > most:
                raise RequestError(f"{name} may be at most {most}; see --max-logprobs.", name)

        self.params = params
        self.grammar = grammar
        self.bad_words = bad_words
        self.reads_output = bool(grammar or (bad_words and bad_words.depend_on_output))
        """A token must be known before the step that samples the next one is made."""
        self.reasoning_closing = reasoning_closing
        self.stop_tokens = frozenset(params.stop_token_ids or ())
        self.end_tokens = self.stop_tokens if params.ignore_eos else self.stop_tokens | end_tokens
        self.greedy = params.temperature < _COLDEST or params.top_k == 1 or params.top_p == 0
        top_k = params.top_k if 0 < params.top_k < vocab else 0
        draw = (params.temperature, top_k, params.top_p, params.min_p)
        self.draw = (0.0, 0, 1.0, 0.0) if self.greedy else draw
        strengths = (params.repetition_penalty, params.frequency_penalty, params.presence_penalty)
        self.penalties = None if strengths == (1, 0, 0) else strengths

        bias = {
            token: min(max(amount, -_STRONGEST_BIAS), _STRONGEST_BIAS)
            for token, amount in (params.logit_bias or {}).items()
        }
        if bad_words:
            bias |= dict.fromkeys(bad_words.always, _BANNED)
        self.bias = _bias_arrays(bias)
        self.bias_before_min_tokens = _bias_arrays(bias | dict.fromkeys(self.end_tokens, _BANNED))
        self.first_mask = grammar.mask() if grammar else None
        if params.allowed_token_ids:
            self.first_mask = mask_of(list(params.allowed_token_ids), vocab)
        masked = self.first_mask is not None or reasoning_closing
        extras = (bias, self.penalties, masked, self.reads_output, params.min_tokens)
        self.plain = not any(extras) and params.logprobs is None


@dataclass(slots=True, eq=False)
class Request:
    """One prompt, which its `n` choices share."""

    prompt: NDArray[np.int32]
    rules: SamplingRules
    max_tokens: int
    page_size: int
    salt: str | None
    root_hash: bytes
    page_hashes: list[bytes]
    """Of the prompt's full pages, starting from `root_hash`."""
    prompt_scores: list[TokenScore | None] | None
    """As far as they have been computed."""
    priority: int = 0
    """Lower goes first."""
    adapter: Adapter | None = None
    token_types: Sequence[int] | None = None
    pictures: Sequence[PlacedPicture] = ()
    page_marks: Mapping[int, bytes] = field(default_factory=dict)
    """What goes into a page's hash besides its tokens: the pictures that start on it."""
    whole_spans: Sequence[range] = ()
    """A step may not end inside one of these, since their tokens see those after them."""
    axis_positions: NDArray[np.int64] | None = None
    output_shift: int = 0
    """With `axis_positions`, what is added to an output token's position on every axis."""


def make_request(
    given: Prompt | Sequence[int],
    rules: SamplingRules,
    plan: Plan,
    salt: str | None,
    priority: int = 0,
    adapter: Adapter | None = None,
) -> Request:
    """Checks the prompt. `max_tokens` is cut to what the context has room for."""
    params, given = rules.params, Prompt.of(given)
    prompt = given.ids
    _check_priority(priority, plan)
    if params.truncate_prompt_tokens is not None:
        keep = tokens_to_keep(params.truncate_prompt_tokens, params.max_tokens, plan.max_model_len)
        if given.pictures and keep < len(prompt):
            name = "truncate_prompt_tokens"
            raise RequestError(f"{name} cannot cut a prompt that has images. Shorten it.", name)
        prompt = prompt[-keep:]
    length = len(prompt)
    if not length:
        raise RequestError("The prompt is empty; it needs at least one token.", "prompt")
    room = plan.max_model_len - length
    least_room = 0 if params.max_tokens == 0 else 1
    if room < least_room:
        raise ContextOverflow(plan.max_model_len, length, field="prompt")
    tokens = token_array(prompt, plan.vocab_size, "prompt")
    root_hash = hash_root(salt, adapter, long_rotary=takes_long_rotary(plan, length))
    request = Request(
        prompt=tokens,
        rules=rules,
        max_tokens=room if params.max_tokens is None else min(room, params.max_tokens),
        page_size=plan.page_size,
        salt=salt,
        root_hash=root_hash,
        page_hashes=[],
        prompt_scores=None if params.prompt_logprobs is None else [None],
        priority=int(priority),
        adapter=adapter,
        token_types=given.token_types,
        whole_spans=[range(length)] if plan.whole_prompts else (),
    )
    if given.pictures:
        _add_pictures(request, given, plan)
    if plan.caches_prefixes:
        request.page_hashes += hash_pages(root_hash, tokens, request)
    return request


def _add_pictures(request: Request, prompt: Prompt, plan: Plan) -> None:
    assert plan.images is not None
    marks: defaultdict[int, bytes] = defaultdict(bytes)
    for placed in prompt.pictures:
        page, offset = divmod(placed.span.start, plan.page_size)
        marks[page] += placed.digest + offset.to_bytes(4)
    request.pictures, request.page_marks = prompt.pictures, marks
    if plan.images.both_ways:
        request.whole_spans = [placed.span for placed in prompt.pictures]
    if plan.images.multi_axis:
        request.axis_positions = prompt.axis_positions()
        request.output_shift = int(request.axis_positions.max()) + 1 - len(prompt)


def takes_long_rotary(plan: Plan, length: int) -> bool:
    return plan.long_prompt_threshold is not None and length > plan.long_prompt_threshold


def hash_root(salt: str | None, adapter: Adapter | None, *, long_rotary: bool) -> bytes:
    """What, besides their tokens, decides the contents of a sequence's pages."""
    weights = adapter.digest if adapter else None
    return hashlib.sha256(ascii((long_rotary, salt, weights)).encode()).digest()


def tokens_to_keep(asked: int, max_tokens: int | None, context: int) -> int:
    """Reads `truncate_prompt_tokens`, in which -1 keeps what fits beside the output."""
    if asked == -1:
        return max(context - (max_tokens or 1), 1)
    if not 0 < asked <= context:
        name = "truncate_prompt_tokens"
        raise RequestError(f"{name} must be -1, or from 1 to {context}.", name)
    return asked


def _check_priority(priority: object, plan: Plan) -> None:
    if not isinstance(priority, Integral):
        raise RequestError("priority must be an integer.", "priority")
    if priority != 0 and plan.config.scheduling_policy != "priority":
        raise RequestError("priority needs --scheduling-policy priority.", "priority")


def hash_pages(
    page_hash: bytes,
    tokens: "NDArray[np.int32] | array[int]",
    request: Request,
    first_page: int = 0,
) -> Iterable[bytes]:
    """Hashes each full page that follows the one with `page_hash`, by all the tokens to its end."""
    data, step = tokens.tobytes(), request.page_size * tokens.itemsize
    for page, end in enumerate(range(step, len(data) + 1, step), first_page):
        mark = request.page_marks.get(page, b"")
        page_hash = hashlib.sha256(page_hash + data[end - step : end] + mark).digest()
        yield page_hash


def token_array(ids: Sequence[Any], vocab: int, field: str) -> NDArray[np.int32]:
    error = RequestError(f"{field} must hold only token ids from 0 to {vocab - 1}.", field)
    try:
        found = np.array(ids)
    except (ValueError, OverflowError):
        raise error from None
    if found.ndim != 1:
        raise error
    if len(found) and (found.dtype.kind not in "iu" or found.min() < 0 or found.max() >= vocab):
        raise error
    return found.astype(np.int32)


def with_bans(bias: Bias | None, banned: Set[int]) -> Bias | None:
    """Each token appears once, since the sampler adds to all of them at the same time."""
    if not banned:
        return bias
    bans = np.array(list(banned), np.int64)
    token_ids, amounts = bias or (bans[:0], np.zeros(0, np.float32))
    kept = ~np.isin(token_ids, bans)
    return (
        np.concatenate([token_ids[kept], bans]),
        np.concatenate([amounts[kept], np.full(len(bans), _BANNED, np.float32)]),
    )


def _bias_arrays(bias: dict[int, float]) -> Bias | None:
    if not bias:
        return None
    return np.array(list(bias), np.int64), np.array(list(bias.values()), np.float32)
