"""The inputs of a step that only some plans have: for images, pairs of texts and adapters."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from northbridge.engine.cache.cache import Cache
from northbridge.engine.cache.pictures import PictureManager
from northbridge.engine.request import Request
from northbridge.engine.sequence import Sequence
from northbridge.execution.batch import Batch, PictureUse
from northbridge.planning.plan import Plan


class _Chunk(NamedTuple):
    """The tokens that one sequence computes."""

    request: Request
    start: int
    end: int
    first_row: int


def add_optional_inputs(batch: Batch, sequences: list[Sequence], cache: Cache, plan: Plan) -> None:
    chunks = []
    for index, sequence in enumerate(sequences):
        first_row = batch.query_starts[index]
        start, end = batch.positions[first_row], batch.lengths[index]
        chunks.append(_Chunk(sequence.request, start, end, first_row))

    if cache.adapters:
        slots: list[int] = []
        for chunk in chunks:
            slots += [cache.adapters.slot_of(chunk.request.adapter)] * (chunk.end - chunk.start)
        batch.adapter_slots, batch.adapter_loads = [slots], cache.adapters.take_loads()
    if plan.is_encoder:
        batch.token_types = [_token_types(chunks)]
    if plan.images and cache.pictures:
        with_images = [chunk for chunk in chunks if chunk.request.pictures]
        batch.pictures = list(_pictures(with_images, cache.pictures))
        if plan.images.multi_axis:
            batch.axis_positions = _axis_positions(with_images, batch.positions)
        if plan.images.both_ways:
            batch.ahead = [_ahead(with_images, len(batch.positions))]


def _token_types(chunks: list[_Chunk]) -> list[int]:
    types: list[int] = []
    for request, start, end, _ in chunks:
        types += request.token_types[start:end] if request.token_types else [0] * (end - start)
    return types


def _pictures(chunks: list[_Chunk], manager: PictureManager) -> Iterator[PictureUse]:
    for request, start, end, first_row in chunks:
        if start >= len(request.prompt):
            continue
        for placed in request.pictures:
            first, last = np.searchsorted(placed.positions, (start, end)).tolist()
            if first < last:
                rows = placed.positions[first:last] + (first_row - start)
                yield manager.use(placed, first, rows.tolist())


def _axis_positions(chunks: list[_Chunk], positions: list[int]) -> list[list[int]]:
    axes = [list(positions) for _ in range(3)]
    for request, start, end, first_row in chunks:
        assert request.axis_positions is not None
        of_prompt, shift = request.axis_positions, request.output_shift
        of_output = range(max(start, len(request.prompt)) + shift, end + shift)
        for axis, own in zip(axes, of_prompt[:, start:end].tolist(), strict=True):
            axis[first_row : first_row + end - start] = [*own, *of_output]
    return axes


def _ahead(chunks: list[_Chunk], tokens: int) -> list[int]:
    ahead = [0] * tokens
    for request, start, end, first_row in chunks:
        for span in request.whole_spans:
            for position in range(max(start, span.start), min(end, span.stop)):
                ahead[first_row + position - start] = span.stop - 1 - position
    return ahead
