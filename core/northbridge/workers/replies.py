"""A worker's replies, in order, of which some are still on their way from the device."""

import queue
import threading
from collections.abc import Callable


class Replies:
    """A thread waits for those, so that the worker can launch the next step meanwhile."""

    def __init__(self, send: Callable[[object], None], fail: Callable[[Exception], None]) -> None:
        self._send, self._fail = send, fail
        self._awaited: queue.Queue[Callable[[], object]] = queue.Queue()
        threading.Thread(target=self._send_as_they_come, daemon=True).start()

    def send(self, reply: object) -> None:
        if self._awaited.unfinished_tasks:
            self.send_when_ready(lambda: reply)
        else:
            self._send(reply)

    def send_when_ready(self, wait: Callable[[], object]) -> None:
        self._awaited.put(wait)

    def _send_as_they_come(self) -> None:
        try:
            while True:
                self._send(self._awaited.get()())
                self._awaited.task_done()
        except Exception as error:
            self._fail(error)
