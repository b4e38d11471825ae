"""A device that declares buckets meets no other shape while serving."""

import random
from collections import Counter
from itertools import pairwise
from types import SimpleNamespace

import pytest

from northbridge import SamplingParams
from northbridge.backend import Buckets
from northbridge.config import EngineConfig
from northbridge.errors import Refusal
from northbridge.execution.batch import table_array
from northbridge.execution.padding import all_shapes, pad, shape_for
from northbridge.planning.buckets import Bounds, within_buckets
from northbridge.planning.kernels import StepLimits
from northbridge.planning.planner import make_plan
from northbridge.planning.problems import Unplannable
from northbridge.registry import installed
from northbridge.workers.synthetic import synthetic_batch
from tests.pooling.checkpoints import tiny_encoder
from tests.support.graph_compiler import PAGE_SIZE
from tests.support.sampled import every
from tests.support.tiny import random_tokens, tiny_model
from tests.support.workers import assert_like_transformers, plugin, start, worker_pids


@pytest.fixture
def graph_device():
    with plugin("tests.support.graph_compiler"):
        yield


def varied_load(llm):
    choose = random.Random(0).choice
    prompts = [random_tokens(choose([1, 2, 7, 19, 33, 70]), seed=seed) for seed in range(12)]
    kinds = [
        {"temperature": 0},
        {"top_p": 0.8, "top_k": 9, "n": 2},
        {"repetition_penalty": 1.3, "logit_bias": {5: 2.0}},
        {"logprobs": 3, "prompt_logprobs": 2},
    ]
    params = [
        SamplingParams(max_tokens=1 + index, ignore_eos=True, seed=0, **kinds[index % 4])
        for index in range(len(prompts))
    ]
    outputs = llm.generate(prompts, params, use_tqdm=False)
    return [[choice.token_ids for choice in output.outputs] for output in outputs]


DEPLOYMENTS = [
    ("qwen3_5_moe", {}),
    ("gemma3", {"tensor_parallel_size": 2}),
    ("deepseek_v32", {"pipeline_parallel_size": 2}),
]


@pytest.mark.parametrize("deployment", every(3, DEPLOYMENTS))
def test_a_varied_load_meets_only_warm_shapes(graph_device, tmp_path, deployment):
    family, ranks = deployment
    folder = tiny_model(family, tmp_path)
    with start(folder, device="graph", **ranks) as llm:
        plan, workers = llm.engine.plan, worker_pids(llm)
        assert {name for kind, _, name in plan.specs() if kind != "sampling"} == {"graph"}
        assert (plan.page_size, plan.max_model_len) == (PAGE_SIZE, 12 * PAGE_SIZE)
        assert_like_transformers(llm, folder)
        padded = varied_load(llm)
        assert worker_pids(llm) == workers
    with start(folder) as llm:
        assert padded == varied_load(llm)


def test_limits_beyond_the_buckets_are_refused_with_an_offer(graph_device, llama):
    limits = {"max_num_seqs": 8, "max_num_batched_tokens": 48, "max_model_len": 200}
    with pytest.raises(Refusal) as raised:
        make_plan(EngineConfig(model=str(llama), device="graph", **limits), installed())
    assert raised.value.offers == (
        "--max-model-len 96 --max-num-seqs 7 --max-num-batched-tokens 40",
    )


def test_a_given_page_size_holds_and_the_plan_says_who_declined_it(graph_device, llama):
    plan = make_plan(EngineConfig(model=str(llama), device="graph", block_size=32), installed())
    (choice,) = [c for c in plan.ranks[0].kernel_choices() if c.interface == "attention"]
    assert plan.page_size == choice.spec.page_size == 32
    assert choice.passed_over == (("graph", "needs pages of 8 tokens"),)
    assert any(notice.startswith("The reference runs attention,") for notice in plan.notices)


@pytest.mark.parametrize("seed", range(40))
def test_any_batch_within_the_limits_pads_to_a_warm_shape(seed):
    draw = random.Random(seed)

    def sizes(most):
        return tuple(sorted(draw.sample(range(1, most), draw.randint(1, 4))))

    declared = Buckets(tokens=sizes(200), sequences=sizes(30), table_widths=sizes(80))
    page_size = draw.choice([4, 16])
    wanted = Bounds(draw.randint(2, 300), StepLimits(draw.randint(1, 20), draw.randint(20, 150)))
    try:
        bounds = within_buckets(wanted, declared, page_size, EngineConfig(model="any"), [])
    except Unplannable as error:
        assert "hold no padded step" in error.problems[0].text
        return
    plan = SimpleNamespace(
        page_size=page_size, state_slots=9, vocab_size=50, input_counts=Counter()
    )
    for _ in range(30):
        counts = [1] * draw.randint(1, bounds.limits.sequences)
        for _ in range(draw.choice([0, 1, 1000])):
            index = draw.randrange(len(counts))
            counts[index] += sum(counts) < bounds.limits.tokens and counts[index] < bounds.context
        counts.sort()
        batch = synthetic_batch(plan, [999], counts, draw.randint(0, bounds.context - counts[0]))
        shape = shape_for(batch, bounds.buckets, page_size)
        assert shape in set(all_shapes(bounds.buckets, page_size))
        padded = pad(batch, shape, {"paged": 1, "recurrent": 1})
        new = [stop - start for start, stop in pairwise(padded.query_starts)]
        assert new == counts + padded.lengths[len(counts) :] and min(new) >= 1
        assert sum(new) == len(padded.slots[0]) == shape.tokens
        assert max(padded.lengths) <= min(bounds.padded_context, shape.table_width * page_size)
        table = table_array(padded.page_tables[0], shape.sequences)
        assert table.shape[1] == shape.table_width and not table[len(counts) :].any()


@pytest.mark.vendors
@pytest.mark.parametrize("method", ["CLS", "MEAN"])
def test_an_encoder_meets_only_warm_shapes(graph_device, tmp_path, method):
    folder, texts = tiny_encoder(tmp_path), ["the river", "a bridge crosses the north", "Hello"]
    settings = {"max_model_len": 32, "pooler_config": {"pooling_type": method}}
    vectors = []
    for device in ("graph", "reference"):
        with start(folder, device=device, **settings) as llm:
            vectors.append([each.outputs.embedding for each in llm.embed(texts, use_tqdm=False)])
            assert llm.engine.stats().restarts == 0
    for padded, plain in zip(*vectors, strict=True):
        assert padded == pytest.approx(plain, abs=1e-5)
