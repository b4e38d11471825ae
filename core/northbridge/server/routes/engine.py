"""The routes that describe the engine or act on it. All of them want the key."""

import asyncio
from typing import Annotated, Literal

from fastapi import APIRouter, Depends, Request
from typing_extensions import TypedDict

from northbridge.engine.adapters import Adapter
from northbridge.engine.engine import ReplicaReport
from northbridge.engine.stats import combined
from northbridge.planning.summary import summarize
from northbridge.server.access import require_key
from northbridge.server.failures import OpenAIError, described_errors
from northbridge.server.routes.probes import CurrentStatus, answer_head_too
from northbridge.server.service import Service

router = APIRouter(dependencies=[Depends(require_key)], responses=described_errors(OpenAIError))
for_page = APIRouter(dependencies=[Depends(require_key)], include_in_schema=False)


class Model(TypedDict):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    root: str
    parent: str | None
    max_model_len: int


class ModelList(TypedDict):
    object: Literal["list"]
    data: list[Model]


class Reset(TypedDict):
    success: bool


class RankOverview(TypedDict):
    replica: int
    rank: int
    serving: bool
    card: str
    memory: int
    weights: int
    cache: int
    step: int
    resident: int | None


class Overview(TypedDict):
    model: str
    phase: str
    plan: str
    ranks: list[RankOverview]
    running: int
    waiting: int
    cache_usage: float
    output_tokens: int
    prefix_queries: int
    prefix_hits: int


async def _current_service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


CurrentService = Annotated[Service, Depends(_current_service)]


@router.get("/v1/models")
async def list_models(service: CurrentService) -> ModelList:
    models = [_model(service, name) for name in service.names]
    models += [_adapted_model(service, adapter) for adapter in service.engine.adapters.all()]
    return {"object": "list", "data": models}


@router.get("/v1/models/{model:path}")  # Model names have slashes.
async def describe_model(model: str, service: CurrentService) -> Model:
    if adapter := service.adapter(model):
        return _adapted_model(service, adapter)
    return _model(service, model or service.name)


@router.post("/reset_prefix_cache")
async def reset_prefix_cache(service: CurrentService) -> Reset:
    """Later requests find nothing that was cached before. Running ones are not disturbed."""
    service.engine.reset_prefix_cache()
    return {"success": True}


@for_page.get("/overview")
async def overview(service: CurrentService, status: CurrentStatus) -> Overview:
    reports = await asyncio.to_thread(service.engine.report)
    stats = combined([report.stats for report in reports])
    return {
        "model": service.name,
        "phase": status.phase,
        "plan": await asyncio.to_thread(summarize, service.engine.plan),
        "ranks": _ranks(reports),
        "running": stats.running,
        "waiting": stats.waiting,
        "cache_usage": stats.cache_usage,
        "output_tokens": stats.generation_tokens,
        "prefix_queries": stats.prefix_cache_queries,
        "prefix_hits": stats.prefix_cache_hits,
    }


def _model(service: Service, name: str) -> Model:
    return {
        "id": name,
        "object": "model",
        "created": service.started,
        "owned_by": "northbridge",
        "root": service.engine.config.model,
        "parent": None,
        "max_model_len": service.context,
    }


def _adapted_model(service: Service, adapter: Adapter) -> Model:
    return {**_model(service, adapter.name), "root": adapter.path, "parent": service.name}


def _ranks(reports: list[ReplicaReport]) -> list[RankOverview]:
    ranks: list[RankOverview] = []
    for replica, report in enumerate(reports):
        for planned, memory in zip(report.plan.ranks, report.memory, strict=True):
            ranks.append(
                {
                    "replica": replica,
                    "rank": planned.rank,
                    "serving": report.serving,
                    "card": planned.hardware.card,
                    "memory": planned.hardware.memory_bytes,
                    "weights": memory.weights,
                    "cache": memory.cache,
                    "step": planned.activation_bytes,
                    "resident": memory.resident,
                }
            )
    return ranks


answer_head_too(router)
answer_head_too(for_page)
