"""What a case is, and how it can end."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

Status = Literal["passed", "declined", "failed"]


class Mismatch(AssertionError):
    """The subject of a case broke its contract."""


class Declined(Exception):
    """The case does not apply here, for the given reason."""


def require(condition: object, problem: str) -> None:
    if not condition:
        raise Mismatch(problem)


@dataclass(frozen=True)
class Case:
    """One check of one subject. It is pickled to the process that runs it."""

    interface: str
    subject: str
    """The name of the kernel, communicator, format or device under test."""
    label: str
    check: Callable[..., None]
    """Called with a `Bench`, then a kernel's class and spec if there is one, then `options`."""
    spec: Any = None
    options: Mapping[str, Any] = field(default_factory=dict)
    alternatives: Sequence[Sequence[Mapping[str, Any]]] = ()
    """Changes to fields that the case is not about, in groups of which one each may apply.

    The first variant that the kernel accepts is run, so a narrow kernel still meets the case.
    """
    alone: bool = False
    """It needs much of the card's memory, or other processes on it."""
    timed: bool = False
    fallback: bool = False
    """The subject is the core's own, so a pass says nothing for the plugin."""

    @property
    def id(self) -> str:
        return f"{self.interface}/{self.subject}/{self.label}"


@dataclass
class Result:
    id: str
    status: Status
    spec: str = ""
    features: list[str] = field(default_factory=list)
    detail: str = ""
    """The reason for declining, or the error."""
    rerun: str = ""
    seconds: float = 0.0
    margin: float = 0.0
    """The largest error, as a share of its tolerance."""
    timings: dict[str, float] = field(default_factory=dict)


def describe(spec: Any) -> str:
    """A spec as the Python that builds it, without the fields that are at their defaults."""
    if not dataclasses.is_dataclass(spec):
        return repr(spec)
    shown = (
        f"{f.name}={describe(getattr(spec, f.name))}"
        for f in dataclasses.fields(spec)
        if getattr(spec, f.name) != f.default
    )
    return f"{type(spec).__name__}({', '.join(shown)})"
