"""The plugin API: all that a plugin imports."""

from northbridge.backend.communicator import Communicator, CommunicatorSpec, Rendezvous
from northbridge.backend.device import Device
from northbridge.backend.encodings import Element, Encoding, ScaleType
from northbridge.backend.families import *  # noqa: F403
from northbridge.backend.formats import *  # noqa: F403
from northbridge.backend.hardware import DType, Hardware, Memory, Probe
from northbridge.backend.hooks import API_VERSION, hookimpl
from northbridge.backend.host import HostDevice
from northbridge.backend.kernels import (
    AttentionBatch,
    AttentionKernel,
    GatedActivationKernel,
    Kernel,
    LinearKernel,
    MoEKernel,
    NormKernel,
    RotaryKernel,
    reasons_against,
)
from northbridge.backend.layout import TensorLayout, torch_dtype, total_bytes
from northbridge.backend.process_group import *  # noqa: F403
from northbridge.backend.specs import (
    Activation,
    AttentionSpec,
    CacheType,
    GatedActivationSpec,
    InputRounding,
    LinearSpec,
    MoESpec,
    NormSpec,
    RotarySpec,
    Spec,
)
from northbridge.backend.standin import *  # noqa: F403
from northbridge.backend.weights import (
    PackedWeight,
    decode,
    pack_nibbles,
    random_weight,
    unpack_nibbles,
)
from northbridge.errors import NorthbridgeError
# ruff: noqa: F401
