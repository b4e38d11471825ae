"""A multimodal checkpoint, as transformers writes it, gives its text model."""

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.direct import Ranks, assert_holds_what_was_planned, plan_for
from tests.support.tiny import FAMILIES, random_tokens, randomize

TOKENS = random_tokens(30)
LLAMA = FAMILIES["llama"][1]
# A head of 32 has 16 pairs, and Qwen3.5 turns a quarter of them.
AXES = {"rope_type": "default", "rope_theta": 300.0, "mrope_section": [4, 6, 6]}
QUARTER = AXES | {"mrope_section": [2, 1, 1], "mrope_interleaved": True}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 40}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
QWEN_VISION |= {"out_hidden_size": 96, "deepstack_visual_indexes": []}
PIXTRAL = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 8}
PIXTRAL |= {"num_attention_heads": 2, "model_type": "pixtral"}
MUSE = FAMILIES["mistral"][1] | {"num_hidden_layers": 3, "layer_rope_theta": [1e4, 0, 1e4]}
SMALL_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
SMALL_VISION |= {"num_attention_heads": 2}
LLAMA4_VISION = {"hidden_size": 16, "intermediate_size": 64, "num_hidden_layers": 1}
LLAMA4_VISION |= {"num_attention_heads": 2, "image_size": 28, "vision_output_dim": 16}
LLAMA4_VISION |= {"projector_input_dim": 16, "projector_output_dim": 16}

# The model type, the text config and the vision config, by the family that should be chosen.
WRAPPED = {
    "Qwen2.5-VL": (
        "qwen2_5_vl",
        LLAMA | {"rope_parameters": AXES | {"mrope_section": [2, 3, 3]}},
        QWEN_VISION,
    ),
    "Qwen3-VL": ("qwen3_vl", LLAMA | {"head_dim": 32, "rope_parameters": AXES}, QWEN_VISION),
    "Qwen3-VL-MoE": (
        "qwen3_vl_moe",
        LLAMA | EXPERTS | {"head_dim": 32, "rope_parameters": AXES},
        QWEN_VISION,
    ),
    "Qwen3.5": ("qwen3_5", FAMILIES["qwen3_5"][1] | {"rope_parameters": QUARTER}, QWEN_VISION),
    "Qwen3.5-MoE": ("qwen3_5_moe", FAMILIES["qwen3_5_moe"][1], QWEN_VISION),
    "Llama 4": ("llama4", FAMILIES["llama4"][1], LLAMA4_VISION),
    "Mistral": ("mistral3", FAMILIES["mistral"][1] | {"model_type": "mistral"}, PIXTRAL),
    "Ministral 3": ("mistral3", FAMILIES["ministral3"][1] | {"model_type": "ministral3"}, PIXTRAL),
    "Muse Glimmer": ("muse_glimmer", MUSE, SMALL_VISION),
    "DeepSeek-V3": ("kimi_k25", FAMILIES["deepseek_v3"][1], SMALL_VISION),
}


def respell_as_published(file, family):
    tensors = {}
    for name, tensor in load_file(file).items():
        if family == "Qwen3-VL-MoE" and ".experts." in name:
            tensor = tensor.mT.contiguous()
        # Saving Kimi K2.5 gives its text layers a name that is meant for its vision tower's.
        tensors[name.replace("language_model.model.blocks", "language_model.model.layers")] = tensor
    save_file(tensors, file)


@pytest.mark.parametrize("family", WRAPPED)
def test_the_text_model_matches_transformers(tmp_path, family):
    model_type, text, vision = WRAPPED[family]
    config = transformers.AutoConfig.for_model(
        model_type, text_config=dict(text), vision_config=dict(vision), tie_word_embeddings=False
    )
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    randomize(model)
    model.save_pretrained(tmp_path)
    respell_as_published(tmp_path / "model.safetensors", family)
    with torch.no_grad():
        expected = model.eval()(torch.tensor([TOKENS]), use_cache=False).logits[0].log_softmax(-1)
    ranks = Ranks(plan_for(tmp_path, dtype="float32", tensor_parallel_size=3))
    # It has no image processor's files.
    (notice,) = ranks.plan.notices
    assert ranks.plan.family == family and notice.startswith("Only text is served.")
    assert (ranks.logprobs(TOKENS) - expected).abs().max() < 2e-4
    assert_holds_what_was_planned(ranks)
