"""From each text's pooled hidden state to its embedding or its score."""

from northbridge.checkpoint.pooling import Pooling
from northbridge.modeling.builder import Builder
from northbridge.modeling.stack import Block
from northbridge.modeling.vocabulary import Vocabulary


def decoder_pooled_head(b: Builder, vocabulary: Vocabulary, pooling: Pooling) -> Block:
    return lambda x, step: x
