"""The command line, behind `northbridge conformance` and `python -m northbridge_conformance`."""

import argparse
import json
import sys
import time
from pathlib import Path

from northbridge.errors import NorthbridgeError
from northbridge_conformance.cases import Result

_PROGRESS_SECONDS = 15


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--device", metavar="NAME", help="the device to test; `northbridge devices` lists them")
    add("--hardware", metavar="CARD", help="the known card to emulate")
    add("--emulate", action="store_true", help="run the card's kernels on the CPU")
    add("--json", metavar="FILE", type=Path, help="write every case's result to this file")
    patterns = {"action": "append", "default": [], "metavar": "PATTERN"}
    add("-k", dest="only", help="run only cases whose id holds this; may repeat", **patterns)
    add("--skip", help="leave out cases whose id holds this; may repeat", **patterns)
    add("--list", action="store_true", help="print the cases' ids and run nothing")
    add("--jobs", type=int, default=1, metavar="N", help="processes that share the card")
    add("--seed", type=int, default=0, help="draws other inputs and mixtures of features")
    add("--timeout", type=float, default=300, metavar="SECONDS", help="when a case counts as hung")
    add("--perf", action="store_true", help="also time each kernel beside the reference")
    add("--verbose", "-v", action="store_true", help="print every case")


def run(args: argparse.Namespace) -> int:
    from northbridge_conformance import suite
    from northbridge_conformance.report import failure_text

    if args.list:
        target = suite.find_target(args.device, args.hardware, args.emulate, args.seed)
        cases = suite._select(suite.collect(target, args.perf), args.only, args.skip)
        print("\n".join(case.id for case in cases))
        return 0
    if args.json and (args.json.is_dir() or not args.json.parent.is_dir()):
        raise NorthbridgeError(f"Cannot write {args.json}.", "Name a file in a folder that exists.")
    done, last_shown = 0, time.monotonic()

    def show(result: Result, total: int) -> None:
        nonlocal done, last_shown
        done += 1
        if result.status == "failed":
            print(failure_text(result), flush=True)
        elif args.verbose:
            note = result.detail or f"{result.seconds:.2f} s, {result.margin:.0%} of tolerance"
            print(f"{result.status} {result.id}: {note}", flush=True)
        elif time.monotonic() - last_shown > _PROGRESS_SECONDS:
            last_shown = time.monotonic()
            print(f"{done} of {total} cases", file=sys.stderr, flush=True)

    report = suite.run(
        args.device,
        hardware=args.hardware,
        emulate=args.emulate,
        only=args.only,
        skip=args.skip,
        seed=args.seed,
        jobs=args.jobs,
        timeout=args.timeout,
        perf=args.perf,
        on_result=show,
    )
    print(report.summary())
    if args.json:
        args.json.write_text(json.dumps(report.to_json(), indent=1) + "\n")
    return 1 if report.failures else 0
