"""The ways in which models write tool calls."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from northbridge.server.parsing.arguments import (
    GEMMA_QUOTE,
    read_gemma,
    read_json,
    read_python,
    to_json,
)
from northbridge.server.parsing.cursor import Cursor, Malformed, Reading

_NAME = re.compile(r"[\w.:\-]*")
_CALL_KEYS = ("name", "type", "arguments", "parameters")
_GLM_TURN = "<|assistant|>"

Call = Mapping[str, Any]
"""A name and an object of arguments."""


class CallSink(Protocol):
    names: Sequence[str]
    """The declared tools."""

    def begin_call(self, name: str) -> None: ...

    def add_arguments(self, piece: str) -> None: ...

    def end_call(self) -> None:
        """Also commits the cursor."""


@dataclass(frozen=True, kw_only=True)
class ToolFormat:
    read: Callable[[Cursor, CallSink], Reading[None]]
    """Reads one or more calls, from their marker on. Raises Malformed."""
    write: Callable[[Sequence[Call]], str]
    markers: tuple[str, ...] = ()
    """What opens a call anywhere in the text; {name} stands for each declared tool."""
    bare: bool = False
    """An answer may begin with a call that has no marker."""
    tokens: tuple[str, ...] = ()
    """What `read` has to see, even where the tokenizer has it as a special token."""


def _json_call(cursor: Cursor, sink: CallSink, *, declared_only: bool = False) -> Reading[None]:
    """{"name": ..., "arguments": ...} in either order. With no marker, any JSON could be an
    answer instead, so only a declared name and a call's own keys count."""
    yield from cursor.skip_space()
    yield from cursor.expect("{")
    named = sent = False
    arguments: Any = None
    while True:
        yield from cursor.skip_space()
        key = yield from read_json(cursor)
        if declared_only and not named and key not in _CALL_KEYS:
            raise Malformed
        yield from cursor.skip_space()
        yield from cursor.expect(":")
        yield from cursor.skip_space()
        is_arguments = key in ("arguments", "parameters") and not sent
        if is_arguments and named and (yield from cursor.peek()) == "{":
            yield from read_json(cursor, sink.add_arguments)
            sent = True
        elif is_arguments:
            arguments = yield from read_json(cursor)
        elif key == "name" and not named:
            name = yield from read_json(cursor)
            if not name or not isinstance(name, str) or (declared_only and name not in sink.names):
                raise Malformed
            sink.begin_call(name)
            named = True
        else:
            yield from read_json(cursor)
        yield from cursor.skip_space()
        if (yield from cursor.expect(",", "}")) == "}":
            break
    if not named:
        raise Malformed
    if not sent:
        sink.add_arguments(_object_text(arguments))
    sink.end_call()


def _object_text(arguments: Any) -> str:
    if arguments and isinstance(arguments, str):  # Some models encode the arguments twice.
        inner = Cursor()
        inner.append(f"[{arguments}]", last=True)
        try:
            next(read_json(inner))
        except StopIteration as read:
            arguments = read.value[0] if len(read.value) == 1 else read.value
    if arguments is None or arguments == "":
        return "{}"
    if not isinstance(arguments, dict):
        raise Malformed
    return to_json(arguments)


def _list_of(cursor: Cursor, read_call: Callable[[], Reading[None]]) -> Reading[None]:
    yield from cursor.skip_space()
    yield from cursor.expect("[")
    while True:
        yield from read_call()
        yield from cursor.skip_space()
        more = yield from cursor.accept(",")
        yield from cursor.skip_space()
        if (yield from cursor.close("]")):
            return
        cursor.commit()
        if not more:
            raise Malformed


def _json_arguments(cursor: Cursor, sink: CallSink, name: str) -> Reading[None]:
    yield from cursor.skip_space()
    if not name or (yield from cursor.peek()) != "{":
        raise Malformed
    sink.begin_call(name)
    yield from read_json(cursor, sink.add_arguments)
    sink.end_call()


def _read_hermes(cursor: Cursor, sink: CallSink) -> Reading[None]:
    yield from cursor.expect("<tool_call>")
    yield from _json_call(cursor, sink)
    yield from cursor.skip_space()
    yield from cursor.close("</tool_call>")


def _read_pythonic(cursor: Cursor, sink: CallSink) -> Reading[None]:
    def call() -> Reading[None]:
        yield from cursor.skip_space()
        opening = yield from cursor.expect(*(f"{name}(" for name in sink.names))
        sink.begin_call(opening[:-1])
        yield from read_python(cursor, sink.add_arguments)
        sink.end_call()

    yield from cursor.accept("<|python_start|>")
    yield from _list_of(cursor, call)
    yield from cursor.close("<|python_end|>")


def _read_llama3(cursor: Cursor, sink: CallSink) -> Reading[None]:
    tagged = yield from cursor.accept("<|python_tag|>")
    while True:
        yield from _json_call(cursor, sink, declared_only=not tagged)
        yield from cursor.skip_space()
        yield from cursor.accept(";", ",")
        yield from cursor.skip_space()
        cursor.commit()
        if (yield from cursor.peek()) != "{":
            return


def _read_granite(cursor: Cursor, sink: CallSink) -> Reading[None]:
    tagged = yield from cursor.accept("<|tool_call|>", "<tool_call>")
    yield from _list_of(cursor, lambda: _json_call(cursor, sink, declared_only=not tagged))


def _read_mistral(cursor: Cursor, sink: CallSink) -> Reading[None]:
    yield from cursor.expect("[TOOL_CALLS]")
    yield from cursor.skip_space()
    if (yield from cursor.peek()) == "[":
        yield from _list_of(cursor, lambda: _json_call(cursor, sink))
        return
    name = yield from cursor.span(_NAME)
    if (yield from cursor.accept("[CALL_ID]")):
        yield from cursor.span(_NAME)
    yield from cursor.accept("[ARGS]")
    yield from _json_arguments(cursor, sink, name)


def _read_glm4(cursor: Cursor, sink: CallSink) -> Reading[None]:
    headings = [f"{name}\n" for name in sink.names]
    if (yield from cursor.accept(_GLM_TURN)):  # It parts calls from text and from each other.
        cursor.commit()
        heading = yield from cursor.accept(*headings)
    else:
        yield from cursor.accept("\n")
        heading = yield from cursor.expect(*headings)
    while heading:
        yield from _json_arguments(cursor, sink, heading[:-1])
        yield from cursor.skip_space()
        heading = yield from cursor.accept(*headings)


def _read_gemma4(cursor: Cursor, sink: CallSink) -> Reading[None]:
    yield from cursor.expect("<|tool_call>")
    yield from cursor.expect("call:")
    name = yield from cursor.span(_NAME)
    if not name or (yield from cursor.peek()) != "{":
        raise Malformed
    sink.begin_call(name)
    yield from read_gemma(cursor, sink.add_arguments)
    sink.end_call()
    yield from cursor.close("<tool_call|>")


def _write_pythonic(calls: Sequence[Call]) -> str:
    def keywords(call: Call) -> str:
        return ", ".join(f"{key}={value!r}" for key, value in call["arguments"].items())

    return "[" + ", ".join(f"{call['name']}({keywords(call)})" for call in calls) + "]"


def _gemma_value(value: Any) -> str:
    if isinstance(value, str):
        return GEMMA_QUOTE + value + GEMMA_QUOTE
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{_gemma_value(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_gemma_value, value)) + "]"
    return to_json(value)


def _each(write_one: Callable[[Call], str], separator: str) -> Callable[[Sequence[Call]], str]:
    return lambda calls: separator.join(map(write_one, calls))


TOOL_FORMATS = {
    "hermes": ToolFormat(
        read=_read_hermes,
        write=_each(lambda call: f"<tool_call>\n{to_json(call)}\n</tool_call>", "\n"),
        markers=("<tool_call>",),
        tokens=("<tool_call>", "</tool_call>"),
    ),
    "pythonic": ToolFormat(
        read=_read_pythonic,
        write=_write_pythonic,
        markers=("<|python_start|>", "\n[{name}("),
        bare=True,
        tokens=("<|python_start|>", "<|python_end|>"),
    ),
    "llama3_json": ToolFormat(
        read=_read_llama3,
        write=_each(lambda c: to_json({"name": c["name"], "parameters": c["arguments"]}), "; "),
        markers=("<|python_tag|>",),
        bare=True,
        tokens=("<|python_tag|>",),
    ),
    "granite": ToolFormat(
        read=_read_granite,
        write=lambda calls: "<|tool_call|>" + to_json(calls),
        markers=("<|tool_call|>", "<tool_call>"),
        bare=True,
        tokens=("<|tool_call|>", "<tool_call>"),
    ),
    "mistral": ToolFormat(
        read=_read_mistral,
        write=_each(lambda c: f"[TOOL_CALLS]{c['name']}[ARGS]{to_json(c['arguments'])}", ""),
        markers=("[TOOL_CALLS]",),
        tokens=("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
    ),
    "glm4": ToolFormat(
        read=_read_glm4,
        write=_each(lambda c: f"{c['name']}\n{to_json(c['arguments'])}", _GLM_TURN),
        markers=(_GLM_TURN, "\n{name}\n"),
        bare=True,
        tokens=(_GLM_TURN,),
    ),
    "gemma4": ToolFormat(
        read=_read_gemma4,
        write=_each(
            lambda c: f"<|tool_call>call:{c['name']}{_gemma_value(c['arguments'])}<tool_call|>", ""
        ),
        markers=("<|tool_call>",),
        tokens=("<|tool_call>", "<tool_call|>", GEMMA_QUOTE),
    ),
}


def forced_format(opener: str) -> ToolFormat:
    """What a grammar makes any model write: a JSON list of calls, perhaps after `opener`."""

    def read(cursor: Cursor, sink: CallSink) -> Reading[None]:
        yield from cursor.accept(opener)
        yield from _list_of(cursor, lambda: _json_call(cursor, sink, declared_only=True))

    return ToolFormat(read=read, write=to_json, bare=True)
