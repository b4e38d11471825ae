"""The request of Anthropic's /v1/messages, and the conversation that it stands for."""

import json
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from pydantic import Field

from northbridge.chat.conversation import Conversation, effort_variables, function_tool
from northbridge.chat.messages import Message, Part, as_content, content_parts, part_text, read_part
from northbridge.errors import RequestError
from northbridge.server import limits
from northbridge.server.chatting import ChattingRequest, leave_out_hosted_tool
from northbridge.server.sampling import Count, SamplingRequest, StopStrings, schema_params
from northbridge.server.validation import Items, Shape, too_many_messages

_BILLING_HEADER = "x-anthropic-billing-header:"
"""Claude Code's first system block. It differs in each request, and would defeat the cache."""
_HOSTED_TOOLS = ("web_search", "web_fetch", "code_execution", "tool_search_tool", "advisor")


class Block(Shape):
    type: str
    text: str | None = None
    thinking: str | None = None
    id: str | None = None
    name: str | None = None
    input: dict[str, Any] | None = None
    tool_use_id: str | None = None
    content: Any = None
    is_error: bool | None = None


class AnthropicMessage(Shape):
    role: Literal["user", "assistant", "system"]
    content: str | Items[Block]


class AnthropicTool(Shape):
    type: str | None = Field(None, max_length=64)
    name: str
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None
    eager_input_streaming: bool | None = None


class AnthropicToolChoice(Shape):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(Shape):
    type: str
    budget_tokens: Count | None = None


class OutputFormat(Shape):
    type: Literal["json_schema"]
    schema_: dict[str, Any] = Field(alias="schema")


class OutputConfig(Shape):
    effort: str | None = None
    format: OutputFormat | None = None


class CountTokensRequest(ChattingRequest):
    messages: Items[AnthropicMessage] = Field(min_length=1, max_length=limits.MESSAGES)
    system: str | Items[dict[str, Any]] | None = None
    tools: Items[AnthropicTool] | None = Field(None, max_length=limits.TOOLS)
    tool_choice: AnthropicToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    def to_conversation(self) -> Conversation:
        system = self._system_text()
        messages = [{"role": "system", "content": system}] if system else []
        for index, message in enumerate(self.messages):
            messages += _chat_messages(message, f"messages[{index}].content")
        if len(messages) > limits.MESSAGES:
            raise too_many_messages("messages")
        last = messages[-1]
        prefilled = last["role"] == "assistant" and "tool_calls" not in last
        if prefilled and not last["content"]:
            messages, prefilled = messages[:-1], False

        output = self.output_config or OutputConfig()
        variables = effort_variables(output.effort)
        if self.thinking:
            variables["enable_thinking"] = self.thinking.type != "disabled"
        choice = self.tool_choice or AnthropicToolChoice(type="auto")
        tools = self._own_tools(choice)
        conversation = Conversation(
            messages=messages,
            tools=[function_tool(t.name, t.description, t.input_schema) for t in tools],
            strict_tools={tool.name for tool in tools if tool.strict},
            parallel_calls=not choice.disable_parallel_tool_use,
            eager_calls=any(tool.eager_input_streaming for tool in tools),
            variables=variables | (self.chat_template_kwargs or {}),
            add_generation_prompt=not prefilled,
            continue_final_message=prefilled,
        )
        if output.format:
            field = "output_config.format.schema"
            conversation.structured_outputs = schema_params(output.format.schema_, field)
        if choice.type == "tool":
            conversation.require_call(choice.name or "")
        elif choice.type == "any":
            conversation.tool_choice = "required"
        else:
            conversation.tool_choice = choice.type
        return conversation

    def _system_text(self) -> str:
        blocks = self.system if isinstance(self.system, list) else [self.system or ""]
        texts = []
        for index, block in enumerate(blocks):
            text = part_text(block, f"system[{index}]")
            if text.startswith(_BILLING_HEADER):
                text = text.partition("\n")[2]
            texts.append(text)
        return "\n".join(filter(None, texts))

    def _own_tools(self, choice: AnthropicToolChoice) -> list[AnthropicTool]:
        """Those that the client runs."""
        tools = []
        for index, tool in enumerate(self.tools or ()):
            if tool.type and tool.type.startswith(_HOSTED_TOOLS):
                if choice.type == "tool" and choice.name == tool.name:
                    cause = f"tool_choice demands {tool.type}, but no hosted tool runs here."
                    raise RequestError(cause, "tool_choice")
                leave_out_hosted_tool(tool.type)
            elif tool.input_schema is None:
                field = f"tools[{index}].input_schema"
                raise RequestError(f"{field} is required: this model has no tools built in.", field)
            else:
                tools.append(tool)
        return tools


class MessagesRequest(CountTokensRequest, SamplingRequest):
    max_tokens: Count
    stop_sequences: StopStrings | None = None

    unsupported: ClassVar[Mapping[str, str]] = {
        **SamplingRequest.unsupported,
        "container": "",
        "mcp_servers": "",
        "output_format": "Use output_config.format.",
    }

    def to_conversation(self) -> Conversation:
        conversation = super().to_conversation()
        asked = conversation.structured_outputs
        conversation.structured_outputs = self.structured_outputs_params(asked)
        return conversation


def _chat_messages(message: AnthropicMessage, field: str) -> list[Message]:
    """Tool results are blocks of a user's message here, and messages of their own to a template."""
    if isinstance(message.content, str):
        return [{"role": message.role, "content": message.content}]
    results: list[Message] = []
    parts: list[Part] = []
    thoughts, calls = [], []
    for index, block in enumerate(message.content):
        here = f"{field}[{index}]"
        if block.type == "tool_use":
            if block.id is None or block.name is None:
                raise RequestError(f"{here} must have an id and a name.", here)
            function = {"name": block.name, "arguments": block.input}
            calls.append({"id": block.id, "function": function})
        elif block.type == "tool_result":
            if block.tool_use_id is None:
                raise RequestError(f"{here}.tool_use_id is required.", here)
            result = as_content(_result_parts(block, f"{here}.content"))
            results.append({"role": "tool", "tool_call_id": block.tool_use_id, "content": result})
        elif block.type in ("thinking", "redacted_thinking"):
            thoughts.append(block.thinking or "")
        elif block.type.endswith(("_tool_use", "_tool_result")):  # Of a tool hosted elsewhere.
            parts.append(block.model_dump_json(exclude_none=True))
        else:
            parts.append(read_part(_as_text(block.model_dump(exclude_none=True)), here))
    if results and not (parts or calls):
        return results
    own: Message = {"role": message.role, "content": as_content(parts)}
    if any(thoughts):
        own["reasoning"] = "\n".join(thoughts)
    if calls:
        own["tool_calls"] = calls
    return [*results, own]


def _result_parts(block: Block, field: str) -> list[Part]:
    content = block.content
    if isinstance(content, list):
        content = list(map(_as_text, content))
    parts = content_parts(content, field, is_result=True)
    if not block.is_error:
        return parts
    if parts and isinstance(parts[0], str):
        return [f"Error: {parts[0]}", *parts[1:]]
    return ["Error: ", *parts]


def _as_text(block: Any) -> Any:
    """The text of a block that is text under another name; any other as it is."""
    kind = block.get("type") if isinstance(block, dict) else None
    if kind == "tool_reference":
        return f"The tool {block.get('tool_name')} can be called now."
    source = block["source"] if kind == "document" and isinstance(block.get("source"), dict) else {}
    if source.get("type") == "text":
        return "\n".join(str(text) for text in (block.get("title"), source.get("data")) if text)
    if source.get("type") == "content" or kind == "search_result":
        text = json.dumps(block, ensure_ascii=False)
        # With an image's data in it, it is a file: that data must reach neither prompt nor log.
        return block if '"type": "base64"' in text else text
    return block
