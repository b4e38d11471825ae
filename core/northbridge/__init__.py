"""Northbridge: an LLM inference server whose hardware support is all plugins."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from northbridge.engine.llm import LLM
    from northbridge.engine.params import SamplingParams, StructuredOutputsParams
    from northbridge.engine.results import CompletionOutput, RequestOutput

__all__ = ["LLM", "CompletionOutput", "RequestOutput", "SamplingParams", "StructuredOutputsParams"]

# Imported on first use, so that `northbridge --help` does not wait for torch.
_MODULES = {
    "LLM": "llm",
    "CompletionOutput": "results",
    "RequestOutput": "results",
    "SamplingParams": "params",
    "StructuredOutputsParams": "params",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'northbridge' has no attribute {name!r}")
    return getattr(importlib.import_module(f"northbridge.engine.{_MODULES[name]}"), name)
