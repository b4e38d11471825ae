"""The scheduling of pictures, whole texts and adapters, turn by turn on simulated workers."""

import random

import numpy as np
import pytest

from northbridge.backend import ceil_div
from northbridge.engine import loop as loop_module
from northbridge.engine.adapters import Adapter
from northbridge.engine.prompt import PlacedPicture, Prompt
from northbridge.modeling import Picture
from northbridge.planning.plan import ImagePlan, PagePool
from tests.support.bench import Bench, greedy, text
from tests.support.sampled import every
from tests.support.simulated import expected, toy_input, toy_plan

IMAGE_TOKEN = 21
MOST_TOKENS = 9
ADAPTERS = [Adapter(name, name, name.encode(), name.encode()) for name in "abcd"]


@pytest.fixture(autouse=True)
def never_sleep(monkeypatch):
    monkeypatch.setattr(loop_module, "_IDLE_CHECK_SECONDS", 0)


def images(*, both_ways=False, multi_axis=False, cached_tokens=100):
    return ImagePlan(
        processor={},
        most_tokens=MOST_TOKENS,
        patches_per_token=1,
        cached_tokens=cached_tokens,
        feature_size=1,
        both_ways=both_ways,
        multi_axis=multi_axis,
    )


def picture(rows, columns, content):
    cells = [(0, row, column) for row in range(rows) for column in range(columns)]
    features = 1000 * content + 100 * rows + np.arange(len(cells))
    return Picture({"features": features}, len(cells), np.array(cells).T)


def prompt_of(pieces):
    """Each piece is a picture or a list of tokens."""
    ids, placed = [], []
    for piece in pieces:
        if isinstance(piece, Picture):
            positions = len(ids) + np.arange(piece.tokens)
            placed.append(PlacedPicture(piece, piece.arrays["features"].tobytes(), positions))
            ids += [IMAGE_TOKEN] * piece.tokens
        else:
            ids += piece
    return Prompt(ids, placed)


def expected_tokens(plan, pieces, params, adapter):
    """Walks the pieces, with no spans, chunks or pages."""
    seen, axes, position = [], [], 0
    for piece in [*pieces, [0] * params.max_tokens]:
        if isinstance(piece, Picture):
            features = piece.arrays["features"].tolist()
            for token in range(piece.tokens):
                seen.append(features[token:] if plan.images.both_ways else [features[token]])
                axes.append((position + piece.axis_offsets[:, token]).tolist())
            position = max(axes[-1]) + 1
            continue
        for _ in piece:
            seen.append([])
            axes.append([position] * 3)
            position += 1

    def input_at(position, token):
        own_axes = axes[position] if plan.images.multi_axis else []
        return toy_input(token, seen[position], own_axes, adapter and adapter.data)

    return expected(plan, prompt_of(pieces).ids, params, input_at=input_at)[0]


def random_plan(rng):
    both_ways = rng.random() < 0.5
    page, context = rng.choice([1, 3, 4, 8]), 64
    step = rng.choice([MOST_TOKENS, 12, 40] if both_ways else [1, 4, 12])
    pools = []
    for window in rng.choice([[None], [None, 5], [13]]):
        fewest = PagePool(window, 0).pages_for(context, page, step)
        pools.append((window, fewest + rng.choice([0, 0, ceil_div(20, page), 200])))
    kept = rng.choice([MOST_TOKENS, 20, 100])
    return toy_plan(
        pools,
        page_size=page,
        max_model_len=context,
        max_num_seqs=rng.choice([1, 3, 8]),
        max_num_batched_tokens=step,
        stages=rng.choice([1, 1, 2]),
        max_loras=rng.choice([1, 2, 4]),
        images=images(both_ways=both_ways, multi_axis=rng.random() < 0.5, cached_tokens=kept),
    )


def random_pieces(rng):
    pieces = []
    for _ in range(rng.randint(1, 5)):
        if rng.random() < 0.5:
            pieces.append(picture(*rng.choice([(1, 1), (2, 3), (3, 2), (3, 3)]), rng.randrange(2)))
        else:
            pieces.append(text(rng.choice([1, 4, 7]), rng.randrange(2)))
    return pieces


@pytest.mark.parametrize("seed", every(4, range(240)))
def test_only_its_own_pictures_and_adapter_decide_an_answer(seed):
    rng = random.Random(seed)
    plan = random_plan(rng)
    bench = Bench(plan)
    crashing_steps = set(rng.sample(range(60), rng.choice([0, 0, 1])))

    def crashes_on(batch):
        due = len(bench.workers.batches) in crashing_steps
        crashing_steps.discard(len(bench.workers.batches))
        return due

    bench.workers.crashes_on = crashes_on
    kept, stem = [], random_pieces(rng)
    for _ in range(12):
        shared = stem[: rng.randint(0, 3)]
        pieces = (shared + random_pieces(rng))[:5]
        params, adapter = greedy(rng.choice([1, 3, 14])), rng.choice([None, None, *ADAPTERS])
        stream = bench.add(prompt_of(pieces), params, adapter=adapter)
        kept.append((stream, expected_tokens(plan, pieces, params, adapter)))
        for _ in range(rng.choice([0, 0, 1, 3, 25])):
            bench.loop.turn()
        if rng.random() < 0.1:
            kept.pop(rng.randrange(len(kept)))[0].close()

    for stream, tokens in kept:
        assert bench.finish(stream)[0].token_ids == tokens
    bench.loop.turn()
    bench.assert_all_pages_are_back()


def test_a_picture_is_encoded_once_and_keys_the_prefix_cache():
    bench = Bench(toy_plan(images=images(), max_num_batched_tokens=4))
    first, other = picture(3, 3, 0), picture(3, 3, 1)
    assert bench.run(prompt_of([text(5), first, text(7)])).cached_tokens == 0
    assert bench.run(prompt_of([text(5), first, text(7)])).cached_tokens == 20
    assert bench.run(prompt_of([text(5), other, text(7)])).cached_tokens == 4
    assert bench.run(prompt_of([text(6, seed=1), first, first])).cached_tokens == 0
    assert len(bench.workers.encoded) == 2


def test_a_picture_that_fills_a_step_does_not_wait_for_the_decodes_to_end():
    bench = Bench(toy_plan(images=images(both_ways=True), max_num_batched_tokens=MOST_TOKENS))
    long_answer = bench.add(text(3), greedy(80))
    bench.loop.turn()
    bench.finish(bench.add(prompt_of([picture(3, 3, 0), text(2)])))
    assert not long_answer.finished.is_set()


def test_the_prefix_cache_keeps_adapters_apart():
    bench = Bench(toy_plan(max_loras=2))
    adapters = [None, ADAPTERS[0], ADAPTERS[1], ADAPTERS[0], None]
    deltas = [bench.finish(bench.add(text(9), adapter=adapter))[0] for adapter in adapters]
    assert [delta.cached_tokens for delta in deltas] == [0, 0, 0, 8, 8]
    assert sum(len(batch.adapter_loads) for batch in bench.workers.batches) == 2


def test_a_stream_of_one_adapters_requests_does_not_keep_another_out():
    bench = Bench(toy_plan(max_loras=1))
    bench.add(text(2), greedy(6), adapter=ADAPTERS[0])
    bench.loop.turn()
    other = bench.add(text(30), greedy(2), adapter=ADAPTERS[1])
    base = bench.add(text(2), greedy(1))
    for turn in range(30):
        bench.add(text(2, seed=turn), greedy(6), adapter=ADAPTERS[0])
        bench.loop.turn()
        if turn == 3:
            assert base.finished.is_set()
    assert other.finished.is_set()


@pytest.mark.parametrize("seed", range(10))
def test_texts_that_must_be_whole_are_packed_and_never_cut(seed):
    rng = random.Random(seed)
    plan = toy_plan(whole_prompts=True, max_model_len=32, stages=rng.choice([1, 2]))
    bench = Bench(plan)
    prompts = [text(rng.randint(1, 31), seed=rng.randrange(2)) for _ in range(40)]
    bench.finish(bench.add_call(prompts, greedy(0)))
    batches = bench.workers.batches
    assert all(np.diff(batch.query_starts).tolist() == batch.lengths for batch in batches)
    assert sum(len(batch.lengths) for batch in batches) == len(prompts) > len(batches)
