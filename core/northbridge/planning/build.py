"""Builds the model that a Plan describes for one rank."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch

from northbridge.backend import Communicator
from northbridge.checkpoint.weights import RandomWeights, WeightReader, Weights
from northbridge.errors import NorthbridgeError
from northbridge.models.blueprint import Choice
from northbridge.models.loader import Loader
from northbridge.models.model import Model
from northbridge.planning.plan import Plan
from northbridge.registry import Registry

Watch = Callable[[str, str], AbstractContextManager[Any]]
"""Takes an interface and a kernel's name, and surrounds each call into that kernel."""


def build_model(
    plan: Plan,
    rank: int,
    registry: Registry,
    device: torch.device,
    communicator: Communicator | None,
    *,
    rehearsal: bool = False,
    watch: Watch | None = None,
) -> Model:
    """`communicator` joins the stage's ranks. A rehearsal has one random layer of each kind."""
    hardware, blueprint = plan.ranks[rank].hardware, plan.ranks[rank].blueprint
    classes = {(kernel.interface, kernel.name): kernel for kernel in registry.kernels(plan.device)}

    def kernel(choice: Choice[Any]) -> Any:
        key = choice.interface, choice.kernel
        if key not in classes:
            raise NorthbridgeError(
                f"Rank {rank} lacks the {choice.interface} kernel {choice.kernel!r}.",
                "Install the same plugins on every machine.",
            )
        if watch is None:
            return classes[key](choice.spec, hardware, device)
        with watch(*key):
            return _Watched(classes[key](choice.spec, hardware, device), watch)

    if rehearsal:
        kinds = tuple(replace(kind, indices=kind.indices[:1]) for kind in blueprint.layers)
        blueprint = replace(blueprint, layers=kinds)
    weights: Weights
    if not rehearsal and plan.config.load_format != "dummy":
        weights = WeightReader(plan.source, plan.scheme, plan.dtype)
    else:
        weights = RandomWeights(plan.scheme, plan.dtype, device)
    loader = Loader(weights, device, kernel)
    return Model(blueprint, loader, communicator, context=plan.max_model_len)


class _Watched:
    def __init__(self, kernel: Any, watch: Watch) -> None:
        self._kernel = kernel
        self._watch = watch

    def __getattr__(self, method: str) -> Callable[..., Any]:
        call = getattr(self._kernel, method)

        def watched(*arguments: Any) -> Any:
            with self._watch(self._kernel.interface, self._kernel.name):
                return call(*arguments)

        return watched
