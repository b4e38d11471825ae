"""The request of /v1/responses, and the conversation that it stands for."""

import functools
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from pydantic import Field

from northbridge.chat.conversation import Conversation, effort_variables
from northbridge.chat.messages import Message, as_content, content_parts, content_text
from northbridge.engine.params import StructuredOutputsParams
from northbridge.errors import RequestError
from northbridge.server import limits
from northbridge.server.chatting import ChattingRequest
from northbridge.server.protocols.openai import StreamOptions
from northbridge.server.protocols.responses_tools import (
    CUSTOM_INPUT,
    TOOL_SEARCH,
    NamedTool,
    ResponsesTool,
    Toolbox,
    flat_name,
)
from northbridge.server.sampling import Count, Positive, SamplingRequest, schema_params
from northbridge.server.validation import Items, Shape, too_many_messages

_STATELESS = "This server stores nothing: send the whole conversation as input."

Parts = str | Items[dict[str, Any]]


class InputItem(Shape):
    type: str | None = Field(default=None, max_length=64)
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Parts | None = None
    summary: Items[dict[str, Any]] | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | dict[str, Any] | None = None
    input: str | None = None
    output: Parts | None = None
    tools: Items[ResponsesTool] | None = Field(default=None, max_length=limits.TOOLS)


class ResponsesToolChoice(NamedTool):
    mode: Literal["auto", "required"] | None = None
    tools: Items[ResponsesTool] | None = Field(None, max_length=limits.TOOLS)


class TextFormat(Shape):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    schema_: dict[str, Any] | None = Field(None, alias="schema")


class TextOptions(Shape):
    format: TextFormat | None = None


class ReasoningOptions(Shape):
    effort: str | None = None


class ResponsesRequest(SamplingRequest, ChattingRequest):
    input: str | Items[InputItem]
    instructions: str | None = None
    max_output_tokens: Positive | None = None
    tools: Items[ResponsesTool] | None = Field(None, max_length=limits.TOOLS)
    tool_choice: Literal["none", "auto", "required"] | ResponsesToolChoice | None = None
    parallel_tool_calls: bool | None = None
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    include: Items[str] | None = None
    top_logprobs: Count | None = None
    metadata: dict[str, str] | None = Field(None, fail_fast=True)
    stream_options: StreamOptions | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    unsupported: ClassVar[Mapping[str, str]] = {
        **SamplingRequest.unsupported,
        "previous_response_id": _STATELESS,
        "conversation": _STATELESS,
        "background": _STATELESS,
        "prompt": _STATELESS,
        "context_management": "",
    }

    @functools.cached_property
    def toolbox(self) -> Toolbox:
        """`to_conversation` fills it with the tools that the request offers."""
        return Toolbox()

    def to_conversation(self) -> Conversation:
        toolbox = self.toolbox
        effort = self.reasoning.effort if self.reasoning else None
        toolbox.add(self.tools or (), "tools")
        conversation = Conversation(
            messages=self._messages(toolbox),
            tools=toolbox.functions,
            strict_tools=toolbox.strict,
            parallel_calls=self.parallel_tool_calls is not False,
            eager_calls=bool(self.stream_options and self.stream_options.eager_tool_calls),
            structured_outputs=self.structured_outputs_params(self._format()),
            variables=effort_variables(effort) | (self.chat_template_kwargs or {}),
        )
        choice = self.tool_choice
        if not isinstance(choice, ResponsesToolChoice):
            conversation.tool_choice = choice or "auto"
        elif choice.type == "allowed_tools":
            conversation.tool_choice = choice.mode or "auto"
            conversation.allowed_tools = _names_of(choice.tools or [])
        elif choice.is_hosted:
            cause = f"tool_choice demands {choice.type}, but no hosted tool runs here."
            raise RequestError(cause, "tool_choice")
        else:
            name = _needed(choice.name, "tool_choice.name")
            conversation.require_call(flat_name(name, choice.namespace))
        return conversation

    def _format(self) -> StructuredOutputsParams | None:
        form = self.text.format if self.text else None
        if form is None or form.type == "text":
            return None
        if form.type == "json_object":
            return StructuredOutputsParams(json_object=True)
        return schema_params(form.schema_, "text.format.schema")

    def _messages(self, toolbox: Toolbox) -> list[Message]:
        items = self.input
        if isinstance(items, str):
            items = [InputItem(role="user", content=items)]
        if not items:
            raise RequestError("input must have at least one item.", "input")
        if len(items) > limits.MESSAGES:
            raise too_many_messages("input")
        messages = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for index, item in enumerate(items):
            _add_item(messages, item, toolbox, f"input[{index}]")
        return messages


def _names_of(tools: list[ResponsesTool]) -> list[str]:
    names = []
    for tool in tools:
        if tool.type == "namespace":
            names += [flat_name(inner.name or "", tool.name) for inner in tool.tools or ()]
        elif not tool.is_hosted:
            names.append(flat_name(tool.name or tool.type, tool.namespace))
    return names


def _add_item(messages: list[Message], item: InputItem, toolbox: Toolbox, field: str) -> None:
    kind = item.type or "message"
    is_search = kind.startswith(TOOL_SEARCH) and item.call_id is not None
    if kind in ("function_call", "custom_tool_call") or (is_search and kind.endswith("_call")):
        _assistant_turn(messages, for_call=True).setdefault("tool_calls", []).append(
            _call(item, field)
        )
    elif kind in ("function_call_output", "custom_tool_call_output") or is_search:
        output = as_content(content_parts(item.output, f"{field}.output", is_result=True))
        if is_search:
            found = toolbox.add(item.tools or (), f"{field}.tools", again=True)
            output = f"These tools can be called now: {', '.join(found) or 'none'}."
        call_id = _needed(item.call_id, f"{field}.call_id")
        messages.append({"role": "tool", "tool_call_id": call_id, "content": output})
    elif kind == "reasoning":
        parts = item.content if isinstance(item.content, list) and item.content else item.summary
        as_text = [part | {"type": "text"} for part in parts or ()]
        if reasoning := content_text(as_text, f"{field}.content"):
            turn = _assistant_turn(messages)
            turn["reasoning"] = "\n".join(filter(None, [turn.get("reasoning"), reasoning]))
    elif kind == "message" and item.role == "assistant":
        _add_answer(messages, content_text(item.content, f"{field}.content"))
    elif kind == "message":
        role = _needed(item.role, f"{field}.role")
        content = as_content(content_parts(item.content, f"{field}.content"))
        messages.append({"role": role, "content": content})
    elif kind.endswith(("_call", "_output")):  # Of a tool that was hosted elsewhere.
        _add_answer(messages, item.model_dump_json(exclude_none=True, exclude={"id", "result"}))
    else:
        cause = f"{field}.type cannot be {kind!r}. {_STATELESS}"
        raise RequestError(cause, f"{field}.type")


def _call(item: InputItem, field: str) -> dict[str, Any]:
    name = TOOL_SEARCH if item.type == "tool_search_call" else _needed(item.name, f"{field}.name")
    arguments = (
        {CUSTOM_INPUT: item.input or ""} if item.type == "custom_tool_call" else item.arguments
    )
    function = {"name": flat_name(name, item.namespace), "arguments": arguments}
    return {"id": _needed(item.call_id, f"{field}.call_id"), "function": function}


def _add_answer(messages: list[Message], text: str) -> None:
    # Text after calls that have no result yet is of the same answer.
    turn = _assistant_turn(messages, for_call=bool(messages and "tool_calls" in messages[-1]))
    turn["content"] = "\n".join(filter(None, [turn.get("content"), text]))


def _assistant_turn(messages: list[Message], *, for_call: bool = False) -> Message:
    """Reasoning, text and calls are items of their own here, but one message to a template."""
    last = messages[-1] if messages else {}
    is_filled = last.get("content") or last.get("tool_calls")
    if last.get("role") != "assistant" or (is_filled and not for_call):
        messages.append({"role": "assistant"})
    return messages[-1]


def _needed(value: str | None, field: str) -> str:
    if value is None:
        raise RequestError(f"{field} is required.", field)
    return value
