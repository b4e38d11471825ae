"""The books of the workers' adapter slots."""

from northbridge.engine.adapters import Adapter
from northbridge.engine.cache.allocator import Allocator
from northbridge.execution.batch import AdapterLoad


class AdapterManager:
    """An adapter stays in its slot after its last sequence, until another needs the room."""

    def __init__(self, slots: int) -> None:
        # An allocator never gives out 0, so its numbers are one more than the slots'.
        self._allocator = Allocator(slots + 1)
        self._loads: list[AdapterLoad] = []

    def has_room_for(self, adapter: Adapter) -> bool:
        return bool(self._allocator.available or self._allocator.find(adapter.digest))

    def hold(self, adapter: Adapter) -> None:
        if number := self._allocator.find(adapter.digest):
            self._allocator.hold(number)
            return
        number = self._allocator.allocate()
        self._allocator.publish(number, adapter.digest)
        self._loads.append((number - 1, adapter.data))

    def release(self, adapter: Adapter) -> None:
        self._allocator.release(self._allocator.find(adapter.digest))

    def slot_of(self, adapter: Adapter | None) -> int:
        return self._allocator.find(adapter.digest) - 1 if adapter else -1

    def take_loads(self) -> list[AdapterLoad]:
        loads, self._loads = self._loads, []
        return loads
