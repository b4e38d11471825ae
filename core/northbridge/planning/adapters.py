"""Checks an adapter against the linear layers of a plan, and puts it in the workers' form."""

import safetensors.torch
from torch import Tensor

from northbridge.backend import torch_dtype
from northbridge.checkpoint.adapters import MERGE_IT, LowRank, read_adapter
from northbridge.errors import NorthbridgeError
from northbridge.modeling.parts import AdapterPart
from northbridge.planning.plan import Plan

_WRONG_BASE = "Serve it on the model that it was trained on."


def fit_adapter(plan: Plan, path: str) -> bytes:
    """A safetensors file with a `down` and a scaled `up` under each of the checkpoint's modules."""
    adapter = read_adapter(path, plan.config.download_dir)
    shapes, dtype = _adaptable_modules(plan), torch_dtype(plan.dtype)
    highest = max(len(each.down) for each in adapter.values())
    if highest > plan.config.max_lora_rank:
        raise NorthbridgeError(
            f"The adapter {path} has rank {highest}, and --max-lora-rank is "
            f"{plan.config.max_lora_rank}.",
            f"Pass --max-lora-rank {highest}.",
        )
    tensors: dict[str, Tensor] = {}
    for name, low_rank in adapter.items():
        module = _own_name(name, plan, shapes)
        if module is None:
            # Training on text leaves a vision tower's adapters as they start, which is at zero.
            if low_rank.up.any():
                raise _not_adaptable(path, name, plan)
            continue
        _check_shape(path, name, low_rank, shapes[module])
        own = {"down": low_rank.down.to(dtype), "up": low_rank.up.to(dtype)}
        if not all(tensor.isfinite().all() for tensor in own.values()):
            raise NorthbridgeError(
                f"The adapter {path} has values for {name} that are not finite in {plan.dtype}.",
                "Use an earlier checkpoint of it, or a --dtype with a wider range.",
            )
        tensors |= {f"{module}.{part}": tensor.contiguous() for part, tensor in own.items()}
    if not tensors:
        raise _not_adaptable(path, next(iter(adapter)), plan)
    return safetensors.torch.save(tensors)


def _adaptable_modules(plan: Plan) -> dict[str, tuple[int, int]]:
    shapes: dict[str, tuple[int, int]] = {}
    for rank in plan.ranks:
        decoder = rank.blueprint.decoder
        for record in decoder.kinds:
            matrices = [matrix for part in record.of_type(AdapterPart) for matrix in part.matrices]
            for root in decoder.roots(record):
                shapes |= {root + matrix.name: matrix.shape for matrix in matrices}
    return shapes


def _own_name(name: str, plan: Plan, shapes: dict[str, tuple[int, int]]) -> str | None:
    """PEFT names a module as transformers holds it, which need not be as it is stored."""
    decoder = plan.ranks[0].blueprint.decoder
    for prefix in decoder.prefixes:
        module = decoder.prefix + name.removeprefix(prefix)
        if name.startswith(prefix) and module in shapes:
            return module
    return None


def _check_shape(path: str, name: str, low_rank: LowRank, shape: tuple[int, int]) -> None:
    outputs, inputs = len(low_rank.up), low_rank.down.shape[1]
    if (outputs, inputs) != shape:
        raise NorthbridgeError(
            f"The adapter {path} is for a {name} of {outputs} x {inputs}, and this model's is "
            f"{shape[0]} x {shape[1]}.",
            _WRONG_BASE,
        )


def _not_adaptable(path: str, name: str, plan: Plan) -> NorthbridgeError:
    start = f"The adapter {path} changes {name}"
    if "experts" in name.split("."):
        return NorthbridgeError(f"{start}, and adapters on experts are not supported.", MERGE_IT)
    return NorthbridgeError(
        f"{start}, which is not one of the projections in the layers of {plan.source.name}. "
        "Embeddings, heads, vision towers and latent attention's kv_b_proj take no "
        "adapter.",
        f"If it was trained on another model, serve that. Otherwise: {MERGE_IT}",
    )
