"""vLLM's keyword arguments that the Python API lacks are refused by name."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

from northbridge.config.options import suggestion
from northbridge.errors import RequestError

C = TypeVar("C", bound=Callable[..., Any])

_ADVICE = {
    "best_of": "Sample with n instead.",
    "use_beam_search": "Sample with n instead.",
    "guided_decoding": "Use structured_outputs.",
    "guided_options_request": "Use SamplingParams.structured_outputs.",
    "structural_tag": "Use a grammar.",
    "disable_additional_properties": "Set additionalProperties in the schema.",
    "logits_processors": "See logit_bias, bad_words and structured_outputs.",
    "logprob_token_ids": "Ask for the likeliest tokens instead.",
    "prompt_token_ids": "Pass TokensPrompt(prompt_token_ids=...) as the prompt.",
    "tokenization_kwargs": "See SamplingParams.truncate_prompt_tokens.",
    "skip_reading_prefix_cache": "Give the prompt a cache_salt of its own.",
    "chat_template_content_format": "",
    "extra_args": "",
    "flat_logprobs": "",
    "mm_processor_kwargs": "Pass it to LLM(...), for all requests.",
    "output_kind": "",
    "repetition_detection": "",
    "spaces_between_special_tokens": "",
    "watermarking": "",
}
_HARMLESS = {
    "best_of": 1,
    "chat_template_content_format": "auto",
    "spaces_between_special_tokens": True,
}
"""vLLM's defaults, where they are not off or empty. Such values ask for nothing."""


class UnsupportedArgument(RequestError, TypeError):
    """A TypeError too, as Python's own error for an unknown keyword is."""


def refuses_by_name(target: C) -> C:
    """Decorates a function, or a class for its constructor."""
    if isinstance(target, type):
        target.__init__ = _checked(target.__init__, target.__name__)  # type: ignore[misc]
        return target
    return cast(C, _checked(target, target.__qualname__))


def _checked(function: Callable[..., Any], title: str) -> Callable[..., Any]:
    known = set(inspect.signature(function).parameters)

    @functools.wraps(function)
    def checked(*arguments: Any, **keywords: Any) -> Any:
        for name in sorted(keywords.keys() - known):
            value = keywords.pop(name)
            if name not in _ADVICE:
                cause = f"{title} has no argument {name}.{suggestion(name, known)}"
                raise UnsupportedArgument(cause, name)
            if value is not False and value not in (None, [], {}, _HARMLESS.get(name)):
                cause = f"{title} does not support {name}. {_ADVICE[name]}"
                raise UnsupportedArgument(cause.strip(), name)
        return function(*arguments, **keywords)

    return checked
