"""Finds the repairs that a chat template needs, by trying it on small histories."""

import dataclasses
from collections.abc import Callable
from typing import Any

from northbridge.chat.history import Repairs
from northbridge.chat.image_slots import ImageSlots
from northbridge.chat.media.parts import ImagePart
from northbridge.chat.messages import Message

Render = Callable[[list[Message], Repairs], str | None]
"""None if the template raises."""

PROBE_TOOL = "zqtool"

_ROLES = {"S": "system", "D": "developer", "U": "user", "A": "assistant", "R": "tool"}
_AS_TEXT = {"calls_as_text": True, "result_role": "user"}

# Histories that must show, and the repairs to try in turn. A letter is a message: S, D, U, A and R
# as above, E an empty answer, C a call, P two calls, and T a call with text and reasoning.
_TRIALS: tuple[tuple[str, list[dict[str, Any]]], ...] = (
    ("U", [{"content_as_parts": True}]),
    ("UU", [{"join_users": True}]),
    ("SU", [{"system_as_user": True, "join_users": True}]),
    ("DU", [{"developer_as_system": True}]),
    ("SSU SDU DDU", [{"one_system": True}]),
    ("USU SUAUS UADU", [{"later_system_as_user": True}]),
    ("UAAU", [{"join_assistants": True}]),
    ("UEU", [{"drop_empty_assistants": True}]),
    ("AU SAU", [{"user_first": ""}, {"user_first": "..."}]),
    ("S", [{"some_user": ""}, {"some_user": "..."}]),
    (
        "UC",
        [
            {"arguments_as_text": True},
            {"null_beside_calls": True},
            {"arguments_as_text": True, "null_beside_calls": True},
            {"calls_as_text": True},
        ],
    ),
    ("UCR", [{"result_role": role} for role in ("observation", "ipython", "environment", "user")]),
    ("UCRCRAU", [{"calls_as_text": True}, _AS_TEXT]),
    ("UPRR", [{"one_call_a_turn": True}, _AS_TEXT]),
    ("UTR UTRAU", [{"text_beside_calls": "inserted"}, {"text_beside_calls": "apart"}, _AS_TEXT]),
    ("UR UAR", [{"stray_results_as_user": True}]),
    ("UCRU UCRUAU", [{"user_joins_result": True}]),
)
# A history for each role that may have an image, and the index of the message that has it.
_IMAGE_TRIALS = (("U", 0), ("SU", 0), ("DU", 0), ("UAU", 1), ("UCR", 2))
_BEFORE, _AFTER = "zqbefore", "zqafter"


def find_repairs(render: Render, given: Repairs, *, can_insert: bool) -> Repairs:
    """Adds to those `given`. Without `can_insert`, text cannot stand right before a call."""
    repairs = given
    for histories, changes in _TRIALS:
        for change in ({}, *changes):
            if change.get("text_beside_calls") == "inserted" and not can_insert:
                continue
            candidate = dataclasses.replace(repairs, **change)
            if all(_shows(render, letters, candidate) for letters in histories.split()):
                repairs = candidate
                break
    return repairs


def find_image_roles(render: Render, repairs: Repairs, mark: str) -> tuple[str, ...]:
    """Those in whose messages the template writes `mark` for an image, and keeps the texts."""
    roles = []
    for letters, index in _IMAGE_TRIALS:
        history = _history_with_image(letters, index)
        role = repairs.result_role if letters[index] == "R" else history[index]["role"]
        prompt = render(history, dataclasses.replace(repairs, image_roles=(role,))) or ""
        if all(prompt.count(text) == 1 for text in (_BEFORE, mark, _AFTER)):
            roles.append(role)
    return tuple(dict.fromkeys(roles))


def find_image_text(render: Render, repairs: Repairs, mark: str) -> str:
    """The mark, with what the template writes around it in a user's message."""
    with_parts = dataclasses.replace(repairs, image_roles=("user",))
    prompt = render(_history_with_image("U", 0), with_parts) or ""
    between = prompt.partition(_BEFORE)[2].partition(_AFTER)[0]
    return between if _AFTER in prompt and between.count(mark) == 1 else mark


def _history_with_image(letters: str, index: int) -> list[Message]:
    history = _history(letters)
    history[index]["content"] = ImageSlots().join([_BEFORE, ImagePart(None, ""), _AFTER])
    return history


def _shows(render: Render, letters: str, repairs: Repairs) -> bool:
    """Every text is there and in its place, and no answer has lost the start of its turn."""
    history = _history(letters)
    prompt = render(history, repairs)
    if prompt is None or "{'a': " in prompt:
        return False
    places = [prompt.find(message["content"]) for message in history if message["content"]]
    calls = [call for message in history for call in message.get("tool_calls", ())]
    # Some templates put the system's first words beside the user's last.
    ordered = places[1:] if letters[0] == "S" else places
    if -1 in places or ordered != sorted(ordered):
        return False
    if not all(call["function"]["arguments"]["a"] in prompt for call in calls):
        return False
    if letters == "UAAU" and not repairs.join_assistants:
        user, first, second, _ = (prompt.index(message["content"]) for message in history)
        # What opens the first answer must open the second too, though reasoning may be left out.
        opening = prompt[user:first].rstrip()[-3:]
        return prompt[first:second].rstrip().endswith(opening)
    return True


def _history(letters: str) -> list[Message]:
    history: list[Message] = []
    unanswered: list[str] = []
    for index, letter in enumerate(letters):
        message: Message = {"role": _ROLES.get(letter, "assistant"), "content": f"zq{index}text"}
        if letter in "ECP":
            message["content"] = ""
        if letter == "T":
            message["reasoning"] = message["reasoning_content"] = "Hm."
        if letter in "CPT":
            # Mistral's templates take only ids of nine characters.
            unanswered = [f"zq{index}call{n}x" for n in range(2 if letter == "P" else 1)]
            message["tool_calls"] = [_call(call_id) for call_id in unanswered]
        if letter == "R":
            message["tool_call_id"] = unanswered.pop(0) if unanswered else "zqnocallx"
        history.append(message)
    return history


def _call(call_id: str) -> dict[str, Any]:
    function = {"name": PROBE_TOOL, "arguments": {"a": f"{call_id}value"}}
    return {"type": "function", "id": call_id, "function": function}
