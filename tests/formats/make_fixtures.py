"""Writes tests/data/quantized with the libraries that own the formats, which are too heavy to
install for every test run. From the repository's root, in an environment of its own:

    pip install -e . auto-round==0.16.1 nvidia-modelopt==0.49.0 compressed-tensors==0.12.2
    python -m tests.formats.make_fixtures [NAME...]

Each folder is the checkpoint as the library saved it, and values.npz holds the same library's
dequantized weights. Later versions of compressed-tensors no longer write act-order.
"""

import json
import shutil
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.tiny import random_tokens, tiny_model

FIXTURES = Path(__file__).parents[1] / "data" / "quantized"
SIZES = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "moe_intermediate_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "num_experts": 3,
    "num_experts_per_tok": 2,
    "tie_word_embeddings": True,
}


def modules_with(tensors, part):
    names = [name.removesuffix(f".{part}") for name in tensors if name.endswith(f".{part}")]
    assert any(".experts." in name for name in names), "the library left the experts alone"
    return {
        module: {
            n.rpartition(".")[2]: t for n, t in tensors.items() if n.rpartition(".")[0] == module
        }
        for module in names
    }


def save(source, folder, tensors, settings):
    config = json.loads((source / "config.json").read_text())
    config["quantization_config"] = config.get("quantization_config", {}) | settings
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def auto_round(dense, folder, format, **settings):
    from auto_round import AutoRound

    model = transformers.AutoModelForCausalLM.from_pretrained(dense, dtype=torch.bfloat16)
    tokenizer = transformers.AutoTokenizer.from_pretrained(dense)
    rounder = AutoRound(model, tokenizer, iters=0, disable_opt_rtn=True, **settings)
    rounder.quantize_and_save(str(folder / "saved"), format=format)
    for file in next(folder.rglob("config.json")).parent.iterdir():
        shutil.move(file, folder)
    return load_file(folder / "model.safetensors")


def awq(dense, folder):
    from auto_round.export.export_to_awq.utils import dequantize_gemm

    tensors = auto_round(dense, folder, "auto_awq", bits=4, group_size=32, sym=False)
    return {
        name: dequantize_gemm(parts["qweight"], parts["qzeros"], parts["scales"].float(), 4, 32).T
        for name, parts in modules_with(tensors, "qweight").items()
    }


def gptq(dense, folder, bits=4, group_size=32, sym=False, act_order=False):
    """auto-round reads act-order but does not write it, so for that we shuffle its g_idx."""
    from auto_round_extension.torch.qlinear_torch_zp import QuantLinear

    tensors = auto_round(dense, folder, "auto_gptq", bits=bits, group_size=group_size, sym=sym)
    if act_order:
        for name in modules_with(tensors, "qweight"):
            index = tensors[f"{name}.g_idx"]
            tensors[f"{name}.g_idx"] = index[torch.randperm(len(index))]
        save(folder, folder, {n: t.clone() for n, t in tensors.items()}, {"desc_act": True})
    return run_on_identity(QuantLinear, tensors, bits, group_size)


def gptq_v2(dense, folder):
    """auto-round's own layer is GPTQ's without the offset, which is what v2 is."""
    from auto_round.data_type.int import quant_tensor_asym
    from auto_round_extension.torch.qlinear_torch import QuantLinear

    tensors = load_file(dense / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        rows, columns = tensors[name].shape
        linear = torch.nn.Linear(columns, rows, bias=False)
        linear.weight.data, scales, zeros = quant_tensor_asym(tensors.pop(name), 8, 32)
        layer = QuantLinear(8, 32, columns, rows, bias=False)
        layer.device = "cpu"
        layer.pack(linear, scales.view(rows, -1), zeros.view(rows, -1), device="cpu")
        tensors |= layer.state_dict(prefix=name.removesuffix("weight"))
    settings = {"quant_method": "gptq", "checkpoint_format": "gptq_v2", "sym": False}
    save(dense, folder, tensors, settings | {"bits": 8, "group_size": 32})
    return run_on_identity(QuantLinear, tensors, 8, 32)


def run_on_identity(layer_class, tensors, bits, group_size):
    """32 outputs at a time, since with a g_idx the layer drops outputs beyond its input count."""
    values = {}
    for name, parts in modules_with(tensors, "qweight").items():
        columns = len(parts["qweight"]) * 32 // bits
        index = {"g_idx": parts.pop("g_idx")} if "g_idx" in parts else {}
        count = parts["qweight"].shape[1] // 32
        outputs = []
        for piece in range(count):
            layer = layer_class(bits, group_size, columns, 32, bias=False, g_idx=bool(index))
            layer.load_state_dict({n: t.chunk(count, 1)[piece] for n, t in parts.items()} | index)
            outputs.append(layer.float()(torch.eye(columns)).T)
        values[name] = torch.cat(outputs)
    return values


def compressed_act_order(dense, folder):
    from compressed_tensors.compressors import PackedQuantizationCompressor
    from compressed_tensors.quantization import (
        QuantizationArgs,
        QuantizationConfig,
        QuantizationScheme,
    )
    from compressed_tensors.quantization.utils import calculate_qparams

    arguments = QuantizationArgs(num_bits=4, group_size=32, actorder="group")
    compressor = PackedQuantizationCompressor()
    tensors, values = load_file(dense / "model.safetensors"), {}
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        weight = tensors.pop(name)
        index = (torch.randperm(weight.shape[1]) // 32).int()
        groups = weight[:, index.argsort()].view(len(weight), -1, 32)
        scale, _ = calculate_qparams(groups.amin(2), groups.amax(2), arguments)
        parts = compressor.compress_weight(weight, scale, arguments, g_idx=index)
        parts |= {"weight_scale": scale, "weight_g_idx": index}
        module = name.removesuffix(".weight")
        values[module] = compressor.decompress_weight(parts, arguments)
        tensors |= {f"{module}.{part}": tensor for part, tensor in parts.items()}
    config = QuantizationConfig(
        config_groups={"group_0": QuantizationScheme(targets=["Linear"], weights=arguments)},
        format="pack-quantized",
        quantization_status="compressed",
        ignore=["lm_head", "re:.*mlp.gate$"],
    )
    save(dense, folder, tensors, config.model_dump(mode="json"))
    return values


def modelopt(dense, folder, recipe):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    model = transformers.AutoModelForCausalLM.from_pretrained(dense, dtype=torch.bfloat16)
    prompt = torch.tensor([random_tokens(64)])
    mtq.quantize(model, getattr(mtq, recipe), lambda model: model(prompt))
    export_hf_checkpoint(model, export_dir=folder)
    values = {}
    for name, parts in modules_with(
        load_file(folder / "model.safetensors"), "weight_scale"
    ).items():
        weight, scale = parts["weight"], parts["weight_scale"]
        if "weight_scale_2" in parts:
            shape = torch.Size([len(weight), weight.shape[1] * 2])
            values[name] = NVFP4QTensor(shape, torch.float32, weight).dequantize(
                scale=scale, double_scale=parts["weight_scale_2"], block_sizes={-1: 16}
            )
        else:
            stored = FP8QTensor(weight.shape, torch.float32, weight)
            values[name] = stored.dequantize(scale=scale.reshape(-1, 1))
    return values


WRITERS = {
    "awq": awq,
    "gptq": partial(gptq, sym=True),
    "gptq-act-order": partial(gptq, act_order=True),
    "gptq-8bit": partial(gptq, bits=8, group_size=-1, sym=True),
    "gptq-v2": gptq_v2,
    "compressed-act-order": compressed_act_order,
    "modelopt-nvfp4": partial(modelopt, recipe="NVFP4_DEFAULT_CFG"),
    "modelopt-fp8": partial(modelopt, recipe="FP8_DEFAULT_CFG"),
    "modelopt-fp8-channel": partial(modelopt, recipe="FP8_PER_CHANNEL_PER_TOKEN_CFG"),
}


def write(name):
    torch.manual_seed(0)
    folder = FIXTURES / name
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        written = Path(scratch, "written")
        values = WRITERS[name](tiny_model("qwen3_moe", Path(scratch, "dense"), **SIZES), written)
        folder.mkdir(parents=True, exist_ok=True)
        for file in ("config.json", "hf_quant_config.json", "model.safetensors"):
            if (written / file).exists():
                shutil.copyfile(written / file, folder / file)
    arrays = {f"{module}.weight": value.float().numpy() for module, value in values.items()}
    np.savez_compressed(folder / "values.npz", **arrays)


if __name__ == "__main__":
    # A process each, because the libraries patch transformers in ways that break each other.
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        list(pool.map(write, sys.argv[1:] or WRITERS))
