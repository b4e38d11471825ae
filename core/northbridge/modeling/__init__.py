"""The model API: all that a family needs, be it built in or a plugin's."""

from northbridge.checkpoint.pooling import Pooling
from northbridge.modeling.blocks.attention import Attention, QueryGrowth, Rotary
from northbridge.modeling.blocks.convolution import GatedConvolution
from northbridge.modeling.blocks.deepstack import DeepStackEmbedding, WithDeepStack
from northbridge.modeling.blocks.delta_net import DeltaHeads, GatedDeltaNet
from northbridge.modeling.blocks.embedding import Embedding
from northbridge.modeling.blocks.encoder_attention import EncoderAttention
from northbridge.modeling.blocks.head import LogitsHead
from northbridge.modeling.blocks.indexer import Indexer, SharedIndexer
from northbridge.modeling.blocks.latent_attention import LatentAttention, LatentHeads
from northbridge.modeling.blocks.layer import Branches, DecoderLayer, ScaledLayer, SingleLayer
from northbridge.modeling.blocks.mamba2 import Mamba2, MambaHeads
from northbridge.modeling.blocks.mlp import FeedForward, GatedMlp, Mlp
from northbridge.modeling.blocks.moe import LatentMoe, Moe, Router, WithSharedExpert
from northbridge.modeling.blocks.norm import Norm
from northbridge.modeling.blocks.patch_embedding import PatchConvolution, PatchPixels
from northbridge.modeling.blocks.patch_rotary import PatchRope
from northbridge.modeling.blocks.per_layer_embedding import PerLayerEmbedding, WithPerLayerInput
from northbridge.modeling.blocks.wide_norm import norms_across_heads
from northbridge.modeling.builder import Builder
from northbridge.modeling.clipping import ClippingBuilder
from northbridge.modeling.config import FULL, SLIDING, Config, Heads
from northbridge.modeling.draft_head import DraftHead
from northbridge.modeling.family import Family
from northbridge.modeling.patch_tower import MOST_ASPECT_RATIO, PatchTower, Resizer, token_text
from northbridge.modeling.patches import Patching, Segments
from northbridge.modeling.pictures import ImageReader, Picture, ReadImage
from northbridge.modeling.rope import Rope
from northbridge.modeling.shares import Share
from northbridge.modeling.stack import Block, Guide, Layer, Stack
from northbridge.modeling.state import PagedState, RecurrentState
from northbridge.modeling.step import Step
from northbridge.modeling.stored_experts import ExpertForm, ExpertModules
from northbridge.modeling.tower import VisionTower
from northbridge.modeling.vocabulary import Vocabulary

__all__ = [
    "FULL",
    "MOST_ASPECT_RATIO",
    "SLIDING",
    "Attention",
    "Block",
    "Branches",
    "Builder",
    "ClippingBuilder",
    "Config",
    "DecoderLayer",
    "DeepStackEmbedding",
    "DeltaHeads",
    "DraftHead",
    "Embedding",
    "EncoderAttention",
    "ExpertForm",
    "ExpertModules",
    "Family",
    "FeedForward",
    "GatedConvolution",
    "GatedDeltaNet",
    "GatedMlp",
    "Guide",
    "Heads",
    "ImageReader",
    "Indexer",
    "LatentAttention",
    "LatentHeads",
    "LatentMoe",
    "Layer",
    "LogitsHead",
    "Mamba2",
    "MambaHeads",
    "Mlp",
    "Moe",
    "Norm",
    "PagedState",
    "PatchConvolution",
    "PatchPixels",
    "PatchRope",
    "PatchTower",
    "Patching",
    "PerLayerEmbedding",
    "Picture",
    "Pooling",
    "QueryGrowth",
    "ReadImage",
    "RecurrentState",
    "Resizer",
    "Rope",
    "Rotary",
    "Router",
    "ScaledLayer",
    "Segments",
    "Share",
    "SharedIndexer",
    "SingleLayer",
    "Stack",
    "Step",
    "VisionTower",
    "Vocabulary",
    "WithDeepStack",
    "WithPerLayerInput",
    "WithSharedExpert",
    "norms_across_heads",
    "token_text",
]
