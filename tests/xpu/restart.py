"""Starts an engine and kills it, again and again, as a container with `ipc: host` is restarted.

Each start has a PID namespace of its own, so ids repeat. All share one /dev/shm, which is not the
machine's. Usage: `python -m tests.xpu.restart STARTS ENGINE_FLAGS_AS_JSON OUTPUT.jsonl`, under
`unshare --map-root-user --mount`.
"""

import contextlib
import ctypes
import gc
import importlib
import json
import logging
import os
import signal
import subprocess
import sys
import traceback
from pathlib import Path
from types import SimpleNamespace

from transformers import AutoTokenizer

from northbridge import LLM, SamplingParams, registry
from northbridge.errors import NorthbridgeError
from northbridge.workers import main as worker
from northbridge.workers import process
from tests.support.twins import PROMPT

CLONE_NEWNS, CLONE_NEWPID = 0x20000, 0x20000000


def fork_workers():
    """Workers then skip importing torch, which is most of a start. oneCCL is still new to each."""

    def fork(command, *, env, pass_fds, **options):
        def become_worker():
            for descriptor in map(int, os.listdir("/proc/self/fd")):
                if descriptor > 2 and descriptor not in pass_fds:
                    with contextlib.suppress(OSError):
                        os.close(descriptor)
            os.environ.update(env)
            worker.main(*map(int, command[-3:]))
            os._exit(1)

        return subprocess.Popen(command, pass_fds=pass_fds, preexec_fn=become_worker, **options)

    importlib.import_module("northbridge.workers.rank")
    process.subprocess = SimpleNamespace(**vars(subprocess) | {"Popen": fork})


def serve(flags):
    """Gives what happened, and leaves the engine running."""
    record = {"stale_files": sorted(os.listdir("/dev/shm")), "warnings": []}
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda entry: record["warnings"].append(entry.getMessage())
    logging.getLogger("northbridge").addHandler(handler)
    try:
        llm = LLM(**flags)
        params = SamplingParams(temperature=0, max_tokens=3, logprobs=0, ignore_eos=True)
        output = llm.generate([PROMPT], params, use_tqdm=False)[0].outputs[0]
    except NorthbridgeError as error:
        return None, record | {"error": str(error)}
    pairs = zip(output.token_ids, output.logprobs, strict=True)
    return llm, record | {
        "tokens": list(output.token_ids),
        "logprobs": [at[token].logprob for token, at in pairs],
        "communicator": llm.engine.plan.communicator,
        "pids": list(llm.engine._executor.pids),
    }


def container(flags, pipe):
    """Forks a namespace's first process, and when that has served, kills it and so all the rest."""
    if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWNS | CLONE_NEWPID):
        raise OSError(ctypes.get_errno(), "unshare")
    reading, writing = os.pipe()
    if (first := os.fork()) == 0:
        subprocess.run(["mount", "-t", "proc", "proc", "/proc"], check=True)
        _running, record = serve(flags)
        os.write(writing, json.dumps(record).encode() + b"\n")
        while True:
            signal.pause()
    os.close(writing)
    line = os.fdopen(reading).readline()
    os.kill(first, signal.SIGKILL)
    os.waitpid(first, 0)
    print(line, end="", file=pipe, flush=True)


def main(starts, flags, output):
    flags = json.loads(flags)
    subprocess.run(["mount", "-t", "tmpfs", "tmpfs", "/dev/shm"], check=True)
    if os.environ.get("FORK_WORKERS"):
        fork_workers()
    # Imported once, which every start then skips.
    registry.installed()
    AutoTokenizer.from_pretrained(flags["model"])
    gc.freeze()
    with Path(output).open("w") as records:
        for _ in range(int(starts)):
            if (child := os.fork()) == 0:
                try:
                    container(flags, records)
                    os._exit(0)
                except BaseException:
                    traceback.print_exc()
                    os._exit(1)
            assert os.waitpid(child, 0)[1] == 0


if __name__ == "__main__":
    main(*sys.argv[1:])
