"""A model's way of chatting: the prompt for a conversation, and how to read the answer."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from northbridge.backend import CallForm, ReasoningNotation, ToolNotation
from northbridge.chat import picking
from northbridge.chat.conversation import Conversation, parameters_of, tool_name
from northbridge.chat.described import DescribedParser, Description
from northbridge.chat.forcing import call_grammar
from northbridge.chat.notations import (
    DESCRIBED,
    gemma_values,
    reasoning_notations,
    tool_notations,
    unknown_parsers,
)
from northbridge.chat.notations.known_calls import HERMES, JSON_LIST
from northbridge.chat.notations.patterns import marker_of, text_of
from northbridge.chat.output import OutputParser, Parser, Syntax
from northbridge.chat.prompt import ImageRules, PromptWriter, WrittenPrompt
from northbridge.chat.template import ChatTemplate
from northbridge.engine.answer_rules import AnswerRules, ReasoningMarks
from northbridge.engine.params import StructuredOutputsParams
from northbridge.engine.text.tokenizer import FOR_IMAGES
from northbridge.errors import Refusal


@dataclasses.dataclass(frozen=True)
class AnswerForm:
    """How the answer to one prompt is generated and read."""

    new_parser: Callable[[], Parser]
    rules: AnswerRules
    structured_outputs: StructuredOutputsParams | None
    visible_special_tokens: list[str]
    """The markers that the parser has to see."""


class ChatModel:
    def __init__(
        self,
        hf_tokenizer: Any,
        chat_template: str | None = None,
        *,
        tool_call_parser: str | None = None,
        reasoning_parser: str | None = None,
        default_variables: Mapping[str, Any] | None = None,
        keeps_unknown_notation: bool = False,
        images: ImageRules | None = None,
    ) -> None:
        """The template and the parsers are the model's own, unless they are given.

        With `keeps_unknown_notation`, the template may ask for calls that no parser reads.
        """
        if problems := unknown_parsers(tool_call_parser, reasoning_parser):
            raise Refusal(problems)
        self.template = ChatTemplate(hf_tokenizer, chat_template)
        variables = dict(default_variables or {})
        self.template.check_variables(variables)
        added = hf_tokenizer.added_tokens_decoder.values()
        self._added = {token.content for token in added}
        self._special = {token.content for token in added if token.special}
        self._special.update(hf_tokenizer.all_special_tokens)
        description = _description(hf_tokenizer, tool_call_parser, reasoning_parser)

        self.reasoning = self._find_reasoning(reasoning_parser, description)
        sample = picking.sample_calls(self.template, variables)
        notation = self._find_notation(tool_call_parser, sample)
        self._described: Description | None = None
        """Set if only transformers can read the model's calls."""
        if description and description.has_calls and tool_call_parser in (None, DESCRIBED):
            if not notation or not description.agrees_with(picking.form_to_write(notation, sample)):
                notation = description.tool_notation()
            if notation is None:
                self._described, notation = description, JSON_LIST
        self.notation = notation or HERMES
        self.form = picking.form_to_write(self.notation, sample)
        own_notation = notation is not None or keeps_unknown_notation

        def writer(template: ChatTemplate) -> PromptWriter:
            return PromptWriter(
                template,
                self.notation,
                self.form,
                self.reasoning,
                variables,
                own_notation=own_notation,
                images=images,
            )

        self._prompts = self._image_prompts = writer(self.template)
        if images and images.mark and self.template.has_one_for_images:
            self._image_prompts = writer(ChatTemplate(hf_tokenizer, FOR_IMAGES))
        self._names = (
            DESCRIBED if self._described else tool_call_parser or self.notation.names[0],
            reasoning_parser or (self.reasoning.names[0] if self.reasoning else "none"),
        )

    def describe(self) -> str:
        if self.template.source is None:
            return "The model has no chat template: completions work, chat needs --chat-template."
        tools, reasoning = self._names
        if not self._prompts.shows_tools:
            tools += " (the chat template does not cover tools, so they go in the system message)"
        return f"Tool-call parser: {tools}. Reasoning parser: {reasoning}."

    def write(self, conversation: Conversation) -> WrittenPrompt:
        written = self._prompts.write(conversation)
        if not written.images or self._image_prompts is self._prompts:
            return written
        # A processor's template may know nothing of the tools that the tokenizer's shows.
        if conversation.tools and self._prompts.shows_tools and not self._image_prompts.shows_tools:
            return written
        return self._image_prompts.write(conversation)

    def render(self, conversation: Conversation) -> str:
        """Only the prompt's text."""
        return self.write(conversation).text

    def answer_form(self, conversation: Conversation, prompt: str) -> AnswerForm:
        """`prompt` is what `render` gave."""
        tools = conversation.callable_tools()
        syntax = Syntax(
            reasoning=self.reasoning,
            reasoning_open=_is_open(self.reasoning, conversation, prompt),
            notation=self.notation if tools else None,
            tools={tool_name(tool): parameters_of(tool) for tool in tools},
            single_call=not conversation.parallel_calls,
            eager=conversation.eager_calls,
        )
        described = self._described if tools and not conversation.forces_calls() else None

        def new_parser(prompt: str = prompt, syntax: Syntax = syntax) -> Parser:
            if described:
                return DescribedParser(described, prompt, tools, single_call=syntax.single_call)
            return OutputParser(syntax)

        markers = self._markers(syntax)
        rules = AnswerRules(
            starts_text=not conversation.continue_final_message,
            reasoning=_reasoning_marks(syntax, self.form),
            grammar_waits=self._may_reason(syntax, conversation, prompt),
        )
        structured_outputs = conversation.structured_outputs
        if conversation.constrains_calls():
            after_reasoning = dataclasses.replace(syntax, reasoning_open=False)
            calls = call_grammar(
                conversation,
                syntax,
                None if described else self._form_beside(conversation),
                markers,
                lambda: new_parser("", after_reasoning),
                may_reason=rules.grammar_waits,
            )
            rules, structured_outputs = dataclasses.replace(rules, calls=calls), None
        return AnswerForm(new_parser, rules, structured_outputs, markers)

    def _find_reasoning(
        self, name: str | None, description: Description | None
    ) -> ReasoningNotation | None:
        if name not in (None, DESCRIBED):
            return reasoning_notations()[name]
        picked = picking.pick_reasoning_notation(self.template.source or "", self._special)
        stated = description.reasoning() if description else None
        # A known one with the same marks also knows what stands between the messages.
        if stated and not (picked and stated.closing == picked.closing):
            return stated
        return picked

    def _find_notation(
        self, name: str | None, sample: picking.Sample | None
    ) -> ToolNotation | None:
        if name not in (None, DESCRIBED):
            return tool_notations()[name]
        return picking.pick_tool_notation(sample, self.template.source or "", self._added)

    def _markers(self, syntax: Syntax) -> list[str]:
        """The special tokens that are part of the notations."""
        marks = list(syntax.framing)
        if syntax.reasoning:
            marks += [syntax.reasoning.opening, syntax.reasoning.closing]
        if syntax.notation:
            marks += map(text_of, (self.form, *syntax.notation.forms))
            if self.form.arguments == "gemma":
                marks.append(gemma_values.QUOTE)
        text = " ".join(marks)
        if syntax.notation and self._described:
            text += self._described.text
        return sorted(token for token in self._special if token in text)

    def _may_reason(self, syntax: Syntax, conversation: Conversation, prompt: str) -> bool:
        """Whether a grammar lets the model reason first."""
        reasoning = syntax.reasoning
        if reasoning is None or syntax.reasoning_open:
            return syntax.reasoning_open
        if conversation.continue_final_message or prompt.rstrip().endswith(reasoning.closing):
            return False
        # An opening of ordinary tokens could be begun by mistake, where the answer must begin.
        return any(token in reasoning.opening for token in self._added)

    def _form_beside(self, conversation: Conversation) -> CallForm:
        """Beside an answer in JSON, a call needs a marker to tell it apart."""
        if (
            self.form.bare
            and conversation.tool_choice != "required"
            and conversation.forces_calls()
        ):
            return next((form for form in self.notation.forms if not form.bare), self.form)
        return self.form


def _description(hf_tokenizer: Any, *parser_names: str | None) -> Description | None:
    """The tokenizer's own, unless both parsers are given."""
    template = getattr(hf_tokenizer, "response_template", None)
    if template is None and DESCRIBED in parser_names:
        raise Refusal([f"The parser {DESCRIBED} needs a tokenizer that has a response_template."])
    is_needed = any(name in (None, DESCRIBED) for name in parser_names)
    return Description(template) if template is not None and is_needed else None


def _reasoning_marks(syntax: Syntax, form: CallForm) -> ReasoningMarks | None:
    reasoning = syntax.reasoning
    if reasoning is None:
        return None
    marker = None if form.bare or syntax.within_reasoning is None else marker_of(form)
    return ReasoningMarks(
        opening=reasoning.opening,
        closing=reasoning.closing,
        is_open=syntax.reasoning_open,
        interruptions=(marker,) if marker else (),
        framing=syntax.framing,
        next_message=reasoning.next_message,
        answer_opening=reasoning.answer_opening,
    )


def _is_open(reasoning: ReasoningNotation | None, conversation: Conversation, prompt: str) -> bool:
    """Whether the model's first words will be reasoning."""
    if reasoning is None:
        return False
    if conversation.continue_final_message:
        content = str(conversation.messages[-1].get("content") or "").strip()
        begun = prompt[prompt.rfind(content) :]
        return begun.rfind(reasoning.opening) > begun.rfind(reasoning.closing)
    end = prompt[-256:].rstrip()
    if reasoning.implied:
        return not end.endswith(reasoning.closing)
    return end.endswith((reasoning.opening, reasoning.opening + reasoning.label))
