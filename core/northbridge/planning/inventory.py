"""Compares a checkpoint's headers with the tensors that a plan will read."""

import re
from collections.abc import Iterator, Sequence

from northbridge.backend import Encoding
from northbridge.checkpoint.scheme import MISMATCH, Located, Scheme
from northbridge.errors import NorthbridgeError
from northbridge.modeling.parts import ExpertsPart, LinearPart, Matrix, Part, TablePart, TensorPart
from northbridge.modeling.shares import ExpertShares
from northbridge.planning.blueprint import Record
from northbridge.planning.plan import Plan
from northbridge.planning.problems import Problem

Wanted = tuple[str, Matrix | tuple[int, ...]]
"""A module's full name and its matrix, or a plain tensor's and its shape."""

_SHOWN = 3
# Buffers that older libraries saved, and scales for caches and activations, which formats report.
_NEVER_READ = re.compile(r".*(\.inv_freq|\.attn\.(masked_)?bias|_scale(_inv|_2)?|_zero_point)")


def take_inventory(plan: Plan) -> tuple[list[Problem], list[str]]:
    """Gives problems with missing or misshapen tensors, and a notice of those left unread."""
    errors: dict[str, NorthbridgeError] = {}
    read: set[str] = set()
    for each in plan.with_draft:
        for name, wanted in _wanted(each) if each.scheme.headers is not None else ():
            try:
                read.update(_check(each.scheme, name, wanted))
            except NorthbridgeError as error:
                cause = error.cause if each is plan else f"For the draft: {error.cause}"
                errors[cause] = NorthbridgeError(cause, error.remedy)
    if errors:
        return _problems(list(errors.values())), []
    stacks = plan.ranks[0].blueprint.stacks
    in_layers = tuple(stack.layer_prefix.partition("{}")[0] for stack in stacks)
    unread = [
        name
        for name in plan.scheme.headers or ()
        if name.startswith(in_layers) and name not in read and not _NEVER_READ.fullmatch(name)
    ]
    if not unread:
        return [], []
    others = f" or {len(unread) - 1} more of its tensors" if len(unread) > 1 else ""
    return [], [f"By config.json, the model has no use for the checkpoint's {unread[0]}{others}."]


def _check(scheme: Scheme, name: str, wanted: Matrix | tuple[int, ...]) -> list[str]:
    """Gives the names of the tensors that will be read."""
    if not isinstance(wanted, Matrix):
        scheme.check_tensor(name, wanted)
        return [name]
    located = scheme.check_matrix(
        name, wanted.shape, role=wanted.role, stacked=wanted.stacked, transposed=wanted.transposed
    )
    if wanted.experts and scheme.format:
        _check_like_the_first(name, located, wanted)
    return [full for short, full in located.names.items() if short != "bias"]


def _check_like_the_first(name: str, located: Located, first: Matrix) -> None:
    encoding = located.storage.encoding if located.storage else Encoding()
    if encoding != first.encoding:
        raise NorthbridgeError(
            f"{name} is {encoding}, and experts with the same tensors are {first.encoding}.",
            MISMATCH,
        )


def _problems(errors: list[NorthbridgeError]) -> list[Problem]:
    shown = errors[:_SHOWN]
    texts = [error.cause for error in shown]
    if len(errors) > _SHOWN:
        texts[-1] += f" {len(errors) - _SHOWN} more tensors are wrong too."
    texts[-1] += f" {shown[-1].remedy}"
    return [Problem(text) for text in texts]


def _wanted(plan: Plan) -> Iterator[Wanted]:
    for rank in plan.ranks:
        for stack in rank.blueprint.stacks:
            for record in stack.records:
                parts = record.parts if rank.tensor_rank == 0 else _beyond_the_first_rank(record)
                for root in stack.roots(record):
                    for part in parts:
                        yield from _wanted_by(part, root)


def _beyond_the_first_rank(record: Record) -> Sequence[Part]:
    """The first rank of a stage has a part of everything but the others' whole experts."""
    if any(shares.by_expert for shares in record.of_type(ExpertShares)):
        return record.of_type(ExpertsPart)
    return ()


def _wanted_by(part: Part, root: str) -> Iterator[Wanted]:
    if isinstance(part, TensorPart):
        yield root + part.name, part.shape
    elif isinstance(part, TablePart):
        yield from _with_bias(part.matrix, root)
    elif isinstance(part, LinearPart):
        for matrix in part.matrices:
            yield from _with_bias(matrix, root)
    elif isinstance(part, ExpertsPart):
        for matrix in part.matrices:
            for expert in part.experts[:1] if matrix.stacked else part.experts:
                yield from _with_bias(matrix, root, expert)


def _with_bias(matrix: Matrix, root: str, expert: int = 0) -> Iterator[Wanted]:
    yield root + matrix.name.format(expert), matrix
    if matrix.bias:
        name, shape = matrix.bias_tensor(expert)
        yield root + name, shape
