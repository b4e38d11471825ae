"""The start-up hooks. A plugin is a module that sets `API_VERSION` and implements any of them."""

from collections.abc import Iterable
from typing import Any

import pluggy

from northbridge.backend.communicator import Communicator
from northbridge.backend.device import Device
from northbridge.backend.drafters import Drafter
from northbridge.backend.families import ModelFamily
from northbridge.backend.formats import QuantFormat
from northbridge.backend.kernels import Kernel
from northbridge.backend.notations import ReasoningNotation, ToolNotation

API_VERSION = 1

hookimpl = pluggy.HookimplMarker("northbridge")
hookspec = pluggy.HookspecMarker("northbridge")


@hookspec
def register_devices() -> Iterable[Device]:
    return ()


@hookspec
def register_kernels() -> Iterable[type[Kernel[Any]]]:
    return ()


@hookspec
def register_communicators() -> Iterable[type[Communicator]]:
    return ()


@hookspec
def register_formats() -> Iterable[type[QuantFormat]]:
    return ()


@hookspec
def register_families() -> Iterable[ModelFamily | type[Any]]:
    """Subclasses of `northbridge.modeling.Family`, or descriptions in shorthand."""
    return ()


@hookspec
def register_drafters() -> Iterable[type[Drafter]]:
    return ()


@hookspec
def register_notations() -> Iterable[ToolNotation | ReasoningNotation]:
    return ()
