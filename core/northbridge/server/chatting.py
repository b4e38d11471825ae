"""What the chat protocols share: a conversation, held to the server's limits and settings."""

import dataclasses
import functools
import logging
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from northbridge.chat.conversation import Conversation, parameters_of, tool_name
from northbridge.chat.media.fetching import check_addresses, fetch
from northbridge.chat.media.parts import ImagePart
from northbridge.chat.media.reading import read_prompt
from northbridge.chat.output import Parser
from northbridge.engine.params import SamplingParams
from northbridge.engine.prompt import Prompt
from northbridge.engine.request import tokens_to_keep
from northbridge.errors import RequestError
from northbridge.server import limits
from northbridge.server.image_intake import Decode, Fetch
from northbridge.server.sampling import SamplingRequest, check_length, checked_schema
from northbridge.server.service import Service
from northbridge.server.validation import ModelRequest

logger = logging.getLogger(__name__)

_MOST_NOTICES = 64
_hosted_tools_seen: set[str] = set()


class ChattingRequest(ModelRequest):
    @abstractmethod
    def to_conversation(self) -> Conversation: ...


@dataclasses.dataclass(frozen=True)
class RenderedChat:
    conversation: Conversation
    text: str
    images: Sequence[ImagePart]
    prompt: Prompt | None = None
    """If it has images, and once they have been read."""


@dataclasses.dataclass(frozen=True)
class PreparedChat:
    prompt: Prompt
    params: SamplingParams
    new_parser: Callable[[], Parser]
    field_names: dict[str, str]
    """Blames the tools for a grammar that was made from them."""


def leave_out_hosted_tool(kind: str) -> None:
    """Agents offer these by default, so refusing them would refuse the agent."""
    if kind not in _hosted_tools_seen and len(_hosted_tools_seen) < _MOST_NOTICES:
        _hosted_tools_seen.add(kind)
        logger.warning(
            "A client offers the hosted tool %r. None runs here, so it is left out.", kind
        )


def render(service: Service, conversation: Conversation) -> RenderedChat:
    for tool in conversation.tools:
        if not 0 < len(tool_name(tool)) <= limits.TOOL_NAME_LENGTH:
            cause = f"Names in tools must have 1 to {limits.TOOL_NAME_LENGTH} characters."
            raise RequestError(cause, "tools")
    conversation.check_tools()
    shown = conversation
    if conversation.tool_choice == "none" and service.config.exclude_tools_when_tool_choice_none:
        shown = dataclasses.replace(conversation, tools=())
    written = service.chat.write(shown)
    if written.images:
        check_addresses(written.images, service.engine.config.allowed_media_domains)
        # The images' threads tokenize the text whole, so a huge one is refused here.
        service.tokenize(written.text, "messages", add_special_tokens=False)
    return RenderedChat(conversation, written.text, written.images)


def image_jobs(service: Service, chat: RenderedChat) -> tuple[Fetch | None, Decode]:
    """The slow work that makes a prompt of a chat with images."""
    engine = service.engine
    decode = functools.partial(
        read_prompt,
        engine.images,
        chat.text,
        chat.images,
        add_special_tokens=chat.conversation.add_special_tokens,
        field="messages",
    )
    if not any(image.address for image in chat.images):
        return None, decode
    return functools.partial(fetch, chat.images, engine.config.allowed_media_domains), decode


def chat_tokens(service: Service, chat: RenderedChat) -> list[int]:
    """For counting."""
    if chat.prompt:
        return list(chat.prompt.ids)
    special = chat.conversation.add_special_tokens
    return service.tokenize(chat.text, "messages", add_special_tokens=special)


def prepare_chat(
    service: Service,
    chat: RenderedChat,
    request: SamplingRequest,
    max_tokens: int | None,
    **decided: Any,
) -> PreparedChat:
    """`decided` are SamplingParams that the protocol has fields of its own for."""
    conversation = chat.conversation
    tools = conversation.callable_tools()
    if tools and conversation.tool_choice == "auto" and not service.config.enable_auto_tool_choice:
        raise RequestError('tool_choice "auto" needs --enable-auto-tool-choice.', "tool_choice")
    prompt = _prompt(service, chat, request, max_tokens)

    if conversation.constrains_calls():  # The tools become a grammar, which has limits.
        check_length(tools, "tools")
        for tool in tools:
            checked_schema(parameters_of(tool), "tools")
    if not request.stream:
        conversation = dataclasses.replace(conversation, eager_calls=False)
    form = service.chat.answer_form(conversation, chat.text)
    params = request.sampling_params(
        service.engine.default_sampling,
        max_tokens=service.default_max_tokens(len(prompt)) if max_tokens is None else max_tokens,
        structured_outputs=form.structured_outputs,
        answer_rules=form.rules,
        visible_special_tokens=form.visible_special_tokens,
        **decided,
    )
    blames_tools = conversation.tool_choice == "required" or not conversation.structured_outputs
    field_names = {"structured_outputs": "tools"} if blames_tools else {}
    return PreparedChat(prompt, params, form.new_parser, field_names)


def _prompt(
    service: Service, chat: RenderedChat, request: SamplingRequest, max_tokens: int | None
) -> Prompt:
    if chat.prompt is None:
        special = chat.conversation.add_special_tokens
        ids = service.prompt_ids(
            chat.text, request, "messages", max_tokens=max_tokens, add_special_tokens=special
        )
        return Prompt(ids)
    keep, name = request.truncate_prompt_tokens, "truncate_prompt_tokens"
    if keep is not None and tokens_to_keep(keep, max_tokens, service.context) < len(chat.prompt):
        raise RequestError(f"{name} cannot cut a prompt that has images. Shorten it.", name)
    return chat.prompt
