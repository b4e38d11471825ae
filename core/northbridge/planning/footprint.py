"""The bytes that a blueprint takes: weights, a page, a slot, and a step's activations."""

from collections.abc import Iterator, Sequence

from northbridge.backend import DType, TensorLayout, torch_dtype
from northbridge.modeling.parts import (
    AdapterPart,
    ExpertsPart,
    KernelChoice,
    LinearPart,
    PagedPart,
    RecurrentPart,
    TablePart,
    TensorPart,
)
from northbridge.planning.blueprint import Blueprint, Record
from northbridge.planning.kernels import StepLimits
from northbridge.planning.plan import SCORED_ROWS, ImagePlan

_FLOAT32_BYTES = 4
# The sampler's temporaries, for each logit that it works on.
_MASKING_BYTES = 6
_SCORING_BYTES = 17


def weights(record: Record) -> Iterator[TensorLayout]:
    for part in record.parts:
        if isinstance(part, LinearPart | ExpertsPart):
            yield from part.choice.weights
        elif isinstance(part, TablePart | AdapterPart):
            yield from part.weights
        elif isinstance(part, TensorPart):
            yield part.layout


def weight_bytes(blueprint: Blueprint) -> int:
    total = 0
    for record in blueprint.records():
        total += record.copies * sum(layout.bytes for layout in weights(record))
    return total


def page_bytes(blueprint: Blueprint, window: int | None) -> int:
    """Of one page in the pool with this window."""
    total = 0
    for record in blueprint.records():
        for part in record.of_type(PagedPart):
            if part.window == window:
                total += record.copies * sum(layout.bytes for _, layout in part.page)
    return total


def slot_bytes(blueprint: Blueprint) -> int:
    """Of one sequence's recurrent state."""
    total = 0
    for record in blueprint.records():
        for part in record.of_type(RecurrentPart):
            total += record.copies * sum(layout.bytes for _, layout in part.slot)
    return total


def activation_bytes(
    blueprint: Blueprint,
    sampling: Sequence[KernelChoice],
    limits: StepLimits,
    dtype: DType,
    vocab_size: int,
) -> int:
    """A bound on the largest step's peak, with the logits where the rank has `sampling` kernels."""
    element = torch_dtype(dtype).itemsize
    hidden_values = max(stack.tokens * stack.hidden_size for stack in blueprint.stacks)
    # The input, the residual and two terms, and a norm's three float32 temporaries.
    stream = hidden_values * (4 * element + 3 * _FLOAT32_BYTES)
    # What is carried is held as received and as sent on.
    stream += limits.tokens * 2 * blueprint.decoder.carried_size * element
    peak = 0
    for stack in blueprint.stacks:
        peak = max(peak, *(_record_bytes(record, stack.tokens) for record in stack.records))
    if sampling:
        # Logits are held as computed, and then as gathered or as scaled in float32.
        head = limits.logit_rows * vocab_size * (element + _FLOAT32_BYTES)
        head += _record_bytes(blueprint.decoder.ends, limits.logit_rows)
        peak = max(peak, head, _sampling_bytes(sampling, limits, vocab_size))
    return stream + peak


def feature_bytes(images: ImagePlan, limits: StepLimits, dtype: DType) -> int:
    """The pictures' features that are kept, and a step's share of them in pieces and joined."""
    tokens = images.cached_tokens + 2 * limits.tokens
    return tokens * images.feature_size * torch_dtype(dtype).itemsize


def _sampling_bytes(kernels: Sequence[KernelChoice], limits: StepLimits, vocab_size: int) -> int:
    """Beside the logits, the sampler masks a copy, draws from that, and then scores the tokens."""
    sampled = limits.sampled_rows * vocab_size
    masking = sampled * _MASKING_BYTES
    drawing = max(choice.workspace_bytes for choice in kernels)
    choosing = sampled * _FLOAT32_BYTES + max(masking, drawing)
    scoring = SCORED_ROWS * vocab_size * _SCORING_BYTES
    return limits.logit_rows * vocab_size * _FLOAT32_BYTES + max(choosing, scoring)


def _record_bytes(record: Record, tokens: int) -> int:
    workspace = max((choice.workspace_bytes for choice in record.of_type(KernelChoice)), default=0)
    return tokens * record.activation_bytes_per_token + workspace
