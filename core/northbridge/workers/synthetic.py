"""Made-up batches of chosen sizes, for rehearsing and warming up."""

from collections.abc import Iterator, Sequence

import numpy as np

from northbridge.backend import ceil_div
from northbridge.execution.batch import Batch, PictureUse
from northbridge.execution.sampling.batch import SamplingBatch
from northbridge.modeling import Picture
from northbridge.planning.plan import SCORED_ROWS, Plan

_SCORED_TOKENS = 2 * SCORED_ROWS
"""Two chunks, since one's logits may still be held as the next is computed."""


def synthetic_batch(plan: Plan, pages: Sequence[int], new: Sequence[int], cached: int = 0) -> Batch:
    """Sequences with these numbers of new tokens, shortest first, on caches of `pages` pages.

    The first has `cached` tokens from being first in the batch before. Where pages run short
    they are reused, which spoils only results that nobody reads.
    """
    counts = np.array(new, np.int32)
    lengths = counts.copy()
    lengths[0] += cached
    starts = np.concatenate([[0], counts.cumsum()])
    owners = np.repeat(np.arange(len(counts)), counts)
    positions = np.arange(starts[-1]) - (starts[1:] - lengths)[owners]
    widths = np.array([ceil_div(length, plan.page_size) for length in lengths])
    columns = np.arange(widths.max())
    numbered = (widths.cumsum() - widths)[:, None] + columns
    tables = [np.where(columns < widths[:, None], 1 + numbered % (n - 1), 0) for n in pages]
    page_of, offsets = np.divmod(positions, plan.page_size)
    state_slots = list(range(1, len(counts) + 1)) if plan.state_slots else []
    new_slots = state_slots[1:] if cached else state_slots
    groups, zeros = plan.input_counts, [0] * len(positions)
    return Batch(
        token_ids=(np.arange(starts[-1]) * 7919 % plan.vocab_size).tolist(),
        positions=positions.tolist(),
        query_starts=starts.tolist(),
        lengths=lengths.tolist(),
        decodes=int((counts == 1).sum()),
        page_tables=[table.astype(np.int32).tobytes() for table in tables],
        slots=[(table[owners, page_of] * plan.page_size + offsets).tolist() for table in tables],
        state_slots=[state_slots] if state_slots else [],
        state_copies=[(None, slot) for slot in new_slots],
        axis_positions=[positions.tolist()] * groups["axes"],
        ahead=[zeros] * groups["both_ways"],
        token_types=[zeros] * groups["token_types"],
        adapter_slots=[zeros] * groups["adapters"],
        guide_slots=[zeros] * groups["guides"],
        prompt_lengths=lengths[owners].tolist(),
        sample_rows=(starts[1:] - 1).tolist(),
        sampling=SamplingBatch.greedy(len(counts)),
    )


def most_rows(plan: Plan) -> int:
    return min(plan.max_num_seqs, plan.max_num_batched_tokens)


def most_tokens(plan: Plan) -> int:
    return min(plan.max_num_batched_tokens, most_rows(plan) * plan.max_model_len)


def pages_for_any_step(plan: Plan) -> int:
    return 2 + most_rows(plan) + most_tokens(plan) // plan.page_size


def prefill_then_decode(plan: Plan, pages: Sequence[int]) -> Iterator[Batch]:
    prompt = max(1, min(plan.page_size + 3, plan.max_num_batched_tokens, plan.max_model_len - 1))
    yield synthetic_batch(plan, pages, [prompt])
    yield synthetic_batch(plan, pages, [1], cached=min(prompt, plan.max_model_len - 1))


def largest_step(plan: Plan, pages: Sequence[int]) -> Batch:
    """As many tokens and rows as a step may have, sampled in the costliest way."""
    rows, tokens = most_rows(plan), most_tokens(plan)
    batch = synthetic_batch(plan, pages, _spread(plan, tokens, rows))
    batch.sampling = SamplingBatch.worst_case(rows, plan.vocab_size, min(tokens, _SCORED_TOKENS))
    return batch


def picture_step(plan: Plan, pages: Sequence[int], picture: Picture | None) -> Batch:
    """A short prompt that starts with the picture. Only the first stage needs to have one."""
    batch = next(prefill_then_decode(plan, pages))
    if picture:
        rows = range(min(picture.tokens, len(batch.token_ids)))
        batch.pictures = [PictureUse(b"", 0, list(rows), picture)]
    return batch


def warm_up_steps(plan: Plan, pages: Sequence[int]) -> Iterator[Batch]:
    """Every size that a compiled kernel may tell apart: decodes, prefills and mixtures."""
    for rows in powers_of_two(most_rows(plan)):
        yield synthetic_batch(plan, pages, [1] * rows)
    for tokens in powers_of_two(most_tokens(plan))[1:]:
        fewest = ceil_div(tokens, plan.max_model_len)
        yield synthetic_batch(plan, pages, _spread(plan, tokens, fewest))
        if fewest < min(most_rows(plan), tokens - 1):
            yield synthetic_batch(plan, pages, _spread(plan, tokens, fewest + 1))


def logits_rows(plan: Plan) -> list[int]:
    """Prompt scoring asks for logits of more rows than there are sequences."""
    return powers_of_two(min(most_tokens(plan), max(plan.max_sampled_rows, SCORED_ROWS)))


def _spread(plan: Plan, tokens: int, sequences: int) -> list[int]:
    """One token each, and the rest in prompts as long as they may be."""
    counts, spare = [], tokens - sequences
    for _ in range(sequences):
        counts.append(1 + min(spare, plan.max_model_len - 1))
        spare -= counts[-1] - 1
    return counts[::-1]


def powers_of_two(limit: int) -> list[int]:
    return [min(2**exponent, limit) for exponent in range((limit - 1).bit_length() + 1)]
