"""The description of a model family."""

__all__ = ["ModelFamily"]


class ModelFamily:
    name: str
