"""A plugin that plants faults on the reference device: those that PLANTED lists, best first."""

import ctypes
import logging
import os
import time
from dataclasses import replace
from pathlib import Path

from northbridge import reference
from northbridge.backend import HostDevice, hookimpl
from northbridge.modeling import DecoderLayer, Embedding
from northbridge.reference.attention import ReferenceAttention
from northbridge.reference.communicator import HostGloo
from northbridge.reference.linear import ReferenceLinear
from northbridge.reference.ops import ReferenceNorm

API_VERSION = 1
POISON = 330
"""A token that the tiny models have, and that the `poison` fault dies of."""


def planted():
    return os.environ.get("PLANTED", "").split()


def triggered():
    """Some faults wait for the test to make this file."""
    return Path(os.environ["PLANTED_TRIGGER"]).exists()


def segfault():
    ctypes.string_at(0)


def last_rank():
    return os.environ.get("PLANTED_IS_LAST") == "1"


class PlantedDevice(HostDevice):
    name = "planted"
    priority = -1
    replaying = False

    @property
    def compiles(self):
        return "slow-compiler" in planted()

    @property
    def captures(self):
        return "bad-capture" in planted() or "wrong-in-replays" in planted()

    def activate(self, local_rank, local_ranks):
        if "dying-card" in planted() and triggered():
            raise RuntimeError("the card has fallen off the bus")
        os.environ["PLANTED_IS_LAST"] = str(int(local_rank == local_ranks - 1))
        if "model-bug" in planted():
            call = DecoderLayer.__call__
            DecoderLayer.__call__ = lambda layer, *arguments: (call(layer, *arguments), None)
        if "poison" in planted():
            embed = Embedding.__call__
            Embedding.__call__ = lambda table, step: (
                segfault() if POISON in step.token_ids and triggered() else embed(table, step)
            )
        return super().activate(local_rank, 1 << 10)

    def capture(self, step):
        if "bad-capture" in planted():
            raise RuntimeError("this driver cannot record")

        def replay():
            PlantedDevice.replaying = True
            step()
            PlantedDevice.replaying = False

        return replay


class Crashing(ReferenceNorm):
    name = "crashing"

    def run(self, *arguments):
        return segfault() if last_rank() else super().run(*arguments)


class Hanging(ReferenceLinear):
    name = "hanging"

    def run(self, x):
        while last_rank():
            time.sleep(1)
        return super().run(x)


class Raising(ReferenceAttention):
    name = "raising"

    def run(self, q, k, v, cache, step):
        if step.decodes:
            raise ValueError("only prefills work")
        return super().run(q, k, v, cache, step)


class SlowCompiler(ReferenceNorm):
    name = "slow-compiler"
    compiled = False

    def run(self, *arguments):
        if not SlowCompiler.compiled:
            time.sleep(float(os.environ["PLANTED_SECONDS"]))
            SlowCompiler.compiled = True
        return super().run(*arguments)


class ClaimsCapture(ReferenceAttention):
    name = "bad-capture"
    capturable = True

    def run(self, q, k, v, cache, step):
        return super().run(q, k, v, cache, step) if step.host_lengths else q.clone()


def wrong(base):
    """It is right in the steps that rehearsal runs a model on, bar their numbers."""

    class Wrong(base):
        name = f"wrong-{base.interface}"

        def run(self, *inputs):
            results = super().run(*inputs)
            first = results[0] if isinstance(results, tuple) else results
            if base.interface == "adapter":
                first = inputs[1]
            first[-1] = first[-1] * 1.5 if first.is_floating_point() else 0
            return results

    return Wrong


class Stale(ReferenceLinear):
    name = "stale"

    def run(self, x):
        return vars(self).setdefault((x.data_ptr(), len(x)), super().run(x)).clone()


class WrongForLongSteps(ReferenceLinear):
    name = "wrong-for-long-steps"

    def run(self, x):
        result = super().run(x)
        result[21:22] = 0
        return result


class ForgetsDistantKeys(ReferenceAttention):
    name = "forgets-distant-keys"

    def run(self, q, k, v, cache, batch):
        result = super().run(q, k, v, cache, batch)
        result[: batch.decodes][batch.lengths[: batch.decodes] > 128] = 0
        return result


class WrongInReplays(ReferenceNorm):
    name = "wrong-in-replays"

    def run(self, *arguments):
        normed, total = super().run(*arguments)
        return normed * (2 if PlantedDevice.replaying else 1), total


class Capturable(ReferenceAttention):
    name, devices, priority, capturable = "capturable", ("planted",), 1, True

    def prepare(self, batch):
        starts, lengths = batch.query_starts.tolist(), batch.lengths.tolist()
        return replace(batch, host_query_starts=starts, host_lengths=lengths)


class CrashingLink(HostGloo):
    name = "crashing-link"

    def all_reduce(self, tensor):
        return segfault() if self.rank == 1 else super().all_reduce(tensor)


class ForgetfulLink(HostGloo):
    name = "forgetful-link"

    def all_reduce(self, tensor):
        return super().all_reduce(tensor * (self.rank != 1))


class HangingLink(HostGloo):
    name = "hanging-link"

    def all_gather(self, part, widths):
        while True:
            time.sleep(1)


class StaleLink(HostGloo):
    """Works until a killed run has left something behind."""

    name = "stale-link"

    def all_reduce(self, tensor):
        return segfault() if triggered() else super().all_reduce(tensor)


class OtherProvider(HostGloo):
    name = "other-provider"
    environment = {"PLANTED_PROVIDER": "tcp"}  # noqa: RUF012

    def __init__(self, *arguments):
        super().__init__(*arguments)
        if b"PLANTED_PROVIDER=tcp" not in Path("/proc/self/environ").read_bytes():
            raise RuntimeError("the process did not start with its variable")
        logging.getLogger(__name__).warning("Every rank says this.")


def chosen(*classes):
    names = planted()
    for each in classes:
        if each.name in names:
            each.devices, each.priority = ("planted",), 100 - names.index(each.name)
            yield each


@hookimpl
def register_devices():
    return [PlantedDevice()]


@hookimpl
def register_kernels():
    failing = Crashing, Hanging, Raising, SlowCompiler, ClaimsCapture
    subtle = Stale, WrongForLongSteps, WrongInReplays, ForgetsDistantKeys
    kernels = list(chosen(*failing, *subtle, *map(wrong, reference.register_kernels())))
    if "wrong-in-replays" in planted():
        kernels.append(Capturable)
    return kernels


@hookimpl
def register_communicators():
    return list(chosen(CrashingLink, ForgetfulLink, HangingLink, StaleLink, OtherProvider))
