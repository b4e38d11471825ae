"""Northbridge: an LLM inference server whose hardware support is all plugins."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from northbridge.config import EngineConfig
    from northbridge.engine.adapters import LoRARequest
    from northbridge.engine.params import SamplingParams, StructuredOutputsParams
    from northbridge.engine.pooling import PoolingParams
    from northbridge.engine.results import CompletionOutput, RequestOutput
    from northbridge.errors import EngineError
    from northbridge.inputs import TextPrompt, TokensPrompt
    from northbridge.llm import LLM
    from northbridge.pooled import EmbeddingRequestOutput, ScoringRequestOutput

__all__ = [
    "LLM",
    "CompletionOutput",
    "EmbeddingRequestOutput",
    "EngineConfig",
    "EngineError",
    "LoRARequest",
    "PoolingParams",
    "RequestOutput",
    "SamplingParams",
    "ScoringRequestOutput",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
]

# Imported on first use, so that `northbridge --help` does not wait for torch.
_MODULES = {
    "LLM": "llm",
    "CompletionOutput": "engine.results",
    "EmbeddingRequestOutput": "pooled",
    "EngineConfig": "config",
    "EngineError": "errors",
    "LoRARequest": "engine.adapters",
    "PoolingParams": "engine.pooling",
    "RequestOutput": "engine.results",
    "SamplingParams": "engine.params",
    "ScoringRequestOutput": "pooled",
    "StructuredOutputsParams": "engine.params",
    "TextPrompt": "inputs",
    "TokensPrompt": "inputs",
}
_SUBMODULES = ("inputs", "lora", "outputs", "sampling_params")


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("northbridge")
    if name in _SUBMODULES:
        return importlib.import_module(f"northbridge.{name}")
    if name not in _MODULES:
        raise AttributeError(f"module 'northbridge' has no attribute {name!r}")
    return getattr(importlib.import_module(f"northbridge.{_MODULES[name]}"), name)
