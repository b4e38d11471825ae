"""vLLM's routes that load and unload adapters. They are there only if the operator allows it."""

from fastapi import APIRouter
from fastapi.responses import PlainTextResponse
from pydantic import Field

from northbridge.errors import RequestError
from northbridge.server import limits
from northbridge.server.exchange import Exchange, ModelRoute
from northbridge.server.failures import HttpError, OpenAIError, described_errors
from northbridge.server.routes.engine import CurrentService
from northbridge.server.validation import Shape

router = APIRouter(route_class=ModelRoute, responses=described_errors(OpenAIError))


class UnloadAdapterRequest(Shape):
    lora_name: str = Field(min_length=1, max_length=limits.ADAPTER_NAME_LENGTH)


class LoadAdapterRequest(UnloadAdapterRequest):
    lora_path: str = Field(min_length=1, max_length=limits.ADAPTER_PATH_LENGTH)
    load_inplace: bool | None = None


@router.post("/v1/load_lora_adapter", response_class=PlainTextResponse)
async def load_adapter(
    body: LoadAdapterRequest, service: CurrentService, exchange: Exchange
) -> str:
    """With `load_inplace`, it replaces the adapter of that name."""
    name, path, replace = body.lora_name, body.lora_path, bool(body.load_inplace)
    if name in service.names:
        raise RequestError(f"{name!r} is the model's own name. Choose another.", "lora_name")
    await exchange.run_apart(lambda: service.engine.adapters.load(name, path, replace=replace))
    return f"The adapter {name!r} is loaded."


@router.post("/v1/unload_lora_adapter", response_class=PlainTextResponse)
async def unload_adapter(body: UnloadAdapterRequest, service: CurrentService) -> str:
    """Requests that have begun with it finish with it."""
    name = body.lora_name
    if not service.engine.adapters.unload(name):
        message = f"There is no adapter named {name!r}. /v1/models lists them."
        raise HttpError(404, message, "lora_name", "model_not_found")
    return f"The adapter {name!r} is unloaded."
