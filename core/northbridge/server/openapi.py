"""/openapi.json. Requests are described by the models that validate them, replies by hand."""

from collections.abc import Sequence
from typing import Any

from pydantic.json_schema import models_json_schema

from northbridge.server.validation import Shape

Schema = dict[str, Any]

_REFERENCE = "#/components/schemas/{model}"
_STRING: Schema = {"type": "string"}
_INTEGER: Schema = {"type": "integer"}
_NUMBER: Schema = {"type": "number"}
_OBJECT: Schema = {"type": "object"}


def _object(optional: Schema | None = None, /, **required: Schema) -> Schema:
    return {"type": "object", "properties": required | (optional or {}), "required": [*required]}


def _list(items: Schema) -> Schema:
    return {"type": "array", "items": items}


def _or_null(schema: Schema) -> Schema:
    return {"anyOf": [schema, {"type": "null"}]}


def _one_of(*values: str) -> Schema:
    return {"type": "string", "enum": list(values)}


def _completion(kind: str, reasons: Schema, **choice: Schema) -> Schema:
    usage = _object(
        prompt_tokens=_INTEGER,
        completion_tokens=_INTEGER,
        total_tokens=_INTEGER,
        prompt_tokens_details=_object(cached_tokens=_INTEGER),
    )
    choice |= {"finish_reason": reasons, "stop_reason": {"type": ["string", "integer", "null"]}}
    choices = _list(_object({"token_ids": _list(_INTEGER)}, index=_INTEGER, **choice))
    return _object(
        id=_STRING,
        object=_one_of(kind),
        created=_INTEGER,
        model=_STRING,
        choices=choices,
        usage=usage,
    )


_TOKEN = {"token": _STRING, "logprob": _NUMBER, "bytes": _list(_INTEGER)}
_CALL = _object(
    id=_STRING, type=_one_of("function"), function=_object(name=_STRING, arguments=_STRING)
)
_MODEL = _object(
    id=_STRING, object=_one_of("model"), created=_INTEGER, owned_by=_STRING, max_model_len=_INTEGER
)

REPLIES: dict[str, Schema] = {
    "Completion": _completion(
        "text_completion",
        _one_of("stop", "length"),
        text=_STRING,
        logprobs=_or_null(
            _object(
                tokens=_list(_STRING),
                token_logprobs=_list(_or_null(_NUMBER)),
                top_logprobs=_list(_or_null(_OBJECT | {"additionalProperties": _NUMBER})),
                text_offset=_list(_INTEGER),
            )
        ),
    ),
    "ChatCompletion": _completion(
        "chat.completion",
        _one_of("stop", "length", "tool_calls"),
        message=_object(
            {"reasoning": _STRING, "reasoning_content": _STRING, "tool_calls": _list(_CALL)},
            role=_one_of("assistant"),
            content=_or_null(_STRING),
        ),
        logprobs=_or_null(
            _object(content=_list(_object(**_TOKEN, top_logprobs=_list(_object(**_TOKEN)))))
        ),
    ),
    "Response": _object(
        id=_STRING,
        object=_one_of("response"),
        created_at=_INTEGER,
        model=_STRING,
        status=_one_of("completed", "incomplete"),
        output=_list(
            _object(
                {"content": _list(_object(type=_STRING, text=_STRING))}
                | {"call_id": _STRING, "name": _STRING, "arguments": _STRING},
                id=_STRING,
                type=_one_of("message", "reasoning", "function_call"),
            )
        ),
        usage=_object(input_tokens=_INTEGER, output_tokens=_INTEGER, total_tokens=_INTEGER),
    ),
    "Message": _object(
        id=_STRING,
        type=_one_of("message"),
        role=_one_of("assistant"),
        model=_STRING,
        content=_list(
            _object(
                dict.fromkeys(("text", "thinking", "id", "name"), _STRING) | {"input": _OBJECT},
                type=_one_of("text", "thinking", "tool_use"),
            )
        ),
        stop_reason=_one_of(
            "end_turn", "max_tokens", "stop_sequence", "tool_use", "model_context_window_exceeded"
        ),
        stop_sequence=_or_null(_STRING),
        usage=_object(
            input_tokens=_INTEGER, cache_read_input_tokens=_INTEGER, output_tokens=_INTEGER
        ),
    ),
    "TokenCount": _object(input_tokens=_INTEGER),
    "Tokens": _object(
        count=_INTEGER,
        max_model_len=_INTEGER,
        tokens=_list(_INTEGER),
        token_strs=_or_null(_list(_STRING)),
    ),
    "Text": _object(prompt=_STRING),
    "Model": _MODEL,
    "ModelList": _object(object=_one_of("list"), data=_list(_MODEL)),
    "Health": _object(status=_one_of("ok")),
    "Load": _object(server_load=_INTEGER),
    "Version": _object(version=_STRING),
    "OpenAIError": _object(
        error=_object(
            message=_STRING, type=_STRING, param=_or_null(_STRING), code=_or_null(_STRING)
        )
    ),
    "AnthropicError": _object(type=_one_of("error"), error=_object(type=_STRING, message=_STRING)),
}


def _content(names: Sequence[str]) -> Schema:
    references = [{"$ref": _REFERENCE.format(model=name)} for name in names]
    schema = references[0] if len(references) == 1 else {"anyOf": references}
    return {"application/json": {"schema": schema}}


class Description:
    """Collects the routes' operations into one document."""

    def __init__(self, version: str, *, keyed: bool) -> None:
        self._version = version
        self._keyed = keyed
        self._paths: dict[str, Schema] = {}
        self._requests: dict[type[Shape], None] = {}

    def add(
        self,
        method: str,
        path: str,
        summary: str,
        replies: Sequence[str],
        *,
        requests: Sequence[type[Shape]] = (),
        error: str = "OpenAIError",
        guarded: bool = False,
    ) -> None:
        content = _content(replies) if replies else {"text/plain": {"schema": _STRING}}
        if any("stream" in request.model_fields for request in requests):
            content["text/event-stream"] = {}
        operation: Schema = {
            "summary": summary,
            "responses": {
                "200": {"description": "The answer.", "content": content},
                "4XX": {"description": "Refused.", "content": _content([error])},
                "503": {"description": "The workers failed.", "content": _content([error])},
            },
        }
        if requests:
            self._requests |= dict.fromkeys(requests)
            names = [request.__name__ for request in requests]
            operation["requestBody"] = {"required": True, "content": _content(names)}
        if "{model}" in path:
            parameter = {"name": "model", "in": "path", "required": True, "schema": _STRING}
            operation["parameters"] = [parameter]
        if guarded and self._keyed:
            operation["security"] = [{"bearer": []}, {"header": []}]
        self._paths.setdefault(path, {})[method.lower()] = operation

    def document(self) -> Schema:
        _, definitions = models_json_schema(
            [(request, "validation") for request in self._requests], ref_template=_REFERENCE
        )
        schemes = {
            "bearer": {"type": "http", "scheme": "bearer"},
            "header": {"type": "apiKey", "in": "header", "name": "x-api-key"},
        }
        return {
            "openapi": "3.1.0",
            "info": {"title": "Northbridge", "version": self._version},
            "paths": self._paths,
            "components": {"schemas": definitions["$defs"] | REPLIES, "securitySchemes": schemes},
        }
