"""Compares a checkpoint's headers with the tensors that a plan will read."""

import re
from collections.abc import Iterator

from northbridge.backend import Encoding
from northbridge.checkpoint.scheme import Located
from northbridge.errors import NorthbridgeError
from northbridge.models.blueprint import Floats, Matrix, parts
from northbridge.planning.plan import Plan
from northbridge.planning.problems import Problem

_SHOWN = 3
# Buffers that older libraries saved, and scales for caches and activations, which formats report.
_NEVER_READ = re.compile(r".*(\.inv_freq|\.attn\.(masked_)?bias|_scale(_inv|_2)?|_zero_point)")


def take_inventory(plan: Plan) -> tuple[list[Problem], list[str]]:
    """Gives problems with missing or misshapen tensors, and a notice of those left unread."""
    scheme = plan.scheme
    if scheme.headers is None:
        return [], []
    errors: dict[str, NorthbridgeError] = {}
    read: set[str] = set()
    for name, part in _wanted(plan):
        try:
            if isinstance(part, Floats):
                read.add(name)
                scheme.check_tensor(name, part.shape)
                continue
            located = scheme.check_matrix(
                name, part.shape, role=part.role, stacked=part.stacked, transposed=part.transposed
            )
            if part.experts and scheme.format:
                _check_like_the_first(name, located, part)
            read.update(full for short, full in located.names.items() if short != "bias")
        except NorthbridgeError as error:
            errors[error.cause] = error
    if errors:
        texts = list(errors)[:_SHOWN]
        more = (
            f" {len(errors) - _SHOWN} more tensors are wrong too." if len(errors) > _SHOWN else ""
        )
        texts[-1] += f"{more} {errors[texts[-1]].remedy}"
        return [Problem(text) for text in texts], []
    in_layers = plan.ranks[0].blueprint.layer_prefix.partition("{}")[0]
    unread = [
        name
        for name in scheme.headers
        if name.startswith(in_layers) and name not in read and not _NEVER_READ.fullmatch(name)
    ]
    if not unread:
        return [], []
    others = f" or {len(unread) - 1} more of its tensors" if unread[1:] else ""
    return [], [f"By config.json, the model has no use for the checkpoint's {unread[0]}{others}."]


def _check_like_the_first(name: str, located: Located, first: Matrix) -> None:
    encoding = located.storage.encoding if located.storage else Encoding()
    if encoding != first.encoding:
        raise NorthbridgeError(
            f"{name} is {encoding}, and its layer's first expert is {first.encoding}.",
            "Use a checkpoint in which a layer's experts are all quantized alike.",
        )


def _wanted(plan: Plan) -> Iterator[tuple[str, Matrix | Floats]]:
    # The first rank of a stage has a part of everything.
    for blueprint in (rank.blueprint for rank in plan.ranks if rank.tensor_rank == 0):
        yield from _inside("", (blueprint.embedding, blueprint.head))
        for layer in blueprint.layers:
            for index in layer.indices:
                yield from _inside(blueprint.layer_prefix.format(index), layer)


def _inside(prefix: str, whole: object) -> Iterator[tuple[str, Matrix | Floats]]:
    for floats in parts(whole, Floats):
        yield prefix + floats.name, floats
    for matrix in parts(whole, Matrix):
        for expert in range(1 if matrix.stacked else matrix.experts or 1):
            yield prefix + matrix.name.format(expert), matrix
        if matrix.bias:
            bias = Floats(f"{matrix.name}.bias", matrix.shape[:1])
            yield prefix + bias.name, bias
