"""The attention interface. It keeps a cache between runs, so its checks take a folder."""

from northbridge.backend import AttentionKernel, CacheType, DType
from northbridge_conformance.kernels.attention.cases import (
    attention_cases,
    planned_options,
    rehearsal_options,
)
from northbridge_conformance.kernels.attention.check import check_attention
from northbridge_conformance.kernels.attention.timing import timed_specs, workload
from northbridge_conformance.kernels.interface import InterfaceChecks, Timing, each_value

CHECKS = InterfaceChecks(
    interface=AttentionKernel.interface,
    check=check_attention,
    cases=attention_cases,
    timing=Timing(specs=timed_specs, workload=workload),
    support_features=[
        *each_value("dtype", DType),
        *(f"head_size:{size}" for size in (64, 96, 128, 256, 512)),
        "window",
        "chunked",
        "soft_cap",
        "sinks",
        "both_ways",
        *each_value("cache", CacheType),
        "capture",
    ],
    planned_options=planned_options,
    rehearsal_options=rehearsal_options,
)
