"""Rearranges a history into one that a template can show, with nothing lost."""

import itertools
import json
import re
import uuid
from dataclasses import dataclass
from typing import Literal

from northbridge.backend import CallForm
from northbridge.chat.image_slots import with_image_parts
from northbridge.chat.messages import Message
from northbridge.chat.notations.patterns import fill, marker_of
from northbridge.chat.notations.writing import nine_characters, write_calls

_SYSTEM_ROLES = ("system", "developer")
_NONCE = uuid.uuid4().hex[:12]
_PLACEHOLDER = re.compile(rf"zq{_NONCE}n\d+x")


@dataclass(frozen=True, kw_only=True)
class Repairs:
    """What a template needs. The defaults change nothing."""

    content_as_parts: bool = False
    image_roles: tuple[str, ...] = ()
    """Those whose images the template shows as parts. Any other's are written into its text."""
    developer_as_system: bool = False
    one_system: bool = False
    """The system messages at the start become one."""
    later_system_as_user: bool = False
    system_as_user: bool = False
    join_users: bool = False
    join_assistants: bool = False
    drop_empty_assistants: bool = False
    user_first: str | None = None
    """The text of a user's message to put before a first one from the assistant."""
    some_user: str | None = None
    """The same, for a history that has none at all."""

    calls_as_text: bool = False
    arguments_as_text: bool = False
    null_beside_calls: bool = False
    one_call_a_turn: bool = False
    text_beside_calls: Literal["kept", "inserted", "apart"] = "kept"
    """It may be put into the rendered prompt, before the calls, or be a message of its own."""
    result_role: str = "tool"
    stray_results_as_user: bool = False
    user_joins_result: bool = False


class Placeholders:
    """Carries texts past a template that would drop, move or refuse them."""

    def __init__(self, form: CallForm) -> None:
        self._marker = marker_of(form) or ""
        self._texts: dict[str, str] = {}
        self._before_calls: dict[str, str] = {}

    def hide(self, text: str) -> str:
        placeholder = f"zq{_NONCE}n{len(self._texts)}x"
        self._texts[placeholder] = text
        return placeholder

    def put_before_call(self, name: str, text: str) -> str:
        """Returns what stands for the name of the first call."""
        placeholder = self.hide(name)
        self._before_calls[placeholder] = text
        return placeholder

    def restore(self, prompt: str) -> str:
        if not self._texts:
            return prompt
        pieces, end = [], 0
        for found in _PLACEHOLDER.finditer(prompt):
            piece, end = prompt[end : found.start()], found.end()
            if found[0] in self._before_calls and self._marker in piece:
                start = piece.rindex(self._marker)
                text = self.restore(self._before_calls.pop(found[0]))
                piece = piece[:start] + text + piece[start:]
            pieces += [piece, self._texts.get(found[0], found[0])]
        return "".join([*pieces, prompt[end:]])


def repair(
    history: list[Message], repairs: Repairs, form: CallForm, placeholders: Placeholders
) -> list[Message]:
    """Takes plain messages, and changes none of them."""
    messages = _repair_system(history, repairs)
    if repairs.drop_empty_assistants:
        messages = [m for m in messages if m["role"] != "assistant" or not _is_empty(m)]
    messages = [
        message for turn in _turns(messages) for message in _repair_turn(turn, repairs, form)
    ]
    messages = _join_neighbours(messages, repairs)
    messages = _add_user(messages, repairs)
    shown = []
    for message in messages:
        shown += (
            _shape_calls(message, repairs, placeholders) if "tool_calls" in message else [message]
        )
    return shown


def with_parts(messages: list[Message], repairs: Repairs) -> list[Message]:
    """The last repair, after which content may not be text."""
    if repairs.image_roles:
        messages = with_image_parts(messages, repairs.image_roles)
    if not repairs.content_as_parts:
        return messages
    return [_as_parts(message) for message in messages]


def _as_parts(message: Message) -> Message:
    if isinstance(message["content"], list):
        return message
    return message | {"content": [{"type": "text", "text": message["content"] or ""}]}


def respell_ids(messages: list[Message], pattern: str) -> None:
    spelled: dict[str, str] = {}
    count = itertools.count()
    for message in messages:
        for call in message.get("tool_calls", ()):
            given, name = str(call.get("id", "")), call["function"]["name"]
            call["id"] = fill(pattern, name=name, index=next(count), id=nine_characters(given))
            spelled[given] = call["id"]
        if message["role"] == "tool":
            given = str(message.get("tool_call_id", ""))
            message["tool_call_id"] = spelled.get(given) or nine_characters(given)


def _is_empty(message: Message) -> bool:
    return not message["content"].strip() and "tool_calls" not in message


def _joined(first: Message, second: Message) -> Message:
    joined = second | first
    for key in ("content", "reasoning", "reasoning_content"):
        if key in joined:
            joined[key] = "\n\n".join(filter(None, [first.get(key), second.get(key)]))
    return joined


def _repair_system(history: list[Message], repairs: Repairs) -> list[Message]:
    """A later one stays in its place, so that the cached start of the prompt stays the same."""
    messages: list[Message] = []
    at_start = True
    for message in history:
        role = message["role"]
        at_start = at_start and role in _SYSTEM_ROLES
        if role == "developer" and repairs.developer_as_system:
            role = "system"
        as_user = repairs.system_as_user or (repairs.later_system_as_user and not at_start)
        if role in _SYSTEM_ROLES and as_user:
            role = "user"
        if at_start and messages and repairs.one_system:
            messages[0] = _joined(messages[0], message)
        else:
            messages.append(message | {"role": role})
    return messages


def _turns(messages: list[Message]) -> list[list[Message]]:
    """A message with calls and the results that follow it, results with no call, or one message."""
    turns: list[list[Message]] = []
    for message in messages:
        takes_results = turns and ("tool_calls" in turns[-1][0] or turns[-1][0]["role"] == "tool")
        if message["role"] == "tool" and takes_results:
            turns[-1].append(message)
        else:
            turns.append([message])
    return turns


def _repair_turn(turn: list[Message], repairs: Repairs, form: CallForm) -> list[Message]:
    first, *results = turn
    if first["role"] == "tool":
        return _results(turn, "user" if repairs.stray_results_as_user else repairs.result_role)
    if "tool_calls" not in first:
        return turn
    calls = first["tool_calls"]
    # Many templates show no ids, so that only their order ties results to calls.
    places = {str(call.get("id")): place for place, call in enumerate(calls)}
    if len(places) == len(calls):
        results.sort(key=lambda result: places.get(str(result.get("tool_call_id")), len(calls)))
    if repairs.calls_as_text:
        written = write_calls(
            form, [call["function"] | {"id": str(call.get("id"))} for call in calls]
        )
        message = {key: value for key, value in first.items() if key != "tool_calls"}
        message["content"] = "\n".join(filter(None, [first["content"], written]))
        return [message, *_results(results, repairs.result_role)]
    if not repairs.one_call_a_turn or len(results) != len(calls):
        return [first, *_results(results, repairs.result_role)]
    messages = []
    for call, result in zip(calls, results, strict=True):
        messages += [first | {"tool_calls": [call]}, *_results([result], repairs.result_role)]
        first = {"role": "assistant", "content": ""}
    return messages


def _results(results: list[Message], role: str) -> list[Message]:
    if role != "user" or not results:
        return [result | {"role": role} for result in results]
    texts = [f"<tool_response>\n{result['content']}\n</tool_response>" for result in results]
    return [{"role": "user", "content": "\n".join(texts)}]


def _join_neighbours(messages: list[Message], repairs: Repairs) -> list[Message]:
    pairs = {
        (repairs.result_role, "user"): repairs.user_joins_result,
        ("user", "user"): repairs.join_users,
        ("assistant", "assistant"): repairs.join_assistants,
    }
    joined: list[Message] = []
    for message in messages:
        last = joined[-1] if joined else None
        if last and "tool_calls" not in last and pairs.get((last["role"], message["role"])):
            joined[-1] = _joined(last, message)
        else:
            joined.append(message)
    return joined


def _add_user(messages: list[Message], repairs: Repairs) -> list[Message]:
    roles = [message["role"] for message in messages]
    start = len(list(itertools.takewhile(_SYSTEM_ROLES.__contains__, roles)))
    text = None
    if "user" not in roles:
        text = repairs.some_user
    if text is None and roles[start : start + 1] not in ([], ["user"]):
        text = repairs.user_first
    if text is None:
        return messages
    return [*messages[:start], {"role": "user", "content": text}, *messages[start:]]


def _shape_calls(message: Message, repairs: Repairs, placeholders: Placeholders) -> list[Message]:
    calls = [call | {"function": dict(call["function"])} for call in message["tool_calls"]]
    message = message | {"tool_calls": calls}
    before = []
    if repairs.arguments_as_text:
        for call in calls:
            arguments = call["function"]["arguments"]
            call["function"]["arguments"] = json.dumps(arguments, ensure_ascii=False)
    text = message["content"]
    if text and repairs.text_beside_calls != "kept":
        message["content"] = ""
        if repairs.text_beside_calls == "inserted":
            function = calls[0]["function"]
            function["name"] = placeholders.put_before_call(function["name"], text)
        elif text.strip():
            before = [{"role": "assistant", "content": text}]
    if repairs.null_beside_calls and not message["content"]:
        message["content"] = None
    return [*before, message]
