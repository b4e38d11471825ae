"""The one door through which every Triton program is launched."""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any

Launcher = Callable[[Any, tuple[int, ...], dict[str, Any]], object]


def _on_the_card(program: Any, grid: tuple[int, ...], arguments: dict[str, Any]) -> None:
    program[grid](**arguments)


_launchers: list[Launcher] = [_on_the_card]


@functools.cache
def _program(path: str) -> Any:
    module, _, name = path.rpartition(".")
    package = "" if "." in module else "northbridge_triton.programs."
    return getattr(importlib.import_module(package + module), name)


def launch(path: str, grid: tuple[int, ...], /, **arguments: Any) -> None:
    """Runs a program, which is named as text so that registering imports no Triton.

    The path is "module.program" for one of this library's, and in full for a plugin's own.
    """
    _launchers[-1](_program(path), grid, arguments)


@contextlib.contextmanager
def launching_with(launcher: Launcher) -> Iterator[None]:
    """Diverts launches for a while."""
    _launchers.append(launcher)
    try:
        yield
    finally:
        _launchers.pop()


def always_launch_with(launcher: Launcher) -> None:
    _launchers[0] = launcher


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()
