"""The engine as its users see it: requests go in from any thread, and streams come out."""

import asyncio
import os
import random
import threading
from collections import abc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Self

from northbridge import registry
from northbridge.config import EngineConfig
from northbridge.engine.adapters import Adapter, Adapters
from northbridge.engine.bad_words import BadWords
from northbridge.engine.choice import Choice
from northbridge.engine.defaults import Defaults, read_defaults
from northbridge.engine.images import Images, make_reader
from northbridge.engine.params import SamplingParams
from northbridge.engine.prompt import Prompt
from northbridge.engine.replicas import Replicas
from northbridge.engine.request import Request, SamplingRules, make_request
from northbridge.engine.sequence import Sequence
from northbridge.engine.stats import Stats, combined
from northbridge.engine.stream import Stream
from northbridge.engine.text.loading import load_tokenizer
from northbridge.engine.text.tokenizer import Tokenizer
from northbridge.errors import ContextOverflow, EngineError, QueueFull, RequestError, naming_prompt
from northbridge.execution.sampling.batch import Ranges
from northbridge.modeling import ImageReader
from northbridge.planning.plan import Plan
from northbridge.workers.executor import Executor, RankMemory

if TYPE_CHECKING:
    from northbridge.engine.text.constraint import Constraint
    from northbridge.engine.text.grammar import GrammarCompiler

__all__ = ["Engine", "QueueFull", "ReplicaReport"]

Prompts = abc.Sequence[Prompt | abc.Sequence[int]]

_QUICK_TOKENS = 4096
"""A request with up to so many token ids is checked on the event loop."""
_COMPILER_THREADS = 4

_loading_tokenizer = threading.Lock()
"""transformers imports its parts on first use, and two threads that do so at once can fail."""


@dataclass(frozen=True)
class ReplicaReport:
    plan: Plan
    stats: Stats
    serving: bool
    memory: list[RankMemory]


class Engine:
    def __init__(
        self,
        config: EngineConfig,
        meanwhile: abc.Callable[[], object] = lambda: None,
        on_phase: abc.Callable[[str], object] = lambda phase: None,
    ) -> None:
        """Plans, starts the workers and loads the model, or raises NorthbridgeError.

        `meanwhile` is slow work of the caller's own, done while the workers start. `on_phase` is
        told of planning, rehearsing, downloading and loading as each begins.
        """
        from northbridge.workers.startup import start_replicas

        tokenizer: Tokenizer | None = None
        defaults: Defaults | None = None
        reader: ImageReader | None = None

        def load_front(plan: Plan) -> None:
            nonlocal tokenizer, defaults, reader
            with _loading_tokenizer:
                tokenizer = load_tokenizer(plan.source, config)
                reader = make_reader(plan, tokenizer)
            defaults = read_defaults(plan.source, config)
            meanwhile()

        executors = start_replicas(config, registry.installed(), load_front, on_phase)
        assert defaults is not None
        try:
            self._attach(executors, tokenizer, defaults, reader)
        except BaseException:
            for executor in executors:
                executor.close()
            raise

    @classmethod
    def on(
        cls, executors: abc.Sequence[Executor], tokenizer: Tokenizer | None, defaults: Defaults
    ) -> Self:
        """An engine on replicas whose workers are ready already."""
        engine = cls.__new__(cls)
        engine._attach(executors, tokenizer, defaults, make_reader(executors[0].plan, tokenizer))
        return engine

    def _attach(
        self,
        executors: abc.Sequence[Executor],
        tokenizer: Tokenizer | None,
        defaults: Defaults,
        reader: ImageReader | None,
    ) -> None:
        self._owner = os.getpid()
        # A request must fit wherever it goes, and replicas' cards may differ.
        self._executor = min(executors, key=lambda executor: executor.plan.max_model_len)
        self.config = self.plan.config
        self.seats = sum(executor.plan.max_num_seqs for executor in executors)
        """How many sequences can run at once."""
        self.tokenizer = tokenizer
        self.adapters = Adapters(self.plan)
        self.images = Images(self.plan, tokenizer, reader)
        for executor in executors:
            if executor.plan.images is None:  # A request may go to any replica.
                self.images = Images(executor.plan, tokenizer)
        self.default_sampling = defaults.sampling
        """Keyword arguments for SamplingParams, from the model's generation_config.json."""
        vocab_size = self.plan.vocab_size
        end_tokens = set(defaults.end_tokens)
        if tokenizer and tokenizer.hf.eos_token_id is not None:
            end_tokens.add(tokenizer.hf.eos_token_id)
        self.end_tokens = frozenset(token for token in end_tokens if 0 <= token < vocab_size)
        self._barred: Ranges = ()
        if tokenizer:
            self._barred = tokenizer.lacking(vocab_size, self.end_tokens)
        self._compilers = ThreadPoolExecutor(_COMPILER_THREADS, "grammar")
        self._seeds = random.Random(self.config.seed)
        self._replicas = Replicas(executors, self._barred)

    @property
    def plan(self) -> Plan:
        """The one in force: a restart may replace the communicator."""
        return self._executor.plan

    @property
    def failure(self) -> str | None:
        """Why no replica can run a step just now. Requests are still taken, and wait."""
        return self._replicas.failure

    @property
    def fatal(self) -> str | None:
        """Why no step will ever run again."""
        return self._replicas.fatal

    def stats(self) -> Stats:
        """Of all replicas together."""
        return combined([loop.snapshot() for loop in self._replicas.loops])

    def report(self) -> list[ReplicaReport]:
        """On each replica. It may wait for other machines to answer."""
        reports = []
        for loop in self._replicas.loops:
            plan, memory = loop.executor.plan, loop.executor.memory()
            reports.append(ReplicaReport(plan, loop.snapshot(), not loop.failure, memory))
        return reports

    def reset_prefix_cache(self) -> None:
        """Later requests find nothing that was cached before. Running ones are not disturbed."""
        self._refuse_if_forked()
        self._replicas.forget_prefixes()

    def require_tokenizer(self, field: str = "prompt") -> Tokenizer:
        if self.tokenizer is None:
            cause = f"{field} needs a tokenizer, and this model has none."
            raise RequestError(f"{cause} Use token ids, or pass --tokenizer.", field)
        return self.tokenizer

    def require_generator(self) -> None:
        if pooling := self.plan.pooling:
            gives = "embeddings: use /v1/embeddings or LLM.embed"
            if pooling.task == "score":
                gives = "scores: use /v1/rerank, /score or LLM.score"
            raise RequestError(f"This model generates no text. It gives {gives}.", "model")

    def sampling_rules(self, params: SamplingParams) -> SamplingRules:
        """Checks the settings and compiles their grammar, in the caller's thread."""
        self._refuse_if_forked()
        self.require_generator()
        params = replace(params)  # Checks it again, and keeps later changes out.
        if params.stop_strings:
            self.require_tokenizer("stop")
        self._check_allowed(params.allowed_token_ids)
        grammar, closing = self._constraint(params), self._reasoning_closing(params)
        bad_words = None
        if params.bad_words:
            tokenizer = self.require_tokenizer("bad_words")
            bad_words = BadWords(params.bad_words, tokenizer, self.plan.vocab_size)
        return SamplingRules(params, self.plan, self.end_tokens, grammar, bad_words, closing)

    def prepare(
        self,
        prompts: Prompts,
        params: SamplingParams,
        *,
        cache_salt: str | None = None,
        priority: int = 0,
        adapter: Adapter | None = None,
    ) -> list[Request]:
        """Checks prompts for one `start`. The context must have room for `max_tokens`."""
        return self._requests(prompts, self.sampling_rules(params), cache_salt, priority, adapter)

    def prepare_pooling(
        self,
        prompts: Prompts,
        *,
        cache_salt: str | None = None,
        priority: int = 0,
        adapter: Adapter | None = None,
    ) -> list[Request]:
        """The same for a model that pools. Each prompt gets one delta, which has `pooled`."""
        params = SamplingParams(max_tokens=0, temperature=0, detokenize=False)
        rules = SamplingRules(params, self.plan, frozenset(), None)
        return self._requests(prompts, rules, cache_salt, priority, adapter)

    def _requests(
        self,
        prompts: Prompts,
        rules: SamplingRules,
        cache_salt: str | None,
        priority: int,
        adapter: Adapter | None,
    ) -> list[Request]:
        params, requests = rules.params, []
        for index, prompt in enumerate(prompts):
            with naming_prompt(index, len(prompts)):
                request = make_request(prompt, rules, self.plan, cache_salt, priority, adapter)
                if request.max_tokens < (params.max_tokens or 0):
                    limit, length = self.plan.max_model_len, len(request.prompt)
                    raise ContextOverflow(limit, length, params.max_tokens, field="max_tokens")
            requests.append(request)
        return requests

    def start(self, requests: abc.Sequence[Request], *, max_waiting: int | None = None) -> Stream:
        """Queues all of them or none. Raises QueueFull, or EngineError if the engine has ended."""
        self._refuse_if_forked()
        stream = Stream(sum(request.rules.params.n for request in requests), self._abort)
        choices: list[Choice] = []
        for request in requests:
            params = request.rules.params
            seed = self._seeds.getrandbits(64) if params.seed is None else int(params.seed)
            for offset in range(params.n):
                sequence = Sequence(request, (seed + offset) % 2**64, call=stream)
                choices.append(Choice(sequence, stream, len(choices), self.tokenizer))
        self._replicas.add(choices, max_waiting)
        return stream

    async def submit(
        self,
        prompts: Prompts,
        params: SamplingParams,
        *,
        max_waiting: int | None = None,
        cache_salt: str | None = None,
        priority: int = 0,
        adapter: Adapter | None = None,
    ) -> Stream:
        """`prepare`, in a thread if it may be slow, then `start`."""
        self._refuse_if_forked()
        prepare = partial(
            self.prepare, prompts, params, cache_salt=cache_salt, priority=priority, adapter=adapter
        )
        lists = (*prompts, params.logit_bias, params.allowed_token_ids, params.stop_token_ids)
        if params.has_grammar:
            # Threads of their own, so that slow grammars hold up only other grammars.
            requests = await asyncio.get_running_loop().run_in_executor(self._compilers, prepare)
        elif params.bad_words or sum(len(ids) for ids in lists if ids is not None) > _QUICK_TOKENS:
            requests = await asyncio.to_thread(prepare)
        else:
            requests = prepare()
        return self.start(requests, max_waiting=max_waiting)

    def close(self) -> None:
        """Fails whatever is unfinished, and ends the workers. A forked copy leaves them alone."""
        if os.getpid() == self._owner:
            self._replicas.close()

    def _abort(self, stream: Stream) -> None:
        if os.getpid() == self._owner:
            self._replicas.abort(stream)

    def _refuse_if_forked(self) -> None:
        """A fork copies neither the engine's threads nor its workers."""
        if os.getpid() != self._owner:
            raise EngineError(
                f"This model belongs to process {self._owner}, and cannot be used after a fork.",
                "Use it from that process, where threads may share it, or make a new LLM here.",
            )

    def _check_allowed(self, allowed: abc.Sequence[int] | None) -> None:
        def is_barred(token: int) -> bool:
            return any(start <= token < end for start, end in self._barred)

        if allowed and all(map(is_barred, allowed)):
            cause = "allowed_token_ids has only ids that the tokenizer lacks."
            raise RequestError(cause, "allowed_token_ids")

    @cached_property
    def _grammars(self) -> "GrammarCompiler":
        """Only structured output needs llguidance and jsonschema."""
        from northbridge.engine.text.grammar import GrammarCompiler

        return GrammarCompiler(self.require_tokenizer(), self.plan.vocab_size, self.end_tokens)

    def _constraint(self, params: SamplingParams) -> "Constraint | None":
        if not params.has_grammar:
            return None
        from northbridge.engine.text.constraint import Constraint

        tokenizer = self.require_tokenizer("structured_outputs")
        return Constraint(self._grammars.compile(params), params, tokenizer, self.plan.vocab_size)

    def _reasoning_closing(self, params: SamplingParams) -> list[int]:
        """The tokens that end reasoning at its budget; none if there is no such limit to keep."""
        if params.thinking_token_budget is None:
            return []
        if params.answer_rules is None or not params.detokenize:
            cause = "thinking_token_budget works only in chat, and with detokenize=True."
            raise RequestError(cause, "thinking_token_budget")
        marks = params.answer_rules.reasoning
        return self.require_tokenizer().encode_mark(marks.closing) if marks else []
