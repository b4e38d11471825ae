"""Reads --lora-modules."""

import contextlib
from collections.abc import Iterable

from northbridge.config.options import read_object


def named_adapters(entries: Iterable[str]) -> dict[str, str]:
    """Each adapter's name and path, from NAME=PATH or vLLM's JSON. Raises ValueError."""
    paths: dict[str, str] = {}
    for entry in entries:
        name, path = _name_and_path(entry)
        if not (name and path):
            raise ValueError(f"--lora-modules needs NAME=PATH, not {entry!r}.")
        if name in paths:
            raise ValueError(f"--lora-modules has two adapters named {name!r}. Rename one.")
        paths[name] = path
    return paths


def _name_and_path(entry: str) -> tuple[str, str]:
    with contextlib.suppress(ValueError):
        described = read_object(entry)
        return str(described.get("name") or ""), str(described.get("path") or "")
    name, _, path = entry.partition("=")
    return name.strip(), path.strip()
