"""What the planner promises of a vision tower holds, for any image that its reader lets through."""

import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

from northbridge.backend import StandInDevice
from northbridge.engine.images import Images, make_reader
from northbridge.engine.text.loading import load_tokenizer
from northbridge.errors import RequestError
from northbridge.execution.runner import Runner
from northbridge.workers import synthetic
from tests.support import toy_cards
from tests.support.direct import plan_for
from tests.support.tiny import tiny_model, write_tokenizer
from tests.support.vision import VISION_FAMILIES, random_image, reference_inputs

TOWERS = ["idefics3", "gemma3", "qwen2_5_vl", "qwen3_vl", "mistral3"]
TOWERS += ["gemma4", "gemma4_small", "gemma4_unified"]
ODD_SIZES = [(1, 1), (3, 3), (50, 3), (3, 50), (1, 40), (200, 1), (2, 400), (1999, 10)]
# With the fields that stand for them in Gemma 4 Unified, which has no layers.
WIDE_MLP = {"intermediate_size": 8192, "mm_embed_dim": 8192, "output_proj_dims": 8192}
WIDE_STATES = {"hidden_size": 768, "head_dim": 256, "mm_embed_dim": 4096, "output_proj_dims": 4096}
TEXT_MODEL = "language_model|text_model|lm_head"
DEVICE = StandInDevice(toy_cards.card())
REGISTRY = toy_cards.registry(DEVICE)


def images_of(folder, **flags):
    plan = plan_for(folder, **flags)
    tokenizer = load_tokenizer(plan.source, plan.config)
    return Images(plan, tokenizer, make_reader(plan, tokenizer))


def config_alone(folder, into, **vision):
    config = json.loads((folder / "config.json").read_text())
    config["vision_config"] |= vision
    (into / "config.json").write_text(json.dumps(config))
    return into


@pytest.mark.parametrize("family", TOWERS[:6])
def test_an_odd_image_gives_the_processors_tokens_or_a_request_error(seeing, family):
    folder, text = seeing(family), VISION_FAMILIES[family].mark
    images = images_of(folder)
    for size in ODD_SIZES:
        image = random_image(*size)
        try:
            expected = reference_inputs(folder, text, [image])["input_ids"][0].tolist()
        except ValueError:
            with pytest.raises(RequestError, match="cannot be resized"):
                images.prompt(text, [image], 1)
        else:
            assert images.prompt(text, [image], 1).ids == expected
    with pytest.raises(RequestError, match="too thin"):
        images.prompt(text, [random_image(1, 201)], 1)


@pytest.mark.parametrize("least, most", [(1, 1), (4, 40), (300, 300)])
def test_the_plan_has_room_for_whatever_qwens_rounding_gives(seeing, least, most):
    settings = {"min_pixels": least * 64, "max_pixels": most * 64}
    images = images_of(seeing("qwen2_5_vl"), mm_processor_kwargs=settings, max_model_len=512)
    sizes = [(height * ratio, height) for height in (1, 7, 12) for ratio in (1, 3, 70, 130, 200)]
    prompts = [images.prompt(images.mark, [random_image(*size)], 1) for size in sizes]
    assert max(map(len, prompts)) > most


@pytest.mark.parametrize("settings", [{"resample": 99}, {"size": {"longest_edge": "52"}}])
def test_settings_that_no_image_gets_through_are_found_at_the_start(seeing, caplog, settings):
    images = images_of(seeing("idefics3"), mm_processor_kwargs=settings)
    assert images.limit == 0
    assert "Check preprocessor_config.json and --mm-processor-kwargs" in caplog.text


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_colours_must_be_finite(seeing, value):
    plan = plan_for(seeing("idefics3"), mm_processor_kwargs={"image_mean": [value, 0.5, 0.5]})
    assert plan.images is None and "image_mean" in plan.why_no_images


def test_a_tower_that_is_not_supported_is_not_blamed_on_a_missing_file(tmp_path):
    folder = tiny_model("llama4", tmp_path)
    config = json.loads((folder / "config.json").read_text()) | {"vision_config": {}}
    (folder / "config.json").write_text(json.dumps(config))
    assert "is not supported" in plan_for(folder).why_no_images


def test_a_reader_gives_the_same_on_many_threads(seeing):
    images = images_of(seeing("qwen3_vl"))
    several = [random_image(20 + 9 * seed, 70, seed) for seed in range(12)]

    def digest(image):
        return images.prompt(images.mark, [image], 1).pictures[0].digest

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(digest, several)) == [digest(image) for image in several]


@pytest.mark.parametrize("family", TOWERS)
@pytest.mark.parametrize(
    "wide",
    [
        pytest.param({"patch_size": 48, "window_size": 192}, id="pixels"),
        pytest.param(WIDE_MLP, id="mlp", marks=pytest.mark.vendors),
        pytest.param(WIDE_STATES, id="states", marks=pytest.mark.vendors),
    ],
)
def test_the_planned_activations_bound_the_largest_picture(seeing, tmp_path, family, wide):
    vision, settings = dict(wide), {}
    side = 24 * vision.get("patch_size", 4)
    if family in ("idefics3", "gemma3"):
        vision["image_size"] = side
    elif family == "mistral3":
        settings = {"size": {"longest_edge": side}}
    elif family.startswith("qwen"):
        settings = {"min_pixels": 1, "max_pixels": 2 * side**2}
    else:
        settings = {"max_soft_tokens": 70}
    plan = plan_for(
        config_alone(seeing(family), tmp_path, **vision),
        REGISTRY,
        device="toy",
        load_format="dummy",
        dtype="bfloat16",
        mm_processor_kwargs=settings,
        max_num_batched_tokens=72,
        max_num_seqs=1,
    )
    links = {"tensor_link": None, "pipeline_link": None}
    runner = Runner(plan, 0, REGISTRY, DEVICE, DEVICE.activate(0, 1), **links)
    assert runner.model.held_bytes().weights == plan.ranks[0].weight_bytes
    pages = [synthetic.pages_for_any_step(plan)] * len(plan.pools)
    runner.model.allocate_state(pages, slots=0)
    picture = runner.model.pictures.example(plan.images.most_tokens)
    assert picture.tokens == plan.images.most_tokens
    before = DEVICE.memory().used
    runner.step(synthetic.picture_step(plan, pages, picture))
    # The room for other pictures' features would hide a shortfall.
    kept = (plan.images.cached_tokens - picture.tokens) * plan.images.feature_size * 2
    share = (DEVICE.memory().peak - before) / (plan.ranks[0].activation_bytes - kept)
    assert 0.1 < share <= 1


@pytest.mark.parametrize(
    "family, vision, settings, reason",
    [
        ("idefics3", {"hidden_act": "quick_gelu"}, {}, "vision_config.hidden_act is 'quick_gelu'"),
        ("idefics3", {}, {"max_image_size": {"longest_edge": 64}}, "image processor's is 64"),
        ("gemma3", {"num_channels": 1}, {}, "vision_config.num_channels is 1"),
        ("gemma3", {}, {"do_resize": False}, "do_resize is False"),
        ("qwen2_5_vl", {"out_hidden_size": 64}, {}, "out_hidden_size is 64"),
        ("qwen3_vl", {"deepstack_visual_indexes": [7]}, {}, "deepstack_visual_indexes"),
        ("qwen3_vl", {}, {"max_pixels": "many"}, "max_pixels must be a positive whole number"),
        ("mistral3", {"rope_parameters": {"rope_type": "yarn"}}, {}, "rope_type is 'yarn'"),
        ("gemma4", {}, {"max_soft_tokens": 100}, "max_soft_tokens must be one of"),
        ("gemma4_unified", {}, {"max_soft_tokens": 140}, "mm_posemb_size is below"),
    ],
)
def test_an_unsupported_tower_leaves_text(seeing, tmp_path, family, vision, settings, reason):
    folder = config_alone(seeing(family), tmp_path, **vision)
    plan = plan_for(folder, load_format="dummy", mm_processor_kwargs=settings)
    assert plan.images is None and reason in plan.why_no_images
    assert any(reason in notice for notice in plan.notices)


def test_a_tokenizer_without_the_image_token_leaves_text(seeing, tmp_path, caplog):
    write_tokenizer(tmp_path)
    images = images_of(seeing("idefics3"), tokenizer=str(tmp_path))
    assert "Only text is served. The tokenizer cannot write token 320" in caplog.text
    with pytest.raises(RequestError, match="Its tokenizer"):
        images.check_count(1)


@pytest.mark.parametrize("family", ["gemma3", "qwen3_vl"])
def test_without_its_tower_a_decoder_pays_for_none_of_it(seeing, family):
    plan = plan_for(seeing(family), language_model_only=True)
    assert plan.stage_width == plan.hidden_size
    assert not any("both_ways" in spec.features() for _, spec, _ in plan.specs())


@pytest.mark.parametrize("family", TOWERS)
def test_quantizing_on_load_leaves_the_tower_as_it_is(seeing, family):
    def tower_and_decoder_bytes(**flags):
        whole = plan_for(seeing(family), **flags).ranks[0].weight_bytes
        decoder = plan_for(seeing(family), language_model_only=True, **flags).ranks[0].weight_bytes
        return whole - decoder, decoder

    tower, decoder = tower_and_decoder_bytes()
    quantized_tower, quantized_decoder = tower_and_decoder_bytes(quantization="int4")
    assert quantized_tower == tower and quantized_decoder < decoder


@pytest.mark.vendors
@pytest.mark.parametrize("family", TOWERS)
def test_a_tower_holds_what_transformers_has_for_a_config_of_defaults(tmp_path, family):
    tiny = VISION_FAMILIES[family]
    text = tiny.text
    if family.startswith("qwen"):
        text = text | {"hidden_size": 3584, "num_attention_heads": 224}
    # Gemma 3's tower has a head of its own by default, which no picture goes through.
    vision = {"vision_use_head": False, "image_size": 512} if family == "gemma3" else {}
    if family == "idefics3":
        vision = {"image_size": 256}
    raw = {"model_type": tiny.model_type, "text_config": text, "vision_config": vision}
    (tmp_path / "config.json").write_text(json.dumps(raw))
    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(tmp_path)
        model = transformers.AutoModelForImageTextToText.from_config(config)
    theirs = [t for name, t in model.state_dict().items() if not re.search(TEXT_MODEL, name)]

    whole, decoder = (
        plan_for(tmp_path, dtype="float32", load_format="dummy", language_model_only=only)
        for only in (False, True)
    )
    assert whole.images, whole.why_no_images
    ours = whole.ranks[0].weight_bytes - decoder.ranks[0].weight_bytes
    assert ours == 4 * sum(tensor.numel() for tensor in theirs)


def test_planning_a_tower_imports_neither_transformers_nor_pil(seeing):
    code = (
        "import sys; from tests.support.direct import plan_for\n"
        "assert all(plan_for(folder).images for folder in sys.argv[1:])\n"
        "assert not {'transformers', 'PIL'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code, *map(seeing, TOWERS)], check=True)
