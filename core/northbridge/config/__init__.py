"""The engine's settings: `serve`'s flags and `LLM`'s keyword arguments. Imports no torch."""

from northbridge.config.engine import EngineConfig
from northbridge.config.options import option

__all__ = ["EngineConfig", "option"]
