"""Every interface in plain torch: the oracle, and the fallback on any device."""

from typing import Any

from northbridge.backend import Communicator, Device, Drafter, HostDevice, Kernel, hookimpl
from northbridge.reference.adapters import ReferenceAdapter
from northbridge.reference.attention import ReferenceAttention
from northbridge.reference.communicator import HostGloo
from northbridge.reference.encoder import ReferenceEncoderAttention
from northbridge.reference.latent import ReferenceIndexer, ReferenceLatentAttention
from northbridge.reference.linear import ReferenceLinear, ReferenceMoE
from northbridge.reference.ngram import NgramDrafter
from northbridge.reference.ops import ReferenceGatedActivation, ReferenceNorm, ReferenceRotary
from northbridge.reference.recurrent import (
    ReferenceConvolution,
    ReferenceDeltaNet,
    ReferenceStateSpace,
)
from northbridge.reference.routing import ReferenceRouting
from northbridge.reference.sampling import ReferenceSampling

API_VERSION = 1


class ReferenceDevice(HostDevice):
    name = "reference"


@hookimpl
def register_devices() -> list[Device]:
    return [ReferenceDevice()]


@hookimpl
def register_kernels() -> list[type[Kernel[Any]]]:
    return [
        ReferenceAttention,
        ReferenceLinear,
        ReferenceMoE,
        ReferenceNorm,
        ReferenceRotary,
        ReferenceGatedActivation,
        ReferenceRouting,
        ReferenceSampling,
        ReferenceConvolution,
        ReferenceDeltaNet,
        ReferenceStateSpace,
        ReferenceLatentAttention,
        ReferenceIndexer,
        ReferenceEncoderAttention,
        ReferenceAdapter,
    ]


@hookimpl
def register_communicators() -> list[type[Communicator]]:
    return [HostGloo]


@hookimpl
def register_drafters() -> list[type[Drafter]]:
    return [NgramDrafter]
