"""Every format dequantizes to its own library's values, whole and in any slice."""

import random
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

from northbridge.backend import TensorLayout
from tests.support.checkpoints import open_reader, open_scheme
from tests.support.formats import WRITERS
from tests.support.quantized import unstack_experts


def matrices(reader, twin):
    """Each matrix's module name, its place among stacked experts, and the library's values."""
    tensors = load_file(twin / "model.safetensors")
    for name, tensor in tensors.items():
        if tensor.ndim == 3 and name in reader:
            for index, values in enumerate(tensor):
                yield name.removesuffix(".weight"), (index, len(tensor)), values
        elif tensor.ndim >= 2:
            for part, values in unstack_experts({name: tensor}).items():
                yield part.removesuffix(".weight"), None, values


def role_of(name):
    roles = {"embed_tokens": "embedding", "lm_head": "head", "router": "router"}
    found = [role for word, role in roles.items() if word in name]
    return found[0] if found else "router" if name.endswith(".gate") else "linear"


@pytest.mark.parametrize("format", WRITERS)
def test_any_slice_has_the_librarys_values_and_the_planned_layout(written, format):
    folder, twin = written(format)
    reader, chance = open_reader(folder), random.Random(format)
    packed = []
    for name, expert, values in matrices(reader, twin):
        shape = tuple(values.shape)
        planned, _ = reader.scheme.describe(name, *shape, stacked=expert[1] if expert else 0)
        packed.append(planned.element != "dense")
        cuts = [[range(*sorted(chance.sample(range(n + 1), 2))) for n in shape] for _ in range(3)]
        for rows, columns in [map(range, shape), (range(5, 5), range(shape[1])), *cuts]:
            weight = reader.matrix(name, shape, rows, columns, expert=expert)
            expected = values[rows.start : rows.stop, columns.start : columns.stop]
            if rows:
                torch.testing.assert_close(weight.dequantize(), expected, rtol=3e-7, atol=0)
            assert weight.encoding == planned.from_column(columns.start)
            layouts = {field: TensorLayout.of(tensor) for field, tensor in weight.tensors.items()}
            assert layouts == weight.encoding.layout(len(rows), len(columns), "float32")
    assert sum(packed) > len(packed) / 2


@pytest.mark.parametrize("format", WRITERS)
def test_a_plan_from_the_config_alone_can_be_loaded(written, format):
    """This is what tests the ignore lists and targets, since headers otherwise settle it."""
    folder, twin = written(format)
    reader = open_reader(folder, headers=False)
    for name, expert, values in matrices(reader, twin):
        weight = reader.matrix(name, tuple(values.shape), role=role_of(name), expert=expert)
        torch.testing.assert_close(weight.dequantize(), values, rtol=3e-7, atol=0)


@pytest.mark.parametrize(
    ("format", "encoding", "rounding"),
    [
        ("w4a16", "int4 g32", None),
        ("w4a8-unpacked", "int4 g32", "int8"),
        ("w8a8", "int8", "int8"),
        ("fp8-block", "fp8_e4m3 g64", "fp8"),
        ("nvfp4", "fp4_e2m1 g16", "fp4"),
        ("mxfp4", "fp4_e2m1 g32", "fp4"),
        ("native-fp8", "fp8_e4m3 g64", "fp8"),
        ("modelopt-nvfp4", "fp4_e2m1 g16", "fp4"),
        ("modelopt-fp8", "fp8_e4m3", "fp8"),
        ("awq", "int4 g32 asymmetric", None),
        ("gptq", "int4 g32", None),
        ("gptq-act-order", "int4 asymmetric act-order", None),
        ("compressed-act-order", "int4 act-order", None),
    ],
)
def test_what_kernels_are_asked_for(written, format, encoding, rounding):
    described = open_scheme(written(format)[0]).describe("model.layers.0.self_attn.q_proj", 64, 96)
    assert (str(described[0]), described[1]) == (encoding, rounding)


def test_experts_are_stacked_and_padded_with_zeros(written):
    folder, twin = written("gptq-act-order")
    names = [f"model.layers.1.mlp.experts.{index}.down_proj" for index in range(3)]
    read = partial(open_reader(folder).experts, names, 3, (64, 64), None, range(24, 64))
    stack = read(pad_to=(64, 48))
    values = load_file(twin / "model.safetensors")
    for index, name in enumerate(names):
        expected = torch.nn.functional.pad(values[f"{name}.weight"][:, 24:], (0, 8))
        assert stack.expert(index).dequantize().equal(expected)
        alone = read(pad_to=(64, 48), only=range(index, index + 1))
        assert alone.expert(0).dequantize().equal(expected)
