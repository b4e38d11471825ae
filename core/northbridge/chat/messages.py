"""Messages in OpenAI's shape, reduced to the one form that templates are given."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from northbridge.chat.image_slots import ImageSlots
from northbridge.chat.media.parts import IMAGE_TYPES, ImagePart, image_part
from northbridge.errors import RequestError

Message = dict[str, Any]


@dataclass(frozen=True)
class Unread:
    """A file, sound or video in a tool's result. It becomes a note, so that the work can go on."""

    kind: str


Part = str | ImagePart | Unread

_TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_UNREAD_PARTS = {
    **dict.fromkeys(("document", "file", "input_file"), "A file"),
    **dict.fromkeys(("audio", "audio_url", "input_audio"), "A sound"),
    **dict.fromkeys(("video", "video_url"), "A video"),
}


def plain_messages(
    messages: Sequence[Mapping[str, Any]], slots: ImageSlots, *, takes_images: bool
) -> list[Message]:
    """Copies, with text for content, objects for arguments, and no nulls. Images go to `slots`."""
    return [
        _plain_message(message, f"messages[{index}]", slots, takes_images)
        for index, message in enumerate(messages)
    ]


def _plain_message(
    message: Mapping[str, Any], field: str, slots: ImageSlots, takes_images: bool
) -> Message:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise RequestError(f"{field} must be an object with a role.", field)
    plain = {key: value for key, value in message.items() if value is not None}
    if plain["role"] == "function":  # The API's older name, as is `function_call`.
        plain["role"] = "tool"
    if "function_call" in plain:
        plain.setdefault("tool_calls", [{"function": plain.pop("function_call")}])
    content = plain.get("content", plain.get("refusal"))
    is_result = plain["role"] == "tool"
    parts = content_parts(content, f"{field}.content", is_result=is_result)
    if not takes_images and is_result:
        parts = [Unread("An image") if isinstance(part, ImagePart) else part for part in parts]
    plain["content"] = _text_of(parts, slots, takes_images)
    reasoning = plain.get("reasoning") or plain.get("reasoning_content")
    if reasoning:
        plain["reasoning"] = plain["reasoning_content"] = reasoning
    calls = plain.pop("tool_calls", None)
    if calls:
        plain["tool_calls"] = [
            _plain_call(call, f"{field}.tool_calls[{i}]") for i, call in enumerate(calls)
        ]
    return plain


def _text_of(parts: list[Part], slots: ImageSlots, takes_images: bool) -> str:
    readable = "text and images" if takes_images else "text"
    shown: list[str | ImagePart] = []
    for part in parts:
        if isinstance(part, Unread):
            shown.append(f"[{part.kind} was left out here: this model reads only {readable}.]")
        else:
            shown.append(part)
    content = as_content(shown)
    return content if isinstance(content, str) else slots.join(shown)


def as_content(parts: Sequence[Part]) -> str | Sequence[Part]:
    """Texts alone are joined by newlines, as vLLM does."""
    texts = [part for part in parts if isinstance(part, str)]
    return "\n".join(texts) if len(texts) == len(parts) else parts


def content_parts(content: Any, field: str, *, is_result: bool = False) -> list[Part]:
    """A protocol with a shape of its own calls it first, so that errors name its fields."""
    if content is None or isinstance(content, str):
        return [content or ""]
    if not isinstance(content, Sequence):
        raise RequestError(f"{field} must be a string or a list of parts.", field)
    return [
        read_part(part, f"{field}[{index}]", is_result=is_result)
        for index, part in enumerate(content)
    ]


def read_part(part: Any, field: str, *, is_result: bool = False) -> Part:
    if isinstance(part, Part):
        return part
    kind = _kind_of(part)
    if kind in IMAGE_TYPES:
        return image_part(part, field)
    if is_result and kind in _UNREAD_PARTS:
        return Unread(_UNREAD_PARTS[kind])
    if kind not in _TEXT_PARTS:
        raise RequestError(
            f"{field} is a part of type {kind[:40]!r}, but only text and images are supported: "
            "no audio, video or files.",
            field,
        )
    return part_text(part, field)


def content_text(content: str | Sequence[Any] | None, field: str) -> str:
    """For where only text may stand."""
    if content is None or isinstance(content, str):
        return content or ""
    return "\n".join(part_text(part, f"{field}[{i}]") for i, part in enumerate(content))


def part_text(part: Any, field: str) -> str:
    if isinstance(part, str):
        return part
    kind = _kind_of(part)
    if kind not in _TEXT_PARTS:
        cause = f"{field} is a part of type {kind[:40]!r}, but only text is supported there."
        raise RequestError(cause, field)
    text = part.get(_TEXT_PARTS[kind])
    if not isinstance(text, str):
        raise RequestError(f"{field}.{_TEXT_PARTS[kind]} must be a string.", field)
    return text


def _kind_of(part: Any) -> str:
    return str(part.get("type")) if isinstance(part, Mapping) else type(part).__name__


def _plain_call(call: Any, field: str) -> dict[str, Any]:
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise RequestError(f"{field} must have a function with a name.", field)
    arguments = _arguments(function.get("arguments"))
    # A template may print the whole call, so the order of its keys must not depend on the caller.
    plain = {"type": "function", "id": None, "function": None, **call}
    plain["function"] = {"name": function["name"], "arguments": arguments}
    return {key: value for key, value in plain.items() if value is not None}


def _arguments(given: Any) -> dict[str, Any]:
    """Templates need an object. What is not one, as when a call was cut off, is kept in one."""
    if isinstance(given, Mapping):
        return dict(given)
    if given is None or not str(given).strip():
        return {}
    try:
        arguments = json.loads(given)
        json.dumps(arguments, ensure_ascii=False, allow_nan=False).encode()
    except (ValueError, TypeError, RecursionError):
        arguments = None
    return arguments if isinstance(arguments, dict) else {"invalid_json": given}
