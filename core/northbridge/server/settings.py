"""The HTTP side's settings, under vLLM's flag names. Imports nothing heavy."""

from dataclasses import dataclass, field
from typing import Any, Literal

ToolParserName = Literal[
    "hermes", "pythonic", "llama3_json", "granite", "mistral", "glm4", "gemma4"
]
ReasoningParserName = Literal["qwen3", "deepseek_r1", "gemma4"]


def _flag(default: Any, description: str) -> Any:
    return field(default=default, metadata={"help": description})


@dataclass(frozen=True, kw_only=True)
class ServerConfig:
    host: str = _flag("127.0.0.1", "address to listen on; 0.0.0.0 for every interface")
    port: int = _flag(8000, "port to listen on; 0 picks a free one")
    uds: str | None = _flag(None, "listen on this Unix socket instead of a port")
    root_path: str | None = _flag(None, "path prefix that a proxy in front strips")
    served_model_name: tuple[str, ...] = _flag(
        (), "names that clients may use for the model; replies carry the first"
    )

    api_key: tuple[str, ...] = _flag(
        (), "require one of these keys (default: $NORTHBRIDGE_API_KEY or $VLLM_API_KEY)"
    )
    ssl_keyfile: str | None = _flag(None, "TLS private key")
    ssl_certfile: str | None = _flag(None, "TLS certificate")
    ssl_ca_certs: str | None = _flag(None, "authorities that client certificates are checked by")
    ssl_cert_reqs: int = _flag(0, "client certificates: 0 unused, 1 optional, 2 required")
    ssl_ciphers: str | None = _flag(None, "cipher suites for TLS 1.2, in OpenSSL's notation")
    allowed_origins: tuple[str, ...] = _flag(("*",), "CORS origins")
    allowed_methods: tuple[str, ...] = _flag(("*",), "CORS methods")
    allowed_headers: tuple[str, ...] = _flag(("*",), "CORS headers")
    allow_credentials: bool = _flag(False, "let CORS requests carry credentials")

    tool_call_parser: ToolParserName | None = _flag(
        None, "how the model writes tool calls (default: picked from the model)"
    )
    reasoning_parser: ReasoningParserName | None = _flag(
        None, "how the model marks its reasoning (default: picked from the model)"
    )
    enable_auto_tool_choice: bool = _flag(True, "let the model decide whether to call a tool")
    exclude_tools_when_tool_choice_none: bool = _flag(
        False, "leave the tools out of the prompt when tool_choice is none"
    )
    default_chat_template_kwargs: dict[str, Any] = field(
        default_factory=dict,
        metadata={"help": "JSON of chat template variables; a request's own win"},
    )
    return_tokens_as_token_ids: bool = _flag(
        False, "write tokens in log-probabilities as token_id:N"
    )
    enable_force_include_usage: bool = _flag(False, "end every stream with its usage")

    max_body_bytes: int = _flag(32 * 2**20, "largest request body")
    max_num_queued_reqs: int = _flag(
        4096, "sequences that may wait beyond --max-num-seqs; further requests get a 429"
    )
    shutdown_timeout: float = _flag(30.0, "seconds that requests get to finish after SIGTERM")

    enable_log_requests: bool = _flag(False, "log each request's prompt and sampling settings")
    max_log_len: int | None = _flag(None, "characters of a prompt that are logged")
    enable_request_id_headers: bool = _flag(False, "put X-Request-Id on every reply")
    disable_uvicorn_access_log: bool = _flag(False, "do not log a line for each request")
    uvicorn_log_level: Literal["critical", "error", "warning", "info", "debug", "trace"] = _flag(
        "info", "how much the HTTP layer logs"
    )
    disable_fastapi_docs: bool = _flag(False, "do not serve /docs and /openapi.json")
