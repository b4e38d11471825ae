"""Runs steps on a device that has buckets, where no tensor may have any other size."""

from collections.abc import Callable

import numpy as np
from torch import Tensor
from torch.nn import functional

from northbridge.execution.batch import Batch
from northbridge.execution.packing import upload_step
from northbridge.execution.padding import Shape, all_shapes, empty_batch, pad, shape_for
from northbridge.execution.runner import Fills, Runner
from northbridge.execution.sampling.batch import PromptScoring, StepResult
from northbridge.execution.sampling.sampler import score_prompts
from northbridge.planning.plan import SCORED_ROWS


class PaddedRunner(Runner):
    """Logits are sampled and scored on the host, since the sizes in that work vary freely."""

    def warm_up(self, progress: Callable[[], None]) -> None:
        """Runs every shape, on padding alone."""
        assert self._plan.buckets
        batch, first_row = empty_batch(self._input_counts), np.zeros(1, np.int64)
        batch.sampling.prompts = PromptScoring(first_row, first_row, top=0)
        self.model.copy_state([(None, 0), (0, 0)])
        for shape in all_shapes(self._plan.buckets, self._plan.page_size):
            self._compute_as(batch, shape)
            progress()

    def _compute(self, batch: Batch, fills: Fills) -> StepResult | None:
        assert self._plan.buckets
        return self._compute_as(batch, shape_for(batch, self._plan.buckets, self._plan.page_size))

    def _compute_as(self, batch: Batch, shape: Shape) -> StepResult | None:
        padded, device = pad(batch, shape, self._input_counts), self._torch_device
        # Ranks share tokens in every step, so that one shape always means the same work.
        if not self._leads:
            padded.token_ids = [0] * shape.tokens
        step, sample_rows = upload_step(padded, self._input_counts, device)
        if self._tensor_link:
            self._share(step.token_ids)
        received = self._begin(batch, step)
        if self._plan.pooling and self._decoder.is_last:
            return self._pool(batch, step, received, sample_rows)
        hidden = self._decoder.forward(step, received)
        if not self._decoder.is_last:
            self._pass_on(hidden)
            return None

        def logits_of(rows: Tensor) -> Tensor:
            whole = functional.pad(rows, (0, 0, 0, SCORED_ROWS - len(rows))).to(device)
            return self._decoder.head(whole, step).cpu()[: len(rows)]

        logits = self._decoder.head(hidden.index_select(0, sample_rows), step)
        result = StepResult([])
        if self._sampler:
            result = self._sampler.sample(logits.cpu()[: len(batch.sample_rows)], batch.sampling)
        if batch.sampling.prompts:
            result.prompt_scores = score_prompts(hidden.cpu(), logits_of, batch.sampling)
        return result if self._sampler else None
