"""The routes of a model that embeds or scores. All of them want the key."""

import numpy as np
from fastapi import APIRouter, Response
from starlette.types import Receive, Scope, Send

from northbridge.engine.pooling import Floats
from northbridge.engine.stream import Stream
from northbridge.server.exchange import Exchange, ModelRoute
from northbridge.server.failures import OpenAIError, described_errors
from northbridge.server.intake import Intake
from northbridge.server.protocols.embeddings import (
    EmbeddingCall,
    EmbeddingRequest,
    Embeddings,
    PoolingCall,
)
from northbridge.server.protocols.scoring import (
    Ranking,
    RerankCall,
    RerankRequest,
    ScoreCall,
    ScoreRequest,
    Scores,
)
from northbridge.server.visit import Outcome, current_visit

router = APIRouter(route_class=ModelRoute, responses=described_errors(OpenAIError))

_QUICK_VALUES = 4096
"""A reply from up to so many numbers and tokens is written on the event loop."""
_LARGE_VALUES = 2**18


class PooledAnswer(Response):
    """Runs while it is being sent, by when FastAPI has let go of the parsed request."""

    def __init__(self, call: PoolingCall) -> None:
        super().__init__()
        self._call = call

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        call, service = self._call, self._call.service
        rows: dict[int, Floats] = {}
        # Leaving the stream, also by being cancelled, aborts what is unfinished.
        most_waiting = service.config.max_num_queued_reqs
        with service.engine.start(call.requests, max_waiting=most_waiting) as stream:
            try:
                async for delta in stream:
                    assert delta.pooled is not None
                    rows[delta.index] = delta.pooled
            finally:
                self._note_outcome(stream)

        def write() -> bytes:
            return call.write(call.job.finish(np.array([rows[index] for index in sorted(rows)])))

        values = rows[0].size * len(rows) + call.usage["prompt_tokens"]
        if values <= _QUICK_VALUES:
            body = write()
        else:
            intake: Intake = scope["app"].state.intake
            body = await intake.lane(large=values > _LARGE_VALUES).run(write)
        await Response(body, media_type="application/json")(scope, receive, send)

    def _note_outcome(self, stream: Stream) -> None:
        current_visit().outcome = Outcome(
            params=self._call.requests[0].rules.params,
            prompt_tokens=self._call.usage["prompt_tokens"],
            output_tokens=0,
            queued_at=stream.queued_at,
            admitted_at=stream.admitted_at,
            first_token_at=stream.first_token_at,
        )


@router.post("/v1/embeddings", response_model=Embeddings)
async def embed(body: EmbeddingRequest, exchange: Exchange) -> PooledAnswer:
    return PooledAnswer(await exchange.run(EmbeddingCall, body))


@router.post("/score", response_model=Scores)
@router.post("/v1/score", response_model=Scores)
async def score(body: ScoreRequest, exchange: Exchange) -> PooledAnswer:
    """One query against each document, or each query against its own."""
    return PooledAnswer(await exchange.run(ScoreCall, body))


@router.post("/rerank", response_model=Ranking)
@router.post("/v1/rerank", response_model=Ranking)
@router.post("/v2/rerank", response_model=Ranking)
async def rerank(body: RerankRequest, exchange: Exchange) -> PooledAnswer:
    """The documents in the order of their scores for the query, best first."""
    return PooledAnswer(await exchange.run(RerankCall, body))
