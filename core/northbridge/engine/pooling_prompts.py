"""Makes prompts of texts and pairs, tokenized and truncated as sentence-transformers does it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from northbridge.checkpoint.pooling import Pooling, Templating
from northbridge.engine.engine import Engine
from northbridge.engine.prompt import Prompt
from northbridge.engine.request import token_array
from northbridge.engine.text.tokenizer import Frame, encode_within
from northbridge.errors import ContextOverflow, RequestError, naming_prompt

Side = Literal["left", "right"]
Render = Callable[..., str]
"""A chat template: from messages and variables to a text."""

_CHARACTERS_AT_ONCE = 2**15
_FOREIGN_IDS = (
    "They may be another tokenizer's. LangChain's OpenAIEmbeddings sends tiktoken's ids unless "
    "it is given check_embedding_ctx_length=False."
)


@dataclass(frozen=True, kw_only=True)
class Tokenizing:
    truncation_side: Side = "right"
    add_special_tokens: bool = True
    instruction: str | None = None
    """Replaces the model's own prompt in its template."""
    most_tokens: int | None = None
    """Of all inputs together."""
    field: str = "prompt"
    """What an error about an input blames."""


class PromptMaker:
    """Makes one call's prompts. An input is a text, token ids, or a query and a document."""

    def __init__(
        self,
        engine: Engine,
        pooling: Pooling,
        keep: int | None,
        tokenizing: Tokenizing,
        render: Render | None,
    ) -> None:
        """`keep` is a request's `truncate_prompt_tokens`."""
        self._engine, self._pooling, self._tokenizing = engine, pooling, tokenizing
        self._render, self._field = render, tokenizing.field
        self._limit = engine.plan.max_model_len
        self._side: Side | None = None
        """From which end an input that is over the limit is cut. With None it is refused."""
        if keep is not None:
            if type(keep) is not int or not (keep == -1 or 0 < keep <= self._limit):
                name = "truncate_prompt_tokens"
                raise RequestError(f"{name} must be -1, or from 1 to {self._limit}.", name)
            self._limit = self._limit if keep == -1 else keep
            self._side = tokenizing.truncation_side
        if tokenizing.instruction is not None and render is None:
            cause = "instruction needs a template, and this model uses none. Put it in the query."
            raise RequestError(cause, "instruction")
        self._template_frame: Frame | None = None

    def prompts(self, inputs: Sequence[tuple[Any, ...]]) -> list[Prompt]:
        prompts: list[Prompt] = []
        known: dict[str, list[int]] = {}
        tokens, most = 0, self._tokenizing.most_tokens
        # In groups, so that the first input which is too long ends the work.
        for group in _groups(map(self._written_out, inputs)):
            known = self._encode_group(group, known)
            for each in group:
                with naming_prompt(len(prompts), len(inputs)):
                    prompts.append(self._prompt(each, known, len(inputs[len(prompts)])))
                # A template repeats the query for each document, so what is cut off counts too.
                in_template = self._render and isinstance(each[0], str)
                tokens += len(known[each[0]] if in_template else prompts[-1])
            if most is not None and tokens > most:
                cause = f"The inputs have over {most} tokens together. Send fewer at a time."
                raise RequestError(cause, self._field)
        return prompts

    def _encode_group(
        self, group: list[tuple[Any, ...]], before: dict[str, list[int]]
    ) -> dict[str, list[int]]:
        """Its short texts, and those that the group before had too, as a shared query."""
        texts = dict.fromkeys(text for each in group for text in each if isinstance(text, str))
        known = {text: before[text] for text in texts if text in before}
        short = [text for text in texts if text not in known and len(text) <= _CHARACTERS_AT_ONCE]
        return known | dict(zip(short, self._encode_each(short), strict=True))

    def _written_out(self, given: tuple[Any, ...]) -> tuple[Any, ...]:
        """With the model's prompt, or in its template."""
        if not isinstance(given[0], str):
            return given
        if self._render:
            texts = [self._in_template(given)]
        else:
            texts = [self._pooling.prompt + given[0], *given[1:]]
        if self._pooling.lower_case:
            texts = [text.lower() for text in texts]
        return tuple(texts)

    def _in_template(self, texts: Sequence[str]) -> str:
        assert self._render is not None
        templating = self._pooling.templating or Templating()
        variables = {"add_generation_prompt": False, **templating.variables}
        roles = ("query", "document") if len(texts) == 2 else ("user",)
        turns = list(zip(roles, texts, strict=True))
        if self._tokenizing.instruction:
            variables["instruction"] = self._tokenizing.instruction
        if prompt := self._tokenizing.instruction or self._pooling.prompt:
            turns.insert(0, ("system", prompt))
        messages = []
        for role, text in turns:
            content = [{"type": "text", "text": text}] if templating.in_parts else text
            messages.append({"role": role, "content": content})
        try:
            return self._render(messages, **variables)
        except RequestError as error:
            raise RequestError(error.cause, self._field) from None

    def _encode_each(self, texts: list[str]) -> list[list[int]]:
        if not texts:
            return []
        tokenizer = self._engine.require_tokenizer(self._field)
        try:
            return tokenizer.encode_each(texts, add_special_tokens=False)
        except RequestError as error:
            raise RequestError(error.cause, self._field) from None

    def _encode_long(self, text: str) -> list[int]:
        tokenizer = self._engine.require_tokenizer(self._field)
        try:
            return encode_within(
                tokenizer, text, self._limit, self._field, add_special_tokens=False, cut=self._side
            )
        except ContextOverflow as error:
            raise _too_long(self._limit, error.tokens, self._field, at_least=True) from None

    def _prompt(self, given: tuple[Any, ...], known: dict[str, list[int]], count: int) -> Prompt:
        """`count` is how many texts it had before any template."""
        if not isinstance(given[0], str):
            return self._from_ids(given[0])
        for text in given:
            if text not in known:
                known[text] = self._encode_long(text)
        texts = [known[text] for text in given]
        if self._render:
            frame = self.frame_of_template(count)
            if len(texts[0]) <= self._limit:
                return Prompt(texts[0])
            return self._framed(frame, [_inside(frame, texts[0])])
        tokenizer = self._engine.require_tokenizer(self._field)
        frame = tokenizer.pair_frame if count == 2 else tokenizer.text_frame
        if not self._tokenizing.add_special_tokens:
            nothing: list[list[int]] = [[]] * (count + 1)
            frame = Frame(nothing, nothing, frame.text_types)
        return self._framed(frame, texts)

    def _from_ids(self, given: Sequence[int]) -> Prompt:
        """Nothing is added. Ids that lack the special tokens are most likely not this model's."""
        frame, tokenizer = Frame([[], []], [[], []], [0]), self._engine.tokenizer
        if tokenizer and self._tokenizing.add_special_tokens and not self._render:
            frame = tokenizer.text_frame
        try:
            ids = token_array(given, self._engine.plan.vocab_size, self._field).tolist()
        except RequestError as error:
            raise RequestError(f"{error.cause} {_FOREIGN_IDS}", self._field) from None
        text = _inside(frame, ids)
        if frame.ids([text]) != ids:
            before, after = frame.marks
            raise RequestError(
                f"The token ids lack this model's special tokens, {before} before a text and "
                f"{after} after it. {_FOREIGN_IDS} To use them as they are, set "
                "add_special_tokens to false.",
                self._field,
            )
        return self._framed(frame, [text])

    def _framed(self, frame: Frame, texts: list[list[int]]) -> Prompt:
        room, lengths = self._limit - frame.size, [len(text) for text in texts]
        if sum(lengths) > room:
            if self._side is None:
                raise _too_long(self._limit, frame.size + sum(lengths), self._field)
            if room < len(texts):
                name, least = "truncate_prompt_tokens", frame.size + len(texts)
                raise RequestError(f"{name} must be at least {least} for this model.", name)
            kept = zip(texts, _longest_first(lengths, room), strict=True)
            if self._side == "left":
                texts = [text[len(text) - length :] for text, length in kept]
            else:
                texts = [text[:length] for text, length in kept]
        token_types = frame.token_types(texts) if self._engine.plan.is_encoder else None
        return Prompt(frame.ids(texts), token_types=token_types)

    def frame_of_template(self, count: int) -> Frame:
        """What the template writes before and after the texts, which truncation must keep."""
        if self._template_frame is None:
            probes = ["alpha one", "bravo two"][:count], ["3 charlie", "4 delta"][:count]
            written = [self._written_out(tuple(probe))[0] for probe in probes]
            if not all(text in written[0] for text in probes[0]):
                raise RequestError(
                    "The chat template leaves a text out. A reranker's must write the messages "
                    'with the roles "query" and "document". Pass another with --chat-template.',
                    self._field,
                )
            first, second = map(self._encode_long, written)
            before = _common_start(first, second)
            after = _common_start(first[::-1], second[::-1])[::-1]
            self._template_frame = Frame([before, after], [[], []], [0])
        return self._template_frame


def _groups(inputs: Iterable[tuple[Any, ...]]) -> Iterator[list[tuple[Any, ...]]]:
    group, size = [], 0
    for each in inputs:
        group.append(each)
        size += sum(map(len, each))
        if size >= _CHARACTERS_AT_ONCE:
            yield group
            group, size = [], 0
    yield group


def _inside(frame: Frame, ids: list[int]) -> list[int]:
    before, after = frame.marks
    return ids[len(before) : len(ids) - len(after)]


def _common_start(first: list[int], second: list[int]) -> list[int]:
    common = []
    for ours, theirs in zip(first, second, strict=False):
        if ours != theirs:
            break
        common.append(ours)
    return common


def _longest_first(lengths: list[int], room: int) -> list[int]:
    """The longer text of a pair gives way first, until both have half of the room."""
    if len(lengths) == 1:
        return [room]
    shorter = min(*lengths, room // 2)
    if lengths[0] <= lengths[1]:
        return [shorter, room - shorter]
    return [room - shorter, shorter]


def _too_long(limit: int, tokens: int, field: str, at_least: bool = False) -> ContextOverflow:
    error = ContextOverflow(limit, tokens, field=field, at_least=at_least)
    count = f"at least {tokens}" if at_least else tokens
    error.cause = (
        f"This model's maximum context length is {limit} tokens, and the input has {count}. "
        "Shorten it, or set truncate_prompt_tokens to -1."
    )
    return error
