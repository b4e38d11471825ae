"""The bytes that a blueprint takes: weights, a page of each pool, and a step's activations."""

from collections.abc import Iterator

from northbridge.backend import TensorLayout, torch_dtype
from northbridge.models.blueprint import Blueprint, Choice, Floats, LayerPart, parts

# The sampler scores prompts this many rows at a time, and needs these bytes besides the logits.
SCORED_ROWS = 64
_SAMPLER_BYTES_PER_LOGIT = 14
_SAMPLER_BYTES_PER_TOKEN_ID = 1024


def weights(blueprint: Blueprint) -> Iterator[tuple[TensorLayout, int]]:
    """Every tensor that the rank holds, and how many times."""
    for layer in blueprint.layers:
        yield from ((layout, len(layer.indices)) for layout in _held(layer))
    embedding, head = blueprint.embedding, blueprint.head
    yield from ((layout, 1) for layout in _held((embedding, head)))
    if embedding and embedding.table and not (head and head.shares_embedding):
        size = len(embedding.table.rows), blueprint.hidden_size, blueprint.dtype
        yield from ((layout, 1) for layout in embedding.table.encoding.layout(*size).values())


def weight_bytes(blueprint: Blueprint) -> int:
    return sum(layout.bytes * count for layout, count in weights(blueprint))


def page_bytes(blueprint: Blueprint, pool: int) -> int:
    return sum(
        layout.bytes * len(layer.indices)
        for layer in blueprint.layers
        for layout in layer.attention.choice.tensors
        if layer.attention.pool == pool
    )


def activation_bytes(blueprint: Blueprint, tokens: int, sequences: int) -> int:
    """A bound on the largest step's peak, logits and sampling included."""
    element = torch_dtype(blueprint.dtype).itemsize
    # The input, the residual, two terms, and a norm's float32 temporaries.
    stream = tokens * blueprint.hidden_size * (4 * element + 12)
    peak = max(_layer_bytes(layer, tokens, element) for layer in blueprint.layers)
    if head := blueprint.head:
        # This rank's part, the gathered parts, and those joined or in float32.
        logits = max(sequences, SCORED_ROWS) * (element + 4)
        sampler = sequences * _SAMPLER_BYTES_PER_LOGIT + _SAMPLER_BYTES_PER_TOKEN_ID
        peak = max(peak, sum(head.widths) * (logits + sampler) + _workspace(head))
    return stream + peak


def _held(part: object) -> Iterator[TensorLayout]:
    for choice in parts(part, Choice):
        if choice.interface != "attention":
            yield from choice.tensors
    scale = part.scale if isinstance(part, LayerPart) else None
    for floats in parts(part, Floats):
        if floats is not scale:
            yield TensorLayout(floats.shape, floats.dtype)


def _layer_bytes(layer: LayerPart, tokens: int, element: int) -> int:
    spec = layer.attention.choice.spec
    # As projected, normed, rotated and attended.
    widths = [(spec.heads + 2 * spec.kv_heads) * spec.head_size * (4 * element + 8)]
    if layer.mlp:
        # Gate, up and their product, with float32 temporaries if the reference multiplies them.
        plain = layer.mlp.gating is not None and layer.mlp.gating.kernel == "reference"
        widths.append(layer.mlp.down.choice.spec.inputs * (3 * element + 12 * plain))
    return tokens * max(widths) + _workspace(layer)


def _workspace(part: object) -> int:
    return max(choice.workspace_bytes for choice in parts(part, Choice))
