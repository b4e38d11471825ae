"""An adapter that cannot be served exactly is refused while planning, by name."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from northbridge.config import EngineConfig
from northbridge.config.adapters import named_adapters
from northbridge.errors import Refusal
from northbridge.planning.adapters import fit_adapter
from tests.support.adapters import write_adapter
from tests.support.checkpoints import edit_json
from tests.support.direct import plan_for
from tests.support.tiny import tiny_model

WEIGHTS = "adapter_model.safetensors"
QUERY = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny_model("llama", tmp_path_factory.mktemp("base"))


@pytest.fixture
def adapter(base, tmp_path):
    return write_adapter(base, tmp_path / "adapter")[0]


def refusal(base, adapter):
    with pytest.raises(Refusal) as refused:
        plan_for(base, enable_lora=True, lora_modules=(f"tuned={adapter}",))
    return str(refused.value)


def edit_tensors(adapter, change):
    tensors = load_file(adapter / WEIGHTS)
    change(tensors)
    save_file(tensors, adapter / WEIGHTS)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "settings, words",
    [
        ({"use_dora": True}, "DoRA"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"bias": "all"}, "trained biases"),
        ({"trainable_token_indices": [5]}, "trained tokens"),
        ({"init_lora_weights": "pissa"}, "pissa has changed"),
        ({"target_modules": ["embed_tokens"]}, "embed_tokens"),
        ({"target_modules": ["lm_head"]}, "lm_head"),
        ({"r": 17}, "Pass --max-lora-rank 17"),
        ({"rank_pattern": {"v_proj": 20}}, "Pass --max-lora-rank 20"),
    ],
)
def test_what_peft_can_write_and_we_cannot_run(base, tmp_path, settings, words):
    assert words in refusal(base, write_adapter(base, tmp_path, **settings)[0])


@pytest.mark.filterwarnings("ignore")
def test_adapters_on_experts_stacked_or_one_by_one(tmp_path):
    base = tiny_model("qwen3_moe", tmp_path / "base")
    stacked = {"target_modules": [], "target_parameters": ["experts.down_proj"]}
    assert "adapters on experts" in refusal(base, write_adapter(base, tmp_path / "a", **stacked)[0])

    adapter, _ = write_adapter(base, tmp_path / "b", target_modules=["q_proj"])
    expert = "base_model.model.model.layers.0.mlp.experts.3.up_proj"
    more = {
        f"{expert}.lora_A.weight": torch.ones(4, 96),
        f"{expert}.lora_B.weight": torch.ones(8, 4),
    }
    edit_tensors(adapter, lambda tensors: tensors.update(more))
    assert "adapters on experts" in refusal(base, adapter)


@pytest.mark.parametrize(
    "other, words",
    [
        ({"intermediate_size": 64}, "of 96 x 136, and this model's is 96 x 64"),
        ({"num_hidden_layers": 1}, "layers.1"),
    ],
)
def test_an_adapter_for_another_model(adapter, tmp_path, other, words):
    assert words in refusal(tiny_model("llama", tmp_path / "other", **other), adapter)


def test_an_untrained_adapter_for_another_model(base, adapter):
    def rename(tensors):
        for name in list(tensors):
            tensors[name.replace("layers", "blocks")] = tensors.pop(name).zero_()

    edit_tensors(adapter, rename)
    assert "blocks.0" in refusal(base, adapter)


@pytest.mark.parametrize(
    "damage, words",
    [
        (lambda at: shutil.rmtree(at), "There is no folder"),
        (lambda at: (at / "adapter_config.json").unlink(), "no adapter_config.json"),
        (lambda at: (at / WEIGHTS).unlink(), f"no {WEIGHTS}"),
        (lambda at: (at / WEIGHTS).write_bytes((at / WEIGHTS).read_bytes()[:-9]), WEIGHTS),
        (lambda at: edit_json(at / "adapter_config.json", lambda c: c.pop("lora_alpha")), "alpha"),
        (lambda at: edit_tensors(at, lambda t: t.pop(f"{QUERY}.lora_B.weight")), "lacks"),
        (lambda at: edit_tensors(at, lambda t: t[f"{QUERY}.lora_A.weight"].div_(0)), "not finite"),
    ],
)
def test_damaged_files(base, adapter, damage, words):
    damage(adapter)
    assert words in refusal(base, adapter)


def test_the_weights_file_in_place_of_its_folder(base, adapter):
    assert "holds a PEFT adapter's adapter_config.json" in refusal(base, adapter / WEIGHTS)


def test_a_vision_towers_adapters_are_left_out_only_while_they_do_nothing(base, adapter):
    plan = plan_for(base, enable_lora=True)
    without = fit_adapter(plan, str(adapter))
    module = "base_model.model.model.vision_tower.encoder.layers.0.self_attn.q_proj"
    up = torch.zeros(96, 4)
    more = {f"{module}.lora_A.weight": torch.ones(4, 96), f"{module}.lora_B.weight": up}
    edit_tensors(adapter, lambda tensors: tensors.update(more))
    assert fit_adapter(plan, str(adapter)) == without
    up[0, 0] = 1
    edit_tensors(adapter, lambda tensors: tensors.update(more))
    assert "vision_tower" in refusal(base, adapter)


@pytest.mark.parametrize(
    "modules, words",
    [(["tuned"], "NAME=PATH"), (["=x"], "NAME=PATH"), (["a=x", "a=y"], "two adapters named 'a'")],
)
def test_badly_named_modules(modules, words):
    with pytest.raises(Refusal, match=words):
        EngineConfig.from_kwargs(model="m", enable_lora=True, lora_modules=modules)


def test_modules_as_json_and_yaml_give_them():
    described = {"name": "tuned", "path": "a=b", "base_model_name": "m"}
    for entry in (json.dumps(described), described, "tuned=a=b"):
        config = EngineConfig.from_kwargs(model="m", enable_lora=True, lora_modules=[entry])
        assert named_adapters(config.lora_modules) == {"tuned": "a=b"}
    with pytest.raises(Refusal, match="needs --enable-lora"):
        EngineConfig.from_kwargs(model="m", lora_modules=["tuned=x"])
