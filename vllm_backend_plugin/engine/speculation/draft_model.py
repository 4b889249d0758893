"""Drafts with a smaller model, for as many steps as are likely to pay."""

from typing import Any

import numpy as np
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.model_loader import get_model

from vllm_backend_errors import RefusalError
from vllm_backend_models.bind import bind, find_decoder
from vllm_backend_models.families import state_divisor
from vllm_backend_models.roles import Binder, NotExpressibleError
from vllm_backend_ops.hooks import Recorder
from vllm_backend_plugin.engine.speculation.budget import Budget, StepCosts
from vllm_backend_plugin.engine.speculation.draft_cache import DraftCache, Run
from vllm_backend_plugin.engine.speculation.drafter import Guesses, no_guesses
from vllm_backend_plugin.engine.speculation.stepping import Drawn, SteppingDrafter
from vllm_backend_plugin.runtime.sampler import Sampler


class DraftModel(SteppingDrafter):
    """Drafts with a small model.

    That model sees a request's tokens only when it is about to draft for it. So a prompt's first
    token comes no later, and a batch that is too large for drafts costs nothing.
    """

    def __init__(
        self,
        config: VllmConfig,
        states: Any,
        sampler: Any,
        recorder: Recorder | None,
        chunk_tokens: int,
    ) -> None:
        """Loads the draft model. It samples with the served `sampler`'s settings and seeds."""
        own = config.model_config
        with set_current_vllm_config(config):
            model = get_model(vllm_config=config)
        cache = DraftCache(config, served_layers={})
        try:
            family, decoder = find_decoder(model, own)
            binder = Binder(decoder, own.max_model_len, cache.most_tokens, chunk_tokens)
            super().__init__(states, bind(binder, family, own.hf_text_config), cache, recorder)
        except NotExpressibleError as cause:
            message = f"{own.model} cannot be a draft, because {cause}. Choose another."
            raise RefusalError(message) from None
        rows, divisor = config.scheduler_config.max_num_seqs, state_divisor(own.hf_config)
        self._sampler = Sampler(sampler, model.compute_logits, rows, divisor)
        self._max_lengths, self._context = states.max_seq_len, own.max_model_len
        self._vocabulary_size = states.vocab_size  # The draft may have more rows, as padding.

    def warm_up(self, served: Any, tables: Any) -> None:
        self.cache.allocate(served, tables)
        self._slot_hashes = np.zeros(served.num_blocks * self.cache.block_size, np.int64)
        self._multipliers = np.random.default_rng(0).integers(2**62, size=self._context)

        def step(rows: int, _replayed: bool) -> None:
            self._take(
                [Run(0, 0, np.arange(rows))]
            )  # Its table has block 0, which no request gets.

        self._costs = StepCosts.measure(step, min(self.cache.most_tokens, self._context))

    def _guess(self, rows: np.ndarray, limits: np.ndarray, budget: Budget) -> tuple[Guesses, float]:
        limits = np.clip(self.cache.room(rows) - self._lengths[rows] + 1, 0, limits)
        guesses, seconds = no_guesses(limits), 0.0
        for depth in range(limits.max()):
            worthwhile = self._worth_a_step(guesses, depth, limits > depth, budget, seconds)
            if depth:
                runs = {i: self._next_run(rows[i], guesses.tokens[i, :depth]) for i in worthwhile}
            else:
                runs = self._catch_up_runs(rows, worthwhile, budget)
            if not runs:
                break
            tokens, grades, _ = self._take(list(runs.values()))
            seconds += float(self._costs(len(runs)))
            for (index, run), token, grade in zip(runs.items(), tokens, grades, strict=True):
                if run.end == self._lengths[run.row] + depth and token < self._vocabulary_size:
                    guesses.tokens[index, depth], guesses.grades[index, depth] = token, grade
        return guesses, seconds

    def _take(self, runs: list[Run]) -> Drawn:
        """Runs a step, and notes which prefix each of the slots that it writes stands for."""
        for row, start, tokens, _ in runs:
            slots = self.cache.slots(row, start, end := start + len(tokens))
            hashes = np.cumsum((tokens + 1) * self._multipliers[start:end])
            self._slot_hashes[slots] = hashes + self._prefix_hash(row, start)
        positions = np.array([run.end - 1 for run in runs])
        return self._draw(runs, self.cache.batch(runs), self._sampler, positions)

    def _prefix_hash(self, row: int, length: int) -> np.ndarray:
        """Returns the hash of a request's first tokens, of which the last may be drafts."""
        if length > self._lengths[row]:
            return self._slot_hashes[self.cache.slots(row, length - 1, length)]
        return ((self._history[row, :length] + 1) * self._multipliers[:length]).sum()

    def _first_missing(self, row: int) -> int:
        """Returns the first position within reach that the cache lacks, or else the last.

        So the draft follows prefix caching, preemption and rejections without being told of them.
        """
        length = self._lengths[row]
        first = max(length - 1 - self.cache.reach, 0)
        hashes = np.cumsum((self._history[row, :length] + 1) * self._multipliers[:length])
        differs = self._slot_hashes[self.cache.slots(row, first, length)] != hashes[first:]
        differs[-1] = True
        return first + int(differs.argmax())

    def _next_run(self, row: int, drafts: np.ndarray) -> Run:
        return Run(row, self._lengths[row] + len(drafts) - 1, drafts[-1:])

    def _catch_up_runs(self, rows: np.ndarray, chosen: list[int], budget: Budget) -> dict[int, Run]:
        """Builds runs of the tokens that the draft model lacks. Many go in over several steps."""
        token_seconds, row_seconds = budget.plain_seconds / len(rows), self._costs.row_seconds
        spare = self.cache.most_tokens - 2 * len(chosen)
        spare, runs = min(spare, max(int(budget.plain_seconds / row_seconds), 1)), {}
        for index in chosen:
            row, length = rows[index], self._lengths[rows[index]]
            start = self._first_missing(row)
            # After a step in which all were right, the last draft and its successor are new.
            backlog = max(length - start - 2, 0)
            most_saved = (self._max_lengths[row] - length) * token_seconds / 2
            if not backlog or (spare and backlog * row_seconds < most_saved):
                spare -= (taken := min(backlog, spare))
                runs[index] = Run(row, start, self._history[row, start:length][: 2 + taken])
        return runs
