"""The built-in model families, registered as any plugin's are."""

from northbridge.backend import ModelFamily, hookimpl
from northbridge.models.families import gemma, gpt2, llama, qwen

API_VERSION = 1


@hookimpl
def register_families() -> list[ModelFamily]:
    return [*llama.FAMILIES, *qwen.FAMILIES, *gemma.FAMILIES, gpt2.GPT2]
