"""Runs grammars on threads of their own, so that a slow one holds up only its own sequence."""

import logging
import os
import queue
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait

from northbridge.engine.choice import Choice
from northbridge.engine.stream import Delta
from northbridge.errors import EngineError, RequestError

logger = logging.getLogger(__name__)

_QUICK_THREADS = 4
_SLOW_THREADS = max(1, (os.cpu_count() or 1) // 8)
_LEAST_PATIENCE_SECONDS = 0.001
_SHARE_OF_A_STEP = 0.1


class GrammarWork:
    """For the engine's thread.

    A step waits a moment for quick grammars, since a sequence that misses it loses a token's time.
    It never waits for slow ones: they work while other sequences' steps run, on few threads.
    """

    def __init__(self, wake: Callable[[], None]) -> None:
        self._wake = wake
        self._quick = ThreadPoolExecutor(_QUICK_THREADS, "grammar-step")
        self._slow = ThreadPoolExecutor(_SLOW_THREADS, "slow-grammar-step")
        self._awaited: list[Future[None]] = []
        self._started = 0
        self._patience = _LEAST_PATIENCE_SECONDS
        self._done: queue.SimpleQueue[tuple[Choice, Delta]] = queue.SimpleQueue()

    @property
    def has_results(self) -> bool:
        return not self._done.empty()

    def start(self, choice: Choice, delta: Delta, step_seconds: float) -> None:
        """Finishes the delta of a sequence's latest token, and finds its next mask."""
        self._patience = max(_LEAST_PATIENCE_SECONDS, _SHARE_OF_A_STEP * step_seconds)
        sequence = choice.sequence
        assert choice.constraint
        self._started += 1
        sequence.awaits_mask = True
        sequence.slow_grammar = choice.constraint.recent_seconds > self._patience
        threads = self._slow if sequence.slow_grammar else self._quick
        future = threads.submit(self._run, choice, delta)
        if not sequence.slow_grammar:
            self._awaited.append(future)

    def results(self, *, wait_for_all: bool) -> Iterator[tuple[Choice, Delta]]:
        if self._awaited:
            wait(self._awaited, self._patience * (len(self._awaited) + 1))
            self._awaited = []
        while self._started and (wait_for_all or self.has_results):
            choice, delta = self._done.get()
            self._started -= 1
            choice.sequence.awaits_mask = False
            yield choice, delta

    def close(self) -> None:
        for threads in (self._quick, self._slow):
            threads.shutdown(wait=False, cancel_futures=True)

    def _run(self, choice: Choice, delta: Delta) -> None:
        finish_or_fail(choice, delta)
        self._done.put((choice, delta))
        self._wake()


def finish_or_fail(choice: Choice, delta: Delta) -> None:
    try:
        choice.finish(delta)
    except RequestError as error:
        delta.fail(error)
    except BaseException as error:  # A panic in llguidance is no Exception.
        logger.error("A grammar met a bug.", exc_info=error)
        delta.fail(EngineError("The grammar met a bug; the log has the details."))
