"""The FastAPI application: all its routers and error handlers."""

from itertools import chain

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException

from northbridge.server.access import KEY_SCHEMES
from northbridge.server.failures import HttpError, error_response, route_path
from northbridge.server.intake import Intake
from northbridge.server.routes import adapters, engine, model, pooling, probes
from northbridge.server.service import Service
from northbridge.server.settings import allows_adapter_updates
from northbridge.server.starting import base_app
from northbridge.server.status import Status
from northbridge.server.validation import invalid_field

_FIXED_ADAPTERS = (
    "Adapters cannot be changed while this server runs. Start it with "
    "--allow-runtime-lora-updating, or with VLLM_ALLOW_RUNTIME_LORA_UPDATING=1."
)
_UNSUPPORTED = {
    "/v1/load_lora_adapter": _FIXED_ADAPTERS,
    "/v1/unload_lora_adapter": _FIXED_ADAPTERS,
    "/v1/responses/": "This server stores no responses.",
}


def create_app(status: Status, service: Service, intake: Intake) -> FastAPI:
    config = status.config
    app = base_app(status, described=not config.disable_fastapi_docs)
    app.state.service = service
    app.state.intake = intake

    keyed = KEY_SCHEMES if config.api_key else []
    app.include_router(model.router, dependencies=keyed)
    app.include_router(pooling.router, dependencies=keyed)
    app.include_router(engine.router, dependencies=keyed)
    if allows_adapter_updates(config):
        app.include_router(adapters.router, dependencies=keyed)
    if not config.disable_web_page:
        app.include_router(engine.for_page, dependencies=keyed)
    app.exception_handler(RequestValidationError)(_refuse_invalid_field)
    app.exception_handler(HTTPException)(_refuse_unknown_route)
    return app


async def _refuse_invalid_field(request: Request, error: RequestValidationError) -> Response:
    return error_response(request, invalid_field(error.errors(), error.body))


async def _refuse_unknown_route(request: Request, error: HTTPException) -> Response:
    path = route_path(request)
    message = f"There is no {request.method} {path[:100]} here."
    for start, reason in _UNSUPPORTED.items():
        if path.startswith(start) and error.status_code == 404:
            message = reason
    response = error_response(request, HttpError(error.status_code, message))
    if error.status_code == 405:
        response.headers["allow"] = _allowed_methods(path)
    return response


def _allowed_methods(path: str) -> str:
    """FastAPI has a route for each method, and would name only the first."""
    methods: set[str] = set()
    routers = (model.router, pooling.router, engine.router, adapters.router, probes.router)
    for route in chain.from_iterable(router.routes for router in routers):
        if isinstance(route, APIRoute) and route.path_regex.match(path):
            methods.update(route.methods or ())
    return ", ".join(sorted(methods)) or "GET, HEAD"  # FastAPI's own pages.
