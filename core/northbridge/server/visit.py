"""What is known of the HTTP request that the current task or thread is working on."""

import time
import uuid
from contextvars import ContextVar
from dataclasses import dataclass, field

from northbridge.engine.params import SamplingParams


@dataclass
class Outcome:
    """What the engine did for a request. Times are monotonic, and 0 if it never came to that."""

    params: SamplingParams
    prompt_tokens: int
    output_tokens: int
    queued_at: float
    admitted_at: float
    first_token_at: float


@dataclass
class Visit:
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    started_at: float = field(default_factory=time.monotonic)
    model: str = ""
    """The name of the model, or of its adapter, once the request has been checked."""
    status: int | None = None
    failure: str | None = None
    """Why it was refused, or why its stream broke off."""
    outcome: Outcome | None = None


CURRENT: ContextVar[Visit | None] = ContextVar("visit", default=None)


def current_visit() -> Visit:
    """Outside a request, one that nobody reads."""
    return CURRENT.get() or Visit()
