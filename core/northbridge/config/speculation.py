"""Reads --speculative-config."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

MOST_TOKENS = 64
ON_THE_WORKERS = ("draft_model", "mtp", "eagle3")
"""The methods that run a model. Any other is a `Drafter`'s."""

_ALIASES = {"[ngram]": "ngram", "ngram_gpu": "ngram"}
# They tune parts of vLLM's speculation that have no counterpart here.
_WITHOUT_EFFECT = (
    "attention_backend",
    "disable_by_batch_size",
    "disable_padded_drafter_batch",
    "draft_tensor_parallel_size",
    "enforce_eager",
    "max_model_len",
    "moe_backend",
)


@dataclass(frozen=True, kw_only=True)
class Speculation:
    method: str | None
    """None leaves it to the files of `model`."""
    model: str | None
    most_tokens: int | None
    adaptive: bool
    settings: Mapping[str, Any]
    """The other keys, which are the method's own."""
    ignored: tuple[str, ...]


def read_speculation(given: Mapping[str, Any]) -> Speculation:
    """Raises ValueError."""
    rest = {key: value for key, value in given.items() if value is not None}
    method, model = rest.pop("method", None), rest.pop("model", None)
    most, adaptive = rest.pop("num_speculative_tokens", None), rest.pop("adaptive", True)
    if method is None and model in ("ngram", "[ngram]"):
        method, model = model, None
    for key in ("method", "model", "quantization", "revision"):
        if not isinstance(given.get(key), str | None):
            raise _problem(f"needs text for {key}")
    if not (method or model):
        raise _problem('needs a method or a model, as in \'{"method": "ngram"}\'')
    if most is not None and not (type(most) is int and 1 <= most <= MOST_TOKENS):
        raise _problem(f"needs a num_speculative_tokens from 1 to {MOST_TOKENS}")
    if not isinstance(adaptive, bool):
        raise _problem("needs true or false for adaptive")
    if method:
        method = "mtp" if method.endswith("_mtp") else _ALIASES.get(method, method)
    if method in ("draft_model", "eagle3") and not model:
        raise _problem(f"needs a model for the method {method}")
    return Speculation(
        method=method,
        model=model,
        most_tokens=most,
        adaptive=adaptive,
        settings={key: value for key, value in rest.items() if key not in _WITHOUT_EFFECT},
        ignored=tuple(key for key in rest if key in _WITHOUT_EFFECT),
    )


def _problem(text: str) -> ValueError:
    return ValueError(f"--speculative-config {text}.")
