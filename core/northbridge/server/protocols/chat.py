"""Writes the answers of /v1/chat/completions."""

from collections.abc import Sequence
from typing import Any

from northbridge.chat.output import Piece, whole_message
from northbridge.engine.stream import Delta
from northbridge.errors import RequestError
from northbridge.server.chatting import RenderedChat, prepare_chat
from northbridge.server.generation import new_id
from northbridge.server.protocols.chat_reply import (
    AssistantMessage,
    ChatChoice,
    ChatCompletion,
    ChatEnding,
    ChatToolCall,
    FunctionCall,
)
from northbridge.server.protocols.chat_request import ChatRequest
from northbridge.server.protocols.openai import (
    CompletionTokensDetails,
    OpenAIGeneration,
    Usage,
    finish_reason,
)
from northbridge.server.service import Service


class ChatGeneration(OpenAIGeneration):
    id_prefix = "chatcmpl-"
    chunk_object = "chat.completion.chunk"

    def __init__(self, service: Service, request: ChatRequest, rendered: RenderedChat) -> None:
        if request.top_logprobs and not request.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        chat = prepare_chat(
            service,
            rendered,
            request,
            request.max_completion_tokens or request.max_tokens,
            n=request.n or 1,
            logprobs=(request.top_logprobs or 0) if request.logprobs else None,
            prompt_logprobs=request.prompt_logprobs,
        )
        field_names = {"prompt": "messages", "logprobs": "top_logprobs", **chat.field_names}
        if request.max_completion_tokens:
            field_names["max_tokens"] = "max_completion_tokens"
        super().__init__(service, request, [chat.prompt], chat.params, field_names)
        self._parsers = [chat.new_parser() for _ in range(chat.params.n)]
        self._calls_begun: dict[int, int] = {}
        self._with_reasoning = request.include_reasoning is not False

    def whole(self, choices: Sequence[Delta]) -> ChatCompletion:
        reply: ChatCompletion = {
            **self.envelope,
            "object": "chat.completion",
            "choices": [self._whole_choice(delta) for delta in choices],
            "usage": self.usage(),
        }
        if choices[0].prompt_logprobs is not None:
            reply["prompt_logprobs"] = self.logprobs.prompt(choices[0].prompt_logprobs)
        if self.with_token_ids:
            reply["prompt_token_ids"] = self.prompts[0]
        return reply

    def events(self, delta: Delta) -> str:
        index = delta.index
        opening = ""
        if index not in self._calls_begun:
            self._calls_begun[index] = 0
            opening = self._opening_chunk(index)
        pieces = self._pieces(delta)
        one_text = len(pieces) == 1 and pieces[0].kind == "text"
        if one_text and self.only_text and not delta.finish_reason:
            return opening + self.text_chunk(index, pieces[0].text)

        choices = [_chunk_choice(index, self._change(index, piece)) for piece in pieces]
        if delta.finish_reason or delta.logprobs or self.with_token_ids:
            choices = choices or [_chunk_choice(index, {})]
            choices[-1].update(self._ending(delta))
        return opening + "".join(map(self.chunk, choices))

    def usage(self) -> Usage:
        details: CompletionTokensDetails = {"reasoning_tokens": self.reasoning_tokens}
        return {**super().usage(), "completion_tokens_details": details}

    def text_choice(self, index: int, text: str) -> dict[str, Any]:
        return _chunk_choice(index, {"content": text})

    def _opening_chunk(self, index: int) -> str:
        choice = _chunk_choice(index, {"role": "assistant", "content": ""})
        if self.with_token_ids:
            return self.chunk(choice, prompt_token_ids=self.prompts[0])
        return self.chunk(choice)

    def _pieces(self, delta: Delta) -> list[Piece]:
        pieces = self._parsers[delta.index].feed(delta.text, last=bool(delta.finish_reason))
        if self._with_reasoning:
            return pieces
        return [piece for piece in pieces if piece.kind != "reasoning"]

    def _change(self, index: int, piece: Piece) -> dict[str, Any]:
        if piece.kind == "text":
            return {"content": piece.text}
        if piece.kind == "reasoning":
            return {"reasoning": piece.text, "reasoning_content": piece.text}
        calls = self._calls_begun[index]
        if piece.kind == "call":
            self._calls_begun[index] += 1
            return {"tool_calls": [{"index": calls, **_new_call(piece.text)}]}
        return {"tool_calls": [{"index": calls - 1, "function": {"arguments": piece.text}}]}

    def _whole_choice(self, delta: Delta) -> ChatChoice:
        reasoning, content, calls = whole_message(self._pieces(delta))
        message: AssistantMessage = {"role": "assistant", "content": content, "refusal": None}
        if reasoning:
            message["reasoning"] = message["reasoning_content"] = reasoning
        if calls:
            message["content"] = content or None
            message["tool_calls"] = [_new_call(name, arguments) for name, arguments in calls]
        return {"index": delta.index, "message": message, **self._ending(delta)}

    def _ending(self, delta: Delta) -> ChatEnding:
        ending: ChatEnding = {
            "logprobs": None,
            "finish_reason": finish_reason(delta),
            **self.ending(delta),
        }
        if delta.finish_reason == "stop" and self._parsers[delta.index].calls:
            ending["finish_reason"] = "tool_calls"
        if delta.logprobs is not None:
            ending["logprobs"] = {"content": self.logprobs.chat(delta.logprobs), "refusal": None}
        return ending


def _chunk_choice(index: int, change: dict[str, Any]) -> dict[str, Any]:
    return {"index": index, "delta": change, "logprobs": None, "finish_reason": None}


def _new_call(name: str, arguments: str = "") -> ChatToolCall:
    function: FunctionCall = {"name": name, "arguments": arguments}
    return {"id": new_id("call_"), "type": "function", "function": function}
