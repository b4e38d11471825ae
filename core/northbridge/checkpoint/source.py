"""Where a model's files are: a folder, or one commit on the hub."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ModelSource:
    name: str
