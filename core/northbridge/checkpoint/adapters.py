"""Reads a LoRA adapter as PEFT writes it."""

import math
import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from northbridge.checkpoint.source import resolve
from northbridge.checkpoint.tensor_files import read_header
from northbridge.config import EngineConfig
from northbridge.errors import NorthbridgeError

MERGE_IT = "Merge it into its model with PEFT's merge_and_unload(), and serve the result."

_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_PASS_THE_FOLDER = f"Pass the folder that holds a PEFT adapter's {_CONFIG} and {_WEIGHTS}."
_SAVE_AGAIN = "Save it again with PEFT's save_pretrained()."
_TENSOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")
# Settings with which an adapter is more than two matrices beside a linear layer.
_UNSUPPORTED = {
    "use_dora": "DoRA",
    "modules_to_save": "whole modules",
    "target_parameters": "adapters on experts",
    "lora_bias": "biases of its own",
    "trainable_token_indices": "trained tokens",
    "layer_replication": "repeated layers",
    "alora_invocation_tokens": "activated LoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "block-diagonal LoRA",
    "arrow_config": "Arrow routing",
    "kasa_config": "KaSA",
}
# These take a part out of the base's weights, so the adapter is right only on what is left.
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")


class LowRank(NamedTuple):
    down: Tensor
    """float32 [rank, inputs]."""
    up: Tensor
    """float32 [outputs, rank], with the adapter's scale multiplied in."""


def read_adapter(path: str, download_dir: str | None) -> dict[str, LowRank]:
    """By the modules' names in transformers. `path` is a folder or a hub name."""
    if os.path.isfile(os.path.expanduser(path)):
        raise NorthbridgeError(f"{path} is a file.", _PASS_THE_FOLDER)
    source = resolve(EngineConfig(model=path, download_dir=download_dir))
    settings = source.read_json(_CONFIG)
    if settings is None:
        raise NorthbridgeError(f"{path} has no {_CONFIG}.", _PASS_THE_FOLDER)
    _check_settings(path, settings)
    file = source.file(_WEIGHTS)
    if file is None:
        raise NorthbridgeError(f"The adapter {path} has no {_WEIGHTS}.", _SAVE_AGAIN)

    by_module: dict[str, dict[str, Tensor]] = {}
    for name, stored in read_header(file).items():
        match = _TENSOR.fullmatch(name)
        if match is None or len(stored.layout.shape) != 2:
            cause = f"The adapter {path} has {name}, which is not a linear layer's LoRA matrix."
            raise NorthbridgeError(cause, MERGE_IT)
        by_module.setdefault(match[1], {})[match[2]] = stored[:].float()
    if not by_module:
        raise NorthbridgeError(f"The adapter {path} has no tensors.", _SAVE_AGAIN)

    adapter = {}
    for module, pair in by_module.items():
        if len(pair) < 2 or not 0 < len(pair["A"]) == pair["B"].shape[1]:
            cause = f"The adapter {path} lacks a lora_A and a lora_B of one rank for {module}."
            raise NorthbridgeError(cause, _SAVE_AGAIN)
        rank = len(pair["A"])
        divisor = math.sqrt(rank) if settings.get("use_rslora") else rank
        adapter[module] = LowRank(pair["A"], pair["B"] * (_alpha(path, settings, module) / divisor))
    return adapter


def _check_settings(path: str, settings: Mapping[str, Any]) -> None:
    found = [f"{what} ({name})" for name, what in _UNSUPPORTED.items() if settings.get(name)]
    kind, start = settings.get("peft_type", "LORA"), str(settings.get("init_lora_weights")).lower()
    if kind != "LORA":
        found.append(f"{kind!r} in place of LoRA (peft_type)")
    if settings.get("bias") not in (None, "none"):
        found.append("trained biases (bias)")
    if start.startswith(_CHANGES_THE_BASE):
        found.append(f"a base model that {start} has changed (init_lora_weights)")
    if found:
        cause = f"The adapter {path} uses {' and '.join(found)}, which is not supported."
        raise NorthbridgeError(cause, MERGE_IT)


def _alpha(path: str, settings: Mapping[str, Any], module: str) -> float:
    """The first pattern that matches the end of the module's name wins."""
    try:
        for pattern, alpha in (settings.get("alpha_pattern") or {}).items():
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                return float(alpha)
        return float(settings["lora_alpha"])
    except (AttributeError, KeyError, TypeError, ValueError, re.error) as error:
        cause = f"{_CONFIG} of {path} has no valid lora_alpha or alpha_pattern: {error}."
        raise NorthbridgeError(cause, _SAVE_AGAIN) from None
