"""The HTTP side's settings, under vLLM's flag names. Imports nothing heavy."""

import os
from dataclasses import dataclass
from typing import Any, Literal

from northbridge.config import EngineConfig, option
from northbridge.config.adapters import named_adapters
from northbridge.errors import Refusal

_HTTP = "HTTP"
_ACCESS = "Access"
_CHAT = "Chat, tools and reasoning"
_LOGS = "Logs, metrics and traces"


@dataclass(frozen=True, kw_only=True)
class ServerConfig:
    host: str = option("127.0.0.1", "The address to listen on; 0.0.0.0 for all.", _HTTP)
    port: int = option(8000, "The port; 0 picks a free one.", _HTTP, minimum=0, maximum=65535)
    uds: str | None = option(None, "Listen on this Unix socket instead of a port.", _HTTP)
    root_path: str | None = option(None, "The path prefix that a proxy in front strips.", _HTTP)
    served_model_name: tuple[str, ...] = option(
        (), "Names that clients may use for the model. Replies carry the first.", _HTTP
    )
    max_body_bytes: int = option(32 * 2**20, "The largest request body.", _HTTP, minimum=1)
    max_num_queued_reqs: int = option(
        4096, "Sequences that may wait for their turn. Further ones get a 429.", _HTTP, minimum=1
    )
    max_connections: int | None = option(
        None, "Open connections. Left out: what `ulimit -n` allows.", _HTTP, minimum=2
    )
    shutdown_timeout: float = option(
        30.0, "Seconds that requests get to finish after SIGTERM.", _HTTP, minimum=0
    )
    return_tokens_as_token_ids: bool = option(
        False, "Write tokens in log-probabilities as token_id:N.", _HTTP
    )
    enable_force_include_usage: bool = option(False, "End every stream with its usage.", _HTTP)
    enable_request_id_headers: bool = option(
        False, "Replies have X-Request-Id without it too.", _HTTP
    )
    disable_fastapi_docs: bool = option(False, "Do not serve /docs and /openapi.json.", _HTTP)
    disable_web_page: bool = option(False, "Do not serve the page at /.", _HTTP)

    api_key: tuple[str, ...] = option(
        (), "Require one of these keys. Also read from NORTHBRIDGE_API_KEY, VLLM_API_KEY.", _ACCESS
    )
    ssl_keyfile: str | None = option(None, "The TLS private key.", _ACCESS)
    ssl_certfile: str | None = option(None, "The TLS certificate.", _ACCESS)
    ssl_ca_certs: str | None = option(None, "The authorities for client certificates.", _ACCESS)
    ssl_cert_reqs: int = option(
        0, "Client certificates: 0 unused, 1 optional, 2 required.", _ACCESS, minimum=0, maximum=2
    )
    ssl_ciphers: str | None = option(None, "TLS 1.2 cipher suites, as OpenSSL names them.", _ACCESS)
    allowed_origins: tuple[str, ...] = option(("*",), "CORS origins.", _ACCESS)
    allowed_methods: tuple[str, ...] = option(("*",), "CORS methods.", _ACCESS)
    allowed_headers: tuple[str, ...] = option(("*",), "CORS headers.", _ACCESS)
    allow_credentials: bool = option(False, "Let CORS requests carry credentials.", _ACCESS)
    allow_runtime_lora_updating: bool = option(
        False,
        "Let clients load and unload adapters. Also read from VLLM_ALLOW_RUNTIME_LORA_UPDATING.",
        _ACCESS,
    )

    tool_call_parser: str | None = option(
        None,
        "How the model writes tool calls. By default it is picked from the model.",
        _CHAT,
        metavar="NAME",
    )
    reasoning_parser: str | None = option(
        None,
        "How the model marks reasoning. By default it is picked from the model.",
        _CHAT,
        metavar="NAME",
    )
    enable_auto_tool_choice: bool = option(True, "Let the model decide on calling a tool.", _CHAT)
    exclude_tools_when_tool_choice_none: bool = option(
        False, "Leave the tools out of the prompt when tool_choice is none.", _CHAT
    )
    default_chat_template_kwargs: dict[str, Any] = option(
        {}, "Chat template variables, as JSON. A request's own win.", _CHAT
    )

    log_format: Literal["text", "json"] = option("text", "json makes every line an object.", _LOGS)
    disable_log_stats: bool = option(False, "Do not log the throughput now and then.", _LOGS)
    metrics_prefix: Literal["both", "northbridge", "vllm"] = option(
        "both", "The prefix of the names at /metrics.", _LOGS
    )
    otlp_traces_endpoint: str | None = option(
        None, "Send OpenTelemetry spans here. Needs the otel extra.", _LOGS, metavar="URL"
    )
    enable_log_requests: bool = option(False, "Log each prompt and its sampling settings.", _LOGS)
    max_log_len: int | None = option(None, "Log at most so much of a prompt.", _LOGS, minimum=0)
    disable_uvicorn_access_log: bool = option(False, "Log only the requests that fail.", _LOGS)
    uvicorn_log_level: Literal["critical", "error", "warning", "info", "debug", "trace"] = option(
        "info", "How much the HTTP layer logs.", _LOGS
    )


def served_names(engine_config: EngineConfig, config: ServerConfig) -> tuple[str, ...]:
    """The model's own. Raises Refusal if an adapter has one of them."""
    names = config.served_model_name or (engine_config.model,)
    for name in named_adapters(engine_config.lora_modules):
        if name in names:
            raise Refusal(
                [f"--lora-modules gives an adapter the model's name {name!r}. Rename it."]
            )
    return names


def allows_adapter_updates(config: ServerConfig) -> bool:
    variable = os.environ.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "")
    return config.allow_runtime_lora_updating or variable.strip().lower() in ("1", "true")


def key_from_environment() -> str | None:
    """None if neither variable has a value, and empty if the value is only white space."""
    key = os.environ.get("NORTHBRIDGE_API_KEY") or os.environ.get("VLLM_API_KEY")
    # A secret that was made from a file often ends in a newline, which no header can hold.
    return key.strip() if key else None
