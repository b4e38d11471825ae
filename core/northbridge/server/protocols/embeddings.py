"""OpenAI's /v1/embeddings, with vLLM's additions, and what the scoring routes share with it."""

import base64
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal

import numpy as np
from pydantic import StrictInt
from pydantic_core import to_json
from typing_extensions import TypedDict

from northbridge.engine.pooling import Floats, PoolingJob, PoolingParams, embedding_job
from northbridge.engine.pooling_prompts import Tokenizing
from northbridge.errors import RequestError
from northbridge.pooled import pooling_template
from northbridge.server import limits
from northbridge.server.generation import new_id
from northbridge.server.service import Service
from northbridge.server.validation import Items, ModelRequest

logger = logging.getLogger(__name__)


class PoolingRequest(ModelRequest):
    truncate_prompt_tokens: StrictInt | None = None
    truncation_side: Literal["left", "right"] | None = None
    use_activation: bool | None = None
    priority: StrictInt | None = None
    cache_salt: str | None = None

    def tokenizing(
        self, field: str, *, add_special_tokens: bool = True, instruction: str | None = None
    ) -> Tokenizing:
        return Tokenizing(
            truncation_side=self.truncation_side or "right",
            add_special_tokens=add_special_tokens,
            instruction=instruction,
            most_tokens=limits.PROMPT_TOKENS,
            field=field,
        )


class EmbeddingRequest(PoolingRequest):
    input: str | Items[str] | Items[StrictInt] | Items[Items[StrictInt]] | None = None
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: StrictInt | None = None
    normalize: bool | None = None
    add_special_tokens: bool | None = None
    embed_dtype: Literal["float32", "float16"] | None = None
    endianness: Literal["native", "little", "big"] | None = None

    unsupported: ClassVar[Mapping[str, str]] = {
        "messages": "Give the texts as input.",
        "instruction": "Put it before each text.",
        "prompt_name": "Put the prompt before each text.",
    }


class PoolingUsage(TypedDict):
    prompt_tokens: int
    total_tokens: int


class Embedding(TypedDict):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class Embeddings(TypedDict):
    id: str
    object: Literal["list"]
    created: int
    model: str
    data: list[Embedding]
    usage: PoolingUsage


class PoolingCall(ABC):
    """A request that is ready for the engine, and how its reply is written."""

    def __init__(self, service: Service, request: PoolingRequest, job: PoolingJob) -> None:
        engine = service.engine
        adapter = service.adapter(request.model)
        self.service, self.job = service, job
        self.model = adapter.name if adapter else service.name
        self.requests = job.requests(
            engine, adapter, cache_salt=request.cache_salt, priority=request.priority or 0
        )
        tokens = sum(map(len, job.prompts))
        self.usage = PoolingUsage(prompt_tokens=tokens, total_tokens=tokens)
        if service.config.enable_log_requests:
            for prompt in job.prompts:
                shown = engine.tokenizer.decode(prompt.ids) if engine.tokenizer else str(prompt.ids)
                logger.info("Request: input %r", shown[: service.config.max_log_len])

    @abstractmethod
    def write(self, results: Floats) -> bytes:
        """The reply, as JSON."""


class EmbeddingCall(PoolingCall):
    def __init__(self, service: Service, request: EmbeddingRequest) -> None:
        render = pooling_template(service.engine)
        params = PoolingParams(
            dimensions=request.dimensions,
            use_activation=request.use_activation,
            normalize=request.normalize,
            truncate_prompt_tokens=request.truncate_prompt_tokens,
        )
        special = request.add_special_tokens is not False
        tokenizing = request.tokenizing("input", add_special_tokens=special)
        job = embedding_job(service.engine, _inputs(request), params, tokenizing, render)
        super().__init__(service, request, job)
        self._packed_as = None
        if request.encoding_format == "base64":
            order = request.endianness or "little"
            self._packed_as = np.dtype(request.embed_dtype or "float32").newbyteorder(order)

    def write(self, results: Floats) -> bytes:
        reply = Embeddings(
            id=new_id("embd-"),
            object="list",
            created=int(time.time()),
            model=self.model,
            usage=self.usage,
            data=[],
        )
        # One vector at a time, since the encoder holds the interpreter for a whole call.
        items = [to_json(self._item(index, vector)) for index, vector in enumerate(results)]
        return b"".join([to_json(reply).removesuffix(b"]}"), b",".join(items), b"]}"])

    def _item(self, index: int, vector: Floats) -> Embedding:
        if self._packed_as is None:
            return Embedding(object="embedding", index=index, embedding=vector.tolist())
        packed = base64.b64encode(vector.astype(self._packed_as).tobytes()).decode()
        return Embedding(object="embedding", index=index, embedding=packed)


def check_count(count: int, field: str) -> None:
    if not 0 < count <= limits.SEQUENCES:
        raise RequestError(f"{field} must have from 1 to {limits.SEQUENCES} items.", field)


def _inputs(request: EmbeddingRequest) -> Sequence[Any]:
    given = request.input
    if given is None:
        raise RequestError("input is required.", "input")
    if isinstance(given, str) or (given and isinstance(given[0], int)):
        return [given]
    check_count(len(given), "input")
    return given
