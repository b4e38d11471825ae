"""compressed-tensors, as llm-compressor writes it: int4, int8, FP8, NVFP4 and MXFP4."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from northbridge.backend import (
    Element,
    Encoding,
    InputRounding,
    PackedWeight,
    QuantFormat,
    Storage,
    StoredModule,
    StoredTensor,
    TensorLayout,
    pack_nibbles,
)
from northbridge.formats import packing, settings
from northbridge.formats.scales import FLOATS, WHOLE, Grid

_NAME = "compressed-tensors"
_ELEMENTS: dict[tuple[str, int], Element] = {
    ("int", 4): "int4",
    ("int", 8): "int8",
    ("float", 4): "fp4_e2m1",
    ("float", 8): "fp8_e4m3",
}
_ROUNDINGS: dict[tuple[str, int], InputRounding] = {
    ("int", 8): "int8",
    ("float", 8): "fp8",
    ("float", 4): "fp4",
}
_SCALE_DTYPES = {
    "pack-quantized": FLOATS,
    "int-quantized": FLOATS,
    "float-quantized": FLOATS,
    "naive-quantized": FLOATS,
    "nvfp4-pack-quantized": ("float8_e4m3fn",),
    "mxfp4-pack-quantized": ("uint8",),
    "mxfp8-quantized": ("uint8",),
}


@dataclass(frozen=True)
class _Group:
    """One of the `config_groups`."""

    targets: settings.NamePatterns
    layout: str
    element: Element
    bits: int
    grid: Grid
    symmetric: bool
    act_order: bool
    input_rounding: InputRounding | None

    @property
    def in_words(self) -> bool:
        return self.layout == "pack-quantized"

    @property
    def zeros_in_words(self) -> bool:
        return self.in_words and self.grid.height == 1


class CompressedTensors(QuantFormat):
    names = (_NAME, "compressed_tensors", "sparseml")

    def __init__(self, config: Mapping[str, Any]) -> None:
        if config.get("transform_config"):
            raise settings.unsupported(_NAME, "transforms (transform_config)")
        sparsity = (config.get("sparsity_config") or {}).get("format", "dense")
        if sparsity != "dense":
            raise settings.unsupported(_NAME, f"the sparse layout {sparsity}")
        groups = list((config.get("config_groups") or {}).values())
        self._groups = [_group(g, config.get("format")) for g in groups if g.get("weights")]
        self._ignored = settings.NamePatterns(config.get("ignore"))
        self.notices = _notices(config, groups)

    @classmethod
    def recognize(cls, config: Mapping[str, Any]) -> Self | None:
        return cls(config) if config.get("quant_method") in cls.names else None

    def describe(self, module: StoredModule) -> Storage | None:
        group = self._group_of(module)
        if group is None:
            return None
        rows, columns, grid = module.rows, module.columns, group.grid
        scale = grid.expect(module, "weight_scale", _SCALE_DTYPES[group.layout])
        if group.in_words:
            packed = TensorLayout((rows, packing.words(columns, group.bits)), "int32")
            tensors = {"weight_packed": packed}
        elif group.element == "fp4_e2m1":
            tensors = {"weight_packed": TensorLayout((rows, -(-columns // 2)), "uint8")}
        else:
            dtype = "float8_e4m3fn" if group.element == "fp8_e4m3" else "int8"
            tensors = {"weight": TensorLayout((rows, columns), dtype)}
        tensors["weight_scale"] = scale
        groups = grid.shape(module)[1]
        if not group.symmetric:
            tensors["weight_zero_point"] = (
                TensorLayout((packing.words(rows, group.bits), groups), "int32")
                if group.zeros_in_words
                else grid.expect(module, "weight_zero_point", ("int8",))
            )
        if group.layout == "nvfp4-pack-quantized":
            tensors["weight_global_scale"] = WHOLE.expect(module, "weight_global_scale")
        if group.act_order:
            tensors["weight_g_idx"] = module.expect(
                "weight_g_idx", [(columns,)], ("int32", "int64")
            )
        encoding = Encoding(
            group.element,
            None if group.act_order else grid.width,
            grid.scale_type(scale),
            zero_points=not group.symmetric,
            row_scales="weight_global_scale" in tensors,
            indexed_groups=groups if group.act_order else 0,
        )
        # Early versions saved the zero points of symmetric weights too.
        unused = ("weight_shape", "weight_zero_point")
        return Storage(encoding, tensors, unused, group.input_rounding)

    def read(
        self,
        module: StoredModule,
        storage: Storage,
        tensors: Mapping[str, StoredTensor],
        rows: slice,
        columns: slice,
    ) -> PackedWeight:
        group, encoding = self._group_of(module), storage.encoding
        assert group is not None
        groups = (
            slice(0, encoding.indexed_groups) if group.act_order else group.grid.groups(columns)
        )
        fields = {
            "data": _read_elements(group, tensors, rows, columns),
            "scales": group.grid.read_scales(tensors["weight_scale"], rows, groups),
        }
        if encoding.zero_points:
            fields["zeros"] = _read_zeros(group, tensors["weight_zero_point"], rows, groups)
        elif "weight_zero_point" in tensors and tensors["weight_zero_point"][()].float().any():
            raise ValueError("it has a weight_zero_point, and the config says symmetric")
        if encoding.row_scales:
            divisor = WHOLE.read_scales(tensors["weight_global_scale"], rows, slice(0, 1))
            fields["row_scales"] = 1 / divisor[:, 0]
        if encoding.indexed_groups:
            fields["group_index"] = packing.group_index(
                tensors["weight_g_idx"], columns, groups.stop
            )
        return PackedWeight(encoding, packing.length(columns), **fields)

    def _group_of(self, module: StoredModule) -> _Group | None:
        """A group that targets the module's name comes before one that targets its class."""
        if not module.found and (module.name in self._ignored or module.role == "router"):
            return None
        kind = "Embedding" if module.role.endswith("embedding") else "Linear"
        for target in (module.name, kind):
            for group in self._groups:
                if target in group.targets:
                    return group
        return self._groups[0] if module.found and len(self._groups) == 1 else None


def _read_elements(
    group: _Group, tensors: Mapping[str, StoredTensor], rows: slice, columns: slice
) -> Tensor:
    if group.in_words:
        packed = tensors["weight_packed"][rows, packing.word_slice(columns, group.bits)]
        content = packing.as_bytes(packed, packing.length(columns), group.bits)
        return packing.canonical(content, group.bits)
    if group.element == "fp4_e2m1":
        return tensors["weight_packed"][rows, columns.start // 2 : -(-columns.stop // 2)]
    data = tensors["weight"][rows, columns]
    if group.element == "int4":
        return pack_nibbles(data + 8)
    return data if group.element == "int8" else data.view(torch.uint8)


def _read_zeros(group: _Group, stored: StoredTensor, rows: slice, groups: slice) -> Tensor:
    if not group.zeros_in_words:
        return group.grid.read(stored, rows, groups) + (8 if group.bits == 4 else 0)
    packed = stored[packing.word_slice(rows, group.bits), groups].T
    zeros = packing.unpack(packed, packing.length(rows), group.bits).T
    return packing.canonical(zeros, group.bits).to(torch.int8)


def _number_type(arguments: Mapping[str, Any]) -> tuple[str, int]:
    return arguments.get("type", "int").lower(), arguments.get("num_bits", 8)


def _group(config: Mapping[str, Any], default_layout: str | None) -> _Group:
    weights, inputs = config["weights"], config.get("input_activations")
    kind, bits = _number_type(weights)
    layout = config.get("format") or default_layout
    if (kind, bits) not in _ELEMENTS:
        raise settings.unsupported(_NAME, f"{bits!r}-bit {kind} weights")
    if layout not in _SCALE_DTYPES:
        raise settings.unsupported(_NAME, f"the format {layout!r}")
    element, symmetric = _ELEMENTS[kind, bits], weights.get("symmetric") is not False
    if ("fp4" in layout) != (element == "fp4_e2m1") or (layout, kind) == (
        "pack-quantized",
        "float",
    ):
        raise settings.unsupported(_NAME, f"{element} weights in the format {layout!r}")
    if kind == "float" and not symmetric:
        raise settings.unsupported(_NAME, f"{element} weights with zero points")
    grid = _grid(weights)
    return _Group(
        settings.NamePatterns(config["targets"]),
        layout,
        element,
        int(bits),
        grid,
        symmetric,
        act_order=weights.get("actorder") in ("group", "dynamic", True) and bool(grid.width),
        input_rounding=_ROUNDINGS.get(_number_type(inputs)) if inputs else None,
    )


def _grid(weights: Mapping[str, Any]) -> Grid:
    size = weights.get("group_size")
    strategy = (weights.get("strategy") or ("tensor" if size is None else "group")).lower()
    if strategy == "tensor":
        return WHOLE
    if strategy == "channel":
        return Grid(height=1)
    if strategy in ("group", "tensor_group"):
        return Grid(1, settings.group_size(size))
    if strategy == "block":
        return Grid.of_blocks(weights["block_structure"])
    raise settings.unsupported(_NAME, f"the strategy {strategy!r}")


def _notices(config: Mapping[str, Any], groups: list[Mapping[str, Any]]) -> tuple[str, ...]:
    notices = [settings.QUANTIZED_CACHE] if config.get("kv_cache_scheme") else []
    unrounded = "The checkpoint asks for {} to be quantized. They are kept in the model's dtype."
    for group in groups:
        if group.get("output_activations"):
            notices.append(unrounded.format("layers' outputs"))
        if not (inputs := group.get("input_activations")):
            continue
        if not group.get("weights") or _number_type(inputs) not in _ROUNDINGS:
            notices.append(unrounded.format(f"the inputs of {', '.join(group['targets'][:3])}"))
        elif inputs.get("dynamic") is not True:
            notices.append(settings.STATIC_INPUTS)
    return tuple(dict.fromkeys(notices))
