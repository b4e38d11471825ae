"""Turns a conversation into a prompt with the model's chat template."""

import inspect
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from northbridge.engine.text.tokenizer import FOR_IMAGES
from northbridge.errors import NorthbridgeError, RequestError


class ChatTemplate:
    """transformers renders it, in Jinja's immutable sandbox."""

    def __init__(self, hf_tokenizer: Any, override: str | None = None) -> None:
        """`override` is a template's file or text, or the name of one of the model's."""
        self._tokenizer = hf_tokenizer
        own = hf_tokenizer.chat_template
        named = own if isinstance(own, dict) else {"default": own}
        if override is not None:
            named = {"default": named.get(override) or _read_template(override)}
        self._default: str | None = named.get("default")
        self.source: str | None = named.get("tool_use") or self._default
        """The template used when there are tools. None if the model has no template."""
        self.has_one_for_images = FOR_IMAGES in named
        self.texts = (self._default, self.source)
        # A caller's variables must not reach the renderer's own arguments, such as the template.
        arguments = inspect.signature(hf_tokenizer.apply_chat_template).parameters
        self._reserved = {*arguments, "self", "messages", "conversations"} - {"documents"}

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        **variables: Any,
    ) -> str:
        """Raises RequestError."""
        template = self.source if tools else self._default
        if template is None:
            raise RequestError(
                "This model has no chat template. Pass one with --chat-template "
                "(chat_template= in Python), or use completions.",
                "messages",
            )
        self.check_variables(variables)
        if not messages:
            raise RequestError("messages must hold at least one message.", "messages")
        if add_generation_prompt and continue_final_message:
            raise RequestError(
                "continue_final_message needs add_generation_prompt to be false.",
                "continue_final_message",
            )
        try:
            prompt: str = self._tokenizer.apply_chat_template(
                list(messages),
                tools=list(tools) if tools else None,
                chat_template=template,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                tokenize=False,
                **variables,
            )
        except Exception as error:  # A template is a program: it may raise anything.
            reason = str(error).partition("\n")[0][:300]
            raise RequestError(
                f"The chat template refused these messages: {reason}", "messages"
            ) from error
        return prompt

    def check_variables(self, variables: Mapping[str, Any]) -> None:
        clashes = sorted(self._reserved.intersection(variables))
        if clashes:
            raise RequestError(
                f"chat_template_kwargs cannot set {', '.join(clashes)}.", "chat_template_kwargs"
            )


def check_template(override: str | None) -> None:
    """Finds a missing file or bad Jinja before a model is loaded. A bare word may be a name."""
    if override is not None and not override.isidentifier():
        _read_template(override)


def _read_template(override: str) -> str:
    import jinja2

    text = override
    if "{{" not in override and "{%" not in override:
        try:
            text = Path(override).expanduser().read_text(encoding="utf-8-sig")
        except (OSError, ValueError) as error:
            raise NorthbridgeError(
                f"The chat template {override!r} cannot be read: {error}",
                "Give --chat-template a Jinja file, or the template's own text.",
            ) from error
    # transformers adds a `generation` block, which parses like any other.
    checked = text.replace("endgeneration", "endwith")
    for opening in ("{% generation", "{%- generation"):
        checked = checked.replace(opening, "{% with")
    try:
        jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(checked)
    except jinja2.TemplateSyntaxError as error:
        raise NorthbridgeError(
            f"The chat template is not valid Jinja, at line {error.lineno}: {error.message}",
            "Correct what --chat-template names.",
        ) from error
    return text
