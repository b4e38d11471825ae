"""The engine's loop, turn by turn on simulated workers."""

import random

from northbridge import SamplingParams
from northbridge.engine.choice import Choice
from northbridge.engine.loop import Loop
from northbridge.engine.request import SamplingRules, make_request
from northbridge.engine.sequence import Sequence
from northbridge.engine.stream import Stream
from tests.support.simulated import END, SimulatedWorkers, gather


class Bench:
    """The engine's loop without its thread, so that every run is the same."""

    def __init__(self, plan):
        self.plan = plan
        self.workers = SimulatedWorkers(plan)
        self.loop = Loop(self.workers)

    def add(self, prompt, params=None, salt=None, priority=0, adapter=None):
        return self.add_call([prompt], params, salt, priority, adapter)

    def add_call(self, prompts, params=None, salt=None, priority=0, adapter=None):
        params = params or greedy(4)
        rules = SamplingRules(params, self.plan, {END}, None)
        stream = Stream(len(prompts) * params.n, self.loop.abort)
        choices = []
        for prompt in prompts:
            request = make_request(prompt, rules, self.plan, salt, priority, adapter)
            for offset in range(params.n):
                sequence = Sequence(request, (params.seed or 0) + offset, stream)
                choices.append(Choice(sequence, stream, len(choices), None))
        self.loop.add(choices)
        return stream

    def finish(self, *streams):
        for _ in range(20_000):
            if all(stream.finished.is_set() for stream in streams):
                return [delta for stream in streams for delta in gather(stream)]
            self.loop.turn()
        raise AssertionError("The engine is stuck.")

    def run(self, prompt, params=None, salt=None):
        return self.finish(self.add(prompt, params, salt))[0]

    def assert_all_pages_are_back(self):
        sizes = [pool.pages for pool in self.plan.pools]
        sizes += [self.plan.state_slots] if self.plan.state_slots else []
        assert self.loop.scheduler.cache.available == [size - 1 for size in sizes]


def greedy(tokens, **more):
    return SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, **more)


def text(length, seed=0):
    rng = random.Random(seed)
    return [rng.randrange(3, 20) for _ in range(length)]
