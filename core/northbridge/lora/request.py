"""The request for an adapter, where vLLM has it."""

from northbridge.engine.adapters import LoRARequest

__all__ = ["LoRARequest"]
