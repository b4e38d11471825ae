"""From a body's bytes to a request model, or to one short error that names the field."""

import itertools
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, ClassVar, TypeVar

import pydantic

from northbridge.errors import RequestError
from northbridge.server import limits
from northbridge.server.failures import HttpError

T = TypeVar("T")
Items = Annotated[list[T], pydantic.Field(fail_fast=True)]
"""A list that reports its first bad item, not a million."""
Path = Sequence[str | int]

_NOTHING: dict[str, tuple[Any, ...]] = {"thinking_token_budget": (-1,), "web_search_options": ()}


class Shape(pydantic.BaseModel):
    """A JSON object of a request. Null means absent, and unknown fields are accepted."""

    model_config = pydantic.ConfigDict(extra="allow", allow_inf_nan=False, protected_namespaces=())

    unsupported: ClassVar[Mapping[str, str]] = {}
    """Fields that would change the result, with advice. Refused unless they ask for nothing."""

    def refuse_unsupported(self) -> None:
        for name, advice in self.unsupported.items():
            value = (self.model_extra or {}).get(name)
            if value is not None and value not in _NOTHING.get(name, (False, "", [], {})):
                raise RequestError(f"{name} is not supported. {advice}".strip(), name)


S = TypeVar("S", bound=Shape)


def parse_body(body: bytes | bytearray) -> dict[str, Any]:
    if sum(map(body.count, (b",", b"[", b"{"))) > limits.JSON_VALUES:
        raise HttpError(413, f"The body has over {limits.JSON_VALUES} commas and brackets.")
    if body.count(b":") > limits.JSON_KEYS:
        raise HttpError(413, f"The body has over {limits.JSON_KEYS} keys or other colons.")
    try:
        text = body.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise RequestError(f"The body is not valid UTF-8, at byte {error.start}.") from None
    data = parse_json(text, (), limits.NESTING)
    if not isinstance(data, dict):
        raise RequestError("The body must be a JSON object.")
    return data


def parse_json(text: str, path: Path, depth: int) -> Any:
    """Strict JSON: finite numbers, whole characters, and at most `depth` levels."""
    objects = itertools.count(1)

    def count(members: dict[str, Any]) -> dict[str, Any]:
        """Being called for each object also lets other threads run."""
        if next(objects) > limits.JSON_CONTAINERS:
            raise _too_many()
        return members

    try:
        data = json.loads(text, object_hook=count)
    except json.JSONDecodeError as error:
        raise _error(path, f"is not valid JSON: {error}") from None
    except RecursionError:
        raise _error(path, f"is nested more than {depth} levels deep") from None
    except ValueError:
        raise _error(path, "holds a number with thousands of digits") from None
    check_json(data, path, depth)
    return data


def check_json(data: Any, path: Path, depth: int) -> None:
    containers = itertools.count(1)

    def check(value: Any, at: Path, levels: int) -> None:
        if isinstance(value, str):
            if not value.isascii() and not _encodes(value):
                raise _error(at, "holds a lone surrogate, which is half of a character")
        elif isinstance(value, float):
            if not math.isfinite(value):
                raise _error(at, "must be a finite number")
        elif isinstance(value, dict | list):
            if not levels:
                raise _error(path or at[:1], f"is nested more than {depth} levels deep")
            if next(containers) > limits.JSON_CONTAINERS:
                raise _too_many()
            items: Iterable[tuple[Any, Any]] = enumerate(value)
            if isinstance(value, dict):
                check("".join(value), at, levels)
                items = value.items()
            for key, item in items:
                if type(item) is not int:
                    check(item, (*at, key), levels - 1)

    check(data, path, depth)


def validate(shape: type[S], data: dict[str, Any]) -> S:
    try:
        request = shape.model_validate(data)
    except pydantic.ValidationError as error:
        faults = error.errors(include_url=False, include_context=False, include_input=False)
        # Each member of a union reports a fault. The deepest is from the one that was meant.
        located = [(_path_in(data, f["loc"], f["type"] == "missing"), f) for f in faults]
        first = located[0][0][:1]
        path, fault = max((x for x in located if x[0][:1] == first), key=lambda x: len(x[0]))
        if fault["type"] == "missing":
            raise _error(path, "is required") from None
        message = fault["msg"].replace("Input should", "should", 1)
        if fault["type"] == "model_type":
            message = "should be an object"
        raise _error(path, message if message[0].islower() else f"is invalid: {message}") from None
    request.refuse_unsupported()
    return request


def _path_in(data: Any, location: Path, missing: bool) -> Path:
    """Without the labels that pydantic puts in for a union's members."""
    path = []
    for step in location:
        if (isinstance(data, dict) and step in data) or (
            isinstance(data, list) and isinstance(step, int)
        ):
            data = data[step]  # type: ignore[index]
            path.append(step)
    return [*path, location[-1]] if missing else path


def _encodes(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def _too_many() -> HttpError:
    return HttpError(413, f"The body has over {limits.JSON_CONTAINERS} objects and lists.")


def _error(path: Path, fault: str) -> RequestError:
    steps = (f"[{step}]" if isinstance(step, int) else f".{step[:40]}" for step in path[:10])
    field = "".join(steps).removeprefix(".")
    return RequestError(f"{field or 'The body'} {fault}.", field or None)
