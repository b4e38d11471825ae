"""The request of /v1/chat/completions, and the conversation that it stands for."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from pydantic import Field

from northbridge.chat.conversation import Conversation, effort_variables, function_tool
from northbridge.errors import RequestError
from northbridge.server import limits
from northbridge.server.chatting import ChattingRequest
from northbridge.server.protocols.openai import OpenAIRequest
from northbridge.server.sampling import Count, Positive
from northbridge.server.validation import Items, Shape


class CalledFunction(Shape):
    name: str
    arguments: str | dict[str, Any] | None = None


class ToolCall(Shape):
    id: str | None = None
    function: CalledFunction


class ChatMessage(Shape):
    role: str = Field(max_length=64)
    content: str | Items[dict[str, Any] | str] | None = None
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: Items[ToolCall] | None = None
    tool_call_id: str | None = None

    unsupported: ClassVar[Mapping[str, str]] = {"audio": ""}


class Function(Shape):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class ChatTool(Shape):
    type: Literal["function"] | None = None
    function: Function


class AllowedTools(Shape):
    mode: Literal["auto", "required"]
    tools: Items[ChatTool]


class ChatToolChoice(Shape):
    type: Literal["function", "allowed_tools"] | None = None
    function: Function | None = None
    allowed_tools: AllowedTools | None = None


class ConversationRequest(ChattingRequest):
    """What decides the prompt. /tokenize takes it too."""

    messages: Items[ChatMessage] = Field(min_length=1, max_length=limits.MESSAGES)
    tools: Items[ChatTool] | None = Field(None, max_length=limits.TOOLS)
    documents: Items[dict[str, Any]] | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    add_special_tokens: bool | None = None

    def to_conversation(self) -> Conversation:
        for message in self.messages:
            message.refuse_unsupported()
        functions = [tool.function for tool in self.tools or ()]
        variables = effort_variables(self.reasoning_effort) | (self.chat_template_kwargs or {})
        if self.documents:
            variables["documents"] = self.documents
        continuing = bool(self.continue_final_message)
        begin_answer = self.add_generation_prompt
        if begin_answer is None:
            begin_answer = not continuing
        return Conversation(
            messages=[message.model_dump(exclude_none=True) for message in self.messages],
            tools=[function_tool(f.name, f.description, f.parameters) for f in functions],
            strict_tools={function.name for function in functions if function.strict},
            variables=variables,
            add_generation_prompt=begin_answer,
            continue_final_message=continuing,
            add_special_tokens=bool(self.add_special_tokens),
        )


class ChatRequest(ConversationRequest, OpenAIRequest):
    max_tokens: Positive | None = None
    max_completion_tokens: Positive | None = None
    logprobs: bool | None = None
    top_logprobs: Count | None = None
    tool_choice: Literal["none", "auto", "required"] | ChatToolChoice | None = None
    parallel_tool_calls: bool | None = None
    include_reasoning: bool | None = None
    modalities: Items[Literal["text"]] | None = None

    unsupported: ClassVar[Mapping[str, str]] = {
        **OpenAIRequest.unsupported,
        "functions": "Use tools.",
        "function_call": "Use tool_choice.",
        "echo": "",
        "audio": "",
        "web_search_options": "",
    }

    def to_conversation(self) -> Conversation:
        conversation = super().to_conversation()
        conversation.structured_outputs = self.answer_format()
        conversation.parallel_calls = self.parallel_tool_calls is not False
        conversation.eager_calls = bool(
            self.stream_options and self.stream_options.eager_tool_calls
        )
        choice = self.tool_choice
        if not isinstance(choice, ChatToolChoice):
            conversation.tool_choice = choice or "auto"
        elif choice.allowed_tools:
            conversation.tool_choice = choice.allowed_tools.mode
            conversation.allowed_tools = [tool.function.name for tool in choice.allowed_tools.tools]
        elif choice.function:
            conversation.require_call(choice.function.name)
        else:
            raise RequestError("tool_choice must have a function with a name.", "tool_choice")
        return conversation
