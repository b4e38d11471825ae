"""/metrics. `northbridge:` has the whole server's figures, and `vllm:` has each replica's."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from northbridge.engine.stats import Histogram, Stats, combined
from northbridge.server.logs import dropped_lines
from northbridge.server.status import PHASES, Status

if TYPE_CHECKING:
    from northbridge.engine.engine import ReplicaReport

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

Labels = dict[str, str]

# A metric's name, with its field of Stats and its meaning.
_GAUGES = {
    "num_requests_running": ("running", "Sequences being generated."),
    "num_requests_waiting": ("waiting", "Sequences in the queue."),
    "kv_cache_usage_perc": ("cache_usage", "The share of pages in use, 0 to 1."),
}
_COUNTERS = {
    "prompt_tokens": ("prompt_tokens", "Prompt tokens read."),
    "generation_tokens": ("generation_tokens", "Tokens generated."),
    "prefix_cache_queries": ("prefix_cache_queries", "Tokens looked up."),
    "prefix_cache_hits": ("prefix_cache_hits", "Tokens found in the cache."),
    "num_preemptions": ("preemptions", "Sequences that gave up their pages."),
    "spec_decode_num_drafts": ("drafts", "Times that a sequence had guesses verified."),
    "spec_decode_num_draft_tokens": ("draft_tokens", "Tokens guessed."),
    "spec_decode_num_accepted_tokens": ("accepted_tokens", "Guesses that were right."),
    "worker_restarts": ("restarts", "Times that the workers were replaced."),
}
_OTHER_VLLM_NAMES = {
    "kv_cache_usage_perc": ["gpu_cache_usage_perc"],
    "prefix_cache_queries": ["gpu_prefix_cache_queries"],
    "prefix_cache_hits": ["gpu_prefix_cache_hits", "prompt_tokens_cached"],
    "inter_token_latency_seconds": ["time_per_output_token_seconds"],
    "request_generation_tokens": ["request_max_num_generation_tokens"],
}
"""Most are from its earlier releases, and dashboards and autoscalers still read them."""


class Metrics(Collector):
    def __init__(self, status: Status) -> None:
        self._status = status
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        service, wanted = self._status.service, self._status.config.metrics_prefix
        reports = service.engine.report() if service else []
        model = {"model_name": service.name if service else ""}
        replies = dict(self._status.replies)
        for prefix in ("northbridge:", "vllm:"):
            if wanted in ("both", prefix.removesuffix(":")):
                yield from self._server(prefix, replies)
                if reports:
                    yield from _engine(prefix, model, reports)
                    yield from _replicas(prefix, model, reports)

    def _server(self, prefix: str, replies: Mapping[tuple[str, str, int], int]) -> Iterator[Metric]:
        now = self._status.phase
        phases = [({"phase": phase}, phase == now) for phase in PHASES]
        yield _gauge(prefix + "server_phase", "1 for the phase that the server is in.", phases)
        dropped = dropped_lines()
        yield _counter(prefix + "log_lines_dropped", "Lines that nobody read.", [({}, dropped)])

        # vLLM's count has no prefix, and only the class of each status.
        counts: Counter[tuple[str, str, str]] = Counter()
        for (route, method, status), count in replies.items():
            label = f"{status // 100}xx" if prefix == "vllm:" else str(status)
            counts[route, method, label] += count
        names = ("handler", "method", "status")
        samples = [(dict(zip(names, key, strict=True)), count) for key, count in counts.items()]
        yield _counter(prefix.removeprefix("vllm:") + "http_requests", "Replies sent.", samples)


def _engine(prefix: str, model: Labels, reports: "Sequence[ReplicaReport]") -> Iterator[Metric]:
    series: list[tuple[Labels, Stats]]
    if prefix == "vllm:":
        series = [(model | {"engine": str(i)}, report.stats) for i, report in enumerate(reports)]
    else:
        series = [(model, combined([report.stats for report in reports]))]

    def names(name: str) -> list[str]:
        others = _OTHER_VLLM_NAMES.get(name, []) if prefix == "vllm:" else []
        return [prefix + each for each in (name, *others)]

    for family, metrics in ((_gauge, _GAUGES), (_counter, _COUNTERS)):
        for name, (field, meaning) in metrics.items():
            values = [(labels, getattr(stats, field)) for labels, stats in series]
            for full_name in names(name):
                yield family(full_name, meaning, values)

    ended = []
    for labels, stats in series:
        for reason, count in stats.finished.items():
            ended.append((labels | {"finished_reason": reason}, count))
    yield _counter(prefix + "request_success", "Sequences that ended.", ended)

    for name, value in vars(reports[0].stats).items():
        if isinstance(value, Histogram):
            meaning = name.replace("_", " ").capitalize() + "."
            histograms = [(labels, getattr(stats, name)) for labels, stats in series]
            for full_name in names(name):
                yield _histogram(full_name, meaning, histograms)


def _replicas(prefix: str, model: Labels, reports: "Sequence[ReplicaReport]") -> Iterator[Metric]:
    serving, caches, held, resident = [], [], [], []
    for index, report in enumerate(reports):
        replica = model | {"engine": str(index)}
        serving.append((replica, report.serving))
        caches.append((replica | _cache_config(report), 1))
        for rank, memory in enumerate(report.memory):
            worker = replica | {"rank": str(rank)}
            held.append((worker | {"kind": "weights"}, memory.weights))
            held.append((worker | {"kind": "cache"}, memory.cache))
            held.append((worker | {"kind": "step"}, report.plan.ranks[rank].activation_bytes))
            if memory.resident is not None:
                resident.append((worker, memory.resident))
    yield _gauge(prefix + "replica_serving", "0 while a replica is down.", serving)
    yield _gauge(prefix + "cache_config_info", "Its labels describe the cache.", caches)
    yield _gauge(prefix + "worker_memory_bytes", "What a rank needs of its device.", held)
    yield _gauge(prefix + "worker_resident_memory_bytes", "A rank's host memory.", resident)


def _cache_config(report: "ReplicaReport") -> Labels:
    plan = report.plan
    settings = {
        "block_size": plan.page_size,
        "num_gpu_blocks": max(pool.pages for pool in plan.pools) - 1,
        "cache_dtype": plan.config.kv_cache_dtype,
        "enable_prefix_caching": plan.config.enable_prefix_caching,
        "gpu_memory_utilization": plan.config.gpu_memory_utilization,
        "kv_cache_memory_bytes": plan.config.kv_cache_memory_bytes,
        "num_gpu_blocks_override": plan.config.num_gpu_blocks_override,
    }
    return {name: str(value) for name, value in settings.items()}


def _gauge(name: str, meaning: str, samples: Sequence[tuple[Labels, float]]) -> Metric:
    metric = GaugeMetricFamily(name, meaning)
    for labels, value in samples:
        metric.add_sample(name, labels, value)
    return metric


def _counter(name: str, meaning: str, samples: Sequence[tuple[Labels, float]]) -> Metric:
    metric = CounterMetricFamily(name, meaning)
    for labels, value in samples:
        metric.add_sample(name + "_total", labels, value)
    return metric


def _histogram(name: str, meaning: str, samples: Sequence[tuple[Labels, Histogram]]) -> Metric:
    first_labels, _ = samples[0]
    metric = HistogramMetricFamily(name, meaning, labels=list(first_labels))
    for labels, histogram in samples:
        bounds = [str(float(bound)) for bound in histogram.bounds] + ["+Inf"]
        buckets = list(zip(bounds, itertools.accumulate(histogram.counts), strict=True))
        metric.add_metric(list(labels.values()), buckets, histogram.total)
    return metric
