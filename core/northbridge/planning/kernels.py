"""Chooses a kernel for each spec, and a communicator, by asking every candidate in turn."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import Any, TypeVar

from northbridge.backend import (
    AttentionKernel,
    Communicator,
    CommunicatorSpec,
    Hardware,
    Kernel,
    Spec,
    reasons_against,
)
from northbridge.config import EngineConfig
from northbridge.models.blueprint import Choice
from northbridge.planning.problems import Problem, Unplannable, flag
from northbridge.planning.splits import round_up
from northbridge.registry import Registry

SpecT = TypeVar("SpecT", bound=Spec)
Excluded = Mapping[tuple[str, str], str]
"""An interface and a name -> why that kernel or communicator may not be used."""

_UNDECLARED = "does not support "
_PINS = {
    "attention": "attention_backend",
    "linear": "linear_backend",
    "moe": "moe_backend",
    "norm": "ops_backend",
    "rotary": "ops_backend",
    "gated_activation": "ops_backend",
    "communicator": "communicator_backend",
}


class Chooser:
    """A choice that goes against a pin is still made; `problems` then says so."""

    def __init__(
        self, config: EngineConfig, registry: Registry, device: str, excluded: Excluded
    ) -> None:
        self.config = config
        self.problems: list[Problem] = []
        self._candidates: dict[str, list[Any]] = {
            interface: list(registry.kernels(device, interface)) for interface in _PINS
        } | {"communicator": list(registry.communicators(device))}
        self._excluded = {**self._excluded_by_flag(device), **excluded}
        self._pins = self._find_pins(device)
        self._choices: dict[tuple[Spec, Hardware, int], Choice[Any]] = {}

    def choose(self, interface: str, spec: SpecT, hardware: Hardware, tokens: int) -> Choice[SpecT]:
        key = spec, hardware, tokens
        if key not in self._choices:
            self._choices[key] = self._choose(interface, spec, hardware, tokens)
        return self._choices[key]

    def alignment(
        self, interface: str, spec_at: Callable[[int], Spec], width: int, hardware: Hardware
    ) -> int:
        """That of the best kernel which accepts about this width, once it is padded to suit."""
        for kernel, rounding in self._questions(interface, spec_at(width)):
            padded = spec_at(round_up(width, kernel.aligned_to))
            if not self._reasons(kernel, _asked(padded, rounding), hardware):
                return kernel.aligned_to
        return 1

    def communicator(
        self, specs: Sequence[CommunicatorSpec], cards: Sequence[Hardware]
    ) -> tuple[type[Communicator], tuple[tuple[str, str], ...]]:
        """The best that suits every group and card, and those that were passed over."""
        passed_over: dict[str, str] = {}
        for candidate in self._ordered("communicator"):
            pairs = product(dict.fromkeys(specs), dict.fromkeys(cards))
            asked = (self._reasons(candidate, spec, card) for spec, card in pairs)
            if not (reasons := next(filter(None, asked), "")):
                self._check_pin("communicator", passed_over, "these ranks")
                return candidate, tuple(passed_over.items())
            passed_over[candidate.name] = reasons
        raise self._nothing_left("communicator", passed_over)

    def finish(self) -> None:
        """Call after the last choice."""
        pin = self._pins.get("linear")
        linears = [choice for choice in self._choices.values() if choice.interface == "linear"]
        if pin and linears and all(choice.kernel != pin for choice in linears):
            self._check_pin("linear", dict(linears[0].passed_over), "any layer of this model")

    def _choose(self, interface: str, spec: Spec, hardware: Hardware, tokens: int) -> Choice[Any]:
        passed_over: dict[str, str] = {}
        for kernel, rounding in self._questions(interface, spec):
            asked = _asked(spec, rounding)
            if not (reasons := self._reasons(kernel, asked, hardware)):
                try:
                    choice = _describe(kernel, asked, hardware, tokens)
                except Exception as error:
                    reasons = _raised(error)
            if reasons:
                passed_over[kernel.name] = reasons
                continue
            passed_over.pop(kernel.name, None)
            # A linear kernel for one encoding may be pinned, though a head or router has another.
            against_pin = passed_over.get(self._pins.get(interface, ""), "")
            if interface != "linear" or not against_pin.startswith(f"{_UNDECLARED}weights:"):
                self._check_pin(interface, passed_over, "this model")
            return replace(
                choice, passed_over=tuple(passed_over.items()), weight_only=asked != spec
            )
        raise self._nothing_left(interface, passed_over)

    def _questions(self, interface: str, spec: Spec) -> Iterator[tuple[Any, bool]]:
        """Each kernel to ask, and whether to let it round its inputs."""
        ordered = self._ordered(interface)
        pinned = [kernel for kernel in ordered if kernel.name == self._pins.get(interface)]
        for group in (pinned, ordered[len(pinned) :]):
            if getattr(spec, "input_rounding", None):
                yield from ((kernel, True) for kernel in group if kernel.priority > 0)
            yield from ((kernel, False) for kernel in group)

    def _ordered(self, interface: str) -> list[Any]:
        pin = self._pins.get(interface)
        return sorted(self._candidates[interface], key=lambda candidate: candidate.name != pin)

    def _reasons(self, candidate: Any, spec: Any, hardware: Hardware) -> str:
        if reason := self._excluded.get((candidate.interface, candidate.name)):
            return reason
        try:
            if issubclass(candidate, Kernel):
                return _condensed(reasons_against(candidate, spec, hardware))
            missing = [f"needs {name}" for name in sorted(candidate.libraries - hardware.libraries)]
            return ", ".join(missing or candidate.check(spec, hardware))
        except Exception as error:
            return _raised(error)

    def _check_pin(self, interface: str, passed_over: Mapping[str, str], what: str) -> None:
        option, pin = _PINS[interface], self._pins.get(interface, "")
        if pin in passed_over:
            text = f"{flag(option, pin)} cannot run {what} ({interface}): {passed_over[pin]}."
            self.problems.append(Problem(text, {option: None}))

    def _nothing_left(self, interface: str, passed_over: Mapping[str, str]) -> Unplannable:
        reasons = "; ".join(f"{name}: {reason}" for name, reason in passed_over.items())
        fix = {"exclude_backends": ()} if self.config.exclude_backends else {}
        return Unplannable(Problem(f"No {interface} backend is left ({reasons}).", fix))

    def _find_pins(self, device: str) -> dict[str, str]:
        pins: dict[str, str] = {}
        for option in dict.fromkeys(_PINS.values()):
            if (pin := getattr(self.config, option)) in (None, "auto"):
                continue
            offered = [c for i, o in _PINS.items() if o == option for c in self._candidates[i]]
            found = {c.interface: c.name for c in offered if c.name.lower() == pin.lower()}
            if not found:
                known = ", ".join(dict.fromkeys(candidate.name for candidate in offered))
                text = f"{flag(option, pin)} does not exist on {device}, which has: {known}."
                self.problems.append(Problem(text, {option: None}))
            pins |= found
        return pins

    def _excluded_by_flag(self, device: str) -> dict[tuple[str, str], str]:
        """Each entry is a name, or an interface and a name as in "attention:triton"."""
        known = [(i, c.name) for i, candidates in self._candidates.items() for c in candidates]
        excluded: dict[tuple[str, str], str] = {}
        for entry in self.config.exclude_backends:
            meant = [(i, name) for i, name in known if entry in (name, f"{i}:{name}")]
            if not meant:
                names = ", ".join(dict.fromkeys(name for _, name in known))
                text = f"There is no backend {entry!r} to exclude on {device}, which has: {names}."
                self.problems.append(Problem(text, {"exclude_backends": ()}))
            excluded |= dict.fromkeys(meant, "excluded by flag")
        return excluded


def _asked(spec: Any, rounding: bool) -> Any:
    has_rounding = getattr(spec, "input_rounding", None) is not None
    return replace(spec, input_rounding=None) if has_rounding and not rounding else spec


def _condensed(reasons: Sequence[str]) -> str:
    """If a kernel is not for these weights at all, their details do not matter."""
    if not reasons or not all(reason.startswith(_UNDECLARED) for reason in reasons):
        return ", ".join(reasons)
    features = [reason.removeprefix(_UNDECLARED) for reason in reasons]
    return _UNDECLARED + ", ".join([f for f in features if f.startswith("weights:")] or features)


def _raised(error: Exception) -> str:
    return f"raised {type(error).__name__} when asked: {error}"


def _describe(kernel: Any, spec: Spec, hardware: Hardware, tokens: int) -> Choice[Any]:
    if issubclass(kernel, AttentionKernel):
        layouts = kernel.page_layout(spec)
    else:
        layouts = kernel.weight_layout(spec) if hasattr(kernel, "weight_layout") else {}
    return Choice(
        interface=kernel.interface,
        spec=spec,
        kernel=kernel.name,
        passed_over=(),
        weight_only=False,
        tensors=tuple(layouts.values()),
        workspace_bytes=kernel.workspace_bytes(spec, hardware, tokens),
        capturable=kernel.capturable,
        repacks=getattr(kernel, "repacks", False),
        gives_rows=getattr(kernel, "gives_rows", False),
        loads_by_expert=getattr(kernel, "loads_by_expert", False),
    )
