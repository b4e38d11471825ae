"""Anthropic's /v1/messages and /v1/messages/count_tokens."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any

from northbridge.chat.output import Piece
from northbridge.engine.stream import Delta
from northbridge.server.chatting import RenderedChat, chat_tokens, prepare_chat
from northbridge.server.failures import HttpError, anthropic_error
from northbridge.server.generation import Generation, new_id
from northbridge.server.json_text import named_event
from northbridge.server.protocols.anthropic_reply import (
    ContentBlock,
    Message,
    MessageUsage,
    Stop,
    TokenCount,
)
from northbridge.server.protocols.anthropic_request import CountTokensRequest, MessagesRequest
from northbridge.server.service import Service

# For each kind of piece: the type of its delta, and the delta's field for the text.
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "arguments": ("input_json_delta", "partial_json"),
}


def count_tokens(service: Service, request: CountTokensRequest, chat: RenderedChat) -> TokenCount:
    return {"input_tokens": len(chat_tokens(service, chat))}


class MessageGeneration(Generation):
    def __init__(self, service: Service, request: MessagesRequest, rendered: RenderedChat) -> None:
        decided: dict[str, Any] = {}
        if request.stop_sequences:
            decided["stop"] = request.stop_sequences
        if request.thinking and request.thinking.budget_tokens is not None:
            decided["thinking_token_budget"] = request.thinking.budget_tokens
        chat = prepare_chat(service, rendered, request, request.max_tokens, **decided)
        # max_tokens is mandatory, so clients send a large one, and the protocol lets it not fit.
        room = max(service.context - len(chat.prompt), 1)
        self._out_of_room = request.max_tokens > room
        params = dataclasses.replace(chat.params, max_tokens=min(request.max_tokens, room))
        field_names = {"prompt": "messages", "stop": "stop_sequences"}
        if request.structured_outputs is None:
            field_names["structured_outputs"] = "output_config.format"
        super().__init__(service, request, [chat.prompt], params, field_names | chat.field_names)
        self._parser = chat.new_parser()
        self._started = False
        self._block_index = -1
        self._last_kind: str | None = None

    def whole(self, choices: Sequence[Delta]) -> Message:
        blocks: list[ContentBlock] = []
        texts: list[list[str]] = []
        for piece in self._parser.feed(choices[0].text, last=True):
            block = self._new_block(piece)
            if block:
                blocks.append(block)
                texts.append([])
            if piece.kind != "call":
                texts[-1].append(piece.text)
        for block, text in zip(blocks, map("".join, texts), strict=True):
            if block["type"] == "tool_use":
                block["input"] = json.loads(text)
            elif block["type"] == "thinking":
                block["thinking"] = text
            else:
                block["text"] = text
        return {**self._message(), "content": blocks, **self._stop(choices[0])}

    def events(self, delta: Delta) -> str:
        events: list[dict[str, Any]] = []
        if not self._started:
            self._started = True
            events.append({"type": "message_start", "message": self._message()})
        for piece in self._parser.feed(delta.text, last=bool(delta.finish_reason)):
            block = self._new_block(piece)
            if block:
                events += self._block_stop()
                self._block_index += 1
                events.append(self._block_event("start", content_block=block))
            if piece.kind != "call":
                kind, field = _DELTAS[piece.kind]
                events.append(self._block_event("delta", delta={"type": kind, field: piece.text}))
        if delta.finish_reason:
            events += self._block_stop()
            stop = self._stop(delta)
            events.append({"type": "message_delta", "delta": stop, "usage": self._usage()})
        return "".join(map(named_event, events))

    def closing_events(self) -> str:
        return named_event({"type": "message_stop"})

    def error_events(self, error: HttpError) -> str:
        return named_event(anthropic_error(error))

    def _new_block(self, piece: Piece) -> ContentBlock | None:
        """The block that the piece opens, if it does not go on with the last one."""
        previous, self._last_kind = self._last_kind, piece.kind
        if piece.kind == "call":
            return {"type": "tool_use", "id": new_id("toolu_"), "name": piece.text, "input": {}}
        if piece.kind in ("arguments", previous):
            return None
        if piece.kind == "reasoning":
            return {"type": "thinking", "thinking": "", "signature": ""}
        return {"type": "text", "text": ""}

    def _block_event(self, kind: str, **fields: Any) -> dict[str, Any]:
        return {"type": f"content_block_{kind}", "index": self._block_index, **fields}

    def _block_stop(self) -> list[dict[str, Any]]:
        return [self._block_event("stop")] if self._block_index >= 0 else []

    def _message(self) -> Message:
        return {
            "id": new_id("msg_"),
            "type": "message",
            "role": "assistant",
            "model": self.model_name,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
        }

    def _stop(self, delta: Delta) -> Stop:
        stop: Stop = {"stop_reason": "end_turn", "stop_sequence": None}
        if delta.finish_reason == "length" and self._out_of_room:
            stop["stop_reason"] = "model_context_window_exceeded"
        elif delta.finish_reason == "length":
            stop["stop_reason"] = "max_tokens"
        elif self._parser.calls:
            stop["stop_reason"] = "tool_use"
        elif isinstance(delta.stop_reason, str):
            stop = {"stop_reason": "stop_sequence", "stop_sequence": delta.stop_reason}
        return stop

    def _usage(self) -> MessageUsage:
        return {
            "input_tokens": self.prompt_tokens - self.cached_tokens,
            "cache_read_input_tokens": self.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": self.output_tokens,
        }
