"""The way in: from a configuration to workers that are ready for batches."""

from collections.abc import Callable

from northbridge.config import EngineConfig
from northbridge.planning.plan import Plan
from northbridge.registry import Registry
from northbridge.workers.bringup import Bringup
from northbridge.workers.supervisor import Supervisor


def start_workers(
    config: EngineConfig, registry: Registry, *, meanwhile: Callable[[Plan], None] | None = None
) -> Supervisor:
    """Raises Refusal or another NorthbridgeError, and then leaves no process behind.

    `meanwhile` is called once, before the download, while the workers are starting.
    """
    bringup = Bringup(config, registry)
    try:
        return Supervisor(bringup, bringup.start(meanwhile))
    except BaseException:
        bringup.close()
        raise
