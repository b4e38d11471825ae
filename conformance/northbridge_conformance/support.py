"""Makes the support table from stored results, so that it lists passes and never claims.

python -m northbridge_conformance.support docs/support.md [--add RESULT.json] [--check]
"""

import argparse
import json
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, get_args

from northbridge.backend import Activation, CacheType, DType, Element, InputRounding

Run = dict[str, Any]

MARKER = "<!-- Everything below is generated. -->"
_LEVELS = {
    "on hardware": "ran on hardware",
    "emulated": "emulated",
    "compiled only": "compiled only",
}
_BACKENDS = ("reference", "cpu", "cuda", "rocm", "xpu")
_KEPT = ("device", "card", "arch", "ran", "torch", "filters")
_COUNTS = ("passed", "declined", "failed")


def _each(prefix: str, values: Any) -> list[str]:
    return [f"{prefix}:{value}" for value in get_args(values)]


_WEIGHTS = [*_each("dtype", DType), *_each("weights", Element), "zero_points", "act_order"]
_FEATURES = {
    "device": ["probe", "memory", "capture"],
    "attention": [
        *_each("dtype", DType),
        *(f"head_size:{size}" for size in (64, 96, 128, 256, 512)),
        *["window", "soft_cap", *_each("cache", CacheType), "capture"],
    ],
    "linear": [*_WEIGHTS, *_each("inputs", InputRounding), "capture"],
    "moe": [*_WEIGHTS, "capture"],
    "norm": ["dtype:float16", "centered"],
    "rotary": ["dtype:float16", "interleaved", "partial"],
    "gated_activation": _each("activation", Activation),
    "communicator": ["opens", "collectives", "peer-death"],
    "model": ["whole", "ranks", "capture"],
}


def compact(result: Run, note: str = "") -> Run:
    """Keeps each subject's counts, and the features of the cases that it passed."""
    if result["ran"] not in _LEVELS:
        raise ValueError(f"`ran` is {result['ran']!r}, not one of {list(_LEVELS)}")
    subjects: dict[str, Any] = {}
    for case in result["cases"]:
        name = case["id"].rpartition("/")[0]
        subject = subjects.setdefault(name, dict.fromkeys(_COUNTS, 0) | {"features": ""})
        subject[case["status"]] += 1
        if case["status"] == "passed":
            features = {*subject["features"].split(), *case.get("features", ())}
            subject["features"] = " ".join(sorted(features))
    kept = {key: result[key] for key in _KEPT if result.get(key)}
    return kept | ({"note": note} if note else {}) | {"subjects": subjects}


def render(runs: Sequence[Run]) -> str:
    backends = list(dict.fromkeys([*_BACKENDS, *(run["device"] for run in runs)]))
    features = (
        [
            interface,
            f"`{feature}`",
            *(_best(runs, b, f"{interface}/", feature)[0] for b in backends),
        ]
        for interface, listed in _FEATURES.items()
        for feature in listed
    )
    tables = {
        "Features": _table(["Interface", "Feature", *backends], features),
        "Kernels and communicators": _table(
            ["Backend", "Interface", "Name", "Best evidence", "On"], _subject_rows(runs, backends)
        ),
        "Runs": _table(
            ["Backend", "Card", "How", "torch", "Passed", "Declined", "Failed", "Note"],
            map(_run_row, runs),
        ),
    }
    return "".join(f"\n## {title}\n\n{table}" for title, table in tables.items())


def _best(
    runs: Sequence[Run], backend: str, prefix: str, feature: str | None = None
) -> tuple[str, list[str]]:
    """The strongest evidence, and its cards. A subject that failed a case gives none there."""
    for level, words in _LEVELS.items():
        cards = {
            run["card"]
            for run in runs
            if (run["device"], run["ran"]) == (backend, level)
            for name, subject in run["subjects"].items()
            if f"{name}/".startswith(prefix) and subject["passed"] and not subject["failed"]
            if feature is None or feature in subject["features"].split()
        }
        if cards:
            return words, sorted(cards)
    return "unrun", []


def _subject_rows(runs: Sequence[Run], backends: Sequence[str]) -> Iterator[list[str]]:
    for backend in backends:
        names = {name for run in runs if run["device"] == backend for name in run["subjects"]}
        for interface, name in sorted(name.split("/") for name in names):
            if interface not in ("device", "format", "model"):
                evidence, cards = _best(runs, backend, f"{interface}/{name}/")
                yield [backend, interface, f"`{name}`", evidence, ", ".join(cards)]


def _run_row(run: Run) -> list[str]:
    counts = [str(sum(subject[n] for subject in run["subjects"].values())) for n in _COUNTS]
    part = f"Cases: {', '.join(f'`{f}`' for f in run['filters'])}." if "filters" in run else ""
    note = f"{run.get('note', '')} {part}".strip()
    return [run["device"], run["card"], run["ran"], run.get("torch", ""), *counts, note]


def _table(heading: list[str], rows: Iterable[list[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in [heading, ["---"] * len(heading), *rows])


def _store(run: Run, folder: Path, name: str | None) -> None:
    name = name or re.sub(r"\W+", "-", f"{run['device']} {run['card']} {run['ran']}".lower())
    lines = (f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in run["subjects"].items())
    head = json.dumps({key: value for key, value in run.items() if key != "subjects"})[:-1]
    folder.mkdir(exist_ok=True)
    (folder / f"{name}.json").write_text(f'{head}, "subjects": {{\n' + ",\n".join(lines) + "\n}}\n")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m northbridge_conformance.support")
    parser.add_argument("page", type=Path, help="its results are in the folder of the same name")
    parser.add_argument("--add", type=Path, metavar="RESULT", help="a file that --json wrote")
    parser.add_argument("--name", help="what to store it as; by default its card and how it ran")
    parser.add_argument("--note", default="", help="what a reader should know about that run")
    parser.add_argument("--check", action="store_true", help="fail if the page is out of date")
    args = parser.parse_args(argv)
    folder = args.page.with_suffix("")
    try:
        text = args.page.read_text()
        if args.add:
            _store(compact(json.loads(args.add.read_text()), args.note), folder, args.name)
        runs = [json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))]
        current = f"{text.partition(MARKER)[0]}{MARKER}\n{render(runs)}"
    except (OSError, ValueError, KeyError) as error:
        parser.error(f"cannot read the page or a result: {error!r}")
    if not args.check:
        args.page.write_text(current)
    elif text != current:
        print(f"{args.page} is out of date. Run: {parser.prog} {args.page}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
