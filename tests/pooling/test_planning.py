"""What a model's files and the flags make of it, and what is refused."""

import json
import shutil

import pytest

from northbridge import registry
from northbridge.config import EngineConfig
from northbridge.errors import Refusal
from northbridge.planning.planner import make_plan
from tests.pooling import checkpoints as tiny
from tests.pooling.checkpoints import NORMALIZE, pooling_by, write_json, write_modules

MEAN = pooling_by("mean_tokens")
LARGE = {
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_attention_heads": 16,
    "num_hidden_layers": 24,
    "id2label": {"0": "LABEL_0"},
}


def plan(folder, **settings):
    return make_plan(EngineConfig(model=str(folder), **settings), registry.installed())


def named(architecture, **fields):
    return {"hf_overrides": {"architectures": [architecture], **fields}}


def by_tokens(tokens, **fields):
    return named("Qwen3ForSequenceClassification", classifier_from_token=tokens, **fields)


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("originals")
    return tiny.tiny_encoder(folder / "encoder"), tiny.tiny_generator(folder / "decoder")


@pytest.fixture
def encoder(originals, tmp_path):
    return shutil.copytree(originals[0], tmp_path / "encoder")


@pytest.fixture
def decoder(originals, tmp_path):
    return shutil.copytree(originals[1], tmp_path / "decoder")


@pytest.mark.parametrize(
    ("architecture", "model_type", "vocab_size", "positions", "task", "context"),
    [
        ("BertModel", "bert", 30522, 512, "embed", 512),
        ("XLMRobertaForSequenceClassification", "xlm-roberta", 250002, 8194, "score", 8192),
    ],
)
def test_large_encoders_plan_from_their_config_alone(
    tmp_path, architecture, model_type, vocab_size, positions, task, context
):
    sizes = {"vocab_size": vocab_size, "max_position_embeddings": positions, **LARGE}
    kind = {"architectures": [architecture], "model_type": model_type}
    write_json(tmp_path / "config.json", kind | sizes)
    made = plan(tmp_path)
    assert (made.pooling.task, made.pooling.method, made.max_model_len) == (task, "cls", context)


def test_a_decoder_generates_unless_its_files_or_the_flags_say_otherwise(decoder):
    assert plan(decoder).pooling is None
    assert plan(decoder, runner="pooling").pooling.method == "last"
    assert plan(decoder, **named("Qwen3Model")).pooling.task == "embed"
    write_modules(decoder, pooling_by("lasttoken"), NORMALIZE)
    made = plan(decoder)
    assert made.pooling.task == "embed" and made.caches_prefixes
    assert plan(decoder, runner="generate").pooling is None


def test_a_generator_whose_class_ends_in_model_generates(tmp_path):
    sizes = {"vocab_size": 99, "n_embd": 32, "n_layer": 1, "n_head": 2, "model_type": "gpt2"}
    write_json(tmp_path / "config.json", sizes)
    assert plan(tmp_path, **named("GPT2LMHeadModel")).pooling is None
    assert plan(tmp_path, **named("GPT2Model")).pooling.task == "embed"


def test_scoring_by_tokens_holds_two_rows_of_the_head(tmp_path):
    folder = tiny.tiny_generator(tmp_path, tied=False)
    scoring = plan(folder, dtype="float32", **by_tokens([tiny.NO, tiny.YES]))
    embedding = plan(folder, dtype="float32", runner="pooling")
    added = scoring.ranks[0].weight_bytes - embedding.ranks[0].weight_bytes
    assert added == 2 * scoring.hidden_size * 4


def test_the_flag_replaces_the_files(encoder):
    write_modules(encoder, pooling_by("weightedmean_tokens"), transformer={"max_seq_length": 20})
    asked = {"pooling_type": "CLS", "normalize": True, "dimensions": 8, "softmax": False}
    made = plan(encoder, pooler_config=asked)
    assert (made.pooling.method, made.pooling.use_activation) == ("cls", True)
    assert (made.pooling.dimensions, made.max_model_len) == (8, 20)
    assert plan(encoder, pooler_config=asked, max_model_len=100).max_model_len == 100


@pytest.mark.parametrize(
    ("modules", "files", "words"),
    [
        ([MEAN, ("Dense", {}), NORMALIZE], {}, "Transformer, Pooling, Dense, Normalize"),
        ([MEAN, MEAN], {}, "Pooling, Pooling"),
        ([pooling_by("weightedmean_tokens")], {}, "weightedmean"),
        ([("Pooling", {"pooling_mode": ["cls", "mean"]})], {}, "cls and mean"),
        ([("Pooling", None)], {}, "missing 1_Pooling/config.json"),
        ([("Pooling", {"pooling_mode": 3})], {}, "malformed"),
        ([("LogitScore", {"true_token_id": 1})], {}, "transformer_task"),
        ([MEAN], {"transformer": {"query_length": 32}}, "query_length"),
        ([MEAN], {"transformer": {"max_seq_length": "long"}}, "max_seq_length must be"),
        ([MEAN], {"settings": {"default_prompt_name": "absent"}}, "'absent', and no such"),
        ([MEAN], {"settings": {"truncate_dim": 49}}, "too few for 49"),
        (
            [pooling_by("mean_tokens", include_prompt=False)],
            {"settings": {"prompts": {"query": "Find: "}}},
            "include_prompt",
        ),
    ],
)
def test_what_the_files_ask_for_in_vain_is_refused_by_name(encoder, modules, files, words):
    with pytest.raises(Refusal, match=words):
        plan(write_modules(encoder, *modules, **files))


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("[{", "not a JSON list"),
        (json.dumps([{"type": "own_code.Transformer", "path": ""}]), r"own_code\.Transformer"),
        (json.dumps([{"type": "Pooling", "path": "../other"}]), "outside the model's folder"),
    ],
)
def test_a_bad_list_of_modules_is_refused(encoder, content, words):
    (encoder / "modules.json").write_text(content)
    with pytest.raises(Refusal, match=words):
        plan(encoder)


@pytest.mark.parametrize(
    ("kind", "settings", "words"),
    [
        ("encoder", {"runner": "generate"}, "cannot generate"),
        ("encoder", {"pooler_config": {"pooling_type": "STEP"}}, "STEP"),
        ("encoder", {"pooler_config": {"max_embed_len": 9}}, "max_embed_len"),
        ("encoder", {"hf_overrides": {"position_embedding_type": "relative_key"}}, "relative_key"),
        ("encoder", {"hf_overrides": {"is_decoder": True}}, "causal attention"),
        ("encoder", {"hf_overrides": {"sbert_ce_default_activation_function": "a.B"}}, r"a\.B"),
        ("encoder", named("XLMRobertaForSequenceClassification"), "missing the tensor classifier"),
        ("decoder", {"pooler_config": {"normalize": True}}, "--runner pooling"),
        ("decoder", {"runner": "generate", **named("Qwen3Model")}, "cannot generate"),
        ("decoder", named("Qwen3ForRewardModel"), "Qwen3ForRewardModel is not supported"),
        ("decoder", named("Qwen3ForSequenceClassification"), "2 classes"),
        ("decoder", by_tokens(["n", "perhaps"]), "'perhaps', not a token"),
        ("decoder", by_tokens(["n", "y"], method="no_post_processing"), "two scores"),
        ("decoder", by_tokens(["n", "y"], logit_scale=0.5), "a model with logit_scale"),
    ],
)
def test_a_model_that_cannot_run_as_asked_is_refused(request, kind, settings, words):
    with pytest.raises(Refusal, match=words):
        plan(request.getfixturevalue(kind), **settings)
