"""The quantization format interface."""

__all__ = ["QuantFormat"]


class QuantFormat:
    name: str
