"""The files of `northbridge run-batch`: requests in OpenAI's batch format, and their results."""

import hashlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from northbridge.cli.parser import UsageError

ROUTES = (
    *("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"),
    *("/v1/embeddings", "/score", "/v1/score", "/rerank", "/v1/rerank", "/v2/rerank"),
)
_ID_PREFIX = "batch_req_"
_LAYOUT = 'Each line needs "custom_id", "method": "POST", "url" and "body".'


@dataclass(frozen=True)
class Line:
    id: str
    """Made from the request and the model, so that a rerun knows which results are its own."""
    number: int
    custom_id: str | None = None
    url: str = ""
    body: bytes = b""
    problem: str | None = None
    """Why it cannot be sent."""


def read_requests(path: str, model: str) -> list[Line]:
    try:
        data = Path(path).expanduser().read_bytes()
        # Bytes that are not UTF-8 are kept, so that they fail only their own line.
        text = data.decode(json.detect_encoding(data), "surrogateescape")
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not text: {error}.", "Save it as UTF-8.") from None
    lines: list[Line] = []
    first_uses: dict[str, int] = {}
    # Not splitlines, which would also cut at characters that a JSON string may hold.
    for number, line in enumerate(re.split(r"\r\n|\r|\n", text), 1):
        if line.strip():
            lines.append(_read_line(line, number, model, first_uses))
    if not any(line.problem is None for line in lines):
        first = f" Line {lines[0].number}: {lines[0].problem}" if lines else ""
        raise UsageError(f"{path} holds no request.{first}", _LAYOUT)
    return lines


def _read_line(line: str, number: int, model: str, first_uses: dict[str, int]) -> Line:
    def bad(problem: str, custom_id: str | None = None) -> Line:
        return Line(f"{_ID_PREFIX}line_{number}", number, custom_id, problem=problem)

    try:
        request = json.loads(line.encode())
    except UnicodeEncodeError:
        return bad("It is not UTF-8.")
    except (ValueError, RecursionError) as error:
        return bad(f"It is not valid JSON: {error}.")
    if not isinstance(request, dict):
        return bad("It is not a JSON object.")
    custom_id, url, body = request.get("custom_id"), request.get("url"), request.get("body")
    if not isinstance(custom_id, str):
        return bad("custom_id must be a string.")
    if first_uses.setdefault(custom_id, number) != number:
        return bad(f"Line {first_uses[custom_id]} has the same custom_id.", custom_id)
    if str(request.get("method", "POST")).upper() != "POST":
        return bad("method must be POST.", custom_id)
    if url not in ROUTES:
        return bad(f"url must be one of {', '.join(ROUTES)}.", custom_id)
    if not isinstance(body, dict):
        return bad("body must be a JSON object.", custom_id)
    if body.get("stream"):
        return bad("A batch cannot stream. Leave stream out.", custom_id)
    identity = json.dumps([model, custom_id, url, body], sort_keys=True)
    digest = hashlib.sha256(identity.encode()).hexdigest()[:32]
    return Line(_ID_PREFIX + digest, number, custom_id, url, json.dumps(body).encode())


def result(line: Line, response: dict[str, Any] | None, error: dict[str, Any] | None) -> bytes:
    record = {"id": line.id, "custom_id": line.custom_id, "response": response, "error": error}
    return json.dumps(record).encode() + b"\n"


def resume(path: Path, lines: Sequence[Line]) -> set[str]:
    """The ids that an earlier run answered. Its failures are removed, to be tried again."""
    if not path.is_file():
        return set()
    ours = {line.id for line in lines}
    answered: dict[str, bytes] = {}
    data = path.read_bytes()
    *whole, last = data.split(b"\n")
    for number, text in enumerate([*whole, last], 1):
        record = _read_result(text)
        if record is None:
            was_cut_off = number > len(whole) and _starts_like_a_result(text)
            if text.strip() and not was_cut_off:
                raise _not_ours(path, f"line {number} is not a result of run-batch")
        elif record["error"] is None:
            if record["id"] not in ours:
                other = f"{record['custom_id']!r} was answered for another request or model"
                raise _not_ours(path, other)
            answered[record["id"]] = text + b"\n"
    kept = b"".join(answered.values())
    if kept != data:
        _replace(path.resolve(), kept)
    return set(answered)


def _read_result(text: bytes) -> dict[str, Any] | None:
    try:
        record = json.loads(text)
    except (ValueError, RecursionError):
        return None
    if not isinstance(record, dict) or not record.keys() >= {"id", "custom_id", "error"}:
        return None
    return record if str(record["id"]).startswith(_ID_PREFIX) else None


def _starts_like_a_result(text: bytes) -> bool:
    start = b'{"id": "' + _ID_PREFIX.encode()
    return start.startswith(text[: len(start)])


def _not_ours(path: Path, reason: str) -> UsageError:
    return UsageError(
        f"{path} cannot be resumed: {reason}.", "Choose another -o, or delete it to start anew."
    )


def _replace(path: Path, data: bytes) -> None:
    """In one step, so that an interruption loses nothing."""
    with tempfile.NamedTemporaryFile(dir=path.parent, prefix=path.name, delete=False) as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    shutil.copymode(path, file.name)
    os.replace(file.name, path)
