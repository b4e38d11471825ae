"""Finds every problem with a config, and changes to it that plan and fit."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from northbridge.config import EngineConfig
from northbridge.planning.memory import SHRINKS
from northbridge.planning.plan import Plan
from northbridge.planning.problems import Problem, Unplannable, flag

Change = Mapping[str, Any]
Attempt = Callable[[EngineConfig], Plan]

_MOST_OFFERS = 6
_MOST_RANKS = 32
_FULLER = 0.95
_HOPELESS = "No change of flags that was tried makes it fit. Use more memory or a smaller model."
_SMALLER_STEP = {"max_num_batched_tokens": 512, "max_num_seqs": 32}


def diagnose(
    config: EngineConfig, attempt: Attempt, *, more_cards: bool, quantizable: bool
) -> tuple[list[Problem], list[str]]:
    """Gives the problems and the offers. Fixing one problem can uncover the next.

    The keywords say whether more ranks bring more memory, and whether the weights are plain.
    """
    problems: list[Problem] = []
    fixes: dict[str, Any] = {}
    before_last: dict[str, Any] = {}
    working: list[Change] = []
    while True:
        try:
            attempt(replace(config, **fixes))
            working.append(fixes)
            break
        except Unplannable as error:
            problems += error.problems
            before_last = dict(fixes)
            for problem in error.problems:
                fixes |= problem.fix
            if fixes == before_last:
                break
    if problems and problems[-1].of_memory:
        short = replace(config, **before_last)
        kinds = _kinds_of_change(short, more_cards, quantizable)
        working += [{**before_last, **change} for change in _roomier(short, kinds, attempt)]
        if not working:
            problems.append(Problem(_HOPELESS))
    offers = (_as_flags(config, change) for change in working)
    return list(dict.fromkeys(problems)), list(dict.fromkeys(filter(None, offers)))[:_MOST_OFFERS]


def _roomier(
    config: EngineConfig, kinds: Mapping[str, list[Change]], attempt: Attempt
) -> list[Change]:
    """The mildest change of each kind that is enough alone, or else combinations of them."""

    def first_that_fits(changes: Sequence[Change], *, shorten: bool) -> Iterator[Change]:
        for change in changes:
            try:
                plan = attempt(replace(config, **change))
            except Unplannable as error:
                shorter = error.problems[0].fix
                if shorten and shorter.keys() == {"max_model_len"}:
                    yield from first_that_fits([{**change, **shorter}], shorten=False)
                    return
                continue
            shrunk = any(notice.startswith(SHRINKS) for notice in plan.notices)
            yield {**change, **({"max_model_len": plan.max_model_len} if shrunk else {})}
            return

    found = [change for kind in kinds.values() for change in first_that_fits(kind, shorten=False)]
    if len(found) < 2:
        # With no --max-model-len the context has shrunk by itself. With one, try shortening too.
        untried = [k for k in kinds.values() if not any(k[0].keys() <= c.keys() for c in found)]
        found += [change for kind in untried for change in first_that_fits(kind, shorten=True)]
    if not found:
        smallest: dict[str, Any] = {}
        combined = []
        for name in ("weights", "step", "share", "cache"):
            smallest = {**smallest, **kinds.get(name, [{}])[-1]}
            combined.append(smallest)
        combined += [{**combined[0], **ranks} for ranks in kinds.get("ranks", ())]
        found += first_that_fits(combined, shorten=True)
    return found


def _kinds_of_change(
    config: EngineConfig, more_cards: bool, quantizable: bool
) -> dict[str, list[Change]]:
    """Each list runs from the mildest change to the strongest."""
    caches = ["fp8", "int4_per_token_head"]
    caches = caches[(config.kv_cache_dtype != "auto") + (config.kv_cache_dtype == caches[1]) :]
    replaced = {"load_in_low_bit": None} if config.load_in_low_bit else {}
    across, stages = config.tensor_parallel_size, config.pipeline_parallel_size
    counts = [2, 3, 4, 6, 8, 16, _MOST_RANKS] if more_cards else []
    given = ("kv_cache_memory_bytes", "num_gpu_blocks_override")
    kinds: dict[str, list[Change]] = {
        "given": [{name: None} for name in given if getattr(config, name)],
        "dtype": [{"dtype": dtype} for dtype in ("bfloat16", "float16")],
        "cache": [{"kv_cache_dtype": cache} for cache in caches],
        "weights": [{"quantization": kind, **replaced} for kind in ("fp8", "int4") if quantizable],
        "ranks": [
            *({"tensor_parallel_size": n} for n in counts if across < n <= _MOST_RANKS // stages),
            *({"pipeline_parallel_size": n} for n in counts if stages < n <= _MOST_RANKS // across),
        ],
        "share": [{"gpu_memory_utilization": _FULLER}] * (config.gpu_memory_utilization < _FULLER),
        "step": [_SMALLER_STEP],
    }
    return {name: changes for name, changes in kinds.items() if changes}


def _as_flags(config: EngineConfig, change: Change) -> str:
    changed = {name: value for name, value in change.items() if getattr(config, name) != value}
    added = " ".join(flag(name, value) for name, value in changed.items() if value)
    dropped = [flag(name, value) for name, value in changed.items() if not value]
    return ", ".join(filter(None, [added, *dropped]))
