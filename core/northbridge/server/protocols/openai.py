"""What OpenAI's completions and chat completions have in common."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, NotRequired

from pydantic import Field
from typing_extensions import TypedDict

from northbridge.engine.params import SamplingParams, StructuredOutputsParams
from northbridge.engine.prompt import Prompt
from northbridge.engine.stream import Delta
from northbridge.errors import RequestError
from northbridge.server import limits
from northbridge.server.failures import HttpError, openai_error
from northbridge.server.generation import Generation
from northbridge.server.json_text import to_json
from northbridge.server.protocols.logprobs import LogprobWriter
from northbridge.server.sampling import Count, ResponseFormat, SamplingRequest
from northbridge.server.service import Service
from northbridge.server.validation import Shape
from northbridge.server.visit import current_visit

_DONE = "data: [DONE]\n\n"
_PLACEHOLDER = "the text"


class StreamOptions(Shape):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    eager_tool_calls: bool | None = None


class OpenAIRequest(SamplingRequest):
    n: Annotated[int, Field(ge=1, le=limits.CHOICES)] | None = None
    best_of: int | None = None
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None
    prompt_logprobs: Count | None = None
    add_special_tokens: bool | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None
    request_id: str | None = Field(None, max_length=256)

    def refuse_unsupported(self) -> None:
        super().refuse_unsupported()
        if self.best_of not in (None, self.n or 1):
            raise RequestError("best_of is not supported, except equal to n.", "best_of")
        if self.stream and self.prompt_logprobs is not None:
            raise RequestError("prompt_logprobs cannot be streamed.", "prompt_logprobs")

    def answer_format(self) -> StructuredOutputsParams | None:
        from_format = self.response_format.params() if self.response_format else None
        return self.structured_outputs_params(from_format)


class PromptTokensDetails(TypedDict):
    cached_tokens: int


class CompletionTokensDetails(TypedDict):
    reasoning_tokens: int


class Usage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails
    completion_tokens_details: NotRequired[CompletionTokensDetails]


class Envelope(TypedDict):
    id: str
    created: int
    model: str


class Ending(TypedDict):
    """vLLM's fields of a choice: what stopped it, and its tokens if they were asked for."""

    stop_reason: str | int | None
    token_ids: NotRequired[list[int]]


def finish_reason(delta: Delta) -> Literal["stop", "length"] | None:
    assert delta.finish_reason != "error"  # A stream raises the error instead.
    return delta.finish_reason


class OpenAIGeneration(Generation):
    id_prefix: str
    chunk_object: str

    def __init__(
        self,
        service: Service,
        request: OpenAIRequest,
        prompts: Sequence[Prompt | list[int]],
        params: SamplingParams,
        field_names: Mapping[str, str],
    ) -> None:
        if request.structured_outputs is None:
            field_names = {"structured_outputs": "response_format", **field_names}
        super().__init__(service, request, prompts, params, field_names)
        reply_id = self.id_prefix + (request.request_id or current_visit().id)
        self.envelope: Envelope = {
            "id": reply_id,
            "created": self.created,
            "model": self.model_name,
        }
        self.logprobs = LogprobWriter(service, request.return_tokens_as_token_ids)
        self.with_token_ids = bool(request.return_token_ids)
        options = request.stream_options or StreamOptions()
        self._with_usage = options.include_usage or service.config.enable_force_include_usage
        self._running_usage = self._with_usage and options.continuous_usage_stats
        extras = self.with_token_ids or self._running_usage
        self.only_text = params.logprobs is None and not extras
        """Between a choice's first chunk and its last, chunks differ only in their text."""
        self._around_text: dict[int, list[str]] = {}

    @abstractmethod
    def text_choice(self, index: int, text: str) -> Mapping[str, Any]:
        """A chunk's choice that has some text and nothing else to report."""

    def chunk(self, *choices: Mapping[str, Any], **more: Any) -> str:
        chunk = {**self.envelope, "object": self.chunk_object, "choices": choices, **more}
        if self._running_usage:
            chunk["usage"] = self.usage()
        return f"data: {to_json(chunk)}\n\n"

    def text_chunk(self, index: int, text: str) -> str:
        """With `only_text`, all but the text is encoded once. See docs/performance.md."""
        if index not in self._around_text:
            sample = self.chunk(self.text_choice(index, _PLACEHOLDER))
            self._around_text[index] = sample.rsplit(to_json(_PLACEHOLDER), 1)
        before, after = self._around_text[index]
        return f"{before}{to_json(text)}{after}"

    def ending(self, delta: Delta) -> Ending:
        ending: Ending = {"stop_reason": delta.stop_reason}
        if self.with_token_ids:
            ending["token_ids"] = delta.token_ids
        return ending

    def closing_events(self) -> str:
        if self._with_usage:
            return self.chunk(usage=self.usage()) + _DONE
        return _DONE

    def error_events(self, error: HttpError) -> str:
        return f"data: {to_json(openai_error(error))}\n\n{_DONE}"

    def usage(self) -> Usage:
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.output_tokens,
            "total_tokens": self.prompt_tokens + self.output_tokens,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
        }
