"""Works out what the requests that have just sampled can do next."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from vllm.config import VllmConfig

from vllm_backend_plugin.engine.speculation.budget import Budget, StepCosts
from vllm_backend_plugin.engine.speculation.drafter import Drafter, best_drafts
from vllm_backend_plugin.startup.prefixes import answer_checkpoint_tokens
from vllm_backend_plugin.startup.speculation import has_recurrent_state

_LONGEST_BURST_SECONDS = 0.08
"""A burst adds at most about this to the wait of a new request, or of a stream's next tokens."""


class Planner:
    def __init__(
        self,
        config: VllmConfig,
        states: Any,
        block_sizes: Sequence[int],
        drafters: Sequence[Drafter],
        costs: StepCosts,
    ) -> None:
        """`states` are the runner's tables, and `block_sizes` those of its KV cache's groups."""
        self._states, self._drafters, self._costs = states, drafters, costs
        self._lengths, cache = states.total_len.numpy(), config.cache_config
        self._width = config.model_config.get_hidden_size()
        checkpoints = [every] if (every := answer_checkpoint_tokens(config)) else []
        self._burst_stops = np.array([*block_sizes, *checkpoints])
        # The prefix cache takes a recurrent state at these multiples, so no step may pass one.
        recurs = has_recurrent_state(config.model_config)
        self._draft_stops = [cache.mamba_block_size, *checkpoints] if recurs else []

    def budget(self, rows: np.ndarray) -> Budget:
        return Budget(self._costs, self._lengths[rows], self._width)

    def limits(self, rows: np.ndarray, most: int) -> np.ndarray:
        """Returns how many drafts each request can take."""
        limits = np.clip(self._tokens_left(rows) - 1, 0, most)
        for multiple in self._draft_stops:
            limits = np.minimum(limits, -self._lengths[rows] % multiple)
        return limits

    def drafts(self, rows: np.ndarray, limits: np.ndarray, budget: Budget) -> list[list[int]]:
        return best_drafts(self._drafters, rows, limits, budget)

    def has_drafts(self, rows: np.ndarray, limits: np.ndarray, budget: Budget) -> bool:
        is_possible = any(x.may_draft(row) for x in self._drafters for row in rows.tolist())
        return is_possible and any(self.drafts(rows, limits, budget))

    def burst_steps(self, rows: np.ndarray, budget: Budget) -> int:
        """Returns how many plain steps may follow, before a request ends or fills a block."""
        room = (1 - self._lengths[rows, None]) % self._burst_stops
        most = min(room.min(), self._tokens_left(rows).min())
        # The costs that were measured at start-up decide, since ranks must take the same steps.
        return min(int(most), int(_LONGEST_BURST_SECONDS / budget.plain_seconds))

    def _tokens_left(self, rows: np.ndarray) -> np.ndarray:
        longest = np.minimum(self._states.max_seq_len[rows], self._states.max_model_len)
        return longest - self._lengths[rows]
