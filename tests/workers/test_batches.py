"""Seeded properties of packed inputs and of the batches that rehearsal makes up."""

import random
from array import array
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from northbridge.execution.packing import upload
from northbridge.workers import synthetic
from tests.support.simulated import tables_of


@pytest.mark.parametrize("seed", range(20))
def test_packed_arrays_come_back_whole_and_aligned(seed):
    draw = random.Random(seed)
    parts = [array("i", [7])]
    for code, bits in draw.choices([("i", 32), ("q", 64)], k=8):
        values = [draw.getrandbits(bits) - 2 ** (bits - 1) for _ in range(draw.randrange(7))]
        parts.append(array(code, values))
    for part, tensor in zip(parts, upload(parts, torch.device("cpu")), strict=True):
        assert (tensor.tolist(), tensor.itemsize) == (part.tolist(), part.itemsize)
        assert tensor.data_ptr() % 16 == 0


@pytest.mark.parametrize("seed", range(60))
def test_made_up_batches_keep_to_the_limits_and_reach_them(seed):
    draw = random.Random(seed)
    plan = SimpleNamespace(
        max_num_seqs=draw.choice([1, 2, 7, 64]),
        max_num_batched_tokens=draw.choice([1, 2, 5, 100, 512]),
        max_model_len=draw.choice([2, 3, 40, 1000]),
        page_size=draw.choice([1, 8, 16]),
        vocab_size=50,
        state_slots=0,
        input_counts=Counter(),
    )
    plan.max_sampled_rows = plan.max_num_seqs
    pages = [synthetic.pages_for_any_step(plan)]
    warm_up = list(synthetic.warm_up_steps(plan, pages))
    largest = synthetic.largest_step(plan, pages)
    for batch in [*synthetic.prefill_then_decode(plan, pages), largest, *warm_up]:
        counts, (table,), (slots,) = np.diff(batch.query_starts), tables_of(batch), batch.slots
        assert len(counts) <= plan.max_num_seqs
        assert counts.sum() == len(batch.token_ids) <= plan.max_num_batched_tokens
        assert max(batch.lengths) <= plan.max_model_len
        assert (counts[: batch.decodes] == 1).all()
        assert len(set(slots)) == len(slots)
        assert table.max() < pages[0]
        for row, length in enumerate(batch.lengths):
            new = slice(*batch.query_starts[row : row + 2])
            positions = np.arange(length - counts[row], length)
            assert (batch.positions[new] == positions).all()
            page, offset = np.divmod(positions, plan.page_size)
            assert table[row, page].min() > 0
            assert (slots[new] == table[row, page] * plan.page_size + offset).all()

    most = min(plan.max_num_batched_tokens, plan.max_num_seqs * plan.max_model_len)
    assert len(largest.token_ids) == most
    warmed = {(len(batch.token_ids) - 1).bit_length() for batch in warm_up}
    assert warmed == {(tokens - 1).bit_length() for tokens in range(1, most + 1)}
