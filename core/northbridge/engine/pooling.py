"""The prompts that embeddings and scores need, and how they follow from the model's results."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from northbridge.checkpoint.pooling import Pooling
from northbridge.config.arguments import refuses_by_name
from northbridge.engine.adapters import Adapter
from northbridge.engine.engine import Engine
from northbridge.engine.pooling_prompts import PromptMaker, Render, Tokenizing
from northbridge.engine.prompt import Prompt
from northbridge.engine.request import Request
from northbridge.errors import RequestError

Floats = NDArray[np.float32]


@refuses_by_name
@dataclass(frozen=True, kw_only=True)
class PoolingParams:
    """What is None follows the model's files and --pooler-config."""

    dimensions: int | None = None
    """Keeps an embedding's first values, before it is normalized."""
    use_activation: bool | None = None
    """Whether an embedding is normalized, or a score goes through its model's activation."""
    normalize: bool | None = None
    """The older name of `use_activation`, for embeddings."""
    truncate_prompt_tokens: int | None = None
    """The most tokens to keep, or -1 for the context. With None, a longer input is refused."""


@dataclass(frozen=True)
class PoolingJob:
    prompts: list[Prompt]
    finish: Callable[[Floats], Floats]
    """From a row for each prompt to a vector for each input, or a score for each pair."""
    parts: list[tuple[int, ...]]
    """The prompts that each result comes from."""
    field: str

    def requests(self, engine: Engine, adapter: Adapter | None, **options: Any) -> list[Request]:
        try:
            return engine.prepare_pooling(self.prompts, adapter=adapter, **options)
        except RequestError as error:
            if error.field == "prompt":
                error.field = self.field
            raise


def embedding_job(
    engine: Engine,
    inputs: Sequence[str | Sequence[int]],
    params: PoolingParams,
    tokenizing: Tokenizing,
    render: Render | None,
) -> PoolingJob:
    pooling = require_pooling(engine)
    if pooling.task != "embed":
        cause = (
            "This model gives no embeddings. It scores pairs: use /v1/rerank, /score or LLM.score."
        )
        raise RequestError(cause, "model")
    dimensions = _dimensions(params, pooling, engine.plan.hidden_size)
    normalizes = _uses_activation(params, pooling)
    maker = PromptMaker(engine, pooling, params.truncate_prompt_tokens, tokenizing, render)
    prompts = maker.prompts([(each,) for each in inputs])

    def finish(rows: Floats) -> Floats:
        return _normalized(rows[:, :dimensions]) if normalizes else rows[:, :dimensions]

    parts: list[tuple[int, ...]] = [(index,) for index in range(len(prompts))]
    return PoolingJob(prompts, finish, parts, tokenizing.field)


def scoring_job(
    engine: Engine,
    queries: Sequence[str],
    documents: Sequence[str],
    params: PoolingParams,
    tokenizing: Tokenizing,
    render: Render | None,
) -> PoolingJob:
    """One query for all documents, or one for each. An embedding model scores by the cosine."""
    pooling = require_pooling(engine)
    check_pairs(len(queries), len(documents), tokenizing.field)
    query_of = [index % len(queries) for index in range(len(documents))]
    maker = PromptMaker(engine, pooling, params.truncate_prompt_tokens, tokenizing, render)
    parts: list[tuple[int, ...]]

    if pooling.task == "embed":
        dimensions = _dimensions(params, pooling, engine.plan.hidden_size)

        def cosines(rows: Floats) -> Floats:
            vectors = _normalized(rows[:, :dimensions])
            return (vectors[: len(documents)] * vectors[len(documents) :]).sum(1)

        prompts = maker.prompts([(text,) for text in (*documents, *queries)])
        parts = [(len(documents) + query, index) for index, query in enumerate(query_of)]
        return PoolingJob(prompts, cosines, parts, tokenizing.field)

    for name in ("dimensions", "normalize"):
        if getattr(params, name) is not None:
            raise RequestError(f"{name} is for embeddings, and this model gives scores.", name)
    takes_sigmoid = _uses_activation(params, pooling) and pooling.sigmoid

    def scores(rows: Floats) -> Floats:
        logits = rows[:, 0]
        return np.exp(-np.logaddexp(0, -logits)) if takes_sigmoid else logits

    pairs = [(queries[query], text) for query, text in zip(query_of, documents, strict=True)]
    parts = [(index,) for index in range(len(pairs))]
    return PoolingJob(maker.prompts(pairs), scores, parts, tokenizing.field)


def check_pairs(queries: int, documents: int, field: str) -> None:
    if not documents or queries not in (1, documents):
        raise RequestError(
            f"There are {queries} queries and {documents} documents. Give at least one document, "
            "and one query for all of them or one for each.",
            field,
        )


def require_pooling(engine: Engine) -> Pooling:
    if engine.plan.pooling is None:
        raise RequestError(
            "This model generates text, and gives no embeddings or scores. Choose an embedding "
            'model or a reranker, or start this one with --runner pooling (runner="pooling").',
            "model",
        )
    return engine.plan.pooling


def _dimensions(params: PoolingParams, pooling: Pooling, whole: int) -> int | None:
    asked, allowed = params.dimensions, pooling.allowed_dimensions
    if asked is None:
        return pooling.dimensions
    if type(asked) is not int or not 1 <= asked <= whole:
        raise RequestError(f"dimensions must be from 1 to {whole}.", "dimensions")
    if allowed is not None and asked not in (*allowed, whole):
        sizes = ", ".join(map(str, sorted({*allowed, whole})))
        cause = f"dimensions must be a size that the model was trained for: {sizes}."
        raise RequestError(cause, "dimensions")
    return asked


def _uses_activation(params: PoolingParams, pooling: Pooling) -> bool:
    for name in ("use_activation", "normalize"):
        value = getattr(params, name)
        if isinstance(value, bool):
            return value
        if value is not None:
            raise RequestError(f"{name} must be true or false.", name)
    return pooling.use_activation


def _normalized(rows: Floats) -> Floats:
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)
