"""What `LLM` does with a model that embeds or scores. Its arguments and results are vLLM's."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, Generic, TypeVar, get_args

import numpy as np

from northbridge.chat.template import ChatTemplate
from northbridge.config.arguments import refuses_by_name
from northbridge.engine.adapters import LoRARequest
from northbridge.engine.engine import Engine
from northbridge.engine.pooling import (
    PoolingJob,
    PoolingParams,
    check_pairs,
    embedding_job,
    require_pooling,
    scoring_job,
)
from northbridge.engine.pooling_prompts import PromptMaker, Render, Side, Tokenizing
from northbridge.engine.progress import gather
from northbridge.errors import Refusal, RequestError, naming_prompt

Prompt = str | Sequence[int] | Mapping[str, Any]
Output = TypeVar("Output")

_TOKENIZATION = (
    *("truncate_prompt_tokens", "truncation_side", "add_special_tokens"),
    *("truncation", "max_length"),
)


@dataclass
class EmbeddingOutput:
    embedding: list[float]

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)


@dataclass
class ScoringOutput:
    score: float


@dataclass
class _PoolingRequestOutput(Generic[Output]):
    request_id: str
    outputs: Output
    prompt_token_ids: list[int]
    num_cached_tokens: int
    finished: bool = True


class EmbeddingRequestOutput(_PoolingRequestOutput[EmbeddingOutput]):
    pass


class ScoringRequestOutput(_PoolingRequestOutput[ScoringOutput]):
    pass


class PoolingMethods:
    engine: Engine
    _request_ids: Iterator[int]

    @refuses_by_name
    def embed(
        self,
        prompts: Prompt | Sequence[Prompt],
        *,
        use_tqdm: bool = True,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
        truncate_prompt_tokens: int | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[EmbeddingRequestOutput]:
        """Embeds each prompt: a text, a list of token ids, or {"prompt_token_ids": [...]}."""
        render = pooling_template(self.engine)
        keep, tokenizing = _tokenizing(truncate_prompt_tokens, tokenization_kwargs)
        inputs = _inputs(prompts)
        params = one_for_each(pooling_params, len(inputs), "pooling_params")
        adapters = one_for_each(lora_request, len(inputs), "lora_request")
        jobs = []
        for (own, adapter), run in _runs(params, adapters):
            job = embedding_job(self.engine, inputs[run], _params(own, keep), tokenizing, render)
            jobs.append((job, adapter))
        return [
            EmbeddingRequestOutput(str(next(self._request_ids)), EmbeddingOutput(vector), *counts)
            for vector, *counts in self._pool(jobs, use_tqdm, "Embedding")
        ]

    @refuses_by_name
    def score(
        self,
        data_1: str | Sequence[str],
        data_2: str | Sequence[str],
        /,
        *,
        use_tqdm: bool = True,
        pooling_params: PoolingParams | None = None,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
        truncate_prompt_tokens: int | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        chat_template: str | None = None,
    ) -> list[ScoringRequestOutput]:
        """Scores one query against each document, or each query against its own."""
        render = pooling_template(self.engine, chat_template)
        keep, tokenizing = _tokenizing(truncate_prompt_tokens, tokenization_kwargs)
        params = _params(pooling_params, keep)
        queries, documents = _texts(data_1, "data_1"), _texts(data_2, "data_2")
        check_pairs(len(queries), len(documents), "data_2")
        jobs = []
        for (adapter,), run in _runs(one_for_each(lora_request, len(documents), "lora_request")):
            own = queries if len(queries) == 1 else queries[run]
            job = scoring_job(self.engine, own, documents[run], params, tokenizing, render)
            jobs.append((job, adapter))
        return [
            ScoringRequestOutput(str(next(self._request_ids)), ScoringOutput(score), *counts)
            for score, *counts in self._pool(jobs, use_tqdm, "Scoring")
        ]

    def _pool(
        self, jobs: list[tuple[PoolingJob, LoRARequest | None]], use_tqdm: bool, what: str
    ) -> Iterator[tuple[Any, Any, Any]]:
        """Each result, with its prompts' token ids and how many of those were cached."""
        requests = []
        for job, lora_request in jobs:
            requests += job.requests(self.engine, self.engine.adapters.for_request(lora_request))
        # Leaving the stream, by Ctrl-C too, aborts what is unfinished.
        with self.engine.start(requests) as stream:
            merged = gather(stream, len(requests), use_tqdm, what)
        for delta in merged.values():
            if delta.error:
                raise delta.error
        in_order = (merged[index] for index in range(len(requests)))
        for job, _ in jobs:
            deltas = list(itertools.islice(in_order, len(job.prompts)))
            results = job.finish(np.array([delta.pooled for delta in deltas]))
            for result, parts in zip(results.tolist(), job.parts, strict=True):
                ids = [token for part in parts for token in job.prompts[part].ids]
                yield result, ids, sum(deltas[part].cached_tokens for part in parts)


def pooling_template(engine: Engine, override: str | None = None) -> Render | None:
    """The chat template that a model's texts are put into, if they are. Both doors use it."""
    pooling = require_pooling(engine)
    if pooling.task == "embed" and not pooling.templating:
        if override:
            cause = "chat_template is for rerankers, and this model gives embeddings."
            raise RequestError(cause, "chat_template")
        return None
    override = override or engine.config.chat_template
    if pooling.templating:
        override = override or pooling.templating.name
    elif override is None:
        return None
    return ChatTemplate(engine.require_tokenizer().hf, override).render


def check_pooling_template(engine: Engine) -> None:
    """Raises Refusal for a template with which every request would fail."""
    pooling = engine.plan.pooling
    if pooling is None or engine.tokenizer is None:
        return
    render = pooling_template(engine)
    if render is None:
        return
    texts = 2 if pooling.task == "score" else 1
    try:
        PromptMaker(engine, pooling, None, Tokenizing(), render).frame_of_template(texts)
    except RequestError as error:
        raise Refusal([error.cause]) from None


def _inputs(prompts: Any) -> list[Any]:
    if hasattr(prompts, "tolist"):
        prompts = prompts.tolist()
    many = [prompts] if isinstance(prompts, str | Mapping) else list(prompts)
    if many and isinstance(many[0], Integral):
        many = [many]
    inputs = []
    for index, prompt in enumerate(many):
        with naming_prompt(index, len(many)):
            inputs.append(_input(prompt))
    return inputs


def _input(prompt: Any) -> str | Sequence[int]:
    if isinstance(prompt, Mapping):
        if extra := prompt.keys() - {"prompt", "prompt_token_ids"}:
            raise RequestError(f"A prompt with {min(extra)} is not supported here.", "prompt")
        prompt = prompt.get("prompt_token_ids", prompt.get("prompt"))
    if hasattr(prompt, "tolist"):
        prompt = prompt.tolist()
    if not isinstance(prompt, Sequence):
        raise RequestError("A prompt must be a text or a list of token ids.", "prompt")
    return prompt


def _texts(given: Any, name: str) -> list[str]:
    if hasattr(given, "tolist"):
        given = given.tolist()
    texts = [given] if isinstance(given, str) else given
    if not isinstance(texts, Sequence) or not all(isinstance(text, str) for text in texts):
        raise RequestError(f"{name} must be a text or a list of texts.", name)
    return list(texts)


def one_for_each(given: Any, count: int, name: str) -> Sequence[Any]:
    if not isinstance(given, Sequence) or isinstance(given, str):
        return [given] * count
    if len(given) != count:
        raise RequestError(f"Give one {name}, or one for each of the {count} prompts.", name)
    return given


def _runs(*settings: Sequence[Any]) -> Iterator[tuple[tuple[Any, ...], slice]]:
    """Neighbours with the same settings are tokenized together."""
    start = 0
    for shared, alike in itertools.groupby(zip(*settings, strict=True)):
        stop = start + len(list(alike))
        yield shared, slice(start, stop)
        start = stop


def _params(given: Any, keep: int | None) -> PoolingParams:
    params = PoolingParams() if given is None else given
    if not isinstance(params, PoolingParams):
        raise RequestError("pooling_params must be a PoolingParams.", "pooling_params")
    return params if keep is None else replace(params, truncate_prompt_tokens=keep)


def _tokenizing(keep: int | None, given: Mapping[str, Any] | None) -> tuple[int | None, Tokenizing]:
    """Reads `tokenization_kwargs`, which may ask for truncation in vLLM's or transformers' way."""
    name, settings = "tokenization_kwargs", given or {}
    if unknown := settings.keys() - set(_TOKENIZATION):
        raise RequestError(f"{name} takes {', '.join(_TOKENIZATION)}, not {min(unknown)}.", name)
    if settings.get("truncation") not in (None, False, True, "longest_first"):
        raise RequestError(f"In {name}, truncation must be True or False.", name)
    if settings.get("truncation"):
        keep = settings.get("max_length") or -1
    elif settings.get("max_length") is not None:
        raise RequestError(f"In {name}, max_length needs truncation=True.", name)
    side: Side = settings.get("truncation_side") or "right"
    if side not in get_args(Side):
        raise RequestError(f'In {name}, truncation_side must be "left" or "right".', name)
    special = settings.get("add_special_tokens") is not False
    tokenizing = Tokenizing(truncation_side=side, add_special_tokens=special)
    return settings.get("truncate_prompt_tokens", keep), tokenizing
