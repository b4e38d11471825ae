"""Writes the answers of /v1/responses. The whole reply is what its stream's last event carries."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from typing import Any, Literal, cast

from northbridge.chat.output import Piece
from northbridge.engine.stream import Delta
from northbridge.errors import RequestError
from northbridge.server.chatting import RenderedChat, prepare_chat
from northbridge.server.failures import HttpError
from northbridge.server.generation import Generation, new_id
from northbridge.server.json_text import named_event
from northbridge.server.protocols.logprobs import ChatLogprob, LogprobWriter
from northbridge.server.protocols.responses_reply import (
    CallItem,
    EchoedFields,
    ItemStatus,
    MessageItem,
    OutputItem,
    OutputText,
    ReasoningItem,
    ReasoningText,
    Response,
)
from northbridge.server.protocols.responses_request import ResponsesRequest
from northbridge.server.protocols.responses_tools import CUSTOM_INPUT, Origin
from northbridge.server.service import Service

_ITEM_TYPES = {"text": "message", "reasoning": "reasoning"}


class ResponseGeneration(Generation):
    def __init__(self, service: Service, request: ResponsesRequest, rendered: RenderedChat) -> None:
        self._toolbox = request.toolbox
        logprobs = None
        if request.top_logprobs or "message.output_text.logprobs" in (request.include or ()):
            logprobs = request.top_logprobs or 0
        chat = prepare_chat(
            service, rendered, request, request.max_output_tokens, logprobs=logprobs
        )
        field_names = {
            "prompt": "input",
            "max_tokens": "max_output_tokens",
            "logprobs": "top_logprobs",
        }
        if request.structured_outputs is None:
            field_names["structured_outputs"] = "text.format"
        super().__init__(
            service, request, [chat.prompt], chat.params, field_names | chat.field_names
        )
        self._parser = chat.new_parser()
        self._logprobs = LogprobWriter(service)
        self._response = self._empty_response(request)
        self._events: list[str] = []
        self._sequence_number = 0
        self._item: OutputItem | None = None
        """The one that is being written."""
        self._item_texts: list[str] = []
        self._item_logprobs: list[ChatLogprob] = []
        self._unsent_logprobs: list[ChatLogprob] = []

    def whole(self, choices: Sequence[Delta]) -> Response:
        self.events(choices[0])
        return self._response

    def events(self, delta: Delta) -> str:
        self._begin()
        self._unsent_logprobs += self._logprobs.chat(delta.logprobs or ())
        for piece in self._parser.feed(delta.text, last=bool(delta.finish_reason)):
            self._add(piece)
        if delta.finish_reason == "length":
            self._finish("incomplete")
        elif delta.finish_reason:
            self._finish("completed")
        return self._take_events()

    def closing_events(self) -> str:
        return ""

    def error_events(self, error: HttpError) -> str:
        self._begin()
        self._response["status"] = "failed"
        self._response["error"] = {"code": "server_error", "message": error.message}
        self._emit("response.failed", response=self._response)
        return self._take_events()

    def _empty_response(self, request: ResponsesRequest) -> Response:
        return {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": self.created,
            "model": self.model_name,
            "status": "in_progress",
            "output": [],
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "store": False,
            "temperature": self.params.temperature,
            "top_p": self.params.top_p,
            "truncation": "disabled",
            **_echoed_fields(request),
        }

    def _begin(self) -> None:
        if not self._sequence_number:
            self._emit("response.created", response=self._response)
            self._emit("response.in_progress", response=self._response)

    def _add(self, piece: Piece) -> None:
        item = self._item
        if piece.kind == "call":
            self._open(_call_item(self._toolbox.origin(piece.text)))
            return
        if item is None or item["type"] != _ITEM_TYPES.get(piece.kind, item["type"]):
            item = _reasoning_item() if piece.kind == "reasoning" else _message_item()
            self._open(item)
        self._item_texts.append(piece.text)
        logprobs, self._unsent_logprobs = self._unsent_logprobs, []
        self._item_logprobs += logprobs
        place = self._place(item)
        if piece.kind == "text":
            self._emit("response.output_text.delta", **place, delta=piece.text, logprobs=logprobs)
        elif piece.kind == "reasoning":
            self._emit("response.reasoning_text.delta", **place, delta=piece.text)
        elif item["type"] == "function_call":
            self._emit("response.function_call_arguments.delta", **place, delta=piece.text)

    def _open(self, item: OutputItem) -> None:
        self._close("completed")
        self._item = item
        place = self._place(item)
        self._emit("response.output_item.added", output_index=place["output_index"], item=item)
        if item["type"] == "message":
            self._emit("response.content_part.added", **place, part=_output_text("", []))
        elif item["type"] == "reasoning":
            self._emit("response.content_part.added", **place, part=_reasoning_text(""))

    def _close(self, status: ItemStatus) -> None:
        item = self._item
        if item is None:
            return
        text = "".join(self._item_texts)
        place = self._place(item)
        if item["type"] == "function_call":
            item["arguments"] = text
            self._emit(
                "response.function_call_arguments.done", **place, name=item["name"], arguments=text
            )
        elif item["type"] == "custom_tool_call":
            item["input"] = _custom_input(text)
            self._emit("response.custom_tool_call_input.delta", **place, delta=item["input"])
            self._emit("response.custom_tool_call_input.done", **place, input=item["input"])
        elif item["type"] == "tool_search_call":
            item["arguments"] = _arguments(text)
        elif item["type"] == "message":
            item["content"] = [_output_text(text, self._item_logprobs)]
            self._emit(
                "response.output_text.done", **place, text=text, logprobs=self._item_logprobs
            )
            self._emit("response.content_part.done", **place, part=item["content"][0])
        else:
            item["content"] = [_reasoning_text(text)]
            self._emit("response.reasoning_text.done", **place, text=text)
            self._emit("response.content_part.done", **place, part=item["content"][0])
        item["status"] = status
        self._emit("response.output_item.done", output_index=place["output_index"], item=item)
        self._response["output"].append(item)
        self._item = None
        self._item_texts = []
        self._item_logprobs = []

    def _finish(self, status: Literal["completed", "incomplete"]) -> None:
        if self._item is None:
            self._open(_message_item())
        self._item_logprobs += self._unsent_logprobs
        self._close(status)
        self._response["status"] = status
        if status == "incomplete":
            self._response["incomplete_details"] = {"reason": "max_output_tokens"}
        self._response["usage"] = {
            "input_tokens": self.prompt_tokens,
            "input_tokens_details": {"cached_tokens": self.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": self.output_tokens,
            "output_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
            "total_tokens": self.prompt_tokens + self.output_tokens,
        }
        self._emit(f"response.{status}", response=self._response)

    def _place(self, item: OutputItem) -> dict[str, Any]:
        """The fields that say which item an event is about."""
        place = {"item_id": item["id"], "output_index": len(self._response["output"])}
        if item["type"] in ("message", "reasoning"):
            place["content_index"] = 0
        return place

    def _emit(self, kind: str, **fields: Any) -> None:
        if self.streaming:
            event = {"type": kind, "sequence_number": self._sequence_number, **fields}
            self._events.append(named_event(event))
        self._sequence_number += 1

    def _take_events(self) -> str:
        events, self._events = self._events, []
        return "".join(events)


@contextlib.contextmanager
def blaming_input() -> Iterator[None]:
    """What the other protocols call messages is input here."""
    try:
        yield
    except RequestError as error:
        if (error.field or "").startswith("messages"):
            error.field = "input"
        raise


def _echoed_fields(request: ResponsesRequest) -> EchoedFields:
    defaults = {"parallel_tool_calls": True, "tool_choice": "auto", "tools": []}
    names = set(EchoedFields.__annotations__)
    given = request.model_dump(include=names, exclude_none=True, by_alias=True)
    return cast(EchoedFields, defaults | given)


def _message_item() -> MessageItem:
    return {
        "id": new_id("msg_"),
        "type": "message",
        "status": "in_progress",
        "role": "assistant",
        "content": [],
    }


def _reasoning_item() -> ReasoningItem:
    return {
        "id": new_id("rs_"),
        "type": "reasoning",
        "status": "in_progress",
        "summary": [],
        "content": [],
    }


def _call_item(origin: Origin) -> CallItem:
    item: dict[str, Any] = {"status": "in_progress", "call_id": new_id("call_")}
    if origin.type == "tool_search":
        item |= {
            "id": new_id("tsc_"),
            "type": "tool_search_call",
            "execution": "client",
            "arguments": {},
        }
    elif origin.type == "custom":
        item |= {"id": new_id("ctc_"), "type": "custom_tool_call", "name": origin.name, "input": ""}
    else:
        item |= {"id": new_id("fc_"), "type": "function_call", "name": origin.name, "arguments": ""}
    if origin.namespace:
        item["namespace"] = origin.namespace
    return cast(CallItem, item)


def _arguments(text: str) -> dict[str, Any]:
    try:
        return json.loads(text)
    except ValueError:  # An eager call was cut off.
        return {}


def _custom_input(text: str) -> str:
    """The one string, whatever the model called it; or else all that it wrote."""
    arguments = _arguments(text)
    values = [arguments[CUSTOM_INPUT]] if CUSTOM_INPUT in arguments else list(arguments.values())
    return values[0] if len(values) == 1 and isinstance(values[0], str) else text


def _output_text(text: str, logprobs: list[ChatLogprob]) -> OutputText:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}


def _reasoning_text(text: str) -> ReasoningText:
    return {"type": "reasoning_text", "text": text}
