"""vLLM's /score, and /rerank as it has that from Jina and Cohere."""

import time
from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal

import numpy as np
from pydantic import Field, StrictInt
from pydantic_core import to_json
from typing_extensions import TypedDict

from northbridge.engine.pooling import Floats, PoolingJob, PoolingParams, scoring_job
from northbridge.errors import RequestError
from northbridge.pooled import pooling_template
from northbridge.server.generation import new_id
from northbridge.server.protocols.embeddings import (
    PoolingCall,
    PoolingRequest,
    PoolingUsage,
    check_count,
)
from northbridge.server.service import Service
from northbridge.server.validation import Items

Texts = str | Items[str]


class PairsRequest(PoolingRequest):
    instruction: str | None = None
    activation: bool | None = None
    """The older name of `use_activation`."""

    unsupported: ClassVar[Mapping[str, str]] = {
        "max_tokens_per_query": "Use truncate_prompt_tokens.",
        "max_tokens_per_doc": "Use truncate_prompt_tokens.",
        "max_chunks_per_doc": "Split the documents yourself.",
        "rank_fields": "Give each document as a text.",
        "chat_template": "Start the server with --chat-template.",
        "chat_template_kwargs": "Use instruction.",
    }


class ScoreRequest(PairsRequest):
    """Each side has several names."""

    queries: Texts | None = None
    text_1: Texts | None = None
    data_1: Texts | None = None
    documents: Texts | None = None
    items: Texts | None = None
    text_2: Texts | None = None
    data_2: Texts | None = None


class RerankRequest(PairsRequest):
    query: str
    documents: Texts
    top_n: Annotated[StrictInt, Field(ge=0)] | None = None


class Score(TypedDict):
    object: Literal["score"]
    index: int
    score: float


class Scores(TypedDict):
    id: str
    object: Literal["list"]
    created: int
    model: str
    data: list[Score]
    usage: PoolingUsage


class Document(TypedDict):
    text: str


class RankedDocument(TypedDict):
    index: int
    document: Document
    relevance_score: float


class Ranking(TypedDict):
    id: str
    model: str
    results: list[RankedDocument]
    usage: PoolingUsage


class ScoreCall(PoolingCall):
    def __init__(self, service: Service, request: ScoreRequest) -> None:
        _, queries = _one_of(request, "queries", "text_1", "data_1")
        field, documents = _one_of(request, "documents", "items", "text_2", "data_2")
        super().__init__(service, request, _job(service, request, queries, documents, field))

    def write(self, results: Floats) -> bytes:
        scores = enumerate(results.tolist())
        reply = Scores(
            id=new_id("score-"),
            object="list",
            created=int(time.time()),
            model=self.model,
            data=[Score(object="score", index=index, score=score) for index, score in scores],
            usage=self.usage,
        )
        return to_json(reply)


class RerankCall(PoolingCall):
    def __init__(self, service: Service, request: RerankRequest) -> None:
        field, self._documents = _one_of(request, "documents")
        self._top_n = request.top_n or None
        job = _job(service, request, [request.query], self._documents, field)
        super().__init__(service, request, job)

    def write(self, results: Floats) -> bytes:
        ranked = []
        for index in np.argsort(-results, kind="stable")[: self._top_n].tolist():
            document, score = Document(text=self._documents[index]), float(results[index])
            ranked.append(RankedDocument(index=index, document=document, relevance_score=score))
        reply = Ranking(id=new_id("rerank-"), model=self.model, results=ranked, usage=self.usage)
        return to_json(reply)


def _one_of(request: PairsRequest, *names: str) -> tuple[str, list[str]]:
    """The name that was used, and its texts."""
    given = [name for name in names if getattr(request, name) is not None]
    if len(given) != 1:
        raise RequestError(f"Give exactly one of {', '.join(names)}.", names[0])
    value = getattr(request, given[0])
    texts = [value] if isinstance(value, str) else value
    check_count(len(texts), given[0])
    return given[0], texts


def _job(
    service: Service, request: PairsRequest, queries: list[str], documents: list[str], field: str
) -> PoolingJob:
    render = pooling_template(service.engine)
    activation = request.activation if request.use_activation is None else request.use_activation
    params = PoolingParams(
        use_activation=activation, truncate_prompt_tokens=request.truncate_prompt_tokens
    )
    tokenizing = request.tokenizing(field, instruction=request.instruction)
    return scoring_job(service.engine, queries, documents, params, tokenizing, render)
