"""The real engine on real runners, whose tensor ranks are threads of this process."""

import pickle
import threading
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import torch

from northbridge.engine.defaults import Defaults
from northbridge.engine.engine import Engine
from northbridge.execution.batch import Batch
from northbridge.execution.runner import Runner
from northbridge.registry import installed
from tests.support.direct import CPU, ThreadLink


class ThreadWorkers:
    """An Executor for one pipeline stage, which starts in no time."""

    failure = None

    def __init__(self, plan):
        self.plan, self._queue = plan, deque()
        count = len(plan.ranks)
        posts, self._barrier = [None] * count, threading.Barrier(count)
        self._runners = []
        for rank in range(count):
            link = ThreadLink(rank, posts, self._barrier) if count > 1 else None
            device = installed().devices[plan.device]
            runner = Runner(
                plan, rank, installed(), device, CPU, tensor_link=link, pipeline_link=None
            )
            runner.allocate_state([pool.pages for pool in plan.pools], plan.state_slots)
            self._runners.append(runner)
        self._threads = ThreadPoolExecutor(count)

    def submit(self, batch):
        self._queue.append(pickle.dumps(batch.to_message()))

    def collect(self):
        message = self._queue.popleft()

        @torch.no_grad()
        def step(runner):
            try:
                return runner.step(Batch.from_message(pickle.loads(message)))
            except threading.BrokenBarrierError:
                return None
            except BaseException:
                self._barrier.abort()
                raise

        result, *_ = self._threads.map(step, self._runners)
        return result

    def close(self):
        self._threads.shutdown()


def engine_on_threads(plan):
    return Engine.on([ThreadWorkers(plan)], None, Defaults({}, frozenset()))
