"""One generation's parser: reasoning first, then text with tool calls in it."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from northbridge.server.parsing.cursor import Cursor, Malformed, Markers, Reading
from northbridge.server.parsing.tool_formats import ToolFormat


class Piece(NamedTuple):
    """A `call` holds a tool's name; the `arguments` after it join into a JSON object."""

    kind: Literal["reasoning", "text", "call", "arguments"]
    text: str


@dataclass(frozen=True)
class ReasoningFormat:
    opening: str
    closing: str
    label: str = ""
    """Follows the opening, and is no part of the reasoning."""
    implied: bool = False
    """The model reasons even where neither it nor the prompt writes the opening."""

    def is_open(self, prompt: str) -> bool:
        end = prompt[-64:].rstrip()
        if self.implied:
            return not end.endswith(self.closing)
        return end.endswith((self.opening, self.opening + self.label.rstrip()))


REASONING_FORMATS = {
    "qwen3": ReasoningFormat("<think>", "</think>"),
    "deepseek_r1": ReasoningFormat("<think>", "</think>", implied=True),
    "gemma4": ReasoningFormat("<|channel>", "<channel|>", label="thought\n"),
}


@dataclass(frozen=True, kw_only=True)
class Syntax:
    """What to look for in one request's output."""

    reasoning: ReasoningFormat | None = None
    reasoning_open: bool = False
    tools: ToolFormat | None = None
    names: tuple[str, ...] = ()
    single_call: bool = False
    """Calls after the first are dropped."""
    eager: bool = False
    """Pieces of a call go out at once. Otherwise they wait until it is known to be whole, since a
    stream cannot take back a call that is then cut off."""


@functools.lru_cache(maxsize=16)
def _call_markers(markers: tuple[str, ...], names: tuple[str, ...]) -> Markers:
    return Markers({marker.replace("{name}", name) for marker in markers for name in names})


class OutputParser:
    def __init__(self, syntax: Syntax) -> None:
        self.names: Sequence[str] = syntax.names
        self.calls = 0
        """How many were whole."""
        self._syntax = syntax
        self._cursor = Cursor()
        self._ready: list[Piece] = []
        self._call: list[Piece] = []
        self._blank = ""
        self._has_text = False
        self._trim = False
        self._reading = self._read() if syntax.reasoning or syntax.tools else None

    def feed(self, text: str, *, last: bool = False) -> list[Piece]:
        if self._reading is None:
            return [Piece("text", text)] if text else []
        self._cursor.append(text, last=last)
        next(self._reading, None)
        ready, self._ready = self._ready, []
        return ready

    def begin_call(self, name: str) -> None:
        self._add_to_call(Piece("call", name))

    def add_arguments(self, piece: str) -> None:
        self._add_to_call(Piece("arguments", piece))

    def end_call(self) -> None:
        self._ready += self._call
        self._call = []
        self.calls += 1
        self._trim = not self._has_text
        self._cursor.commit()

    def _add_to_call(self, piece: Piece) -> None:
        if not (self._syntax.single_call and self.calls):
            (self._ready if self._syntax.eager else self._call).append(piece)

    def _read(self) -> Reading[None]:
        if self._syntax.reasoning:
            yield from self._read_reasoning(self._syntax.reasoning)
        if self._syntax.tools:
            yield from self._read_calls(self._syntax.tools)
        else:
            yield from self._cursor.until(Markers([]), self._add_text)
        if self._blank and not self.calls and not self._trim:
            self._ready.append(Piece("text", self._blank))

    def _read_reasoning(self, form: ReasoningFormat) -> Reading[None]:
        cursor = self._cursor
        yield from cursor.skip_space()
        if (yield from cursor.accept(form.opening)):
            yield from cursor.accept(form.label)
        elif not self._syntax.reasoning_open:
            return cursor.rewind()
        self._trim = True
        yield from cursor.until(Markers([form.closing]), lambda text: self._add("reasoning", text))
        yield from cursor.accept(form.closing)
        yield from cursor.skip_space()
        cursor.commit()
        self._blank, self._trim = "", False

    def _read_calls(self, form: ToolFormat) -> Reading[None]:
        cursor = self._cursor
        markers = _call_markers(form.markers, self._syntax.names)
        if form.bare:
            yield from cursor.skip_space()
            if not (yield from self._attempt(form)):
                cursor.rewind()
        while (yield from cursor.until(markers, self._add_text)):
            if not (yield from self._attempt(form)):
                # Reading on from the fault, not from the marker, keeps the work linear.
                self._add_text(cursor.commit())

    def _attempt(self, form: ToolFormat) -> Reading[bool]:
        try:
            yield from form.read(self._cursor, self)
        except Malformed:
            self._call = []
            return False
        self._cursor.commit()
        return True

    def _add_text(self, text: str) -> None:
        self._has_text |= bool(text.strip())
        self._add("text", text)

    def _add(self, kind: Literal["reasoning", "text"], text: str) -> None:
        """Blank space waits for what follows: around reasoning and calls it is only layout."""
        self._cursor.commit()
        body = text.rstrip()
        if not body:
            self._blank += text
            return
        joined = self._blank + body
        self._ready.append(Piece(kind, joined.lstrip() if self._trim else joined))
        self._blank, self._trim = text[len(body) :], False
