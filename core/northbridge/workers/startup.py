"""The way in: from a configuration to workers that are ready for batches."""

from northbridge.config import EngineConfig
from northbridge.registry import Registry
from northbridge.workers.bringup import Bringup
from northbridge.workers.supervisor import Supervisor


def start_workers(config: EngineConfig, registry: Registry) -> Supervisor:
    """Raises Refusal or another NorthbridgeError, and then leaves no process behind."""
    bringup = Bringup(config, registry)
    try:
        return Supervisor(bringup, bringup.start())
    except BaseException:
        bringup.close()
        raise
