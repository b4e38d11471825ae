"""A stand-in device whose copies to the host are slow, and note what was launched meanwhile."""

import os
import time

from northbridge.backend import Hardware, StandInDevice, hookimpl

API_VERSION = 1


class Queueing(StandInDevice):
    queues = True
    uploads = 0

    def upload(self, target, source):
        self.uploads += 1
        super().upload(target, source)

    def download(self, tensor):
        copy, uploads = tensor.cpu(), self.uploads

        def wait():
            deadline = time.monotonic() + 0.1
            while self.uploads == uploads and time.monotonic() < deadline:
                time.sleep(0.001)
            if self.uploads > uploads:
                with open(os.environ["OVERLAPS"], "a") as log:
                    log.write(".")
            return copy

        return wait


@hookimpl
def register_devices():
    return [Queueing(Hardware(device="queueing", card="queueing", memory_bytes=2 << 30))]
