"""The plugin API: devices, kernels, communicators and formats."""

from northbridge.backend.adapters import AdapterKernel, AdapterSpec, AdapterWeights
from northbridge.backend.arithmetic import ceil_div, round_up
from northbridge.backend.buckets import Buckets
from northbridge.backend.communicator import Communicator, CommunicatorSpec, Rendezvous
from northbridge.backend.convolution import ConvolutionKernel, ConvolutionSpec
from northbridge.backend.delta_net import DeltaNetKernel, DeltaNetSpec
from northbridge.backend.device import Device
from northbridge.backend.drafters import Drafter
from northbridge.backend.encoder_attention import EncoderAttentionKernel, EncoderAttentionSpec
from northbridge.backend.encodings import Element, Encoding, ScaleType
from northbridge.backend.families import ExpertNames, ModelFamily, TensorNames
from northbridge.backend.formats import ModuleRole, QuantFormat, Storage, StoredModule, StoredTensor
from northbridge.backend.hardware import DType, Hardware, Memory, Probe
from northbridge.backend.hooks import API_VERSION, hookimpl
from northbridge.backend.host import HostDevice
from northbridge.backend.indexer import IndexerKernel, IndexerSpec
from northbridge.backend.kernels import (
    AttentionBatch,
    AttentionKernel,
    GatedActivationKernel,
    Kernel,
    LinearKernel,
    MoEKernel,
    NormKernel,
    RecurrentBatch,
    RotaryKernel,
    reasons_against,
)
from northbridge.backend.latent_attention import LatentAttentionKernel, LatentAttentionSpec
from northbridge.backend.layout import TensorLayout, torch_dtype, total_bytes
from northbridge.backend.notations import CallForm, ReasoningNotation, ToolNotation
from northbridge.backend.process_group import ProcessGroupCommunicator
from northbridge.backend.reference import Reference
from northbridge.backend.routing import RoutingKernel, RoutingSpec
from northbridge.backend.sampling import Draws, SamplingKernel, SamplingSpec
from northbridge.backend.specs import (
    Activation,
    AttentionSpec,
    CacheType,
    Clamp,
    GatedActivationSpec,
    InputRounding,
    LinearSpec,
    MatrixStateSpec,
    MlpActivation,
    MoESpec,
    NormSpec,
    RotarySpec,
    Spec,
)
from northbridge.backend.standin import StandInDevice
from northbridge.backend.state_space import StateSpaceKernel, StateSpaceSpec
from northbridge.backend.weights import (
    PackedWeight,
    decode,
    pack_nibbles,
    random_weight,
    unpack_nibbles,
)
from northbridge.errors import NorthbridgeError

__all__ = [
    "API_VERSION",
    "Activation",
    "AdapterKernel",
    "AdapterSpec",
    "AdapterWeights",
    "AttentionBatch",
    "AttentionKernel",
    "AttentionSpec",
    "Buckets",
    "CacheType",
    "CallForm",
    "Clamp",
    "Communicator",
    "CommunicatorSpec",
    "ConvolutionKernel",
    "ConvolutionSpec",
    "DType",
    "DeltaNetKernel",
    "DeltaNetSpec",
    "Device",
    "Drafter",
    "Draws",
    "Element",
    "EncoderAttentionKernel",
    "EncoderAttentionSpec",
    "Encoding",
    "ExpertNames",
    "GatedActivationKernel",
    "GatedActivationSpec",
    "Hardware",
    "HostDevice",
    "IndexerKernel",
    "IndexerSpec",
    "InputRounding",
    "Kernel",
    "LatentAttentionKernel",
    "LatentAttentionSpec",
    "LinearKernel",
    "LinearSpec",
    "MatrixStateSpec",
    "Memory",
    "MlpActivation",
    "MoEKernel",
    "MoESpec",
    "ModelFamily",
    "ModuleRole",
    "NormKernel",
    "NormSpec",
    "NorthbridgeError",
    "PackedWeight",
    "Probe",
    "ProcessGroupCommunicator",
    "QuantFormat",
    "ReasoningNotation",
    "RecurrentBatch",
    "Reference",
    "Rendezvous",
    "RotaryKernel",
    "RotarySpec",
    "RoutingKernel",
    "RoutingSpec",
    "SamplingKernel",
    "SamplingSpec",
    "ScaleType",
    "Spec",
    "StandInDevice",
    "StateSpaceKernel",
    "StateSpaceSpec",
    "Storage",
    "StoredModule",
    "StoredTensor",
    "TensorLayout",
    "TensorNames",
    "ToolNotation",
    "ceil_div",
    "decode",
    "hookimpl",
    "pack_nibbles",
    "random_weight",
    "reasons_against",
    "round_up",
    "torch_dtype",
    "total_bytes",
    "unpack_nibbles",
]
