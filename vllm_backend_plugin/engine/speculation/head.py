"""Drafts with a head, from the hidden states that the served model has just computed.

The head's cache has, at each position, the model's state there and the token that came next.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from vllm_backend_models.batch import Batch
from vllm_backend_ops.hooks import Recorder
from vllm_backend_ops.registry import active_device
from vllm_backend_plugin.engine.speculation.budget import Budget, StepCosts
from vllm_backend_plugin.engine.speculation.draft_cache import DraftCache, Run
from vllm_backend_plugin.engine.speculation.drafter import Guesses, no_guesses
from vllm_backend_plugin.engine.speculation.stepping import Drawn, SteppingDrafter
from vllm_backend_plugin.runtime.graphs import MOST_MIXED_TOKENS
from vllm_backend_plugin.runtime.heads import LoadedHead
from vllm_backend_plugin.runtime.sampler import Sampler
from vllm_backend_plugin.runtime.step import StepResult

_RECENT_TOKENS, _MOST_RARE_SHARE = 64, 0.15
"""With more than this share of its latest tokens outside the cheap head, a request needs all."""


class _Input(NamedTuple):
    run: Run
    states: Tensor
    """The state that came before each of the run's tokens."""

    def part(self, part: slice) -> "_Input":
        (row, start, tokens, keys), states = self
        first = range(len(tokens))[part].start
        return _Input(Run(row, start + first, tokens[part], keys), states[part])


class HeadDrafter(SteppingDrafter):
    def __init__(
        self,
        loaded: LoadedHead,
        cache: DraftCache,
        states: Any,
        sampler: Any,
        recorder: Recorder | None,
    ) -> None:
        """It samples with the served `sampler`'s settings and seeds."""
        super().__init__(states, loaded.head.decoder, cache, recorder)
        self._head, self.taps = loaded.head, loaded.head.taps
        self._cheap_tokens = loaded.cheap_tokens
        self._whole, self._cheap = (
            Sampler(sampler, each, states.max_num_reqs, 1)
            for each in (loaded.logits, loaded.cheap_logits)
        )
        shape = cache.most_tokens, loaded.state_width
        self._states = torch.zeros(shape, dtype=torch.float32, device=active_device())
        self._token_ids = None if (ids := loaded.head.token_ids) is None else ids.cpu().numpy()
        self._unread: dict[int, _Input] = {}

    def warm_up(self, served: Any, tables: Any) -> None:
        self.cache.allocate(served, tables)
        samplers = dict.fromkeys(
            [self._whole, self._cheap] if self._cheap_tokens else [self._whole]
        )
        self._costs_by_sampler = {each: self._measure(each) for each in samplers}
        self._costs = self._costs_by_sampler[self._whole]

    def _measure(self, sampler: Sampler) -> StepCosts:
        def step(rows: int, _replayed: bool) -> None:
            # Its table has block 0, which no request gets.
            run = Run(0, 0, np.arange(1), None if self._head.write_cache else 1)
            self._take([_Input(run, torch.randn_like(self._states[:1]))] * rows, sampler)

        return StepCosts.measure(step, min(self._whole.most_rows, MOST_MIXED_TOKENS))

    def follow(self, batch: Any, rejected: np.ndarray, step: StepResult) -> None:
        """Takes the states of the tokens that a step has kept. `batch` is vLLM's `InputBatch`."""
        taken = torch.cat([*step.tapped], dim=1) if self._head.taps else step.hidden_states
        states, starts = self._head.from_model(taken), batch.query_start_loc_np
        kept, ends = np.diff(starts) - rejected, batch.seq_lens.numpy() - rejected
        for row, first, count, end in zip(batch.idx_mapping_np, starts, kept, ends, strict=False):
            tokens = self._history[row, end - count + 1 : end + 1]
            if self._head.write_cache:
                run = Run(row, end - count, tokens)
            else:  # It asks what the model's last token would, but sees no key of that token.
                run = Run(row, end - count + 1, tokens, keys=end)
            self._unread[row] = _Input(run, states[first : first + len(tokens)])

    def catch_up(self) -> None:
        """Caches whatever drafting has not, since the model will not give those states again."""
        self._write(list(self._unread.values()))
        self._unread.clear()

    def _guess(self, rows: np.ndarray, limits: np.ndarray, budget: Budget) -> tuple[Guesses, float]:
        if self._head.write_cache:
            limits = np.clip(self.cache.room(rows) - self._lengths[rows] + 2, 0, limits)
        sampler = self._cheap if all(map(self._suits_cheap_head, rows)) else self._whole
        self._costs = self._costs_by_sampler[sampler]
        guesses, seconds = no_guesses(limits), 0.0
        inputs: dict[int, _Input] = {}
        for depth in range(limits.max()):
            if not (chosen := self._worth_a_step(guesses, depth, limits > depth, budget, seconds)):
                break
            taken = [inputs[i] for i in chosen] if depth else self._first_inputs(rows[chosen])
            tokens, grades, states = self._take(taken, sampler, depth)
            seconds += float(self._costs(len(chosen)))
            guesses.tokens[chosen, depth], guesses.grades[chosen, depth] = tokens, grades
            for place, (index, (run, _)) in enumerate(zip(chosen, taken, strict=True)):
                own = slice(place, place + 1)
                after = Run(run.row, run.start if run.keys else run.end, tokens[own], run.keys)
                inputs[index] = _Input(after, states[own])
        return guesses, seconds

    def _suits_cheap_head(self, row: int) -> bool:
        """Tells from the request's own text alone, so that its speed tells nothing of others'."""
        recent = self._history[row, : self._lengths[row]][-_RECENT_TOKENS:]
        rare = np.count_nonzero(recent >= self._cheap_tokens)
        return bool(self._cheap_tokens and rare <= _MOST_RARE_SHARE * _RECENT_TOKENS)

    def _first_inputs(self, rows: np.ndarray) -> list[_Input]:
        """Takes the requests' unread tokens. If they are many, all but the last are only cached."""
        inputs = [self._unread.pop(row) for row in rows]
        if self._head.write_cache and sum(len(each.states) for each in inputs) <= MOST_MIXED_TOKENS:
            return inputs
        self._write([each.part(slice(-1)) for each in inputs])
        return [each.part(slice(-1, None)) for each in inputs]

    def _write(self, inputs: Sequence[_Input]) -> None:
        if self._head.write_cache and (inputs := [each for each in inputs if len(each.states)]):
            self._head.write_cache(self._step.prepare(self._decoder, self._batch(inputs))[0])

    def _take(self, inputs: Sequence[_Input], sampler: Sampler, depth: int = 0) -> Drawn:
        runs = [each.run for each in inputs]
        positions = self._lengths[[run.row for run in runs]] - 1 + depth
        tokens, grades, states = self._draw(runs, self._batch(inputs), sampler, positions)
        if self._token_ids is not None:
            tokens = self._token_ids[tokens]
        return Drawn(tokens, grades, self._head.to_next(states))

    def _batch(self, inputs: Sequence[_Input]) -> Batch:
        batch = self.cache.batch([each.run for each in inputs])
        states = self._states[: batch.positions.shape[-1]]
        torch.cat([each.states for each in inputs], out=states)
        return replace(batch, layer_inputs=[states])
