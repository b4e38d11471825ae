"""Each kind of pooling model against transformers: alone, over ranks, and through a restart."""

import os
import signal
from unittest import mock

import numpy as np
import pytest
import safetensors.torch

from northbridge import LLM, PoolingParams
from northbridge.errors import Refusal, RequestError
from northbridge.pooled import check_pooling_template
from tests.pooling import checkpoints as tiny
from tests.pooling.checkpoints import QUERY, TEXTS
from tests.support.serving import serving
from tests.support.workers import worker_pids

TOLERANCE = 1e-4
BY_TOKENS = {
    "architectures": ["Qwen3ForSequenceClassification"],
    "classifier_from_token": [tiny.NO, tiny.YES],
    "is_original_qwen3_reranker": True,
}
LAYOUTS = {
    "alone": {},
    "ranks": {"tensor_parallel_size": 2},
    "stages": {"pipeline_parallel_size": 2},
}
further = pytest.mark.vendors


def start(folder, **settings):
    return LLM(str(folder), **{"dtype": "float32", "max_num_seqs": 3, **settings})


def vectors(llm, texts=TEXTS, **options):
    return np.array([r.outputs.embedding for r in llm.embed(texts, use_tqdm=False, **options)])


def scores(llm, query=QUERY, texts=TEXTS, **options):
    return np.array([r.outputs.score for r in llm.score(query, texts, use_tqdm=False, **options)])


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, atol=TOLERANCE)


def encoder(architecture, mode, pool):
    def make(folder):
        tiny.tiny_encoder(folder, architecture)
        tiny.write_modules(folder, tiny.pooling_by(mode), tiny.NORMALIZE)
        return vectors, tiny.embeddings(folder, pool), {}

    return make


def cross_encoder(folder):
    tiny.tiny_encoder(folder, "XLMRobertaForSequenceClassification")
    return scores, tiny.classifier_scores(folder), {}


def embedder(folder):
    expected = tiny.embeddings(tiny.tiny_embedder(folder), lambda states: states[-1])
    return vectors, expected, {"max_num_batched_tokens": 16}


def reranker(folder):
    expected = tiny.token_margins(tiny.tiny_reranker(folder), map(tiny.in_template, TEXTS))
    return scores, expected, {"max_num_batched_tokens": 32}


def overridden_reranker(folder):
    prompts = [tiny.in_template(text, instruction=None) for text in TEXTS]
    expected = tiny.token_margins(tiny.tiny_generator(folder, tied=False), prompts).sigmoid()
    return scores, expected, {"hf_overrides": BY_TOKENS, "chat_template": tiny.RERANKER_TEMPLATE}


def converted_reranker(folder):
    return scores, tiny.classifier_scores(tiny.tiny_converted_reranker(folder)), {}


MODELS = {
    "xlm-r": encoder("XLMRobertaModel", "mean_tokens", lambda states: states.mean(0)),
    "roberta": encoder("RobertaForMaskedLM", "cls_token", lambda states: states[0]),
    "bert": encoder("BertModel", "max_tokens", lambda states: states.amax(0)),
    "xlm-r reranker": cross_encoder,
    "qwen3 embedding": embedder,
    "qwen3 reranker": reranker,
    "qwen3 reranker by overrides": overridden_reranker,
    "qwen3 reranker converted": converted_reranker,
}
QUICK = {("xlm-r reranker", "ranks"), ("qwen3 embedding", "stages")}
CASES = [
    pytest.param(model, layout, marks=() if (model, layout) in QUICK else further)
    for model in MODELS
    for layout in LAYOUTS
]


@pytest.mark.parametrize(("model", "layout"), CASES)
def test_results_are_transformers_even_if_a_worker_is_killed(tmp_path, model, layout):
    run, expected, settings = MODELS[model](tmp_path)
    with start(tmp_path, **settings, **LAYOUTS[layout]) as llm:
        assert_close(run(llm), expected)
        if layout == "alone":
            return
        llm.reset_prefix_cache()
        executor, before = llm.engine._executor, list(worker_pids(llm))
        collect, steps = executor.collect, []

        def collect_and_kill():
            steps.append(collect())
            if len(steps) == 1:
                os.kill(before[-1], signal.SIGKILL)
            return steps[-1]

        with mock.patch.object(executor, "collect", collect_and_kill):
            assert_close(run(llm, texts=TEXTS * 3), np.concatenate([expected] * 3))
        assert before[-1] not in worker_pids(llm)


def test_a_reranker_in_its_template_is_sentence_transformers(tmp_path):
    from sentence_transformers import CrossEncoder

    theirs = CrossEncoder(str(tiny.tiny_reranker(tmp_path)), max_length=80)
    documents = [*TEXTS, "the river " * 9000]
    pairs = [(QUERY, document) for document in documents]
    with start(tmp_path, max_model_len=80) as llm:
        assert_close(scores(llm, texts=documents, truncate_prompt_tokens=-1), theirs.predict(pairs))
        assert llm.score(QUERY, "new", use_tqdm=False)[0].num_cached_tokens > 0
        with pytest.raises(RequestError, match=r"index 1: .* set truncate_prompt_tokens"):
            llm.score(QUERY, ["a", "the river " * 100])
        with serving(llm.engine) as server:
            body = {"text_1": QUERY, "text_2": "a", "instruction": "Other"}
            [found] = server.post("/score", **body)["data"]
        assert_close(found["score"], theirs.predict((QUERY, "a"), prompt="Other"))
        with pytest.raises(RequestError, match="leaves a text out"):
            llm.score(QUERY, "a", chat_template="{{ messages[0].content }}")
        check_pooling_template(llm.engine)
        llm.engine.tokenizer.hf.chat_template = "{{ messages[-1].content }}"
        with pytest.raises(Refusal, match="leaves a text out"):
            check_pooling_template(llm.engine)


@further
def test_files_of_the_current_sentence_transformers_are_followed(tmp_path):
    from sentence_transformers import SentenceTransformer

    theirs = SentenceTransformer(
        str(tiny.tiny_generator(tmp_path / "base")),
        prompts={"query": "Find: "},
        default_prompt_name="query",
        truncate_dim=20,
    )
    theirs.max_seq_length = 64
    theirs.save(str(tmp_path / "saved"), create_model_card=False)
    with start(tmp_path / "saved") as llm:
        assert llm.engine.plan.pooling.templating and llm.engine.plan.max_model_len == 64
        assert_close(vectors(llm, truncate_prompt_tokens=-1), theirs.encode(TEXTS))


@further
def test_old_files_with_a_prompt_lower_case_and_tensorflows_names(tmp_path):
    from sentence_transformers import SentenceTransformer

    tiny.write_modules(
        tiny.tiny_encoder(tmp_path, "BertForMaskedLM"),
        tiny.pooling_by("mean_tokens"),
        transformer={"max_seq_length": 24, "do_lower_case": True},
        settings={"prompts": {"query": "Query: "}, "default_prompt_name": "query"},
    )
    expected = SentenceTransformer(str(tmp_path)).encode(TEXTS)
    renamed = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor
        for name, tensor in safetensors.torch.load(
            (tmp_path / "model.safetensors").read_bytes()
        ).items()
    }
    (tmp_path / "model.safetensors").unlink()
    safetensors.torch.save_file(renamed, tmp_path / "model.safetensors")
    with start(tmp_path) as llm:
        assert_close(vectors(llm, truncate_prompt_tokens=-1), expected)


@further
def test_a_generator_pools_when_told_to(tmp_path):
    expected = tiny.embeddings(tiny.tiny_generator(tmp_path), lambda states: states.mean(0))
    with start(tmp_path, runner="pooling", pooler_config={"pooling_type": "MEAN"}) as llm:
        assert_close(vectors(llm), expected)
        raw = vectors(llm, pooling_params=PoolingParams(normalize=False))
        assert np.linalg.norm(raw, axis=1).min() > 2


@further
def test_an_adapter_gives_its_merged_models_embeddings(tmp_path):
    import peft
    import torch
    import transformers

    from northbridge import LoRARequest

    base = tiny.tiny_encoder(tmp_path / "base")
    tiny.write_modules(base, tiny.pooling_by("cls_token"), tiny.NORMALIZE)
    torch.manual_seed(0)
    targets = ["query", "value", "intermediate.dense"]
    config = peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False)
    tuned = peft.get_peft_model(transformers.AutoModel.from_pretrained(base), config)
    tuned.save_pretrained(tmp_path / "adapter")
    merged = tiny.tiny_encoder(tmp_path / "merged")
    tuned.merge_and_unload().save_pretrained(merged)

    expected = tiny.embeddings(base, lambda states: states[0])
    expected[::2] = tiny.embeddings(merged, lambda states: states[0])[::2]
    adapter = LoRARequest("tuned", 1, str(tmp_path / "adapter"))
    with start(base, enable_lora=True) as llm:
        assert_close(vectors(llm, lora_request=[adapter, None] * 3 + [adapter]), expected)
