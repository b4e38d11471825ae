"""Writes a conversation's prompt, and makes up for what the chat template cannot show."""

import contextlib
import dataclasses
import functools
import json
import logging
import re
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from northbridge.backend import CallForm, ReasoningNotation, ToolNotation
from northbridge.chat.conversation import Conversation, Tool, function_of, function_tool
from northbridge.chat.history import Placeholders, Repairs, repair, respell_ids, with_parts
from northbridge.chat.image_slots import ImageSlots, fill_slots
from northbridge.chat.media.parts import ImagePart
from northbridge.chat.messages import Message, plain_messages
from northbridge.chat.notations.writing import write_calls
from northbridge.chat.quirks import PROBE_TOOL, find_image_roles, find_image_text, find_repairs
from northbridge.chat.template import ChatTemplate
from northbridge.chat.tool_listing import ToolLister
from northbridge.errors import RequestError

logger = logging.getLogger(__name__)

_USUAL_ROLES = ("system", "developer", "user", "assistant", "tool")
_USER = {"role": "user", "content": "Hello."}
_SCHEMA = {"type": "object", "properties": {"a": {"type": "string", "description": "A"}}}
_PROBE_TOOLS = [function_tool(PROBE_TOOL, "A tool.", _SCHEMA)]
_MARK = re.compile(r"zq\d*mark")
_TOOL_MARK = "zqmark"
_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_NO_SYSTEM: dict[str, Any] = {"system_as_user": True, "join_users": True}
_FLAT: dict[str, Any] = {
    "one_system": True,
    "later_system_as_user": True,
    "join_users": True,
    "join_assistants": True,
    "drop_empty_assistants": True,
    "user_first": "...",
    "some_user": "...",
    "calls_as_text": True,
    "result_role": "user",
}
"""Leaves only turns of text, by the user and the assistant in turn."""


class ImageRules(Protocol):
    """What a prompt's writer needs of the engine's `Images`."""

    @property
    def mark(self) -> str | None: ...

    def check_count(self, count: int, field: str) -> None: ...


@dataclasses.dataclass(frozen=True)
class WrittenPrompt:
    text: str
    images: Sequence[ImagePart] = ()
    """In the order of their marks in the text."""


class PromptWriter:
    def __init__(
        self,
        template: ChatTemplate,
        notation: ToolNotation,
        form: CallForm,
        reasoning: ReasoningNotation | None,
        variables: dict[str, Any],
        *,
        own_notation: bool,
        images: ImageRules | None,
    ) -> None:
        """Without `own_notation`, the template would ask for calls that `notation` cannot read."""
        self._template = template
        self._notation = notation
        self._form = form
        self._reasoning = reasoning
        self._variables = variables
        self._warned: set[str] = set()

        self._lister = ToolLister(lambda tools: self._probe([_USER], tools))
        self.shows_tools = own_notation and self._lister.fitted(_PROBE_TOOLS) is not None
        openings = {
            self._probe([{"role": r, "content": "Hi."}, _USER]) for r in ("system", "developer")
        }
        given = Repairs(
            developer_as_system="developer" not in (template.source or "") or len(openings) == 1,
            calls_as_text=not own_notation,
        )
        end = (self._probe([_USER]) or "").rstrip()
        self._opens_reasoning = reasoning and (reasoning.implied or end.endswith(reasoning.opening))
        is_framed = reasoning is not None and bool(reasoning.next_message)
        self._repairs = find_repairs(self._try, given, can_insert=not (form.bare or is_framed))

        self._images = images
        self._image_mark = mark = (images and images.mark) or ""
        if mark:
            self._image_roles = find_image_roles(self._try, self._repairs, mark)
            self._image_text = find_image_text(self._try, self._repairs, mark)

    def write(self, conversation: Conversation) -> WrittenPrompt:
        """Every tool, text, image, call and result reaches the prompt."""
        variables = self._variables | conversation.variables
        self._template.check_variables(variables)
        self._adapt_variables(variables)
        slots = ImageSlots()
        history = plain_messages(conversation.messages, slots, takes_images=bool(self._image_mark))
        self._check_images(slots.images)
        self._check_roles(history)
        if self._notation.call_id:
            respell_ids(history, self._notation.call_id)
        tools: Sequence[Tool] | None = conversation.tools
        if tools and history:
            tools = self._lister.fitted(tools) if self.shows_tools else None
        if tools is None:
            history = self._with_tools_described(history, conversation.tools)

        render = functools.partial(
            self._template.render,
            add_generation_prompt=conversation.add_generation_prompt,
            continue_final_message=conversation.continue_final_message,
            **variables,
        )
        render_history = functools.partial(self._render, render, history, tools)
        outline, marks = _outline(history)
        outline_tools = []
        if tools:
            outline_tools = [function_tool(_TOOL_MARK, "A tool.", _SCHEMA)]
            marks.add(_TOOL_MARK)
        lossy = []
        errors = []
        # The repairs suit small histories. Where they fail this one, it is made plainer.
        for changes in ({}, _NO_SYSTEM, _FLAT, _FLAT | _NO_SYSTEM):
            if conversation.continue_final_message and history and not history[-1]["content"]:
                changes = changes | {"drop_empty_assistants": False}
            try:
                shown = self._render(render, outline, outline_tools, changes)
                if marks.issubset(_MARK.findall(shown)):
                    return self._with_images(render_history, changes, slots)
                lossy.append(changes)
            except RequestError as error:
                errors.append(error)
        if not lossy:
            raise errors[0]
        self._warn("The chat template leaves out a part of a conversation.")
        return self._with_images(render_history, lossy[0], slots)

    def _check_images(self, images: list[ImagePart]) -> None:
        if not images:
            return
        if self._images is None:
            raise images[0].error("cannot be shown: this model takes no images.")
        field = "messages" if self._image_mark else images[0].field
        self._images.check_count(len(images), field)

    def _with_images(
        self, render: Callable[[dict[str, Any]], str], changes: dict[str, Any], slots: ImageSlots
    ) -> WrittenPrompt:
        """Marks all look alike, so a prompt with the slots left in tells the images' order."""
        with_slots = render(changes)
        if not slots.images:
            return WrittenPrompt(with_slots)
        images = slots.in_order(with_slots)
        as_text = fill_slots(with_slots, self._image_text)
        # A template that showed a part in a small history may still refuse or drop one in this.
        with contextlib.suppress(RequestError):
            own = fill_slots(render(changes | {"image_roles": self._image_roles}), self._image_text)
            if own.count(self._image_mark) == as_text.count(self._image_mark):
                return WrittenPrompt(own, images)
        return WrittenPrompt(as_text, images)

    def _render(
        self,
        render: Callable[..., str],
        history: list[Message],
        tools: Sequence[Tool] | None,
        changes: dict[str, Any],
    ) -> str:
        placeholders = Placeholders(self._form)
        repairs = dataclasses.replace(self._repairs, **changes)
        messages = repair(history, repairs, self._form, placeholders)
        if "calls_as_text" in changes:  # The template may have refused a text for what is in it.
            messages = [
                {"role": m["role"], "content": placeholders.hide(m["content"])} for m in messages
            ]
        else:
            messages = [self._protect(message, placeholders) for message in messages]
        return placeholders.restore(render(with_parts(messages, repairs), tools))

    def _protect(self, message: Message, placeholders: Placeholders) -> Message:
        """Templates take all before a closing mark for reasoning, though an answer may name one."""
        notation, text = self._reasoning, message["content"]
        if notation is None or message["role"] != "assistant" or not text:
            return message
        # A model's raw text lacks the opening if the prompt had it. A mention follows a space.
        is_closed = re.search("[^ `]" + re.escape(notation.closing), text)
        is_raw = text.lstrip().startswith(notation.opening) or (self._opens_reasoning and is_closed)
        if is_raw and "reasoning" not in message:
            return message
        for mark in (notation.opening, notation.closing):
            if mark in text:
                text = text.replace(mark, placeholders.hide(mark))
        return message | {"content": text}

    def _probe(
        self,
        messages: list[Message],
        tools: Sequence[Tool] = (),
        variables: dict[str, Any] | None = None,
    ) -> str | None:
        try:
            return self._template.render(messages, tools, **(variables or self._variables))
        except RequestError:
            return None

    def _try(self, history: list[Message], repairs: Repairs) -> str | None:
        has_calls = any("tool_calls" in message for message in history)
        tools = _PROBE_TOOLS if has_calls and self.shows_tools else ()
        placeholders = Placeholders(self._form)
        messages = repair(history, repairs, self._form, placeholders)
        prompt = self._probe(with_parts(messages, repairs), tools)
        return prompt and placeholders.restore(prompt)

    def _adapt_variables(self, variables: dict[str, Any]) -> None:
        """Clients know one switch for thinking and one scale of efforts. Templates have others."""
        source = self._template.source or ""
        if "enable_thinking" in variables and "enable_thinking" not in source:
            variables.setdefault("thinking", variables["enable_thinking"])
        effort = variables.get("reasoning_effort")
        if effort in _EFFORTS and "reasoning_effort" in source:
            wanted = _EFFORTS.index(effort)
            nearest = sorted(_EFFORTS, key=lambda e: abs(_EFFORTS.index(e) - wanted - 0.1))
            # Only an effort of none may switch the reasoning off.
            for each in nearest if effort == "none" else [e for e in nearest if e != "none"]:
                if self._probe([_USER], (), variables | {"reasoning_effort": each}) is not None:
                    variables["reasoning_effort"] = each
                    break

    def _check_roles(self, messages: Sequence[Message]) -> None:
        last_uses = {message["role"]: index for index, message in enumerate(messages)}
        for role, index in last_uses.items():
            if role in _USUAL_ROLES or not self._template.source:
                continue
            probe = {"role": role, "content": "zqtext"}
            prompts = (self._probe([_USER, probe]), self._probe([probe, _USER]))
            if not any("zqtext" in (prompt or "") for prompt in prompts):
                field = f"messages[{index}].role"
                raise RequestError(f"{field}: the chat template has no role {role!r}.", field)

    def _with_tools_described(self, history: list[Message], tools: Sequence[Tool]) -> list[Message]:
        if self._template.source:
            self._warn(
                "The chat template drops a request's tools, so they are described in the system "
                "message, which the model may not be trained for."
            )
        example = write_calls(self._form, [{"name": "tool_name", "arguments": {"key": "value"}}])
        listed = "\n".join(json.dumps(function_of(tool), ensure_ascii=False) for tool in tools)
        text = f"You can call these tools:\n{listed}\n\nTo call one, answer like this:\n{example}"
        first, *rest = history
        if first["role"] in ("system", "developer"):
            return [first | {"content": f"{first['content']}\n\n{text}"}, *rest]
        return [{"role": "system", "content": text}, *history]

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            logger.warning(f"{message} --chat-template gives another.")


def _outline(history: list[Message]) -> tuple[list[Message], set[str]]:
    """The history with a mark for each text and call, which shows what a template loses."""
    marks: set[str] = set()

    def mark() -> str:
        marks.add(text := f"zq{len(marks)}mark")
        return text

    outline = []
    for message in history:
        message = dict(message)
        if message["content"].strip():
            message["content"] = mark()
        if "tool_calls" in message:
            message["tool_calls"] = [
                call | {"function": call["function"] | {"arguments": {"a": mark()}}}
                for call in message["tool_calls"]
            ]
        outline.append(message)
    return outline, marks
