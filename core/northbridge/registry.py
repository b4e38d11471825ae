"""Finds the installed plugins and what they register. A broken one is reported and skipped."""

import difflib
import functools
import importlib
import os
import traceback
from collections.abc import Iterable
from dataclasses import dataclass, field
from importlib.metadata import entry_points
from typing import Any, TypeVar

import pluggy

from northbridge.backend import (
    API_VERSION,
    Communicator,
    Device,
    Drafter,
    Kernel,
    ModelFamily,
    QuantFormat,
    ReasoningNotation,
    ToolNotation,
    hooks,
)
from northbridge.modeling import Family
from northbridge.modeling.shorthand import as_family

EXTRA_PLUGINS_VARIABLE = "NORTHBRIDGE_PLUGINS"

Candidate = TypeVar("Candidate", type[Kernel[Any]], type[Communicator])


@dataclass
class Plugin:
    name: str
    module: str
    problem: str = ""
    """Why it was skipped, with the remedy."""
    devices: list[Device] = field(default_factory=list)
    kernels: list[type[Kernel[Any]]] = field(default_factory=list)
    communicators: list[type[Communicator]] = field(default_factory=list)
    formats: list[type[QuantFormat]] = field(default_factory=list)
    families: list[type[Family]] = field(default_factory=list)
    drafters: list[type[Drafter]] = field(default_factory=list)
    notations: list[ToolNotation | ReasoningNotation] = field(default_factory=list)


class Registry:
    def __init__(self, modules: Iterable[tuple[str, str]]) -> None:
        """Loads plugins, given as pairs of a name and a module to import."""
        self.plugins: list[Plugin] = []
        claimed: dict[str, str] = {}
        for name, module in modules:
            try:
                plugin = _load(name, module)
                _claim_names(plugin, claimed)
            except (Exception, SystemExit) as error:
                problem = f"{_describe(error, module)}. Upgrade or uninstall {module}."
                plugin = Plugin(name, module, problem)
            self.plugins.append(plugin)
        self.devices = {device.name: device for p in self.plugins for device in p.devices}
        self.formats = [format for p in self.plugins for format in p.formats]
        built_in_last = sorted(self.plugins, key=lambda p: p.module.startswith("northbridge."))
        self.families = [family for p in built_in_last for family in p.families]
        """A plugin's come first, so that it stays in use when its family is later built in."""
        self.drafters = {drafter.method: drafter for p in self.plugins for drafter in p.drafters}
        self.notations = [notation for p in self.plugins for notation in p.notations]
        self.references = {k.interface: k for k in self.kernels("*") if k.name == "reference"}
        """By interface."""

    @property
    def problems(self) -> list[str]:
        return [f"Plugin {p.name} was skipped. {p.problem}" for p in self.plugins if p.problem]

    @property
    def notices(self) -> list[str]:
        """For kernels and communicators that name a device which does not exist."""
        notices = []
        for plugin in self.plugins:
            candidates: list[Any] = [*plugin.kernels, *plugin.communicators]
            named = {device for candidate in candidates for device in candidate.devices}
            for device in sorted(named - {"*", *self.devices}):
                notice = f"Plugin {plugin.name} is for a device {device!r}, which is not installed."
                if close := difflib.get_close_matches(device.lower(), self.devices, n=1):
                    notice += f" Does it mean {close[0]!r}?"
                notices.append(notice)
        return notices

    def kernels(self, device: str, interface: str | None = None) -> list[type[Kernel[Any]]]:
        """The device's kernels, best first."""
        everything = (kernel for plugin in self.plugins for kernel in plugin.kernels)
        return _ranked((k for k in everything if interface in (None, k.interface)), device)

    def communicators(self, device: str) -> list[type[Communicator]]:
        return _ranked((c for plugin in self.plugins for c in plugin.communicators), device)


@functools.cache
def installed() -> Registry:
    """The `northbridge` entry points, then the modules that NORTHBRIDGE_PLUGINS lists."""
    points = sorted({(point.name, point.value) for point in entry_points(group="northbridge")})
    # Ours come first, so that a stranger's plugin cannot displace one by taking its names.
    points.sort(key=lambda point: not point[1].startswith("northbridge."))
    extra = os.environ.get(EXTRA_PLUGINS_VARIABLE, "").replace(",", " ").split()
    return Registry([*points, *((module, module) for module in extra)])


def _describe(error: BaseException, module: str) -> str:
    """With the last line that ran in the plugin's own package, if there is one."""
    package, place = module.partition(".")[0], ""
    for frame, line in traceback.walk_tb(error.__traceback__):
        name = frame.f_globals.get("__name__", "")
        if name.partition(".")[0] == package:
            place = f", at {frame.f_code.co_filename}:{line}"
    return f"{type(error).__name__}: {error}{place}"


def _ranked(candidates: Iterable[Candidate], device: str) -> list[Candidate]:
    usable = [c for c in candidates if device in c.devices or "*" in c.devices]
    return sorted(usable, key=lambda candidate: -candidate.priority)


def _load(name: str, module_name: str) -> Plugin:
    module = importlib.import_module(module_name)
    version = getattr(module, "API_VERSION", None)
    if version != API_VERSION:
        raise ImportError(f"its API_VERSION is {version}, and this Northbridge has {API_VERSION}")
    # A manager of its own keeps one plugin's failure from cutting short the calls to others.
    manager = pluggy.PluginManager("northbridge")
    manager.add_hookspecs(hooks)
    manager.register(module, name)
    manager.check_pending()

    def registered(kind: str) -> list[Any]:
        results = getattr(manager.hook, f"register_{kind}")()
        return [item for result in results for item in result]

    devices = registered("devices")
    for device in devices:
        if not isinstance(device, Device):
            raise TypeError(f"register_devices must give instances of Device: {device!r}")
    families = [as_family(f) if isinstance(f, ModelFamily) else f for f in registered("families")]
    notations = registered("notations")
    for notation in notations:
        if not isinstance(notation, ToolNotation | ReasoningNotation):
            kinds = "ToolNotation or ReasoningNotation"
            raise TypeError(f"register_notations must give instances of {kinds}: {notation!r}")
    return Plugin(
        name,
        module_name,
        notations=notations,
        devices=devices,
        kernels=_subclasses("kernels", registered("kernels"), Kernel),
        communicators=_subclasses("communicators", registered("communicators"), Communicator),
        formats=_subclasses("formats", registered("formats"), QuantFormat),
        drafters=_subclasses("drafters", registered("drafters"), Drafter),
        families=_subclasses("families", families, Family),
    )


def _subclasses(kind: str, items: list[Any], base: type) -> list[Any]:
    for item in items:
        if not (isinstance(item, type) and issubclass(item, base)):
            raise TypeError(f"register_{kind} must give subclasses of {base.__name__}: {item!r}")
    return items


def _claim_names(plugin: Plugin, claimed: dict[str, str]) -> None:
    """Workers find kernels by name, so a name may mean only one thing."""
    names = [f"the device {device.name!r}" for device in plugin.devices]
    candidates: list[Any] = [*plugin.kernels, *plugin.communicators]
    for candidate in candidates:
        names += [f"{candidate.interface} {candidate.name!r} on {d}" for d in candidate.devices]
    names += [f"the drafter {drafter.method!r}" for drafter in plugin.drafters]
    for notation in plugin.notations:
        names += [f"the {type(notation).__name__} {name!r}" for name in notation.names]
    for name in names:
        if name in claimed or names.count(name) > 1:
            raise ValueError(f"{name} is already registered by {claimed.get(name, plugin.name)}")
    claimed.update(dict.fromkeys(names, plugin.name))
