"""Tiny random checkpoints with a vision tower, and transformers' answers about images for them."""

import copy
import functools
import importlib
import json
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from tests.support.tiny import FAMILIES, TOKENIZER_SIZE, randomize, write_tokenizer

IMAGE_TOKEN = TOKENIZER_SIZE
_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message['role'] }}\n"
    "{% if message['content'] is string %}{{ message['content'] }}{% else %}"
    "{% for part in message['content'] %}"
    "{% if part['type'] == 'image' %}MARK{% else %}{{ part['text'] }}{% endif %}"
    "{% endfor %}{% endif %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@dataclass(frozen=True, kw_only=True)
class Tiny:
    model_type: str
    text: dict
    vision: dict
    whole: dict
    """The rest of config.json."""
    tokens: dict
    """By their names in transformers. Their ids count from IMAGE_TOKEN."""
    mark: str
    """What the chat template writes for an image."""
    processor: str
    processor_settings: dict = field(default_factory=dict)
    image_processor: str
    image_settings: dict


def _text(family, **changes):
    model_type, fields = FAMILIES[family]
    return fields | {"model_type": model_type} | changes


# Three heads, so that two ranks get unequal shares and a fourth gets none.
_ENCODER = {"hidden_size": 48, "intermediate_size": 72, "num_hidden_layers": 2}
_ENCODER |= {"num_attention_heads": 3, "patch_size": 4}
_COLOURS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.25, 0.2]}

_IDEFICS3 = Tiny(
    model_type="idefics3",
    text=_text("llama"),
    # Two pixels are left over at a tile's edges, as six are in the largest SmolVLM.
    vision=_ENCODER | {"image_size": 26},
    whole={"scale_factor": 2, "image_token_id": IMAGE_TOKEN},
    tokens={
        "image_token": "<image>",
        "fake_image_token": "<fake_token_around_image>",
        "global_image_token": "<global-img>",
        **{f"r{r}c{c}_token": f"<row_{r}_col_{c}>" for r in (1, 2) for c in (1, 2)},
    },
    mark="<image>",
    processor="Idefics3Processor",
    processor_settings={"image_seq_len": 9},
    image_processor="Idefics3ImageProcessor",
    image_settings=_COLOURS
    | {"size": {"longest_edge": 52}, "max_image_size": {"longest_edge": 26}},
)
_GEMMA3 = Tiny(
    model_type="gemma3",
    text=_text("gemma3"),
    vision=_ENCODER | {"image_size": 32, "vision_use_head": False},
    whole={"mm_tokens_per_image": 16, "image_token_index": IMAGE_TOKEN}
    | {"boi_token_index": IMAGE_TOKEN + 1, "eoi_token_index": IMAGE_TOKEN + 2},
    tokens={
        "image_token": "<image_soft_token>",
        "boi_token": "<start_of_image>",
        "eoi_token": "<end_of_image>",
    },
    mark="<start_of_image>",
    processor="Gemma3Processor",
    processor_settings={"image_seq_length": 16},
    image_processor="Gemma3ImageProcessor",
    image_settings=_COLOURS | {"size": {"height": 32, "width": 32}},
)
_QWEN_ENCODER = {"hidden_size": 48, "intermediate_size": 72, "depth": 3, "num_heads": 3}
_QWEN_ENCODER |= {"patch_size": 4, "out_hidden_size": 96}
_AXES = {"rope_type": "default", "rope_theta": 30.0}
_QWEN25 = Tiny(
    model_type="qwen2_5_vl",
    text=FAMILIES["llama"][1] | {"rope_parameters": _AXES | {"mrope_section": [2, 3, 3]}},
    vision=_QWEN_ENCODER | {"window_size": 16, "fullatt_block_indexes": [1]},
    whole={"image_token_id": IMAGE_TOKEN, "video_token_id": IMAGE_TOKEN + 3}
    | {"vision_start_token_id": IMAGE_TOKEN + 1, "vision_end_token_id": IMAGE_TOKEN + 2},
    tokens={
        "image_token": "<|image_pad|>",
        "vision_start_token": "<|vision_start|>",
        "vision_end_token": "<|vision_end|>",
        "video_token": "<|video_pad|>",
    },
    mark="<|vision_start|><|image_pad|><|vision_end|>",
    processor="Qwen2_5_VLProcessor",
    image_processor="Qwen2VLImageProcessor",
    image_settings={"patch_size": 4, "min_pixels": 4 * 64, "max_pixels": 40 * 64},
)
_QWEN3 = replace(
    _QWEN25,
    model_type="qwen3_vl",
    text=FAMILIES["llama"][1]
    | {"head_dim": 32, "rope_parameters": _AXES | {"mrope_section": [7, 5, 4]}},
    vision=_QWEN_ENCODER | {"num_position_embeddings": 49, "deepstack_visual_indexes": [0, 1]},
    processor="Qwen3VLProcessor",
    image_settings=_COLOURS
    | {"patch_size": 4, "size": {"shortest_edge": 4 * 64, "longest_edge": 40 * 64}},
)
_QUARTER = {"rope_parameters": _AXES | {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.25}}
_QWEN35 = replace(
    _QWEN3,
    model_type="qwen3_5",
    text=FAMILIES["qwen3_5"][1] | _QUARTER,
    vision=_QWEN_ENCODER | {"num_position_embeddings": 49},
)
_MISTRAL3 = Tiny(
    model_type="mistral3",
    text=_text("mistral"),
    vision=_ENCODER | {"model_type": "pixtral", "image_size": 48, "hidden_act": "silu"},
    whole={"image_token_index": IMAGE_TOKEN, "tie_word_embeddings": False},
    tokens={
        "image_token": "[IMG]",
        "image_break_token": "[IMG_BREAK]",
        "image_end_token": "[IMG_END]",
    },
    mark="[IMG]",
    processor="PixtralProcessor",
    processor_settings={"patch_size": 4, "spatial_merge_size": 2},
    image_processor="PixtralImageProcessor",
    image_settings={"patch_size": 4, "size": {"longest_edge": 48}},
)
_BOTH_WAYS = {"use_bidirectional_attention": "vision"}
_GEMMA4_ENCODER = _ENCODER | {"num_key_value_heads": 3, "head_dim": 24}
_GEMMA4_ENCODER |= {"position_embedding_size": 210}
_GEMMA4 = Tiny(
    model_type="gemma4",
    text=_text("gemma4", **_BOTH_WAYS),
    vision=_GEMMA4_ENCODER | {"standardize": True},
    whole={"image_token_id": IMAGE_TOKEN, "video_token_id": IMAGE_TOKEN + 3}
    | {"boi_token_id": IMAGE_TOKEN + 1, "eoi_token_id": IMAGE_TOKEN + 2},
    tokens={
        "image_token": "<|image|>",
        "boi_token": "<|image>",
        "eoi_token": "<image|>",
        "video_token": "<|video|>",
        "audio_token": "<|audio|>",
        "boa_token": "<|audio>",
        "eoa_token": "<audio|>",
    },
    mark="<|image|>",
    processor="Gemma4Processor",
    image_processor="Gemma4ImageProcessor",
    image_settings={"patch_size": 4, "max_soft_tokens": 70},
)
_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 40}

VISION_FAMILIES = {
    "idefics3": _IDEFICS3,
    "smolvlm": replace(_IDEFICS3, model_type="smolvlm", image_processor="SmolVLMImageProcessor"),
    "gemma3": _GEMMA3,
    "qwen2_5_vl": _QWEN25,
    "qwen3_vl": _QWEN3,
    "qwen3_vl_moe": replace(_QWEN3, model_type="qwen3_vl_moe", text=_QWEN3.text | _EXPERTS),
    "qwen3_5": _QWEN35,
    "qwen3_5_moe": replace(
        _QWEN35, model_type="qwen3_5_moe", text=FAMILIES["qwen3_5_moe"][1] | _QUARTER
    ),
    "mistral3": _MISTRAL3,
    "ministral3": replace(
        _MISTRAL3,
        text=_text("ministral3"),
        whole=_MISTRAL3.whole | {"multimodal_projector_bias": True},
    ),
    "gemma4": _GEMMA4,
    "gemma4_moe": replace(_GEMMA4, text=_text("gemma4_moe", **_BOTH_WAYS)),
    "gemma4_small": replace(
        _GEMMA4,
        text=_text("gemma4_small", layer_types=FAMILIES["gemma4"][1]["layer_types"] * 3),
        vision=_GEMMA4_ENCODER | {"use_clipped_linears": True},
    ),
    "gemma4_unified": replace(
        _GEMMA4,
        model_type="gemma4_unified",
        # As in the real model, a window holds a whole image.
        text=_text("gemma4_unified", sliding_window=75, **_BOTH_WAYS),
        vision={"patch_size": 4, "mm_embed_dim": 48, "output_proj_dims": 48, "mm_posemb_size": 70},
    ),
}


def tiny_vision_model(family, folder, *, seed=0, **image_settings):
    """Writes a float32 checkpoint with all of a processor's files, and returns its folder."""
    tiny, folder = copy.deepcopy(VISION_FAMILIES[family]), Path(folder)
    config = transformers.AutoConfig.for_model(
        tiny.model_type, text_config=tiny.text, vision_config=tiny.vision, **tiny.whole
    )
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    randomize(model, seed)
    _tame_the_tower(model)
    transformers.utils.logging.disable_progress_bar()
    model.save_pretrained(folder)

    write_tokenizer(folder, added=tiny.tokens.values())
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(
        folder, extra_special_tokens=tiny.tokens
    )
    tokenizer.chat_template = _TEMPLATE.replace("MARK", tiny.mark)
    tokenizer.save_pretrained(folder)
    settings = {"image_processor_type": tiny.image_processor} | tiny.image_settings | image_settings
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    settings = {"processor_class": tiny.processor} | tiny.processor_settings
    (folder / "processor_config.json").write_text(json.dumps(settings))
    return folder


@torch.no_grad()
def _tame_the_tower(model):
    """Gives clips bounds that cut some values, and keeps a convolution's results near 1."""
    for name, tensor in model.state_dict().items():
        if name.endswith(("input_min", "output_min")):
            tensor.neg_()
        elif tensor.ndim >= 4:
            tensor.mul_((tensor.shape[-1] / tensor[0].numel()) ** 0.5)


def random_image(width, height, seed=0):
    """Smooth enough that resizing leaves its parts unlike one another."""
    generator = np.random.default_rng([seed, width, height])
    coarse = Image.fromarray(generator.integers(0, 256, (7, 7, 3), np.uint8))
    smooth = np.array(coarse.resize((width, height)), np.int64)
    noisy = smooth + generator.integers(-30, 30, smooth.shape)
    return Image.fromarray(noisy.clip(0, 255).astype(np.uint8))


def reference_inputs(folder, text, images, **options):
    """What transformers' own processor makes of a prompt that has a mark for each image."""
    folder = Path(folder)
    settings = json.loads((folder / "processor_config.json").read_text())
    kind = _processor_class(settings.pop("processor_class"))
    image_kind = json.loads((folder / "preprocessor_config.json").read_text())[
        "image_processor_type"
    ]
    parts = dict.fromkeys(kind.get_attributes())
    parts["image_processor"] = getattr(transformers, f"{image_kind}Pil").from_pretrained(folder)
    parts["tokenizer"] = transformers.AutoTokenizer.from_pretrained(folder)
    # The parts for video need torchvision, so they are left out.
    with mock.patch.object(kind, "check_argument_for_proper_class"):
        processor = kind(**parts, **settings)
    inputs = processor(
        text=[text], images=[list(images)], add_special_tokens=False, return_tensors="pt", **options
    )
    return dict(inputs)


def _processor_class(name):
    if name != "PixtralProcessor":
        return getattr(transformers, name)
    # It imports one function from the module that needs torchvision. The PIL one has it too.
    package = "transformers.models.pixtral"
    with_pil = importlib.import_module(f"{package}.image_processing_pil_pixtral")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, f"{package}.image_processing_pixtral", with_pil)
        return importlib.import_module(f"{package}.processing_pixtral").PixtralProcessor


@functools.lru_cache(maxsize=1)
def _load(folder):
    model, report = transformers.AutoModelForImageTextToText.from_pretrained(
        folder,
        dtype=torch.float32,
        attn_implementation="sdpa",
        experts_implementation="eager",
        output_loading_info=True,
    )
    assert not report["missing_keys"], f"transformers left these random: {report['missing_keys']}"
    return model.eval()


@torch.no_grad()
def reference_image_logprobs(folder, inputs, output_ids=()):
    """float32 [tokens, vocabulary], for `reference_inputs` and then `output_ids`."""
    model, inputs = _load(str(folder)), dict(inputs)
    output = torch.tensor([list(output_ids)], dtype=torch.int64)
    inputs["input_ids"] = torch.cat([inputs["input_ids"], output], 1)
    del inputs["attention_mask"]
    for name in inputs.keys() & {"token_type_ids", "mm_token_type_ids"}:
        inputs[name] = torch.cat([inputs[name], torch.zeros_like(output)], 1)
    if model.config.model_type == "gemma4_unified":
        inputs |= _merged_patches(inputs, model.config.vision_config.patch_size)
    return model(**inputs, use_cache=False).logits[0].float().log_softmax(-1)


def _merged_patches(inputs, size):
    """Gemma 4 Unified's image processor needs torchvision. It is Gemma 4's, followed by this."""
    images, patches, _ = inputs["pixel_values"].shape
    merged = torch.zeros(images, patches // 9, 3, size, 3, size, 3)
    places = torch.full((images, patches // 9, 2), -1)
    for image, positions in enumerate(inputs["image_position_ids"]):
        across = (int(positions[:, 0].max()) + 1) // 3
        for patch, (x, y) in zip(inputs["pixel_values"][image], positions.tolist(), strict=True):
            if x >= 0:
                token = y // 3 * across + x // 3
                merged[image, token, y % 3, :, x % 3] = patch.view(size, size, 3)
                places[image, token] = torch.tensor([x // 3, y // 3])
    return {"pixel_values": merged.flatten(2), "image_position_ids": places}
