"""--otlp-traces-endpoint: a span for each request, with the name and attributes of vLLM's."""

import logging
import os
import time
from collections.abc import Mapping
from typing import Any

from northbridge.errors import NorthbridgeError
from northbridge.server.visit import Outcome, Visit

logger = logging.getLogger(__name__)

_PROTOCOL_VARIABLE = "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL"
_EXPORT_SECONDS = 5


class Tracer:
    """Exports from a thread, which drops spans while the collector is away."""

    def __init__(self, endpoint: str) -> None:
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        service_name = os.environ.get("OTEL_SERVICE_NAME", "northbridge")
        resource = Resource.create({"service.name": service_name})
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(_exporter(endpoint)))
        self._tracer = self._provider.get_tracer("northbridge")

    def record(
        self,
        visit: Visit,
        route: str,
        status: int,
        headers: Mapping[str, str],
    ) -> None:
        """A finished request. Its span is a child of the one that `traceparent` names."""
        from opentelemetry import propagate, trace

        seconds = time.monotonic() - visit.started_at
        attributes: dict[str, Any] = {
            "http.route": route,
            "http.response.status_code": status,
            "gen_ai.request.id": visit.id,
            "gen_ai.latency.e2e": seconds,
        }
        if visit.outcome:
            attributes |= {"gen_ai.response.model": visit.model, **_attributes(visit.outcome)}
        span = self._tracer.start_span(
            "llm_request" if visit.outcome else f"POST {route}",
            context=propagate.extract(headers),
            kind=trace.SpanKind.SERVER,
            attributes=attributes,
            start_time=time.time_ns() - int(seconds * 1e9),
        )
        if visit.failure:
            span.set_status(trace.StatusCode.ERROR, visit.failure)
        span.end()

    def close(self) -> None:
        self._provider.shutdown()


def open_tracer(endpoint: str | None) -> Tracer | None:
    if not endpoint:
        return None
    try:
        return Tracer(endpoint)
    except ImportError as error:
        logger.warning(
            "No spans go to --otlp-traces-endpoint: %s. Install northbridge's otel extra.", error
        )
        return None


def _exporter(endpoint: str) -> Any:
    protocol = os.environ.get(_PROTOCOL_VARIABLE, "grpc")
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as grpc

        insecure = not endpoint.startswith("https:")
        return grpc.OTLPSpanExporter(endpoint, insecure=insecure, timeout=_EXPORT_SECONDS)
    if protocol == "http/protobuf":
        from opentelemetry.exporter.otlp.proto.http import trace_exporter as http

        return http.OTLPSpanExporter(endpoint, timeout=_EXPORT_SECONDS)
    raise NorthbridgeError(
        f"{_PROTOCOL_VARIABLE} is {protocol!r}.", "Set it to grpc or http/protobuf, or unset it."
    )


def _attributes(outcome: Outcome) -> dict[str, Any]:
    params = outcome.params
    attributes = {
        "gen_ai.request.n": params.n,
        "gen_ai.request.temperature": float(params.temperature),
        "gen_ai.request.top_p": float(params.top_p),
        "gen_ai.usage.prompt_tokens": outcome.prompt_tokens,
        "gen_ai.usage.completion_tokens": outcome.output_tokens,
    }
    if params.max_tokens is not None:
        attributes["gen_ai.request.max_tokens"] = params.max_tokens
    if outcome.first_token_at:
        queued, admitted, first = outcome.queued_at, outcome.admitted_at, outcome.first_token_at
        now = time.monotonic()
        attributes |= {
            "gen_ai.latency.time_in_queue": admitted - queued,
            "gen_ai.latency.time_to_first_token": first - queued,
            "gen_ai.latency.time_in_model_prefill": first - admitted,
            "gen_ai.latency.time_in_model_decode": now - first,
            "gen_ai.latency.time_in_model_inference": now - admitted,
        }
    return attributes
