"""A checkpoint's JSON files, however an editor saved them."""

import json
from pathlib import Path
from typing import Any

from northbridge.errors import NorthbridgeError

FETCH_AGAIN = "Download or copy the file again."


def refuse_lfs_pointer(name: str, start: bytes) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise NorthbridgeError(
            f"{name} is a git-lfs pointer, not the file itself.",
            "Run `git lfs pull` in its folder, or pass the model's hub name.",
        )


def read_object(path: Path) -> dict[str, Any]:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise NorthbridgeError(f"Cannot read {path}: {error.strerror}.", FETCH_AGAIN) from None
    refuse_lfs_pointer(str(path), content)
    try:
        try:
            text = content.decode(json.detect_encoding(content))
        except UnicodeDecodeError:
            # A Windows code page. Whatever is not ASCII is in a path or a comment.
            text = content.decode("cp1252")
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise NorthbridgeError(
            f"{path} is not valid JSON: {error}.", "Correct the file, or download it again."
        ) from None
    if not isinstance(value, dict):
        raise NorthbridgeError(f"{path} does not hold a JSON object.", FETCH_AGAIN)
    return value
