"""Drafts with a smaller model, for as many steps as are likely to pay."""

from typing import Any

import numpy as np

from vllm_backend_plugin.engine.speculation.budget import Budget, StepCosts
from vllm_backend_plugin.engine.speculation.draft_steps import DraftSteps, Run
from vllm_backend_plugin.engine.speculation.drafter import Drafter, Guesses, no_guesses

_GRADES, _USUAL_ACCEPTANCE = 10, 0.7


class DraftModel(Drafter):
    """Drafts with a small model. A draft's grade is the probability that this model gave it.

    That model sees a request's tokens only when it is about to draft for it. So a prompt's first
    token comes no later, and a batch that is too large for drafts costs nothing.
    """

    def __init__(self, states: Any, steps: DraftSteps, tables: Any, groups: list[Any]) -> None:
        """`tables` and `groups` are those of the served model's cache."""
        super().__init__(states, priors=np.linspace(0.3, 0.95, _GRADES))
        self._steps, self._max_lengths = steps, states.max_seq_len
        self._vocabulary_size = states.vocab_size  # The draft may have more rows, as padding.
        # The draft's cache follows the group that keeps its blocks longest.
        reaches = [group.sliding_window_reach or states.max_model_len for group in groups]
        self._reach, index = max(reaches), int(np.argmax(reaches))
        self._table, self._counts = tables.block_tables_np[index], tables.num_blocks_np[index]
        self.block_size = groups[index].block_size

    def measure(self) -> None:
        def step(rows: int, _replayed: bool) -> None:
            blocks = np.zeros(rows, np.int32)  # vLLM gives block 0 to no request.
            self._steps([Run(0, 0, np.arange(rows), blocks)])

        longest = min(self._steps.most_tokens, self._steps.config.model_config.max_model_len)
        self._costs = StepCosts.measure(step, longest)

    def _guess(self, rows: np.ndarray, limits: np.ndarray, budget: Budget) -> tuple[Guesses, float]:
        room = self._counts[rows] * self.block_size
        room = np.minimum(room, self._steps.config.model_config.max_model_len)
        limits = np.clip(room - self._lengths[rows] + 1, 0, limits)
        guesses, seconds = no_guesses(limits), 0.0
        for depth in range(limits.max()):
            worthwhile = self._worth_a_step(guesses, depth, limits > depth, budget, seconds)
            if depth:
                runs = {i: self._next_run(rows[i], guesses.tokens[i, :depth]) for i in worthwhile}
            else:
                runs = self._catch_up_runs(rows, worthwhile, budget)
            if not runs:
                break
            tokens, probabilities = self._steps(list(runs.values()))
            seconds += float(self._costs(len(runs)))
            grades = np.minimum(np.nan_to_num(probabilities) * _GRADES, _GRADES - 1)
            for (index, run), token, grade in zip(runs.items(), tokens, grades, strict=True):
                caught_up = len(run.tokens) == self._lengths[run.row] + depth
                if caught_up and token < self._vocabulary_size:
                    guesses.tokens[index, depth], guesses.grades[index, depth] = token, grade
        return guesses, seconds

    def _worth_a_step(
        self, guesses: Guesses, depth: int, allowed: np.ndarray, budget: Budget, seconds: float
    ) -> list[int]:
        """Lists the requests for which a draft at `depth` is likely to gain more than it costs."""
        chances = self._chances(guesses)
        _, rate_without = budget.best(chances, seconds)
        so_far = chances[:, depth - 1] if depth else 1
        chances[:, depth] = allowed * so_far * self._acceptance.overall(_USUAL_ACCEPTANCE)
        chosen = np.flatnonzero(budget.best(chances, seconds)[0] > depth)
        _, rate = budget.best(chances, seconds + float(self._costs(len(chosen))))
        return chosen.tolist() if rate > rate_without else []

    def _next_run(self, row: int, drafts: np.ndarray) -> Run:
        tokens = np.append(self._history[row, : self._lengths[row]], drafts)
        return Run(row, len(tokens) - 1, tokens, self._blocks(row))

    def _catch_up_runs(self, rows: np.ndarray, chosen: list[int], budget: Budget) -> dict[int, Run]:
        """Builds runs of the tokens that the draft model lacks. Many go in over several steps."""
        token_seconds, row_seconds = budget.plain_seconds / len(rows), self._costs.row_seconds
        spare = self._steps.most_tokens - 2 * len(chosen)
        spare, runs = min(spare, max(int(budget.plain_seconds / row_seconds), 1)), {}
        for index in chosen:
            row, length = rows[index], self._lengths[rows[index]]
            tokens, blocks = self._history[row, :length], self._blocks(row)
            start = self._steps.first_missing(tokens, blocks, max(length - 1 - self._reach, 0))
            # After a step in which all were right, the last draft and its successor are new.
            backlog = max(length - start - 2, 0)
            most_saved = (self._max_lengths[row] - length) * token_seconds / 2
            if not backlog or (spare and backlog * row_seconds < most_saved):
                spare -= (taken := min(backlog, spare))
                runs[index] = Run(row, start, tokens[: start + 2 + taken], blocks)
        return runs

    def _blocks(self, row: int) -> np.ndarray:
        return self._table[row, : self._counts[row]]
