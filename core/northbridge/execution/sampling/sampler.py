"""Turns logits into tokens and log-probabilities, batched on the device."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from northbridge.backend import SamplingKernel
from northbridge.execution.sampling.batch import Masks, Penalties, SamplingBatch, Scores, StepResult
from northbridge.planning.plan import SCORED_ROWS
from northbridge.reference.uploader import Uploader


class Sampler:
    def __init__(self, greedy: SamplingKernel, drawing: SamplingKernel) -> None:
        self._greedy = greedy
        self._drawing = drawing

    def sample(self, logits: Tensor, sampling: SamplingBatch) -> StepResult:
        """Picks a token for each row of [rows, vocabulary] logits. Only barred ones may change."""
        if not sampling.rows:
            return StepResult([])
        tokens = self.pick(logits, sampling)
        if sampling.top_logprobs is None:
            return StepResult(tokens.tolist())
        chunks = zip(logits.split(SCORED_ROWS), tokens.split(SCORED_ROWS), strict=True)
        table = torch.cat([_score(some, chosen, sampling.top_logprobs) for some, chosen in chunks])
        scores = Scores(table.cpu().numpy())
        return StepResult(scores.token_ids.tolist(), scores)

    def pick(self, logits: Tensor, sampling: SamplingBatch) -> Tensor:
        """The tokens alone, on the device."""
        upload = Uploader(logits.device)
        adjusted = logits
        changes = sampling.draws or sampling.biases or sampling.penalties or sampling.masks
        # Scores are the model's own, barred tokens included.
        if changes or (sampling.barred and sampling.top_logprobs is not None):
            adjusted = adjusted_logits(logits, sampling, upload)
        for start, end in sampling.barred:
            adjusted[:, start:end].fill_(-torch.inf)
        kernel = self._drawing if sampling.draws else self._greedy
        return kernel.run(adjusted, sampling.draws)


def score_prompts(
    hidden: Tensor, logits: Callable[[Tensor], Tensor], sampling: SamplingBatch
) -> Scores | None:
    """The step's `StepResult.prompt_scores`, a few rows of logits at a time."""
    prompts = sampling.prompts
    if prompts is None:
        return None
    upload = Uploader(hidden.device)
    rows, targets = upload(prompts.rows), upload(prompts.targets)
    chunks = zip(rows.split(SCORED_ROWS), targets.split(SCORED_ROWS), strict=True)
    table = torch.cat([_score(logits(hidden[some]), ids, prompts.top) for some, ids in chunks])
    return Scores(table.cpu().numpy())


def adjusted_logits(logits: Tensor, sampling: SamplingBatch, upload: Uploader) -> Tensor:
    """A float32 copy with the biases, then the penalties, then the masks."""
    logits = logits.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    if biases := sampling.biases:
        logits.view(-1)[upload(biases.places)] += upload(biases.amounts)
    if sampling.penalties:
        _penalize(logits, sampling.penalties, upload)
    if sampling.masks:
        _mask(logits, sampling.masks, upload)
    return logits


def _penalize(logits: Tensor, penalties: Penalties, upload: Uploader) -> None:
    owners = np.repeat(np.arange(len(penalties.rows)), penalties.sizes)
    tokens, counts = penalties.seen.T
    again = (tokens == penalties.latest[owners]) & penalties.has_latest[owners]
    novel = penalties.has_latest.copy()
    novel[owners[again]] = False
    owners = np.concatenate([owners, np.flatnonzero(novel)])
    tokens = np.concatenate([tokens, penalties.latest[novel]])
    counts = np.concatenate([counts + again, np.ones(novel.sum(), np.int32)])

    owner, count = upload(owners), upload(counts)
    repetition, frequency, presence = upload(penalties.strengths)[owner].unbind(1)
    places = upload(penalties.rows[owners] * logits.shape[1] + tokens)
    values = logits.view(-1)[places]
    values = torch.where(values > 0, values / repetition, values * repetition)
    logits.view(-1)[places] = values - frequency * count - presence * (count > 0)


def _mask(logits: Tensor, masks: Masks, upload: Uploader) -> None:
    rows, bit_values = upload(masks.rows), upload(1 << np.arange(8, dtype=np.uint8))
    barred = (upload(masks.bits)[:, :, None] & bit_values).flatten(1)[:, : logits.shape[1]] == 0
    logits[rows] = logits[rows].masked_fill_(barred, -torch.inf)


def _score(logits: Tensor, tokens: Tensor, top: int) -> Tensor:
    """Rows of `Scores.table`."""
    logprobs = logits.log_softmax(-1, dtype=torch.float32)
    own = logprobs.gather(1, tokens[:, None])
    rank = (logprobs > own).sum(-1, keepdim=True, dtype=torch.int32) + 1
    best, best_ids = logprobs.topk(top)
    return torch.cat([tokens[:, None].float(), own, rank.float(), best_ids.float(), best], 1)
