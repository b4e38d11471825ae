"""`--hf-overrides`: changes to config.json."""

import copy
from collections.abc import Mapping
from typing import Any

_ROTARY_KEYS = ("rope_parameters", "rope_scaling")


def overridden(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Nested configs are merged, and any other value is replaced."""
    # transformers changes nested dicts in place, and these belong to the caller.
    result = copy.deepcopy(dict(config))
    for key, value in copy.deepcopy(overrides).items():
        text = result.get("text_config")
        if (
            key.endswith("_config")
            and isinstance(result.get(key), dict)
            and isinstance(value, dict)
        ):
            result[key] = overridden(result[key], value)
        elif isinstance(text, dict) and key not in result and (key in text or key in _ROTARY_KEYS):
            result["text_config"] = overridden(text, {key: value})
        elif key in _ROTARY_KEYS:
            result = _with_rotary(result, key, value)
        elif key == "rope_theta" and key in (result.get("rope_parameters") or ()):
            result["rope_parameters"] = {**result["rope_parameters"], key: value}
        else:
            result[key] = value
    return result


def _with_rotary(config: Mapping[str, Any], key: str, value: Any) -> dict[str, Any]:
    """Replaces the scaling under either spelling, and keeps the base, which may be inside it."""
    result = {name: old for name, old in config.items() if name not in _ROTARY_KEYS}
    old = config.get("rope_parameters") or config.get("rope_scaling") or {}
    kept = {name: old[name] for name in ("rope_theta", "partial_rotary_factor") if name in old}
    return result | kept | {key: value}
