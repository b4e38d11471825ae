"""Reads a call's arguments in each notation that models use, and emits them as JSON text."""

import ast
import json
import math
import re
import warnings
from typing import Any

from northbridge.server.parsing.cursor import Cursor, Emit, Malformed, Markers, Reading

GEMMA_QUOTE = '<|"|>'

_MAX_DEPTH = 64
_JSON_STRING = re.compile(r'[^"\\\x00-\x1f]*')
_JSON_BETWEEN = re.compile(r"[\s\w.,:+\-]*")
_SCALAR = re.compile(r"[\w.+\-]*")
_GEMMA_KEY = re.compile(r'[^:{}\[\],<"]*')
_GEMMA_STRING_END = Markers([GEMMA_QUOTE])
_PYTHON_KEY = re.compile(r"[\w\-]*")
_PYTHON_BETWEEN = re.compile(r"""[^'"()\[\]{},]*""")
_PYTHON_STRING = re.compile(r"""[^'"\\]*""")
_CONSTANTS = {"true": True, "false": False, "null": None}


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def read_json(cursor: Cursor, emit: Emit = lambda piece: None) -> Reading[Any]:
    """Passes a JSON value on as the model spelled it, and returns it."""
    pieces: list[str] = []

    def keep(piece: str) -> None:
        pieces.append(piece)
        emit(piece)

    if (yield from cursor.peek()) not in ("{", "[", '"'):
        return _load((yield from cursor.span(_SCALAR, keep)))
    depth = 0
    while True:
        keep(mark := (yield from cursor.expect("{", "}", "[", "]", '"')))
        if mark == '"':
            yield from _rest_of_json_string(cursor, keep)
        else:
            depth += 1 if mark in "{[" else -1
        if depth == 0:
            return _load("".join(pieces))
        if depth > _MAX_DEPTH:
            raise Malformed
        yield from cursor.span(_JSON_BETWEEN, keep)


def _rest_of_json_string(cursor: Cursor, emit: Emit) -> Reading[None]:
    while True:
        yield from cursor.span(_JSON_STRING, emit)
        character = yield from cursor.take()
        if character == '"':
            return emit(character)
        if character == "\\":
            emit(character + (yield from cursor.take()))
        else:  # Models write raw newlines in strings, which JSON forbids.
            emit(to_json(character)[1:-1])


def _load(text: str) -> Any:
    try:
        return json.loads(text, parse_constant=_finite, parse_float=_finite)
    except ValueError as error:
        raise Malformed from error


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise Malformed
    return number


def read_gemma(cursor: Cursor, emit: Emit, depth: int = 0) -> Reading[None]:
    """JSON with bare keys, and with unescaped strings between GEMMA_QUOTEs."""
    if depth > _MAX_DEPTH:
        raise Malformed
    yield from cursor.skip_space()
    opening = yield from cursor.accept(GEMMA_QUOTE, "{", "[")
    if opening == GEMMA_QUOTE:
        emit('"')
        yield from cursor.until(_GEMMA_STRING_END, lambda piece: emit(to_json(piece)[1:-1]))
        yield from cursor.expect(GEMMA_QUOTE)
        emit('"')
    elif opening:
        yield from _gemma_items(cursor, emit, opening, depth)
    elif (yield from cursor.accept("None")):  # Gemma's own template writes null so.
        emit("null")
    else:
        yield from read_json(cursor, emit)


def _gemma_items(cursor: Cursor, emit: Emit, opening: str, depth: int) -> Reading[None]:
    closing = "}" if opening == "{" else "]"
    emit(opening)
    separator = ""
    yield from cursor.skip_space()
    while not (yield from cursor.accept(closing)):
        if separator:
            yield from cursor.expect(",")
            emit(separator)
        if opening == "{":
            yield from _gemma_key(cursor, emit)
        yield from read_gemma(cursor, emit, depth + 1)
        yield from cursor.skip_space()
        separator = ", "
    emit(closing)


def _gemma_key(cursor: Cursor, emit: Emit) -> Reading[None]:
    if key := (yield from cursor.span(_GEMMA_KEY)).strip():
        emit(to_json(key))
    elif (yield from cursor.peek()) in ("<", '"'):
        yield from read_gemma(cursor, emit)
    else:
        raise Malformed
    yield from cursor.expect(":")
    emit(": ")


def read_python(cursor: Cursor, emit: Emit) -> Reading[None]:
    """Keyword arguments with literal values, from after the opening parenthesis."""
    emit("{")
    separator = ""
    yield from cursor.skip_space()
    while not (yield from cursor.accept(")")):
        if not (key := (yield from cursor.span(_PYTHON_KEY))):
            raise Malformed
        yield from cursor.skip_space()
        yield from cursor.expect("=")
        source = yield from _python_expression(cursor)
        emit(f"{separator}{to_json(key)}: {_python_literal(source)}")
        separator = ", "
        yield from cursor.accept(",")
        yield from cursor.skip_space()
    emit("}")


def _python_expression(cursor: Cursor) -> Reading[str]:
    """The source up to the comma or parenthesis that ends an argument."""
    pieces: list[str] = []
    depth = 0
    while depth <= _MAX_DEPTH:
        yield from cursor.span(_PYTHON_BETWEEN, pieces.append)
        if depth == 0 and (yield from cursor.peek()) in (",", ")"):
            return "".join(pieces)
        if quote := (yield from cursor.accept('"""', "'''", '"', "'")):
            pieces += [quote, (yield from _rest_of_python_string(cursor, quote)), quote]
        else:
            pieces.append(mark := (yield from cursor.take()))
            depth += (mark in "([{") - (mark in ")]}")
    raise Malformed


def _rest_of_python_string(cursor: Cursor, quote: str) -> Reading[str]:
    pieces: list[str] = []
    while True:
        yield from cursor.span(_PYTHON_STRING, pieces.append)
        if (yield from cursor.accept(quote)):
            return "".join(pieces)
        pieces.append(character := (yield from cursor.take()))
        if character == "\\":
            pieces.append((yield from cursor.take()))


class _JsonConstants(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(_CONSTANTS[node.id]) if node.id in _CONSTANTS else node


def _python_literal(source: str) -> str:
    try:
        with warnings.catch_warnings(action="ignore"):  # Unknown escapes, as in "\d".
            tree = ast.parse(source.strip(), mode="eval")
        return to_json(ast.literal_eval(_JsonConstants().visit(tree)))
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError) as error:
        raise Malformed from error
