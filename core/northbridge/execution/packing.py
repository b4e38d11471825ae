"""Lays a step's integers end to end, so that one copy takes them all to the device."""

from array import array
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from northbridge.execution.batch import Batch
from northbridge.modeling.step import Input, InputGroup, Step, make_inputs

Copy = Callable[[Tensor, Tensor], None]
"""`Device.upload`, which need not wait for the device as a plain copy does."""

ALIGNMENT = 16
"""Compiled kernels specialize on whether a pointer is a multiple of this many bytes."""
_TYPECODES = {"int32": "i", "int64": "q"}
_DTYPES = {"i": torch.int32, "q": torch.int64}


def upload_step(
    batch: Batch, counts: Mapping[InputGroup, int], device: torch.device, copy: Copy | None = None
) -> tuple[Step, Tensor]:
    """The batch's inputs and its `sample_rows`, on the device."""
    arrays = [array(_TYPECODES[input.dtype], values) for input, values in batch.declared_values()]
    *inputs, sample_rows = upload([*arrays, array("q", batch.sample_rows)], device, copy)
    tensors = iter(inputs)

    def next_tensor(declared: Input) -> Tensor:
        tensor = next(tensors)
        return tensor.view(len(batch.lengths), -1) if declared.per == "page" else tensor

    step = Step(
        **make_inputs(counts, next_tensor),
        decodes=batch.decodes,
        host_query_starts=batch.query_starts,
        host_lengths=batch.lengths,
    )
    return step, sample_rows


def upload(
    parts: "Sequence[array[int]]", device: torch.device, copy: Copy | None = None
) -> list[Tensor]:
    """A tensor for each array of int32 or int64."""
    data, sizes = bytearray(), []
    for part in parts:
        size = len(part) * part.itemsize
        gap = -size % ALIGNMENT
        sizes += [size, gap]
        data += part
        data += bytes(gap)
    on_host = torch.frombuffer(data, dtype=torch.uint8)
    if copy:
        whole = torch.empty_like(on_host, device=device)
        copy(whole, on_host)
    else:
        whole = on_host.to(device)
    pieces = whole.split_with_sizes(sizes)[::2]
    return [piece.view(_DTYPES[part.typecode]) for piece, part in zip(pieces, parts, strict=True)]
