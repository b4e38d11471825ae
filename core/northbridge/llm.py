"""The engine for scripts and notebooks, shaped like vLLM's `LLM`."""

import atexit
import itertools
import logging
import weakref
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple, Self

from northbridge.chat import offline
from northbridge.chat.conversation import Conversation
from northbridge.chat.media.fetching import fetch
from northbridge.chat.media.parts import ImagePart
from northbridge.chat.media.reading import read_prompt
from northbridge.chat.model import ChatModel
from northbridge.chat.notations import unknown_parsers
from northbridge.chat.prompt import WrittenPrompt
from northbridge.chat.template import ChatTemplate
from northbridge.config import EngineConfig
from northbridge.config.arguments import refuses_by_name
from northbridge.engine.adapters import Adapter, LoRARequest
from northbridge.engine.engine import Engine
from northbridge.engine.params import SamplingParams
from northbridge.engine.progress import gather
from northbridge.engine.prompt import Prompt as EnginePrompt
from northbridge.engine.request import Request, make_request
from northbridge.engine.results import RequestOutput, request_output
from northbridge.errors import EngineError, Refusal, RequestError, naming_prompt
from northbridge.pooled import PoolingMethods, one_for_each

Prompt = str | Sequence[int] | Mapping[str, Any]
Messages = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None
Priority = int | Sequence[int] | None
LoRARequests = LoRARequest | Sequence[LoRARequest | None] | None

_PARSER_SETTINGS = ("tool_call_parser", "reasoning_parser")


class _Input(NamedTuple):
    text: str | None
    prompt: EnginePrompt | Sequence[int]
    cache_salt: str | None = None


class LLM(PoolingMethods):
    """A loaded model. Its keyword arguments are the engine's flags of `northbridge serve`."""

    def __init__(self, model: str, **settings: Any) -> None:
        _show_progress_messages()
        self._parsers = {name: settings.pop(name, None) or None for name in _PARSER_SETTINGS}
        if problems := unknown_parsers(**self._parsers):
            raise Refusal(problems)
        self.engine = Engine(EngineConfig.from_kwargs(model=model, **settings))
        self._last_chat: tuple[object, ChatModel] | None = None
        self._request_ids = itertools.count()
        self._close = weakref.finalize(self, self.engine.close)
        # Ahead of Ray's own exit, whose end of the workers would look like a crash.
        atexit.register(self._close)

    @refuses_by_name
    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: LoRARequests = None,
        priority: Priority = None,
    ) -> list[RequestOutput]:
        """Completes each prompt: a text, a list of token ids, a TextPrompt or a TokensPrompt."""
        self.engine.require_generator()
        many: Any = [prompts] if isinstance(prompts, str | Mapping) else list(prompts)
        if many and isinstance(many[0], Integral):
            many = [many]
        inputs = []
        for index, prompt in enumerate(many):
            with naming_prompt(index, len(many)):
                inputs.append(self._input(prompt))
        return self._run(inputs, sampling_params, use_tqdm, priority, lora_request)

    @refuses_by_name
    def chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: LoRARequests = None,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: list[dict[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] = "auto",
        chat_template_kwargs: Mapping[str, Any] | None = None,
        priority: Priority = None,
    ) -> list[RequestOutput]:
        """Answers one conversation, or each of a list of them."""
        self.engine.require_generator()
        self.engine.require_tokenizer("messages")
        chat_model = self._chat_model(chat_template, chat_template_kwargs)
        if not isinstance(messages, list | tuple) or not messages:
            raise RequestError("messages must be a list of one or more messages.", "messages")
        histories: Any = messages if isinstance(messages[0], list | tuple) else [messages]
        functions = [
            offline.tool(tool, f"tools[{index}]") for index, tool in enumerate(tools or ())
        ]
        inputs, forms = [], []
        for index, history in enumerate(histories):
            conversation = Conversation(
                messages=history,
                tools=functions,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
            )
            offline.choose_tools(conversation, tool_choice)
            with naming_prompt(index, len(histories)):
                written = chat_model.write(conversation)
                inputs.append(self._chat_input(written))
            forms.append((conversation, written.text))
        given = self._params_for_each(sampling_params, len(inputs))
        answers = [
            offline.Answer(chat_model, conversation, text, params)
            for (conversation, text), params in zip(forms, given, strict=True)
        ]
        each = [answer.params for answer in answers]
        results = self._run(inputs, each, use_tqdm, priority, lora_request)
        for answer, result in zip(answers, results, strict=True):
            for output in result.outputs:
                answer.read(output)
        return results

    def get_tokenizer(self) -> Any:
        return self.engine.require_tokenizer().hf

    def get_default_sampling_params(self) -> SamplingParams:
        return SamplingParams(**self.engine.default_sampling)

    def reset_prefix_cache(self) -> bool:
        self.engine.reset_prefix_cache()
        return True

    def close(self) -> None:
        """Ends the workers, as dropping the last reference or leaving Python also does."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _chat_model(self, template: str | None, variables: Mapping[str, Any] | None) -> ChatModel:
        """Making one tries its template many times, so the last is kept while nothing changes."""
        tokenizer = self.get_tokenizer()
        template = template or self.engine.config.chat_template
        settings = (ChatTemplate(tokenizer, template).texts, repr(variables))
        last = self._last_chat
        if last is None or last[0] != settings:
            model = ChatModel(
                tokenizer,
                template,
                default_variables=variables,
                keeps_unknown_notation=True,
                images=self.engine.images,
                **self._parsers,
            )
            last = self._last_chat = (settings, model)
        return last[1]

    def _chat_input(self, written: WrittenPrompt) -> _Input:
        text, images = written.text, written.images
        if images:
            return _Input(
                text, self._read_images(text, images, "messages", add_special_tokens=False)
            )
        return _Input(text, self.engine.require_tokenizer().encode(text, add_special_tokens=False))

    def _input(self, prompt: Any) -> _Input:
        salt, images = None, []
        if isinstance(prompt, Mapping):
            extra = prompt.keys() - {"prompt", "prompt_token_ids", "multi_modal_data", "cache_salt"}
            if extra:
                raise RequestError(f"A prompt with {min(extra)} is not supported.", "prompt")
            salt = prompt.get("cache_salt")
            images = _images_of(prompt.get("multi_modal_data"))
            prompt = prompt.get("prompt_token_ids", prompt.get("prompt"))
        if images:
            self.engine.images.check_count(len(images), "multi_modal_data")
            if not isinstance(prompt, str):
                raise RequestError("A prompt with images must be a text, not token ids.", "prompt")
            read = self._read_images(prompt, images, "prompt", add_special_tokens=True)
            return _Input(prompt, read, salt)
        if isinstance(prompt, str):
            return _Input(prompt, self.engine.require_tokenizer().encode(prompt), salt)
        if hasattr(prompt, "tolist"):
            prompt = prompt.tolist()
        if not isinstance(prompt, Sequence):
            raise RequestError("A prompt must be a text or a list of token ids.", "prompt")
        return _Input(None, prompt, salt)

    def _read_images(
        self, text: str, images: Sequence[ImagePart], field: str, *, add_special_tokens: bool
    ) -> EnginePrompt:
        fetched = fetch(images, self.engine.config.allowed_media_domains)
        return read_prompt(
            self.engine.images,
            text,
            images,
            fetched,
            add_special_tokens=add_special_tokens,
            field=field,
        )

    def _run(
        self,
        inputs: list[_Input],
        params: Params,
        use_tqdm: bool,
        priority: Priority,
        lora_request: LoRARequests,
    ) -> list[RequestOutput]:
        adapters = self._adapter_for_each(lora_request, len(inputs))
        requests = self._prepare(inputs, params, priority, adapters)
        total = sum(request.rules.params.n for request in requests)
        # Leaving the stream, by Ctrl-C too, aborts what is unfinished.
        with self.engine.start(requests) as stream:
            merged = gather(stream, total, use_tqdm)
        # A request that failed on its own is returned as such, so as not to lose the others.
        if self.engine.fatal or not self._close.alive:
            raise EngineError(self.engine.fatal or "The engine has shut down.")
        deltas = (merged[index] for index in range(total))
        outputs = []
        for given, request in zip(inputs, requests, strict=True):
            request_id = str(next(self._request_ids))
            prompt_ids = request.prompt.tolist()
            choices = list(itertools.islice(deltas, request.rules.params.n))
            outputs.append(
                request_output(request_id, given.text, prompt_ids, choices, self.engine.tokenizer)
            )
        return outputs

    def _params_for_each(self, params: Params, count: int) -> Sequence[SamplingParams]:
        if params is None:
            params = self.get_default_sampling_params()
        each = params if isinstance(params, Sequence) else [params] * count
        if len(each) != count or not all(isinstance(p, SamplingParams) for p in each):
            cause = f"Give one SamplingParams, or one for each of the {count} prompts."
            raise RequestError(cause, "sampling_params")
        return each

    def _adapter_for_each(self, asked: LoRARequests, count: int) -> list[Adapter | None]:
        each = one_for_each(asked, count, "lora_request")
        return [self.engine.adapters.for_request(request) for request in each]

    def _prepare(
        self,
        inputs: list[_Input],
        params: Params,
        priority: Priority,
        adapters: list[Adapter | None],
    ) -> list[Request]:
        each = self._params_for_each(params, len(inputs))
        priorities = one_for_each(0 if priority is None else priority, len(inputs), "priority")

        requests = []
        rules = self.engine.sampling_rules(params) if isinstance(params, SamplingParams) else None
        for index, given in enumerate(inputs):
            with naming_prompt(index, len(inputs)):
                # Neighbours with the same settings compile their grammar once.
                if rules is None or (index and each[index] != each[index - 1]):
                    rules = self.engine.sampling_rules(each[index])
                plan, salt = self.engine.plan, given.cache_salt
                requests.append(
                    make_request(
                        given.prompt, rules, plan, salt, priorities[index], adapters[index]
                    )
                )
        return requests


def _images_of(media: Any) -> list[ImagePart]:
    """Reads a prompt's `multi_modal_data`."""
    field = "multi_modal_data"
    if media is None:
        return []
    if not isinstance(media, Mapping):
        raise RequestError(f'{field} must be a dict, as in {{"image": image}}.', field)
    for kind in media:
        if kind != "image":
            raise RequestError(f"{field} has {kind!r}, but only images are supported.", field)
    given = media.get("image")
    if given is None:
        return []
    if not isinstance(given, list | tuple):
        return [ImagePart(given, f"{field}.image")]
    return [ImagePart(image, f"{field}.image[{index}]") for index, image in enumerate(given)]


def _show_progress_messages() -> None:
    """Prints the plan and notices, unless the program has set up logging itself."""
    logger = logging.getLogger("northbridge")
    if not logger.hasHandlers():
        logger.addHandler(logging.StreamHandler())
        logger.setLevel(logger.level or logging.INFO)
