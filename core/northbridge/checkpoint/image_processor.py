"""The settings of a model's image processor, wherever its files keep them."""

from typing import Any

from northbridge.checkpoint.source import ModelSource


def read_image_processor(source: ModelSource) -> dict[str, Any] | None:
    """Newer checkpoints nest them among the processor's own, which are then kept beside them."""
    processor = source.read_json("processor_config.json") or {}
    settings = processor.pop("image_processor", None)
    if not isinstance(settings, dict):
        settings = source.read_json("preprocessor_config.json")
    return None if settings is None else processor | settings
