"""One pool's pages or slots: who holds them, and which of them the prefix cache can find."""

from collections import OrderedDict


class Allocator:
    """Hands out ids 1 to `count - 1`. No operation depends on how many there are."""

    def __init__(self, count: int) -> None:
        self.size = count - 1
        self._holders: dict[int, int] = {}
        self._blank: list[int] = []
        self._touched = 0
        self._idle: OrderedDict[int, None] = OrderedDict()
        """Those that nobody holds but that are still findable, least recently used first."""
        self._ids: dict[bytes, int] = {}
        self._hashes: dict[int, bytes] = {}
        self.marked: set[int] = set()
        """A mark lasts until its id is next allocated."""

    @property
    def available(self) -> int:
        return self.size - len(self._holders)

    def allocate(self) -> int:
        # Memory that has been touched comes first, since a CPU pays for a page on first use.
        if self._blank:
            id = self._blank.pop()
        elif self._touched < self.size:
            self._touched += 1
            id = self._touched
        else:
            id, _ = self._idle.popitem(last=False)
            del self._ids[self._hashes.pop(id)]
        self._holders[id] = 1
        self.marked.discard(id)
        return id

    def hold(self, id: int) -> None:
        """Shares one that `find` gave."""
        self._idle.pop(id, None)
        self._holders[id] = self._holders.get(id, 0) + 1

    def is_held(self, id: int) -> bool:
        return id in self._holders

    def release(self, id: int) -> None:
        other_holders = self._holders.pop(id) - 1
        if other_holders:
            self._holders[id] = other_holders
        elif id in self._hashes:
            self._idle[id] = None
        else:
            self._blank.append(id)

    def publish(self, id: int, page_hash: bytes) -> None:
        """Makes it findable, unless another with the same contents already is."""
        if self._ids.setdefault(page_hash, id) == id:
            self._hashes[id] = page_hash

    def withdraw(self, page_hash: bytes) -> None:
        """Frees what has this hash, if nobody holds it, so that nothing else need be evicted."""
        id = self.find(page_hash)
        if id in self._idle:
            del self._idle[id], self._ids[page_hash], self._hashes[id]
            self._blank.append(id)

    def withdraw_all(self) -> None:
        self._blank += self._idle
        self._idle.clear()
        self._ids.clear()
        self._hashes.clear()

    def find(self, page_hash: bytes) -> int:
        """The id that has this hash, or 0."""
        return self._ids.get(page_hash, 0)
