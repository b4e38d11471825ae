"""A model whose vision tower cannot be had still starts, serves text, and says why."""

import json

import pytest
from safetensors.torch import load_file, save_file

from northbridge.errors import RequestError
from northbridge.planning.memory import Measurement
from northbridge.workers import bringup
from northbridge.workers.group import Fault
from tests.support import workers
from tests.support.direct import plan_for
from tests.support.sampled import every
from tests.support.toy_cards import card, device, registry
from tests.support.twins import DEPLOYMENTS
from tests.support.vision import tiny_vision_model

GEMMA = next(each.folder for each in DEPLOYMENTS.values() if "A4B" in each.folder.name)


@pytest.fixture
def folder(tmp_path):
    return tiny_vision_model("gemma3", tmp_path)


def assert_text_only(plan, words):
    assert plan.images is None
    assert any("Only text is served" in each and words in each for each in plan.notices)


def test_the_tower_is_counted_unless_a_flag_leaves_it_out(folder):
    whole = plan_for(folder)
    assert whole.images and "--language-model-only" not in " ".join(whole.notices)
    for flags in ({"language_model_only": True}, {"limit_mm_per_prompt": {"image": 0}}):
        text = plan_for(folder, **flags)
        assert text.images is None and text.notices == whole.notices
        assert text.ranks[0].weight_bytes < whole.ranks[0].weight_bytes
    assert json.loads(whole.to_json())["images"]["most_tokens"] == whole.images.most_tokens


def test_a_tower_that_is_not_in_the_files(folder):
    tensors = load_file(folder / "model.safetensors")
    kept = {name: tensor for name, tensor in tensors.items() if "vision_tower" not in name}
    save_file(kept, folder / "model.safetensors")
    assert_text_only(plan_for(folder), "The files lack the vision tower")


def test_real_weights_are_not_given_default_image_settings(folder):
    (folder / "preprocessor_config.json").unlink()
    assert_text_only(plan_for(folder), "no preprocessor_config.json")
    assert plan_for(folder, load_format="dummy").images


def test_a_step_that_cannot_take_an_image_whole(folder):
    assert_text_only(plan_for(folder, max_num_batched_tokens=2), "--max-num-batched-tokens is 2")


def test_a_tower_that_does_not_fit():
    flags = {"max_model_len": 1024, "max_num_seqs": 1, "gpu_memory_utilization": 1.0}

    def plan(memory_bytes, **more):
        cards = registry(device(card("toy", memory_bytes)))
        return plan_for(GEMMA, cards, hardware="toy", **flags, **more)

    (text,) = plan(80 << 30, language_model_only=True).ranks
    enough_for_text = text.weight_bytes + text.activation_bytes + text.kv_bytes + (600 << 20)
    assert plan(80 << 30).images
    assert_text_only(plan(enough_for_text), "With the vision tower: Rank 0 needs")


def test_a_tower_whose_kernels_cannot_be_captured_leaves_the_decodes_captured(folder):
    plan = plan_for(folder, hardware="t4")
    assert plan.images and plan.capture
    assert not all(choice.capturable for choice in plan.ranks[0].kernel_choices())


@pytest.mark.parametrize("phase", every(2, ["rehearsing", "settling"]))
def test_a_tower_that_the_ranks_find_no_room_for(folder, monkeypatch, phase):
    settle, rehearse = bringup.settle, bringup.Bringup._rehearse_once

    def out_of_memory(self):
        if self.plan.images:
            raise Fault("Rank 0 ran out of memory.")
        rehearse(self)

    def short_of_memory(plan, measurements):
        return settle(plan, [Measurement(1 << 10, 0)] if plan.images else measurements)

    if phase == "settling":
        monkeypatch.setattr(bringup, "settle", short_of_memory)
    else:
        monkeypatch.setattr(bringup.Bringup, "_rehearse_once", out_of_memory)
    with workers.start(folder) as llm:
        assert_text_only(llm.engine.plan, "With the vision tower")
        (output,) = llm.generate("Hello", workers.greedy(3), use_tqdm=False)
        assert len(output.outputs[0].token_ids) == 3
        with pytest.raises(RequestError, match=r"takes no images\. With the vision tower"):
            llm.engine.images.check_count(1)
