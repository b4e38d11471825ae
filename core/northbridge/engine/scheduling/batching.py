"""Turns the scheduler's decisions into the arrays that the workers run."""

from dataclasses import dataclass

import numpy as np

from northbridge.backend import Draws, ceil_div
from northbridge.engine.cache.cache import Cache
from northbridge.engine.request import with_bans
from northbridge.engine.scheduling.scheduler import Work
from northbridge.engine.sequence import Sequence
from northbridge.execution.batch import Batch
from northbridge.execution.sampling.batch import (
    Biases,
    Masks,
    Penalties,
    PromptScoring,
    SamplingBatch,
)


@dataclass(slots=True)
class ScheduledBatch:
    """A batch, and whom its results are for."""

    batch: Batch
    sequences: list[Sequence]
    sampled: list[Sequence]
    scored: list[tuple[Sequence, range]]
    """The positions whose logits score the next token of the prompt."""


def build_batch(work: Work, cache: Cache, vocab: int) -> ScheduledBatch:
    """Also moves each sequence past the tokens that the step will compute."""
    decodes, prefills = work
    sequences = [*decodes, *prefills]
    token_ids = [s.last_token for s in decodes]
    positions = [s.computed for s in decodes]
    prompt_lengths = [s.admitted_length for s in decodes]
    rows = [s.row for s in sequences]
    slots = [pool.slots_at(rows, positions) for pool in cache.paged]
    lengths = [position + 1 for position in positions]
    query_starts = list(range(len(decodes) + 1))
    sampled, sample_rows = list(decodes), query_starts[:-1]
    for sequence, count in prefills.items():
        start, end = sequence.computed, sequence.computed + count
        token_ids += sequence.tokens[start:end]
        token_ids += [after.guess for after in sequence.guesses]
        positions += range(start, end)
        prompt_lengths += [sequence.admitted_length] * count
        for pool, pool_slots in zip(cache.paged, slots, strict=True):
            pool_slots += pool.slots_between(sequence.row, start, end)
        lengths.append(end)
        query_starts.append(len(token_ids))
        if end >= sequence.length:
            sampled += [sequence, *sequence.guesses]
            sample_rows += range(len(token_ids) - 1 - len(sequence.guesses), len(token_ids))

    sampling = _sampling(sampled, vocab)
    scored: list[tuple[Sequence, range]] = []
    if prefills:
        sampling.prompts, scored = _prompt_scoring(prefills, len(decodes))
    width = ceil_div(max(lengths), cache.page_size)
    recurrent = cache.recurrent
    batch = Batch(
        token_ids=token_ids,
        positions=positions,
        query_starts=query_starts,
        lengths=lengths,
        decodes=len(decodes),
        page_tables=[pool.table_of(rows, width) for pool in cache.paged],
        slots=slots,
        state_slots=[recurrent.slots_of(rows)] if recurrent else [],
        state_copies=recurrent.take_copies() if recurrent else (),
        prompt_lengths=prompt_lengths,
        sample_rows=sample_rows,
        sampling=sampling,
    )
    for sequence, length in zip(sequences, lengths, strict=True):
        sequence.computed = length
    for row, sequence in enumerate(sampled):
        sequence.length += 1
        sequence.last_token = -1 - row
    return ScheduledBatch(batch, sequences, sampled, scored)


def _sampling(sequences: list[Sequence], vocab: int) -> SamplingBatch:
    sampling = SamplingBatch(len(sequences))
    if not all(s.rules.greedy for s in sequences):
        settings = b"".join([s.draw for s in sequences])
        sampling.draws = Draws(settings, [s.length - s.prompt_length for s in sequences])
    special = {row: s for row, s in enumerate(sequences) if not s.rules.plain}
    if special:
        sampling.biases = _biases(special, vocab)
        sampling.penalties = _penalties({r: s for r, s in special.items() if s.rules.penalties})
        sampling.masks = _masks(special)
        wanted = (s.rules.params.logprobs for s in special.values())
        sampling.top_logprobs = max((top for top in wanted if top is not None), default=None)
    return sampling


def _biases(sequences: dict[int, Sequence], vocab: int) -> Biases | None:
    places, amounts = [], []
    for row, sequence in sequences.items():
        rules = sequence.rules
        early = sequence.length - sequence.prompt_length < rules.params.min_tokens
        bias = rules.bias_before_min_tokens if early else rules.bias
        if rules.bad_words:
            bias = with_bans(
                bias, rules.bad_words.banned_after(sequence.tokens, sequence.generated)
            )
        if bias:
            token_ids, token_amounts = bias
            places.append(token_ids + row * vocab)
            amounts.append(token_amounts)
    return Biases(np.concatenate(places), np.concatenate(amounts)) if places else None


def _penalties(by_row: dict[int, Sequence]) -> Penalties | None:
    if not by_row:
        return None
    sequences = by_row.values()
    seen = [s.seen.pairs for s in sequences]
    return Penalties(
        rows=np.array(list(by_row)),
        strengths=np.array([s.rules.penalties for s in sequences], np.float32),
        sizes=np.array([len(pairs) // 2 for pairs in seen]),
        seen=np.frombuffer(b"".join(seen), np.int32).reshape(-1, 2),
        latest=np.array([s.last_token for s in sequences]),
        has_latest=np.array([s.length > s.known for s in sequences]),
    )


def _masks(sequences: dict[int, Sequence]) -> Masks | None:
    masks = {row: s.mask for row, s in sequences.items() if s.mask is not None}
    return Masks(np.array(list(masks)), np.stack(list(masks.values()))) if masks else None


def _prompt_scoring(
    prefills: dict[Sequence, int], first_row: int
) -> tuple[PromptScoring | None, list[tuple[Sequence, range]]]:
    rows, targets, scored = [], [], []
    for sequence, count in prefills.items():
        start = max(sequence.computed, sequence.unscored.start)
        end = min(sequence.computed + count, sequence.unscored.stop)
        if start < end:
            rows.append(np.arange(start, end) + (first_row - sequence.computed))
            targets.append(sequence.tokens[start + 1 : end + 1])
            scored.append((sequence, range(start, end)))
        first_row += count
    if not scored:
        return None, []
    top = max(sequence.rules.params.prompt_logprobs or 0 for sequence, _ in scored)
    return PromptScoring(np.concatenate(rows), np.concatenate(targets, dtype=np.int64), top), scored
