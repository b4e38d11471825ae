"""The way in: from a configuration to replicas whose workers are ready for batches."""

import logging
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait

from northbridge.backend import HostDevice
from northbridge.config import EngineConfig
from northbridge.planning.plan import Plan
from northbridge.planning.summary import summarize
from northbridge.registry import Registry
from northbridge.workers.bringup import Bringup, Survey
from northbridge.workers.executor import WorkerFailure
from northbridge.workers.group import Fault
from northbridge.workers.launcher import Launcher, LocalLauncher
from northbridge.workers.ray import cluster
from northbridge.workers.ray.launcher import RayLauncher
from northbridge.workers.ray.placement import Placement
from northbridge.workers.supervisor import Supervisor

logger = logging.getLogger(__name__)

_SIGNAL_SECONDS = 0.25


def start_replicas(
    config: EngineConfig,
    registry: Registry,
    meanwhile: Callable[[Plan], None],
    on_phase: Callable[[str], object],
) -> list[Supervisor]:
    """Raises Refusal or another NorthbridgeError, and then leaves no process behind.

    `meanwhile` is called once, before the download, while the workers are starting. Replicas go
    through each phase together, so that all measure their memory before any loads.
    """
    bringups = []
    for replica, launcher in enumerate(_launchers(config, registry)):
        bringups.append(Bringup(config, registry, launcher, replica))
    first = bringups[0]
    needs_weights = config.load_format != "dummy"
    try:
        on_phase("planning")
        survey = _survey(config, bringups)
        first.make_plan(survey)
        _together(bringups[1:], lambda bringup: bringup.make_plan(survey, first.plan.source))
        _show_plans(bringups)
        sources = [plan.source for plan in first.plan.with_draft] if needs_weights else []
        for source in sources:
            source.check_download()

        on_phase("rehearsing")
        for bringup in bringups:
            bringup.launch()
        meanwhile(first.plan)
        _together(bringups, Bringup.rehearse)
        _together(bringups, Bringup.settle)

        if needs_weights:
            on_phase("downloading")
        for source in sources:
            source.download()
        on_phase("loading")
        _together(bringups, Bringup.load)
    except BaseException as error:
        for bringup in bringups:
            bringup.close()
        if isinstance(error, Fault):
            raise WorkerFailure(str(error), error.remedy) from None
        raise
    return [Supervisor(bringup) for bringup in bringups]


def _launchers(config: EngineConfig, registry: Registry) -> list[Launcher]:
    ranks = config.tensor_parallel_size * config.pipeline_parallel_size
    replicas = config.data_parallel_size
    if config.distributed_executor_backend == "mp":
        return [LocalLauncher(ranks, replica, replicas) for replica in range(replicas)]
    on_host = config.emulate or isinstance(registry.devices.get(config.device), HostDevice)
    # A private instance has nobody to share with, and may not know this vendor's cards.
    placement = Placement(ranks, replicas, needs_cards=cluster.joins_cluster() and not on_host)
    return [RayLauncher(placement, replica) for replica in range(replicas)]


def _survey(config: EngineConfig, bringups: Sequence[Bringup]) -> Survey | None:
    """On a cluster only the workers can see the cards, so they start before the plan."""
    if config.distributed_executor_backend == "mp" or not cluster.joins_cluster():
        return None
    _together(bringups, Bringup.survey)
    whole = Survey([], [])
    for bringup in bringups:
        whole.hardware.extend(bringup.surveyed.hardware)
        whole.machines.extend(bringup.surveyed.machines)
    return whole


def _show_plans(bringups: Sequence[Bringup]) -> None:
    for summary in dict.fromkeys(summarize(bringup.plan) for bringup in bringups):
        logger.info("%s", summary)


def _together(bringups: Sequence[Bringup], work: Callable[[Bringup], object]) -> None:
    """Raises the first failure at once. Closing the others then ends their work."""
    threads = ThreadPoolExecutor(max(1, len(bringups)), "northbridge-start")
    try:
        running = {threads.submit(work, bringup) for bringup in bringups}
        while running:
            # Python handles a Ctrl-C that landed on another thread only when this one wakes.
            done, running = wait(running, _SIGNAL_SECONDS, FIRST_EXCEPTION)
            for future in done:
                future.result()
    finally:
        threads.shutdown(wait=False)
