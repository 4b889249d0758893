"""Runs several plain decode steps for one call of the scheduler.

Scheduling a step and laying it out take far longer than moving the last one on by a token, which
is all that a step needs while its requests stay the same and within their blocks.
"""

from typing import Any

import numpy as np

from vllm_backend_models.batch import Batch
from vllm_backend_models.fused import FusedDecoder
from vllm_backend_plugin.runtime.step import Step, StepRequest


class Burst:
    """Repeats the last step, which had one token for each request, on the tokens that follow."""

    def __init__(
        self,
        step: Step,
        decoder: FusedDecoder,
        batch: Batch,
        request: StepRequest,
        block_tables: Any,
        states: Any,
        rows: np.ndarray,
    ) -> None:
        """`block_tables` and `states` are the runner's, and `rows` the requests' rows in them."""
        assert batch.token_ids is not None
        assert request.sampler
        self._repeat = step.repeater(decoder, batch, request.sampler)
        self._tokens = batch.token_ids.numpy()
        lengths = {each.seq_lens.data_ptr(): each.seq_lens for each in batch.pages.values()}
        counters = batch.positions, block_tables.slot_mappings[:, : len(rows)], *lengths.values()
        self._counters = [request.sampler.positions, *(each.numpy() for each in counters)]
        self._history, self._lengths = states.all_token_ids.numpy(), states.total_len.numpy()
        self._last = states.last_sampled_tokens.numpy()
        self._computed = states.num_computed_tokens_np
        self._rows = rows.tolist()

    @staticmethod
    def suits(batch: Batch, request: StepRequest) -> bool:
        """Tells whether each request had one token, and nothing that vLLM computes from it."""
        is_prefill = next(iter(batch.pages.values())).max_query_len > 1
        is_plain = not batch.layer_inputs and batch.embeddings is None
        return is_plain and not (is_prefill or request.has_drafts)

    def step(self) -> list[int]:
        """Returns each request's next token, which it has also written in the runner's tables."""
        self._tokens[:] = self._last[self._rows, 0]
        for counter in self._counters:
            counter += 1
        tokens = self._repeat().tolist()
        for row, token in zip(self._rows, tokens, strict=True):
            self._last[row, 0] = self._history[row, self._lengths[row]] = token
            self._lengths[row] += 1
            self._computed[row] += 1
        return tokens
